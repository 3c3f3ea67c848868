//! A queue's settings, and the choice of its engine.

use super::ring::Ring;
use super::scheduler::{Driver, Queue, check_process};
use super::workers::Workers;
use crate::dma::DmaPool;
use crate::storage::{Error, ErrorKind};

const MAX_DEPTH: usize = 4096;

/// The settings of a [`Queue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueBuilder {
    pub(super) depth: usize,
    /// For these two, `None` means "if it can be had".
    fixed_buffers: Option<bool>,
    uring: Option<bool>,
}

impl Default for QueueBuilder {
    fn default() -> Self {
        Self { depth: 64, fixed_buffers: None, uring: None }
    }
}

impl Queue {
    /// A queue with the default settings.
    ///
    /// # Errors
    ///
    /// As for [`QueueBuilder::build`].
    pub fn new(pool: &DmaPool) -> Result<Self, Error> {
        Self::builder().build(pool)
    }

    /// The default settings: a depth of 64, and io_uring with fixed buffers as far as they can be had.
    pub fn builder() -> QueueBuilder {
        QueueBuilder::default()
    }
}

impl QueueBuilder {
    /// The most requests that run at once, from 1 to 4096. The default is 64. More may be pushed.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// Requires fixed buffers, or rules them out. With them io_uring pins the whole pool in advance, rather
    /// than each buffer at each use. A pool's queues share that pin as far as the kernel allows.
    ///
    /// The pins of all of a user's processes count against the locked-memory limit together. By default a
    /// queue goes without fixed buffers if others leave no room, and [`Queue::fallback_reason`] says so.
    pub fn fixed_buffers(self, fixed_buffers: bool) -> Self {
        Self { fixed_buffers: Some(fixed_buffers), ..self }
    }

    /// Requires io_uring, or rules it out. By default it is used if the kernel allows it.
    pub fn io_uring(self, uring: bool) -> Self {
        Self { uring: Some(uring), ..self }
    }

    /// Makes a queue that suits this pool's buffers best. Those of other pools work too.
    ///
    /// If the locked-memory limit has no room, this first waits for up to a second, since the kernel is slow
    /// to free the pins of a process that has exited.
    ///
    /// # Errors
    ///
    /// If the depth is out of range, or something that was required cannot be had. Also if the pool alone
    /// is larger than the locked-memory limit, unless fixed buffers were ruled out.
    pub fn build(&self, pool: &DmaPool) -> Result<Queue, Error> {
        if !(1..=MAX_DEPTH).contains(&self.depth) {
            let action = format_args!("make a queue of depth {}", self.depth);
            return Err(Error::new(
                ErrorKind::InvalidInput,
                action,
                format_args!("choose from 1 to {MAX_DEPTH}"),
            ));
        }
        check_process(pool)?;
        let reason = match (self.uring != Some(false)).then(|| Ring::new(self.depth)) {
            Some(Ok(ring)) => return self.build_on(ring, pool),
            Some(Err(error)) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                return Err(Error::os("make an io_uring", error));
            }
            Some(Err(error)) if error.raw_os_error() == Some(libc::ENOMEM) => {
                format!("io_uring has no room for its rings ({error}); raise `ulimit -l`")
            }
            Some(Err(error)) => format!(
                "io_uring is not available ({error}); allow it in the seccomp profile, and set kernel.io_uring_disabled to 0"
            ),
            None => "io_uring was ruled out".into(),
        };
        if self.uring == Some(true) {
            return Err(Error::new(ErrorKind::UringUnavailable, "make a queue", reason));
        }
        Ok(Queue::with_driver(pool, self.depth, Some(reason), |eventfd| {
            Driver::Workers(Workers::new(eventfd))
        }))
    }

    fn build_on(&self, mut ring: Ring, pool: &DmaPool) -> Result<Queue, Error> {
        let is_required = self.fixed_buffers == Some(true);
        let reason = match (self.fixed_buffers != Some(false)).then(|| ring.fix_buffers(pool, is_required)) {
            None | Some(Ok(())) => None,
            Some(Err(failure)) if is_required || failure.can_never_fit => {
                return Err(Error::new(ErrorKind::Registration, "make a queue", failure.reason));
            }
            Some(Err(failure)) => Some(format!("io_uring has no fixed buffers: {}", failure.reason)),
        };
        Ok(Queue::with_driver(pool, self.depth, reason, |_| Driver::Ring(ring)))
    }
}
