//! The pool's handle, and the paths of a get and of a drop.
//!
//! Locks are taken in this order: `attachments`, then `central`.
#![allow(unsafe_code, reason = "buffers refer to their pool without counting references")]

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::cache::Cache;
use super::central::Central;
use super::fork::Generation;
use super::growth::{Attachments, Plan};
use super::memory::Supplier;
use super::region::Piece;
use super::switch::{Mutex, MutexGuard};
use super::threads::{self, NUMBERS};
use super::{ALIGNMENT, DmaBuf, Error, GetFuture, PoolBuilder, PoolStats};

/// The state of a pool. The fields that every get and drop reads come first, on other cache lines than
/// the reference counts and `central`.
#[repr(C, align(128))]
pub(super) struct Shared {
    pub generation: Generation,
    /// One cache for each thread number.
    pub caches: [Cache; NUMBERS],
    pub supplier: Box<dyn Supplier>,
    pub plan: Plan,
    pub attachments: Mutex<Attachments>,
    pub central: Mutex<Central>,
}

/// All clones of a `DmaPool` share one `Handle`, whose drop shows that the last clone has gone.
struct Handle(Arc<Shared>);

/// A pool of buffers that devices can read and write. Clones share the pool.
///
/// Its memory is unmapped when its last handle, buffer and registration have gone. In a forked
/// child it is inert: requests fail, and drops do nothing.
#[derive(Clone)]
pub struct DmaPool {
    shared: Arc<Shared>,
    max_buffer_len: usize,
    _handle: Arc<Handle>,
}

impl DmaPool {
    /// The default settings: 4 MiB, locked, on the largest pages up to 2 MiB that can be had.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    pub(crate) fn new(supplier: Box<dyn Supplier>, plan: Plan) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            generation: Generation::current(),
            caches: std::array::from_fn(|_| Cache::new()),
            central: Mutex::new(Central::new()),
            attachments: Mutex::new(Attachments::default()),
            supplier,
            plan,
        });
        let max_buffer_len = shared.fill()?;
        Ok(Self { _handle: Arc::new(Handle(Arc::clone(&shared))), shared, max_buffer_len })
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Whether the pool was made before this process was forked.
    #[inline]
    pub(crate) fn is_inert(&self) -> bool {
        self.shared().generation.is_inherited()
    }

    /// The longest buffer that the pool can give: one region.
    #[must_use]
    #[inline]
    pub fn max_buffer_len(&self) -> usize {
        self.max_buffer_len
    }

    /// The most regions that the pool can come to have, for sizing a device's table.
    #[must_use]
    pub fn max_regions(&self) -> usize {
        self.shared().plan.max_regions()
    }

    /// The blocks that a request takes, if it can ever be met.
    pub(super) fn blocks_for(&self, len: usize) -> Result<usize, Error> {
        if len.wrapping_sub(1) >= self.max_buffer_len() {
            Err(Error::InvalidLength { len, max: self.max_buffer_len() })
        } else if self.is_inert() {
            Err(Error::Forked)
        } else {
            Ok(len.div_ceil(ALIGNMENT))
        }
    }

    /// A buffer of `len` bytes, without waiting. The pool grows if it must and may.
    ///
    /// The buffer holds zeroes, or whatever earlier users of this pool left there.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`] if nothing fits now or others are waiting, [`Error::InvalidLength`] if
    /// nothing ever will, or the reason why the pool could not grow.
    #[inline(always)]
    pub fn get(&self, len: usize) -> Result<DmaBuf, Error> {
        let piece = match self.take_cached(len) {
            Some(piece) => piece,
            None => self.take_slowly(len)?,
        };
        // SAFETY: the piece was just taken, for this length.
        Ok(unsafe { DmaBuf::new(piece, len) })
    }

    /// The fast path. It need not validate `len`, because no stack has pieces of an invalid length.
    #[inline(always)]
    pub(super) fn take_cached(&self, len: usize) -> Option<Piece> {
        if self.is_inert() {
            return None;
        }
        // SAFETY: the cache is this thread's, or that of `NO_NUMBER`, which is never opened.
        unsafe { self.shared.own_cache().pop(len.div_ceil(ALIGNMENT)) }
    }

    #[cold]
    #[inline(never)]
    fn take_slowly(&self, len: usize) -> Result<Piece, Error> {
        self.shared.take_or_grow(self.blocks_for(len)?)?.ok_or(Error::Exhausted { len })
    }

    /// Like [`get`](Self::get), and fills the buffer's whole capacity with zeroes.
    ///
    /// # Errors
    ///
    /// As for `get`.
    pub fn get_zeroed(&self, len: usize) -> Result<DmaBuf, Error> {
        self.get(len).map(DmaBuf::zeroed)
    }

    /// Like [`get`](Self::get), and waits for room, in line with [`get_async`](Self::get_async).
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], or at once [`Error::InvalidLength`].
    pub fn get_timeout(&self, len: usize, timeout: Duration) -> Result<DmaBuf, Error> {
        match self.take_cached(len) {
            // SAFETY: the piece was just taken, for this length.
            Some(piece) => Ok(unsafe { DmaBuf::new(piece, len) }),
            None => self.get_async(len).block_for(timeout),
        }
    }

    /// A future that waits for room. It needs no particular runtime, and may be dropped at any time.
    ///
    /// Requests are served in the order in which they began to wait, so small ones cannot starve a
    /// large one. While any waits, `get` fails. If the pool can grow it does, which blocks the poll;
    /// if growing fails, the request waits, and [`stats`](Self::stats) has the reason.
    pub fn get_async(&self, len: usize) -> GetFuture {
        GetFuture::new(self.clone(), len)
    }

    /// The pool's backing, nodes, use and registrations. An inert pool reports that it is empty.
    #[must_use]
    pub fn stats(&self) -> PoolStats {
        if self.is_inert() { PoolStats::default() } else { self.shared().stats() }
    }
}

