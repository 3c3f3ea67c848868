//! A buffer that one owner may read and write.
#![allow(unsafe_code, reason = "turns a piece of a region into a slice")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::error::Error;
use super::piece::{ALIGNMENT, Piece, blocks_in};
use super::region::Region;
use super::shared::Shared;

/// Memory of a pool: a [`DmaBuf`] or a [`FrozenBuf`](super::FrozenBuf).
pub trait Buffer: Deref<Target = [u8]> + Send + Sync + sealed::Sealed + 'static {
    /// The region that the memory lies in.
    fn region(&self) -> &Region;
}

pub(super) mod sealed {
    pub trait Sealed {}
}

/// Bytes of a pool, aligned to 4096. They go back on drop, and may outlive the pool's handles.
///
/// A forked child has none of this memory, and gets SIGSEGV if it touches the bytes.
pub struct DmaBuf {
    piece: Piece,
    /// Uncounted, since a pool keeps itself alive until all of its pieces are back.
    pool: NonNull<Shared>,
    /// A buffer has at most 1 GiB.
    len: u32,
    blocks: u32,
}

// SAFETY: it stands for exclusive use of some bytes, and for a `&Shared`.
unsafe impl Send for DmaBuf {}
// SAFETY: a shared buffer only reads its bytes, and `Shared` is `Sync`.
unsafe impl Sync for DmaBuf {}

impl DmaBuf {
    /// # Safety
    ///
    /// The caller holds the piece, which is of this pool and has just enough blocks for `len` bytes.
    #[inline]
    pub(super) unsafe fn new(pool: &Arc<Shared>, piece: Piece, len: usize) -> Self {
        // SAFETY: an `Arc` is never null.
        let pool = unsafe { NonNull::new_unchecked(Arc::as_ptr(pool).cast_mut()) };
        Self { piece, pool, len: len as u32, blocks: blocks_in(len) as u32 }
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

    /// Sets the length to zero, which leaves the whole capacity for appending, as `bytes::BufMut` does.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Fills the whole capacity with zeroes.
    #[must_use]
    pub fn zeroed(self) -> Self {
        // SAFETY: the capacity is this buffer's alone.
        unsafe { self.piece.as_ptr().write_bytes(0, self.capacity()) };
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
        let piece = Piece::new(self.piece.addr() + at, self.piece.region());
        let (at, kept) = (at as u32, (at / ALIGNMENT) as u32);
        let rest = Self { piece, pool: self.pool, len: self.len - at, blocks: self.blocks - kept };
        (self.len, self.blocks) = (at, kept);
        Ok(rest)
    }

    #[cfg(feature = "storage")]
    pub(crate) fn is_inherited(&self) -> bool {
        self.pool().generation.is_inherited()
    }

    #[inline]
    fn pool(&self) -> &Shared {
        // SAFETY: a pool lives until all of its pieces are back.
        unsafe { self.pool.as_ref() }
    }

    /// Hands the piece to the caller, if it is of this pool and has this many blocks.
    #[inline]
    pub(super) fn into_piece(self, pool: &Shared, blocks: usize) -> Result<Piece, Self> {
        let fits = std::ptr::eq(self.pool.as_ptr(), pool) && self.blocks as usize == blocks;
        if fits { Ok(ManuallyDrop::new(self).piece) } else { Err(self) }
    }
}

impl sealed::Sealed for DmaBuf {}

impl Buffer for DmaBuf {
    #[inline]
    fn region(&self) -> &Region {
        // SAFETY: this is a buffer of that region, and the result borrows it.
        unsafe { self.pool().regions.get(self.piece.region()) }.expect("a lent piece has a region")
    }
}

impl Deref for DmaBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this buffer's alone, and a region's are always initialised. In a forked
        // child the addresses can only fault.
        unsafe { slice::from_raw_parts(self.piece.as_ptr(), self.len as usize) }
    }
}

impl DerefMut for DmaBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.piece.as_ptr(), self.len as usize) }
    }
}

impl fmt::Debug for DmaBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DmaBuf").field("start", &self.piece.as_ptr()).field("len", &self.len).finish()
    }
}

impl Drop for DmaBuf {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer held the piece.
        unsafe { Shared::give(self.pool.as_ptr(), self.piece, self.blocks as usize) };
    }
}

#[cfg(feature = "bytes")]
impl From<DmaBuf> for bytes::Bytes {
    /// Makes no copy. The buffer goes back to its pool when the last clone is dropped.
    fn from(buf: DmaBuf) -> Self {
        Self::from_owner(buf)
    }
}

/// Appends up to the capacity. A buffer comes from its pool at its full length, so [`clear`](DmaBuf::clear) it first.
#[cfg(feature = "bytes")]
// SAFETY: the chunk is the rest of the capacity, and `remaining_mut` is its length.
unsafe impl bytes::BufMut for DmaBuf {
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(count <= self.remaining_mut(), "cannot advance by {count} bytes, past a DmaBuf's capacity");
        self.len += count as u32;
    }

    fn chunk_mut(&mut self) -> &mut bytes::buf::UninitSlice {
        // SAFETY: the capacity is this buffer's alone, and a region's bytes are always initialised.
        let whole = unsafe { slice::from_raw_parts_mut(self.piece.as_ptr(), self.capacity()) };
        (&mut whole[self.len as usize..]).into()
    }
}
