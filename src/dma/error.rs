//! What can go wrong with a pool, each with its fix.

use std::fmt::{self, Display, Formatter};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::piece::MAX_BUFFER_LEN;
use crate::failure::{copy_of, error_interface, io_error_in};
use crate::stats::Size;
use crate::sys::{Backing, FallbackCause};

/// What a [`Registrar`](super::Registrar) fails with.
pub type RegistrarError = Box<dyn std::error::Error + Send + Sync>;

/// See [`Registrar::error_copier`](super::Registrar::error_copier). It gives `None` for an error that it cannot copy.
pub type ErrorCopier = fn(&RegistrarError) -> Option<RegistrarError>;

/// The [`ErrorCopier`] of a registrar that fails with `E`.
#[cfg(all(any(feature = "gpu", feature = "rdma"), not(loom)))]
pub(crate) fn clone_error<E>(error: &RegistrarError) -> Option<RegistrarError>
where
    E: std::error::Error + Clone + Send + Sync + 'static,
{
    Some(Box::new(error.downcast_ref::<E>()?.clone()))
}

/// The kinds of [`Error`], without their details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request cannot be met now.
    Exhausted,
    /// No buffer came in time.
    TimedOut,
    /// A length, a count, a range or a setting is beyond its limits.
    InvalidInput,
    /// The locked-memory limit has no room.
    LockLimit,
    /// The last backing that was allowed could not be had.
    NoPages,
    /// There is no such node or device.
    NotFound,
    /// A registrar refused a region.
    Registration,
    /// A system call failed for another reason.
    System,
    /// The pool was made before this process was forked.
    Forked,
}

/// An error of a pool. `Display` says what was tried, what stopped it and what to change.
///
/// A clone has a copy of a registrar's error, if that has an [`error_copier`](super::Registrar::error_copier).
/// Otherwise it has that error's message and error number, but not its type.
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields, whose sizes are in bytes")]
pub enum Error {
    /// The request cannot be met now. If `is_full`, nothing that long is free, and dropping buffers makes
    /// room. Otherwise there is room, but it is kept for the `waiting` requests that came earlier. Of the
    /// `free` bytes, at most `longest` lie together.
    #[non_exhaustive]
    Exhausted { len: usize, is_full: bool, waiting: usize, free: usize, longest: usize },
    /// No buffer came in time.
    #[non_exhaustive]
    TimedOut { len: usize, timeout: Duration },
    /// The length is zero, or more than `max`, so the request can never be met.
    #[non_exhaustive]
    InvalidLength { len: usize, max: usize },
    /// The pool can never hold `count` buffers of that length at once, but only `max`.
    #[non_exhaustive]
    InvalidCount { count: usize, max: usize },
    /// A buffer of `len` bytes cannot be split `at` this offset.
    #[non_exhaustive]
    InvalidSplit { at: usize, len: usize },
    /// A range is backwards, or reaches past the end of a buffer of `len` bytes.
    #[non_exhaustive]
    InvalidRange { len: usize },
    /// The builder's settings make no sense, or are beyond a limit.
    #[non_exhaustive]
    InvalidSettings { problem: String },
    /// The locked-memory limit has no room for the pool.
    #[non_exhaustive]
    LockLimit { needed: usize, limit: usize },
    /// The last backing that was allowed could not be had.
    #[non_exhaustive]
    NoPages { len: usize, backing: Backing, cause: FallbackCause },
    /// The process cannot place memory on this node.
    #[non_exhaustive]
    NoSuchNode { node: u32, usable: Vec<u32> },
    /// The device whose node was asked for was not found.
    #[non_exhaustive]
    NoSuchDevice { device: PathBuf },
    /// A registrar refused a region. All that had been done was undone.
    #[non_exhaustive]
    Registration {
        registrar: String,
        source: RegistrarError,
        #[doc(hidden)]
        copier: Option<ErrorCopier>,
    },
    /// A system call failed for another reason.
    #[non_exhaustive]
    System { action: &'static str, source: io::Error },
    /// The pool was made before this process was forked, so its memory is not here.
    Forked,
}

impl Error {
    /// Whether the request failed because nothing that long is free, so that dropping buffers would help.
    /// That includes a pool that could not grow. It is false if only earlier requests stand in the way.
    ///
    /// ```
    /// # let pool = megablock::dma::DmaPool::builder().capacity(2 << 20).build()?;
    /// let mut cache = vec![pool.get(2 << 20)?];
    /// let block = loop {
    ///     match pool.get(4096) {
    ///         Err(error) if error.is_full() && cache.pop().is_some() => {}
    ///         result => break result?,
    ///     }
    /// };
    /// # Ok::<(), megablock::dma::Error>(())
    /// ```
    #[must_use]
    pub fn is_full(&self) -> bool {
        matches!(
            self,
            Self::Exhausted { is_full: true, .. }
                | Self::LockLimit { .. }
                | Self::NoPages { .. }
                | Self::Registration { .. }
                | Self::System { .. }
        )
    }

