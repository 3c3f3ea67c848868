//! The one implementation behind every error type of the crate, and a stop to panics.
#![allow(dead_code, unused_imports, unused_macros, reason = "each feature uses a part")]

mod macros;

use std::error::Error;
use std::fmt::Display;
use std::io;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

pub(crate) use macros::{error_interface, error_type};

/// Runs `work`, and gives `None` if it panics. A panic must not unwind into a vendor's library, which would
/// abort, nor past memory that a device may still use.
pub(crate) fn catch_panic<R>(work: impl FnOnce() -> R) -> Option<R> {
    // The payload's own drop could panic too.
    catch_unwind(AssertUnwindSafe(work)).map_err(std::mem::forget).ok()
}

/// An error that may be the source of another, and hands its `io::ErrorKind` on to that.
pub(crate) trait Cause: Error + Send + Sync + 'static {
    fn io_kind(&self) -> io::ErrorKind;
}

impl Cause for io::Error {
    fn io_kind(&self) -> io::ErrorKind {
        self.kind()
    }
}

/// The first `io::Error` among an error and its sources.
pub(crate) fn io_error_in<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a io::Error> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(|error| error.downcast_ref())
}

/// An `io::Error` with the same kind, number and message.
pub(crate) fn copy_of(error: &io::Error) -> io::Error {
    let described = || io::Error::new(error.kind(), error.to_string());
    error.raw_os_error().map_or_else(described, io::Error::from_raw_os_error)
}

/// What an opaque error holds.
#[derive(Clone)]
pub(crate) struct Report<Kind> {
    pub kind: Kind,
    pub io_kind: io::ErrorKind,
    pub message: String,
    pub source: Option<Arc<dyn Error + Send + Sync>>,
    /// The bytes that a file's transfer had moved.
    pub transferred: usize,
}

// Nothing changes a source, so a panic cannot leave one half changed.
impl<Kind> UnwindSafe for Report<Kind> {}
impl<Kind> RefUnwindSafe for Report<Kind> {}

impl<Kind> Report<Kind> {
    pub fn new(kind: Kind, io_kind: io::ErrorKind, message: impl Display) -> Self {
        Self { kind, io_kind, message: message.to_string(), source: None, transferred: 0 }
    }
}
