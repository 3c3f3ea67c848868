//! A buffer that one owner may read and write.
#![allow(unsafe_code, reason = "turns a piece of a region into a slice")]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::slice;

use super::pool::Shared;
use super::region::Piece;
use super::{ALIGNMENT, Error, FrozenBuf, Region};

/// Memory of a pool: a [`DmaBuf`] or a [`FrozenBuf`].
pub trait Buffer: Deref<Target = [u8]> + Send + Sync + sealed::Sealed + 'static {
    /// The region that the memory lies in.
    fn region(&self) -> &Region;
}

pub(super) mod sealed {
    pub trait Sealed {}
}

/// Bytes of a pool, aligned to 4096. They go back on drop, and may outlive the pool's handles.
///
/// A forked child has none of this memory, and must not touch the bytes.
pub struct DmaBuf {
    piece: Piece,
    /// A region has at most 1 GiB.
    len: u32,
    blocks: u32,
}

impl DmaBuf {
    /// # Safety
    ///
    /// The caller holds the piece, which has just enough blocks for `len` bytes.
    #[inline]
    pub(super) unsafe fn new(piece: Piece, len: usize) -> Self {
        Self { piece, len: len as u32, blocks: len.div_ceil(ALIGNMENT) as u32 }
    }

    /// The bytes that the buffer takes from its pool: a multiple of 4096.
    #[must_use]
    #[inline]
    pub fn capacity(&self) -> usize {
        self.blocks as usize * ALIGNMENT
    }

    /// Changes the length, within the capacity. No byte changes, and nothing goes back to the pool.
    ///
    /// # Errors
    ///
    /// If `len` is more than the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(Error::InvalidLength { len, max: self.capacity() });
        }
        self.len = len as u32;
        Ok(())
    }

    /// Fills the whole capacity with zeroes.
    #[must_use]
    pub fn zeroed(self) -> Self {
        // SAFETY: the capacity is this buffer's alone.
        unsafe { self.piece.start.write_bytes(0, self.capacity()) };
        self
    }

    /// Keeps the bytes before `at`, and returns the rest. Each part goes back to the pool by itself.
    ///
    /// # Errors
    ///
    /// Unless `at` is a multiple of 4096, above zero and below the length.
    pub fn split_off(&mut self, at: usize) -> Result<Self, Error> {
        if !at.is_multiple_of(ALIGNMENT) || !(1..self.len()).contains(&at) {
            return Err(Error::InvalidSplit { at, len: self.len() });
        }
        let (at, kept) = (at as u32, (at / ALIGNMENT) as u32);
        let piece = Piece::new(self.region(), self.piece.block() + kept as usize);
        let rest = Self { piece, len: self.len - at, blocks: self.blocks - kept };
        (self.len, self.blocks) = (at, kept);
        Ok(rest)
    }

    /// Makes the buffer read-only, so that it can be cloned and sliced without a copy.
    #[must_use]
    pub fn freeze(self) -> FrozenBuf {
        self.into()
    }
}

impl sealed::Sealed for DmaBuf {}

impl Buffer for DmaBuf {
    #[inline]
    fn region(&self) -> &Region {
        self.piece.region()
    }
}

impl Deref for DmaBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's alone, and a region's are always initialised. Forking is
        // unsafe, and its caller must not use the buffer in the child.
        unsafe { slice::from_raw_parts(self.piece.start.as_ptr(), self.len as usize) }
    }
}

impl DerefMut for DmaBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.piece.start.as_ptr(), self.len as usize) }
    }
}

impl AsRef<[u8]> for DmaBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for DmaBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DmaBuf").field("start", &self.piece.start).field("len", &self.len).finish()
    }
}

impl Drop for DmaBuf {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer held the piece.
        unsafe { Shared::give(self.piece, self.blocks as usize) };
    }
}

#[cfg(feature = "bytes")]
impl From<DmaBuf> for bytes::Bytes {
    /// Makes no copy. The buffer goes back to its pool when the last clone is dropped.
    fn from(buf: DmaBuf) -> Self {
        Self::from_owner(buf)
    }
}
