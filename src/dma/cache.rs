//! The fast path: one thread's stacks of free buffers, which the pool can still take away.
//!
//! A locked instruction would wait for all of the program's earlier stores, so the owner uses none.
//! It sets `is_busy`, and works only if the cache is still open. Another thread closes the cache,
//! makes every thread execute a fence, and waits until `is_busy` is clear. Either the owner sees
//! the closing, or the other thread sees that it is busy. All but the fast path holds the pool's
//! central lock.
#![allow(unsafe_code, reason = "hands out the contents to one thread at a time")]

use super::region::Piece;
use super::switch::back_off;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU32, UnsafeCell, fence, light_fence};

/// How many buffers move between a cache and the pool at once. A stack holds two such batches.
pub(super) const BATCH: usize = if cfg!(loom) { 2 } else { 128 };
/// A length's stack is its block count modulo this. With 37, no two powers of two share a stack.
const STACKS: usize = 37;

const CLOSED: u32 = 0;
const OPEN: u32 = 1;
/// The cache is open, and its owner executes a fence on each use because `membarrier` is unavailable.
const OPEN_WITH_FENCE: u32 = 2;

/// Free pieces of one length. Batches change hands whole, so nothing is copied under a lock.
#[derive(Default)]
pub(super) struct Stack {
    /// The length of each piece. It is zero while the stack is unused, so that no length matches.
    pub blocks: usize,
    pub top: Vec<Piece>,
    /// A second batch, either full or empty. It keeps a thread whose count hovers around one batch from
    /// going to the pool each time.
    pub spare: Vec<Piece>,
}

impl Stack {
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Piece> {
        if self.top.is_empty() {
            std::mem::swap(&mut self.top, &mut self.spare);
        }
        self.top.pop()
    }

    /// Pushes a piece without allocating. It returns `None` if both batches are full.
    #[inline]
    pub fn push(&mut self, piece: Piece) -> Option<()> {
        if self.top.len() == self.top.capacity() {
            std::mem::swap(&mut self.top, &mut self.spare);
        }
        (self.top.len() < self.top.capacity()).then(|| self.top.push(piece))
    }
}

#[derive(Default)]
pub(super) struct Stacks(pub Vec<Stack>);

impl Stacks {
    /// The stack of this length, if it has one.
    #[inline]
    pub fn of_len(&mut self, blocks: usize) -> Option<&mut Stack> {
        self.0.get_mut(blocks % STACKS).filter(|stack| stack.blocks == blocks)
    }

    /// The stack that this length would use, which another length may have.
    pub fn place_of(&mut self, blocks: usize) -> &mut Stack {
        self.0.resize_with(STACKS, Stack::default);
        &mut self.0[blocks % STACKS]
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub stacks: Stacks,
    /// `lent` is the net number of blocks lent since the last `merge_counts`, and `most_lent` is its
    /// peak.
    pub lent: isize,
    pub most_lent: isize,
}

#[repr(align(128))]
pub(super) struct Cache {
    is_busy: AtomicU32,
    state: AtomicU32,
    contents: UnsafeCell<Contents>,
}

// SAFETY: the protocol gives the contents to one thread at a time.
unsafe impl Sync for Cache {}

impl Cache {
    pub fn new() -> Self {
        Self {
            is_busy: AtomicU32::new(0),
            state: AtomicU32::new(CLOSED),
            contents: UnsafeCell::new(Contents::default()),
        }
    }

    /// Takes a pointer, since the pool may be freed as soon as the cache is no longer busy.
    ///
    /// # Safety
    ///
    /// The cache is alive until then. The calling thread owns it, or it is never opened.
    #[inline(always)]
    unsafe fn if_open<R>(cache: *const Self, access: impl FnOnce(&mut Contents) -> Option<R>) -> Option<R> {
        // SAFETY: the caller's promise, and while the cache is open and busy no other thread looks.
        unsafe {
            (*cache).is_busy.store(1, Release);
            light_fence();
            let is_open = match (*cache).state.load(Relaxed) {
                OPEN => true,
                CLOSED => false,
                _ => {
                    fence(SeqCst);
                    (*cache).state.load(Relaxed) != CLOSED
                }
            };
            let result =
                if is_open { (*cache).contents.with_mut(|contents| access(&mut *contents)) } else { None };
            (*cache).is_busy.store(0, Release);
            result
        }
    }

    /// # Safety
    ///
    /// The calling thread owns the cache, or it is never opened.
    #[inline(always)]
    pub unsafe fn pop(&self, blocks: usize) -> Option<Piece> {
        let pop = |contents: &mut Contents| {
            let piece = contents.stacks.of_len(blocks)?.pop()?;
            contents.lent += blocks as isize;
            contents.most_lent = contents.most_lent.max(contents.lent);
            Some(piece)
        };
        // SAFETY: the caller's promise.
        unsafe { Self::if_open(self, pop) }
    }

    /// # Safety
    ///
    /// As for `pop`. The cache is of the pool that lent the piece, which the caller gives up.
    #[inline(always)]
    pub unsafe fn push(cache: *const Self, piece: Piece, blocks: usize) -> bool {
        let push = |contents: &mut Contents| {
            contents.stacks.of_len(blocks)?.push(piece)?;
            contents.lent -= blocks as isize;
            Some(())
        };
        // SAFETY: the pool lives until it has taken the piece out again, and it waits for that.
        unsafe { Self::if_open(cache, push) }.is_some()
    }

    /// Only the owner opens a cache.
    pub fn open(&self, kernel_fences: bool) {
        self.state.store(if kernel_fences { OPEN } else { OPEN_WITH_FENCE }, Relaxed);
    }

    pub fn close(&self) {
        self.state.store(CLOSED, Relaxed);
    }

    /// # Safety
    ///
    /// The caller holds the central lock. It owns the cache, or has closed it and then fenced.
    pub unsafe fn with<R>(&self, access: impl FnOnce(&mut Contents) -> R) -> R {
        (0..).take_while(|_| self.is_busy.load(Acquire) != 0).for_each(back_off);
        // SAFETY: the owner is out of the fast path, and cannot enter it.
        self.contents.with_mut(|contents| access(unsafe { &mut *contents }))
    }
}