    /// A clone, unless that would lose the type of a registrar's error.
    pub(super) fn exact_copy(&self) -> Option<Self> {
        let Self::Registration { registrar, source, copier } = self else { return Some(self.clone()) };
        Some(Self::Registration {
            registrar: registrar.clone(),
            source: (*copier)?(source)?,
            copier: *copier,
        })
    }

    /// The error that a registrar refused with, if it has this type.
    #[cfg(all(any(feature = "gpu", feature = "rdma"), not(loom)))]
    pub(crate) fn registrars_error<E: std::error::Error + 'static>(&self) -> Option<&E> {
        std::error::Error::source(self)?.downcast_ref()
    }
}

impl Clone for Error {
    fn clone(&self) -> Self {
        match *self {
            Self::Exhausted { len, is_full, waiting, free, longest } => {
                Self::Exhausted { len, is_full, waiting, free, longest }
            }
            Self::TimedOut { len, timeout } => Self::TimedOut { len, timeout },
            Self::InvalidLength { len, max } => Self::InvalidLength { len, max },
            Self::InvalidCount { count, max } => Self::InvalidCount { count, max },
            Self::InvalidSplit { at, len } => Self::InvalidSplit { at, len },
            Self::InvalidRange { len } => Self::InvalidRange { len },
            Self::InvalidSettings { ref problem } => Self::InvalidSettings { problem: problem.clone() },
            Self::LockLimit { needed, limit } => Self::LockLimit { needed, limit },
            Self::NoPages { len, backing, cause } => Self::NoPages { len, backing, cause },
            Self::NoSuchNode { node, ref usable } => Self::NoSuchNode { node, usable: usable.clone() },
            Self::NoSuchDevice { ref device } => Self::NoSuchDevice { device: device.clone() },
            Self::Registration { ref registrar, ref source, .. } => self.exact_copy().unwrap_or_else(|| {
                Self::Registration { registrar: registrar.clone(), source: imitate(source), copier: None }
            }),
            Self::System { action, ref source } => Self::System { action, source: copy_of(source) },
            Self::Forked => Self::Forked,
        }
    }
}

