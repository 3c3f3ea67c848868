//! The fast path: one thread's free buffers, which the pool can still take away.
//!
//! A locked instruction would wait for all of the program's earlier stores, so the owner uses none.
//! It sets `is_busy`, and works only if the cache is still open. Another thread closes the cache,
//! makes every thread execute a fence, and waits until `is_busy` is clear. Either the owner sees
//! the closing, or the other thread sees that it is busy. All but the fast path holds the pool's
//! central lock.
#![allow(unsafe_code, reason = "hands out the contents to one thread at a time")]

use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;

use super::bin::{BINS, Bin, bin_of};
use super::piece::Piece;
use super::switch::{back_off, fence_all_threads};
use super::threads::{self, NUMBERS, ThreadId};
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU32, AtomicUsize, UnsafeCell, fence, light_fence};

const CLOSED: usize = usize::MAX;
/// Marks a cache whose owner executes a fence on each use, because `membarrier` is unavailable.
const NEEDS_FENCE: usize = 1 << (usize::BITS - 1);

/// The blocks that a cache has lent since the pool last asked.
pub(super) struct Counts {
    pub peak: isize,
    /// How far the count is below its peak. So a get or a drop changes one number only.
    pub below_peak: isize,
    /// A drop that would take `below_peak` beyond this goes to the pool, which then starts to pack.
    pub most_below: isize,
}

impl Default for Counts {
    fn default() -> Self {
        Self { peak: 0, below_peak: 0, most_below: isize::MAX }
    }
}

impl Counts {
    #[inline(always)]
    fn lend(&mut self, blocks: usize) {
        let blocks = blocks as isize;
        match self.below_peak {
            below if below >= blocks => self.below_peak -= blocks,
            0 => self.peak += blocks,
            _ => self.peak += blocks - std::mem::take(&mut self.below_peak),
        }
    }

    #[inline(always)]
    fn may_take_back(&self, blocks: usize) -> bool {
        self.below_peak + blocks as isize <= self.most_below
    }

    #[inline(always)]
    fn take_back(&mut self, blocks: usize) {
        self.below_peak += blocks as isize;
    }
}

#[derive(Default)]
pub(super) struct Contents {
    /// Present from when the cache is first opened.
    bins: Option<Box<[Bin; BINS]>>,
    pub counts: Counts,
}

impl Contents {
    pub fn bins(&mut self) -> &mut [Bin; BINS] {
        self.bins.get_or_insert_default()
    }
}

#[repr(C, align(128))]
struct Cache {
    /// The id of the thread that the cache is open for, or `CLOSED`.
    state: AtomicUsize,
    is_busy: AtomicU32,
    contents: UnsafeCell<Contents>,
}

// SAFETY: the protocol gives the contents to one thread at a time.
unsafe impl Sync for Cache {}

/// A pool's cache for each thread number. That of `NO_NUMBER` is never opened.
#[repr(C)]
pub(super) struct Caches {
    all: [Cache; NUMBERS],
    /// Whether `membarrier` has worked so far. Only the holder of the central lock uses this.
    has_membarrier: AtomicBool,
}

impl Caches {
    pub fn new() -> Self {
        let closed = |_| Cache {
            state: AtomicUsize::new(CLOSED),
            is_busy: AtomicU32::new(0),
            contents: UnsafeCell::new(Contents::default()),
        };
        Self { all: std::array::from_fn(closed), has_membarrier: fence_all_threads().into() }
    }

    /// Passes on the calling thread's bin of this length, if it has one and its cache is open. With
    /// `IS_QUICK`, which keeps inlined code short, a cache that needs a fence counts as closed.
    ///
    /// # Safety
    ///
    /// The caches are alive until this one is no longer busy. The pool may then be freed at once, which
    /// is why this takes a pointer.
    #[inline(always)]
    unsafe fn with_bin<const IS_QUICK: bool, R>(
        this: *const Self,
        blocks: usize,
        access: impl FnOnce(&mut Bin, &mut Counts) -> Option<R>,
    ) -> Option<R> {
        let id = threads::id();
        // SAFETY: the caller keeps the caches alive while this one is busy. While the cache is open and busy no
        // other thread looks, and an open cache has its bins.
        unsafe {
            let cache = &raw const (*this).all[id.number()];
            (*cache).is_busy.store(1, Release);
            light_fence();
            let state = (*cache).state.load(Relaxed);
            let is_open = state == id.0
                || !IS_QUICK && state == id.0 | NEEDS_FENCE && {
                    fence(SeqCst);
                    (*cache).state.load(Relaxed) == state
                };
            let access = |contents: *mut Contents| {
                let Contents { bins, counts } = &mut *contents;
                let bin = &mut bins.as_mut().unwrap_unchecked()[bin_of(blocks)];
                if bin.blocks == blocks { access(bin, counts) } else { None }
            };
            let result = if is_open { (*cache).contents.with_mut(access) } else { None };
            (*cache).is_busy.store(0, Release);
            result
        }
    }

