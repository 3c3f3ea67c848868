//! The queue itself: the order in which requests start, and the ways to wait for them.
#![allow(unsafe_code, reason = "leaves its engine undropped in a forked child")]

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::request::{Completion, Operation, Request};
use super::ring::Ring;
use super::workers::Workers;
use crate::dma::DmaPool;
use crate::storage::{Engine, Error, ErrorKind};

pub(super) enum Driver {
    Ring(Ring),
    Workers(Workers),
}

/// Runs many requests at once, through io_uring or, where that is forbidden, on a few threads.
///
/// Requests start in the order in which they were pushed, and finish in any. A sync starts only when
/// all before it are done. A request owns its
/// buffers until it is done. Dropping the queue waits for those that have started, and discards
/// the others. Forgetting it leaks their buffers. They go on if the thread that submitted them exits.
/// In a forked child every request fails.
pub struct Queue {
    driver: ManuallyDrop<Driver>,
    depth: usize,
    running: usize,
    backlog: VecDeque<Request>,
    done: VecDeque<Completion>,
    eventfd: Arc<OnceLock<EventFd>>,
    fallback_reason: Option<String>,
    pool: DmaPool,
}

pub(super) fn forked() -> Error {
    let problem = "a forked child has none of its pool's memory; build a new pool and a new queue";
    Error::new(ErrorKind::Forked, "use the queue", problem)
}

pub(super) fn check_process(pool: &DmaPool) -> Result<(), Error> {
    if pool.is_inert() { Err(forked()) } else { Ok(()) }
}

impl Queue {
    pub(super) fn with_driver(
        pool: &DmaPool,
        depth: usize,
        fallback_reason: Option<String>,
        driver: impl FnOnce(Arc<OnceLock<EventFd>>) -> Driver,
    ) -> Self {
        let (eventfd, backlog, done) = (Arc::default(), VecDeque::new(), VecDeque::with_capacity(depth));
        let driver = ManuallyDrop::new(driver(Arc::clone(&eventfd)));
        Self { driver, depth, running: 0, backlog, done, eventfd, fallback_reason, pool: pool.clone() }
    }

    /// The best engine that this queue has. Each [`Transfer`](crate::storage::Transfer) names its own.
    #[must_use]
    pub fn engine(&self) -> Engine {
        if let Driver::Ring(ring) = &*self.driver { ring.engine() } else { Engine::Syscalls }
    }

    /// Why the queue goes without io_uring, or without fixed buffers that were not ruled out, and how to
    /// allow them.
    #[must_use]
    pub fn fallback_reason(&self) -> Option<&str> {
        let of_growth =
            || if let Driver::Ring(ring) = &*self.driver { ring.why_partly_fixed() } else { None };
        self.fallback_reason.as_deref().or_else(of_growth)
    }

