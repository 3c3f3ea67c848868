//! What can go wrong with a GPU.

use std::io;

use crate::{dma, storage};

/// The kinds of [`Error`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No runtime could be loaded, or it has no such GPU.
    NoGpu,
    /// The GPU's memory, or the host memory to stage through, could not be had.
    OutOfMemory,
    /// The policy is direct only, and this transfer has no direct route.
    NoDirectRoute,
    /// An argument is beyond a limit, or belongs to another GPU or pool.
    InvalidInput,
    /// The file or the disk failed.
    Storage(storage::ErrorKind),
    /// The runtime or the vendor's library failed.
    Driver,
    /// The runtime was loaded before this process was forked.
    Forked,
}

impl ErrorKind {
    fn io_kind(self) -> io::ErrorKind {
        match self {
            Self::NoGpu => io::ErrorKind::NotFound,
            Self::OutOfMemory => io::ErrorKind::OutOfMemory,
            Self::NoDirectRoute => io::ErrorKind::Unsupported,
            Self::InvalidInput => io::ErrorKind::InvalidInput,
            Self::Storage(_) | Self::Driver | Self::Forked => io::ErrorKind::Other,
        }
    }
}

crate::failure::error_type! {
    /// An error of a GPU or of a transfer.
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        Self::wrapping(ErrorKind::Storage(error.kind()), error)
    }
}

impl From<dma::Error> for Error {
    fn from(error: dma::Error) -> Self {
        let kind = match error.kind() {
            dma::ErrorKind::Forked => ErrorKind::Forked,
            dma::ErrorKind::Registration => error.registrars_error().map_or(ErrorKind::Driver, Self::kind),
            dma::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            _ => ErrorKind::OutOfMemory,
        };
        Self::wrapping(kind, error)
    }
}
