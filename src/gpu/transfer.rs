//! What a transfer did, and by which route.

use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use super::error::Error;
use crate::sync::blocking::Mutex;

/// Why bytes were staged. Its `Display` form also names the fix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum StagedCause {
    /// The file's options ask for it.
    Policy,
    /// This variable of the vendor's asks for it.
    #[non_exhaustive]
    Variable { name: String },
    /// The file system or a block layer has no direct route, or could not be verified.
    #[non_exhaustive]
    Storage { reason: String },
    /// The kernel or the GPU lacks what the direct route needs.
    #[non_exhaustive]
    Kernel { reason: String },
    /// The vendor's library is missing or too old.
    #[non_exhaustive]
    Library { reason: String },
    /// The checks passed, but the library or the kernel refused. It is not asked again for this file.
    #[non_exhaustive]
    Refused { reason: String },
    /// The bytes were a ragged end, or the GPU address is not aligned like the file offset.
    Unaligned,
    /// In a scatter read on AMD, the bytes lay in the file's last block, which is not whole.
    EndOfFile,
}

impl Display for StagedCause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Policy => f.write_str("the staged route was asked for"),
            Self::Variable { name } => write!(f, "{name} is on"),
            Self::Storage { reason }
            | Self::Kernel { reason }
            | Self::Library { reason }
            | Self::Refused { reason } => f.write_str(reason),
            Self::EndOfFile => f.write_str("AMD's direct route cannot read the file's last, partial block"),
            Self::Unaligned => f.write_str(
                "the offset, length or GPU address is unaligned; use multiples of 4096, or read_scatter",
            ),
        }
    }
}

/// The result of a read or a write. `direct`, `unconfirmed` and `staged` add up to `bytes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Transfer {
    /// All that was asked for, unless a read met the end of the file.
    pub bytes: usize,
    /// Moved by the vendor's library with its own fallback turned off.
    pub direct: usize,
    /// Moved by the vendor's library, which may have fallen back without saying so.
    pub unconfirmed: usize,
    /// Moved through pinned host memory.
    pub staged: usize,
    /// How many of the staged bytes also went through the page cache.
    pub buffered: usize,
    /// Why bytes were staged, if any were.
    pub cause: Option<StagedCause>,
    /// How many of the bytes, on any route, a scatter read also copied within the GPU.
    pub bounced: usize,
}

impl Transfer {
    pub(super) fn add_library_bytes(&mut self, bytes: usize, is_confirmed: bool) {
        *(if is_confirmed { &mut self.direct } else { &mut self.unconfirmed }) += bytes;
        self.bytes += bytes;
    }
}

impl std::ops::AddAssign for Transfer {
    fn add_assign(&mut self, other: Self) {
        self.add_library_bytes(other.direct, true);
        self.add_library_bytes(other.unconfirmed, false);
        (self.bytes, self.staged, self.buffered) =
            (self.bytes + other.staged, self.staged + other.staged, self.buffered + other.buffered);
        self.bounced += other.bounced;
        // Prefer any other cause to `Unaligned`, which explains only the ragged ends.
        if other.cause.is_some()
            && matches!(self.cause, None | Some(StagedCause::Unaligned | StagedCause::EndOfFile))
        {
            self.cause = other.cause;
        }
    }
}

impl std::iter::Sum for Transfer {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}

impl Display for Transfer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes: {} direct", self.bytes, self.direct)?;
        if self.unconfirmed > 0 {
            write!(f, ", {} by the vendor's library, unconfirmed", self.unconfirmed)?;
        }
        if self.staged > 0 {
            write!(f, ", {} staged", self.staged)?;
        }
        if self.buffered > 0 {
            write!(f, " ({} through the page cache)", self.buffered)?;
        }
        self.cause.iter().try_for_each(|cause| write!(f, ", since {cause}"))?;
        if self.bounced > 0 {
            write!(f, "; {} also copied within the GPU", self.bounced)?;
        }
        Ok(())
    }
}

/// The result of one request, to which each of its parts adds. The first error is kept.
#[derive(Clone)]
pub(super) struct Outcome(Arc<Mutex<Result<Transfer, Error>>>);

impl Outcome {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Ok(Transfer::default()))))
    }

    pub fn add(&self, part: Result<Transfer, Error>) {
        let outcome = &mut *self.0.lock();
        match (outcome.as_mut(), part) {
            (Ok(transfer), Ok(part)) => *transfer += part,
            (Ok(_), Err(error)) => *outcome = Err(error),
            (Err(_), _) => {}
        }
    }

    pub fn has_failed(&self) -> bool {
        self.0.lock().is_err()
    }

    pub fn get(&self) -> Result<Transfer, Error> {
        self.0.lock().clone()
    }
}