    /// The number of requests that were pushed and whose completions have not been taken.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.backlog.len() + self.running + self.done.len()
    }

    /// Adds a request to the next batch, which starts at the next `submit`, `poll` or wait.
    ///
    /// Each request gives one completion, even if it is invalid.
    pub fn push(&mut self, request: Request) {
        match check_process(&self.pool).and_then(|()| request.check_buffers()) {
            Ok(()) => self.backlog.push_back(request),
            Err(error) => self.done.push_back(request.fail(error)),
        }
    }

    /// Starts what was pushed, as far as the depth allows, in one system call.
    ///
    /// # Errors
    ///
    /// Only if the queue itself has failed. A request's own error is in its completion.
    pub fn submit(&mut self) -> Result<(), Error> {
        self.drive(None)?;
        self.signal_if_ready();
        Ok(())
    }

    /// Like `submit`, and takes a completion if one is ready.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    pub fn poll(&mut self) -> Result<Option<Completion>, Error> {
        if self.done.is_empty() && !self.pool.is_inert() {
            // Clear the eventfd before collecting, so that whatever finishes later signals it again.
            self.eventfd.get().map(EventFd::read);
        }
        self.take(None)
    }

    /// Takes a completion that an earlier call has collected, and starts nothing. Taking all of
    /// those before the next `wait` makes the next batch as large as it can be.
    #[must_use = "the operation may have failed"]
    pub fn take_ready(&mut self) -> Option<Completion> {
        self.done.pop_front()
    }

    /// Like `submit`, and waits for a completion. It gives `None` only when nothing is pending.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    pub fn wait(&mut self) -> Result<Option<Completion>, Error> {
        while self.pending() > 0 {
            if let Some(completion) = self.take(Some(Duration::MAX))? {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Like `wait`, and also gives `None` after `timeout`. The requests then go on.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<Completion>, Error> {
        let Some(deadline) = Instant::now().checked_add(timeout) else { return self.wait() };
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let completion = self.take(Some(left))?;
            if completion.is_some() || left.is_zero() || self.pending() == 0 {
                return Ok(completion);
            }
        }
    }

    /// A descriptor for an event loop. When it is readable, call [`poll`](Self::poll) until that
    /// gives `None`. It may be readable for nothing. Call `submit` after pushing.
    ///
    /// # Errors
    ///
    /// If there is no descriptor left.
    pub fn completion_fd(&mut self) -> Result<BorrowedFd<'_>, Error> {
        check_process(&self.pool)?;
        self.make_fd()
    }

    fn make_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        if self.eventfd.get().is_none() {
            check_process(&self.pool)?;
            let failed = |error: std::io::Error| Error::os("make a completion descriptor", error);
            // The eventfd starts readable, so that the caller collects any earlier completions.
            let eventfd = EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
            let eventfd = eventfd.map_err(|errno| failed(errno.into()))?;
            if let Driver::Ring(ring) = &*self.driver {
                ring.signal_completions(eventfd.as_fd()).map_err(failed)?;
            }
            let _ = self.eventfd.set(eventfd);
            // A worker either sees the descriptor, or its completion is seen by the next poll.
            fence(SeqCst);
        }
        Ok(self.eventfd.wait().as_fd())
    }

    fn signal_if_ready(&self) {
        self.eventfd.get().filter(|_| !self.done.is_empty()).map(|eventfd| eventfd.write(1));
    }

    fn take(&mut self, wait: Option<Duration>) -> Result<Option<Completion>, Error> {
        if self.done.is_empty() || (self.can_start() && !self.pool.is_inert()) {
            self.drive(wait)?;
        }
        Ok(self.done.pop_front())
    }

    fn can_start(&self) -> bool {
        self.backlog.front().is_some_and(|next| self.running < if next.is_barrier { 1 } else { self.depth })
    }

    /// Starts what may start, and collects what is done. It waits only if nothing is.
    fn drive(&mut self, mut wait: Option<Duration>) -> Result<(), Error> {
        check_process(&self.pool)?;
        let failed = |error| Error::os("enter io_uring", error);
        loop {
            // A request is running until its completion is in `done`.
            let mut unfinished = self.running + self.done.len();
            while let Some(request) = self.can_start().then(|| self.backlog.pop_front()).flatten() {
                match &mut *self.driver {
                    Driver::Ring(ring) => ring.start(Operation::new(request), &mut self.done),
                    Driver::Workers(workers) => {
                        workers.start(Operation::new(request), self.running + 1, &mut self.done)
                    }
                }
                unfinished += 1;
                self.running = unfinished - self.done.len();
            }
            let wait = wait.take().filter(|_| self.done.is_empty() && self.running > 0);
            let has_next_steps = match &mut *self.driver {
                Driver::Ring(ring) => {
                    ring.enter(wait).map_err(failed)?;
                    ring.reap(&mut self.done);
                    ring.has_unsubmitted()
                }
                Driver::Workers(workers) => {
                    workers.reap(wait, &mut self.done);
                    false
                }
            };
            self.running = unfinished - self.done.len();
            // If completions are ready, the caller will call again. Otherwise keep going until all that
            // can start has started.
            if !has_next_steps && (!self.can_start() || !self.done.is_empty()) {
                return Ok(());
            }
        }
    }
}

/// The descriptor of [`Queue::completion_fd`]. It panics where that would fail, so call that first to be safe.
impl AsFd for Queue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.make_fd().unwrap_or_else(|error| panic!("{error}"))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Queue");
        fields
            .field("engine", &self.engine())
            .field("depth", &self.depth)
            .field("pending", &self.pending())
            .finish()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // A forked child has neither the rings' memory nor the threads.
        if !self.pool.is_inert() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.driver) };
        }
    }
}