/// Stands in for an error that cannot be copied. It has the message, and a copy of any `io::Error` in it.
fn imitate(error: &RegistrarError) -> RegistrarError {
    #[derive(Debug)]
    struct Imitation(String, io::Error);

    impl Display for Imitation {
        fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
            f.write_str(&self.0)
        }
    }

    impl std::error::Error for Imitation {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.1)
        }
    }

    match io_error_in(&**error) {
        Some(inner) if error.is::<io::Error>() => copy_of(inner).into(),
        Some(inner) => Imitation(error.to_string(), copy_of(inner)).into(),
        None => error.to_string().into(),
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        const ROOM: &str = "drop buffers sooner, or raise the pool's capacity or max_capacity";
        match self {
            Self::Exhausted { len, is_full: false, waiting, .. } => write!(
                f,
                "cannot get {}: the pool has room, but earlier requests wait for more ({waiting} in all); \
                 wait in line with get_timeout or get_async",
                Size(*len)
            ),
            Self::Exhausted { len, free, longest, .. } => write!(
                f,
                "cannot get {}: the pool has {} free, and its longest gap is {} too short; wait with get_timeout, {ROOM}",
                Size(*len),
                Size(*free),
                Size(len.saturating_sub(*longest))
            ),
            Self::TimedOut { len, timeout } => {
                write!(f, "cannot get {}: no room came in {timeout:?}; {ROOM}", Size(*len))
            }
            Self::InvalidCount { count, max } => {
                write!(
                    f,
                    "cannot get {count} such buffers: the pool can hold {max}; ask for fewer, or raise max_capacity"
                )
            }
            Self::InvalidRange { len } => {
                write!(f, "cannot take that part of a buffer: choose a range within 0..{len}")
            }
            Self::InvalidLength { len: 0, .. } => f.write_str("cannot get 0 bytes: a buffer has at least 1"),
            Self::InvalidLength { len, .. } if *len > MAX_BUFFER_LEN => {
                write!(f, "cannot have a buffer of {len} bytes: the most in any pool is 1 GiB; use several")
            }
            Self::InvalidLength { len, max } => write!(
                f,
                "cannot have a buffer of {len} bytes: the most is {max}; use several, or get one from a pool \
                 with a larger capacity, and a larger region_size if it has one"
            ),
            Self::InvalidSplit { at, len } => write!(
                f,
                "cannot split a buffer of {len} bytes at {at}: choose a multiple of 4096 inside it, \
                 or freeze it and take any slice"
            ),
            Self::InvalidSettings { problem } => write!(f, "cannot build the pool: {problem}"),
            Self::LockLimit { needed, limit } => write!(
                f,
                "cannot lock {}: the locked-memory limit is {}, for the whole process; raise it with `ulimit -l` or \
                 LimitMEMLOCK=, or choose lock(false)",
                Size(*needed),
                Size(*limit)
            ),
            Self::NoPages { len, backing, cause } => {
                write!(f, "cannot get {} on {backing}: {cause}", Size(*len))
            }
            Self::NoSuchNode { node, usable } => write!(
                f,
                "cannot place the pool on node {node}: this process can use {usable:?}; choose one of those, or check \
                 cpuset.mems, numactl and whether mbind is allowed"
            ),
            Self::NoSuchDevice { device } => write!(
                f,
                "cannot find the device {}: give a file, a device node, a folder in /sys, a PCI address, \
                 or the name of a disk, network interface or RDMA device",
                device.display()
            ),
            Self::Registration { registrar, source, .. } => {
                write!(f, "cannot register the pool with {registrar}: {source}")
            }
            Self::System { action, source } => {
                write!(f, "cannot {action}: {source}; check memory limits and seccomp")
            }
            Self::Forked => {
                f.write_str("cannot use the pool: a forked child has none of its memory; build a new pool")
            }
        }
    }
}

error_interface!(Error, this =>
    kind: ErrorKind = match this {
        Self::Exhausted { .. } => ErrorKind::Exhausted,
        Self::TimedOut { .. } => ErrorKind::TimedOut,
        Self::InvalidLength { .. }
        | Self::InvalidCount { .. }
        | Self::InvalidSplit { .. }
        | Self::InvalidRange { .. }
        | Self::InvalidSettings { .. } => ErrorKind::InvalidInput,
        Self::LockLimit { .. } => ErrorKind::LockLimit,
        Self::NoPages { .. } => ErrorKind::NoPages,
        Self::NoSuchNode { .. } | Self::NoSuchDevice { .. } => ErrorKind::NotFound,
        Self::Registration { .. } => ErrorKind::Registration,
        Self::System { .. } => ErrorKind::System,
        Self::Forked => ErrorKind::Forked,
    },
    io_kind: match this.kind() {
        ErrorKind::Exhausted | ErrorKind::LockLimit | ErrorKind::NoPages => io::ErrorKind::OutOfMemory,
        ErrorKind::TimedOut => io::ErrorKind::TimedOut,
        ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
        ErrorKind::NotFound => io::ErrorKind::NotFound,
        ErrorKind::Registration | ErrorKind::System | ErrorKind::Forked => {
            io_error_in(this).map_or(io::ErrorKind::Other, io::Error::kind)
        }
    },
    source: match this {
        Self::Registration { source, .. } => Some(&**source),
        Self::System { source, .. } => Some(source),
        _ => None,
    }
);
