//! Many buffers of one length, which are got and given back together.
#![allow(unsafe_code, reason = "turns pieces into slices and buffers")]

use std::{fmt, slice};

use super::bin::{LIKE_A_MAGAZINE, is_like_a_magazine, prefetch};
use super::buf::DmaBuf;
use super::error::Error;
use super::piece::{ALIGNMENT, Piece, blocks_in};
use super::pool::DmaPool;

/// The most buffers that a batch makes room for before it has them.
const MAX_STEP: usize = 4096;

/// Buffers of one length from one pool. They move to and from the pool in bulk, at a word each, which costs
/// far less than a get and a drop for each. All go back on drop.
///
/// ```
/// # let pool = megablock::dma::DmaPool::builder().capacity(2 << 20).build()?;
/// let mut batch = pool.get_bulk(4096, 32)?;
/// batch.iter_mut().for_each(|bytes| bytes.fill(7));
/// let buf = batch.pop(); // A `DmaBuf`, for a request.
/// batch.clear();
/// batch.refill(32)?;
/// # Ok::<(), megablock::dma::Error>(())
/// ```
pub struct Batch {
    pieces: Vec<Piece>,
    buffer_len: usize,
    pool: DmaPool,
}

impl DmaPool {
    /// `count` buffers of `len` bytes each, or none, without waiting. With a `count` of 0 it makes a
    /// batch to fill later.
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get).
    #[doc(alias = "rte_mempool_get_bulk")]
    pub fn get_bulk(&self, len: usize, count: usize) -> Result<Batch, Error> {
        self.blocks_for(len)?;
        let mut batch = Batch { pieces: Vec::new(), buffer_len: len, pool: self.clone() };
        batch.refill(count).map(|()| batch)
    }
}

impl Batch {
    /// The number of buffers.
    #[must_use]
    #[inline]
    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// Whether there are no buffers.
    #[must_use]
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The bytes of each buffer.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + DoubleEndedIterator {
        let len = self.buffer_len;
        // SAFETY: the batch holds each piece, as a `DmaBuf` does, and is borrowed.
        self.pieces.iter().map(move |piece| unsafe { slice::from_raw_parts(piece.as_ptr(), len) })
    }

    /// The bytes of each buffer, to write.
    #[inline]
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> + DoubleEndedIterator {
        let len = self.buffer_len;
        // SAFETY: the batch holds each piece and is borrowed exclusively, and no two pieces overlap.
        self.pieces.iter().map(move |piece| unsafe { slice::from_raw_parts_mut(piece.as_ptr(), len) })
    }

    /// Takes the last buffer out.
    #[inline]
    pub fn pop(&mut self) -> Option<DmaBuf> {
        // SAFETY: the batch held the piece, for this length.
        self.pieces.pop().map(|piece| unsafe { DmaBuf::new(self.pool.shared(), piece, self.buffer_len) })
    }

    /// Adds a buffer at the end. It gets the length of the others.
    ///
    /// # Errors
    ///
    /// Gives back a buffer of another pool, or of another capacity than the others.
    #[inline]
    pub fn push(&mut self, buf: DmaBuf) -> Result<(), DmaBuf> {
        if self.is_empty() {
            prefetch(&self.pieces);
        }
        buf.into_piece(self.pool.shared(), blocks_in(self.buffer_len)).map(|piece| self.pieces.push(piece))
    }

    /// Gets buffers until there are `count`, or gets none, without waiting.
    ///
    /// # Errors
    ///
    /// As for [`DmaPool::get`], and at once if the pool could never hold that many.
    #[inline]
    pub fn refill(&mut self, count: usize) -> Result<(), Error> {
        let (had, caches) = (self.len(), &self.pool.shared().caches);
        if had < count {
            caches.pop_many(blocks_in(self.buffer_len), &mut self.pieces, count - had..=count - had);
        }
        if self.len() < count { self.refill_slowly(count, had) } else { Ok(()) }
    }

    #[inline(never)]
    fn refill_slowly(&mut self, count: usize, had: usize) -> Result<(), Error> {
        let blocks = blocks_in(self.buffer_len);
        // The pool may have more than was planned, so only a count beyond the plan needs a look at that.
        if count > self.pool.shared().plan.max_capacity / ALIGNMENT / blocks && !self.pool.is_inert() {
            let max = self.pool.stats().max_capacity / ALIGNMENT / blocks;
            if count > max {
                return Err(Error::InvalidCount { count, max });
            }
        }
        if self.is_empty() && LIKE_A_MAGAZINE.contains(&count) && !self.pool.is_inert() {
            let shared = self.pool.shared();
            shared.central.lock().take_magazine(&shared.caches, blocks, count, &mut self.pieces);
            prefetch(&self.pieces);
        }
        while self.len() < count {
            // The count may be absurd, so room is made as the buffers come.
            self.pieces.reserve_exact((count - self.len()).min(MAX_STEP));
            let most = count - self.len();
            if self.pool.shared().caches.pop_many(blocks, &mut self.pieces, 1..=most) == 0 {
                // This also loads the cache with a magazine from the depot.
                match self.pool.take_slowly(self.buffer_len) {
                    Ok(piece) => self.pieces.push(piece),
                    Err(error) => {
                        (had..self.len()).for_each(|_| drop(self.pop()));
                        return Err(error);
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives every buffer back.
    #[doc(alias = "rte_mempool_put_bulk")]
    #[inline]
    pub fn clear(&mut self) {
        self.give_to_cache();
        if !self.is_empty() {
            self.clear_slowly();
        }
    }

    #[inline(always)]
    fn give_to_cache(&mut self) -> usize {
        // SAFETY: the pool lent the pieces, for this length.
        unsafe { self.pool.shared().caches.push_many(blocks_in(self.buffer_len), &mut self.pieces) }
    }

    #[inline(never)]
    fn clear_slowly(&mut self) {
        if is_like_a_magazine(&self.pieces) && !self.pool.is_inert() {
            let shared = self.pool.shared();
            shared.central.lock().give_magazine(&shared.caches, blocks_in(self.buffer_len), &mut self.pieces);
        }
        while !self.is_empty() {
            if self.give_to_cache() == 0 {
                // This also trades a full magazine for an empty one.
                drop(self.pop());
            }
        }
    }
}

/// Takes the buffers out, the last one first.
impl IntoIterator for Batch {
    type Item = DmaBuf;
    type IntoIter = IntoIter;

    fn into_iter(self) -> IntoIter {
        IntoIter(self)
    }
}

/// The iterator that takes a [`Batch`] apart. Dropping it gives the rest back in bulk.
#[derive(Debug)]
pub struct IntoIter(Batch);

impl Iterator for IntoIter {
    type Item = DmaBuf;

    fn next(&mut self) -> Option<DmaBuf> {
        self.0.pop()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.0.len(), Some(self.0.len()))
    }
}

impl ExactSizeIterator for IntoIter {}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("len", &self.len()).field("buffer_len", &self.buffer_len).finish()
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.clear();
    }
}
