//! What a transfer did, and by which route.

use std::fmt::{self, Display, Formatter};

/// Why bytes went through the page cache. Its `Display` form also names the fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum BufferedCause {
    /// The bytes were a ragged end of the transfer.
    Unaligned,
    /// The file system refuses O_DIRECT for this file, or accepts it and caches anyway.
    Unsupported,
}

impl Display for BufferedCause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unaligned => "the offset or length is not a multiple of the file's alignment",
            Self::Unsupported => {
                "the file system has no direct I/O for this file; use ext4, xfs or a block device"
            }
        })
    }
}

/// How the kernel was asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Engine {
    /// By io_uring, with memory that it has pinned in advance.
    UringFixed,
    /// By io_uring, which pinned the memory for this transfer.
    Uring,
    /// By `preadv` or `pwritev`.
    #[default]
    Syscalls,
}

impl Display for Engine {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::UringFixed => "io_uring with fixed buffers",
            Self::Uring => "io_uring",
            Self::Syscalls => "pread and pwrite",
        })
    }
}

/// The way that a transfer's bytes took, in a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Route {
    /// No byte went through the page cache.
    Direct,
    /// Some bytes went through the page cache.
    Mixed,
    /// Every byte went through the page cache.
    Buffered,
}

impl Display for Route {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Mixed => "mixed",
            Self::Buffered => "buffered",
        })
    }
}

/// The result of a read or a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Transfer {
    /// All that was asked for, unless a read met the end of the file.
    pub bytes: usize,
    /// How many of them went through the page cache.
    pub buffered: usize,
    /// Why bytes went through the page cache, if any did.
    pub cause: Option<BufferedCause>,
    /// How many went direct but had to be copied, because their memory was not aligned.
    pub bounced: usize,
    /// How the kernel was asked, for the bulk of them.
    pub engine: Engine,
}

impl Transfer {
    /// The way that the bytes took, in a word.
    #[must_use]
    pub const fn route(&self) -> Route {
        match self.buffered {
            0 => Route::Direct,
            buffered if buffered < self.bytes => Route::Mixed,
            _ => Route::Buffered,
        }
    }
}

impl std::ops::AddAssign for Transfer {
    /// The engine is that of the larger part.
    fn add_assign(&mut self, other: Self) {
        *self = Self {
            bytes: self.bytes + other.bytes,
            buffered: self.buffered + other.buffered,
            // Prefer any other cause to `Unaligned`, which explains only the ragged ends.
            cause: self
                .cause
                .filter(|&cause| cause != BufferedCause::Unaligned)
                .or(other.cause)
                .or(self.cause),
            bounced: self.bounced + other.bounced,
            engine: if other.bytes > self.bytes { other.engine } else { self.engine },
        };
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
        write!(f, "{} bytes by {}: {} direct", self.bytes, self.engine, self.bytes - self.buffered)?;
        if self.bounced > 0 {
            write!(f, " ({} copied, since the memory is not aligned like the offset)", self.bounced)?;
        }
        self.cause.map_or(Ok(()), |cause| write!(f, ", {} buffered, since {cause}", self.buffered))
    }
}