impl fmt::Debug for DmaPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DmaPool").field(&self.stats()).finish()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let shared = &self.0;
        if shared.generation.is_inherited() {
            // Leak the pool: another thread of the parent may have been changing it during the fork.
            return std::mem::forget(Arc::clone(shared));
        }
        let mut central = shared.central.lock();
        central.flush_caches(&shared.caches);
        central.keep_alive = (!central.is_all_free()).then(|| Arc::clone(shared));
    }
}

impl Shared {
    #[inline]
    fn own_cache(&self) -> &Cache {
        &self.caches[threads::number()]
    }

    /// Takes a buffer's blocks back.
    ///
    /// # Safety
    ///
    /// The caller holds the piece, which has this many blocks, and does not use it again.
    #[inline]
    pub unsafe fn give(piece: Piece, blocks: usize) {
        let region = piece.region();
        // SAFETY: the piece keeps its pool alive, and this is the thread's cache in that pool.
        let cached = || unsafe { Cache::push((*region.pool.as_ptr()).own_cache(), piece, blocks) };
        if !region.generation.is_inherited() && !cached() {
            Self::give_slowly(piece, blocks);
        }
    }

    #[cold]
    #[inline(never)]
    fn give_slowly(piece: Piece, blocks: usize) {
        let shared = piece.region().pool.upgrade().expect("a piece keeps its pool alive");
        let mut central = shared.central.lock();
        central.give(&shared.caches, piece, blocks);
        if central.is_all_free() {
            central.keep_alive = None;
        }
        Self::serve_and_unlock(central);
    }

    /// Serves waiters, and wakes them only after unlocking, because a waker may call into the pool.
    pub fn serve_and_unlock(mut central: MutexGuard<'_, Central>) {
        /// Wakes on drop, so that one waker's panic does not keep the others asleep.
        struct WakeOnDrop(Option<Waker>);
        impl Drop for WakeOnDrop {
            fn drop(&mut self) {
                self.0.take().into_iter().for_each(Waker::wake);
            }
        }
        let _wakers: Vec<_> =
            central.serve_waiters().into_iter().map(|waker| WakeOnDrop(Some(waker))).collect();
        drop(central);
    }
}