    /// With `IS_QUICK`, this tries only what is worth inlining. No bin has pieces of an invalid length.
    #[inline(always)]
    pub fn pop<const IS_QUICK: bool>(&self, blocks: usize) -> Option<Piece> {
        let pop = |bin: &mut Bin, counts: &mut Counts| {
            if IS_QUICK { bin.pop_loaded() } else { bin.pop() }.inspect(|_| counts.lend(blocks))
        };
        // SAFETY: the caches are borrowed.
        unsafe { Self::with_bin::<IS_QUICK, _>(self, blocks, pop) }
    }

    /// # Safety
    ///
    /// These are the caches of the pool that lent the piece, which the caller gives up on success.
    #[inline(always)]
    pub unsafe fn push<const IS_QUICK: bool>(this: *const Self, piece: Piece, blocks: usize) -> bool {
        let push = |bin: &mut Bin, counts: &mut Counts| {
            if !counts.may_take_back(blocks) {
                return None;
            }
            if IS_QUICK { bin.push_loaded(piece) } else { bin.push(piece) }.map(|()| counts.take_back(blocks))
        };
        // SAFETY: the pool lives until it has taken the piece out again, and it waits for that.
        unsafe { Self::with_bin::<IS_QUICK, _>(this, blocks, push) }.is_some()
    }

    /// As for [`Bin::pop_many`].
    #[inline(always)]
    pub fn pop_many(&self, blocks: usize, out: &mut Vec<Piece>, wanted: RangeInclusive<usize>) -> usize {
        let pop = |bin: &mut Bin, counts: &mut Counts| {
            Some(bin.pop_many(out, wanted)).inspect(|count| counts.lend(count * blocks))
        };
        // SAFETY: the caches are borrowed.
        unsafe { Self::with_bin::<false, _>(self, blocks, pop) }.unwrap_or(0)
    }

    /// Takes some of the pieces, and returns how many.
    ///
    /// # Safety
    ///
    /// The pool lent them, each with this many blocks.
    #[inline(always)]
    pub unsafe fn push_many(&self, blocks: usize, pieces: &mut Vec<Piece>) -> usize {
        let push = |bin: &mut Bin, counts: &mut Counts| {
            if !counts.may_take_back(pieces.len() * blocks) {
                return None;
            }
            Some(bin.push_many(pieces)).inspect(|count| counts.take_back(count * blocks))
        };
        // SAFETY: the caches are borrowed.
        unsafe { Self::with_bin::<false, _>(self, blocks, push) }.unwrap_or(0)
    }

    /// # Safety
    ///
    /// The caller holds the central lock. The id is its own, and has a number.
    pub unsafe fn open(&self, id: ThreadId) {
        // SAFETY: the caller holds the central lock, and owns the cache of this id.
        unsafe { self.with(id.number(), |contents| _ = contents.bins()) };
        let state = if self.has_membarrier.load(Relaxed) { id.0 } else { id.0 | NEEDS_FENCE };
        self.all[id.number()].state.store(state, Relaxed);
    }

    /// Closes these caches and fences. That fails if a seccomp filter has come to refuse `membarrier`,
    /// and caches that are opened from then on do without it. `numbers` has every cache that is open.
    #[must_use]
    pub fn close(&self, numbers: &[usize]) -> bool {
        numbers.iter().for_each(|&number| self.all[number].state.store(CLOSED, Relaxed));
        if !self.has_membarrier.load(Relaxed) {
            fence(SeqCst);
            return true;
        }
        let has_fenced = numbers.iter().copied().all(threads::is_own) || fence_all_threads();
        if !has_fenced {
            self.has_membarrier.store(false, Relaxed);
        }
        has_fenced
    }

    /// # Safety
    ///
    /// The caller holds the central lock. It owns the cache, or the owner must see that the cache is closed.
    pub unsafe fn with<R>(&self, number: usize, access: impl FnOnce(&mut Contents) -> R) -> R {
        let cache = &self.all[number];
        (0..).take_while(|_| cache.is_busy.load(Acquire) != 0).for_each(back_off);
        // SAFETY: the owner is out of the fast path, and cannot enter it.
        cache.contents.with_mut(|contents| access(unsafe { &mut *contents }))
    }
}
