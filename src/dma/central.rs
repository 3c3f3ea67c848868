//! What a pool's central lock guards: the free list, the depot and the queue of waiters.
//!
//! A free piece is in a cache, in the depot through which caches trade batches, or on the free
//! list. Only there does it merge with its neighbours, so a request that finds no room first moves
//! every piece there. That also takes the caches out of use, and they stay so while anyone waits:
//! every drop then comes here, and no wake-up can be lost.
#![allow(unsafe_code, reason = "reaches into threads' caches")]

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::sync::Arc;
use std::task::Waker;

use super::cache::{BATCH, Cache, Contents, Stack, Stacks};
use super::pool::Shared;
use super::ranges::{FreeRanges, Position};
use super::region::{Piece, Region};
use super::switch::fence_all_threads;
use super::threads::{NO_NUMBER, claim_number};
use crate::sync::{Ordering::SeqCst, fence};

/// A request for at least 1/8 of a region flushes the caches before it takes from the free list.
const LARGE_FRACTION: usize = 8;

pub(super) struct Waiter {
    pub blocks: usize,
    pub waker: Waker,
}

#[derive(Default)]
pub(super) struct Central {
    pub regions: Vec<Arc<Region>>,
    free: FreeRanges,
    /// Full batches by the length of their pieces, and empty ones to give in exchange.
    depot: BTreeMap<usize, Vec<Vec<Piece>>>,
    empty_batches: Vec<Vec<Piece>>,
    /// The numbers of the caches that may be open or hold pieces.
    caches_in_use: BTreeSet<usize>,
    /// Whether `membarrier` worked when the pool was made.
    kernel_fences: bool,
    /// The next three fields count blocks. `lent` leaves out what caches have not yet reported.
    pub capacity: usize,
    pub lent: isize,
    pub most_lent: isize,
    /// The key is a ticket, so waiters are in order of arrival.
    pub waiters: BTreeMap<u64, Waiter>,
    pub granted: BTreeMap<u64, Piece>,
    pub next_ticket: u64,
    /// Keeps the pool alive from the drop of its last handle until its last buffer is back.
    pub keep_alive: Option<Arc<Shared>>,
    pub registrars: Vec<(u64, String)>,
    pub growth_failure: Option<String>,
}

fn free_all(free: &mut FreeRanges, pieces: impl Iterator<Item = Piece>, blocks: usize) {
    pieces.for_each(|piece| free.give((piece.region().index(), piece.block()), blocks));
}

fn free_stack(free: &mut FreeRanges, stack: &mut Stack) {
    free_all(free, stack.top.drain(..).chain(stack.spare.drain(..)), take(&mut stack.blocks));
}

/// The stack for this length, taken from any other length that has it.
fn claim<'a>(free: &mut FreeRanges, stacks: &'a mut Stacks, blocks: usize) -> &'a mut Stack {
    let stack = stacks.place_of(blocks);
    if stack.blocks != blocks {
        free_stack(free, stack);
        stack.blocks = blocks;
    }
    stack
}

impl Central {
    pub fn new() -> Self {
        Self { kernel_fences: fence_all_threads(), ..Self::default() }
    }

    pub fn add_region(&mut self, region: Arc<Region>) {
        self.free.give((region.index(), 0), region.blocks());
        self.capacity += region.blocks();
        self.regions.push(region);
    }

    pub fn is_all_free(&self) -> bool {
        self.free.blocks() == self.capacity
    }

    /// Adds a cache's counts to the pool's, and resets them.
    fn merge_counts(&mut self, contents: &mut Contents) {
        self.most_lent = self.most_lent.max(self.lent + contents.most_lent);
        self.lent += contents.lent;
        (contents.lent, contents.most_lent) = (0, 0);
    }

    fn count_lent(&mut self, blocks: usize) {
        self.lent += blocks as isize;
        self.most_lent = self.most_lent.max(self.lent);
    }

    /// Closes the caches that are in use, takes over their counts, and passes each to `visit`.
    /// That fails, and they stay closed, if a seccomp filter has come to refuse `membarrier`.
    pub fn visit_caches(
        &mut self,
        caches: &[Cache],
        mut visit: impl FnMut(&mut Self, &mut Contents),
    ) -> bool {
        let (numbers, own) = (Vec::from_iter(self.caches_in_use.iter().copied()), claim_number());
        numbers.iter().for_each(|&number| caches[number].close());
        if !self.kernel_fences {
            fence(SeqCst);
        } else if numbers.iter().any(|&number| number != own) && !fence_all_threads() {
            return false;
        }
        for number in numbers {
            let visit = |contents: &mut Contents| {
                self.merge_counts(contents);
                visit(self, contents);
            };
            // SAFETY: `self` shows that the lock is held. The cache is ours, or closed and fenced.
            unsafe { caches[number].with(visit) };
        }
        true
    }

    /// Moves every cached piece to the free list.
    pub fn flush_caches(&mut self, caches: &[Cache]) {
        let empty = |central: &mut Self, contents: &mut Contents| {
            contents.stacks.0.iter_mut().for_each(|stack| free_stack(&mut central.free, stack));
        };
        if self.visit_caches(caches, empty) {
            self.caches_in_use.clear();
        }
        for (blocks, batches) in take(&mut self.depot) {
            free_all(&mut self.free, batches.into_iter().flatten(), blocks);
        }
        self.empty_batches.clear();
    }

    /// Opens the calling thread's cache, if it has one, and passes its stacks to `access`.
    fn with_own_cache<R>(
        &mut self,
        caches: &[Cache],
        access: impl FnOnce(&mut Self, &mut Stacks) -> R,
    ) -> Option<R> {
        let number = Some(claim_number()).filter(|&number| number != NO_NUMBER)?;
        self.caches_in_use.insert(number);
        caches[number].open(self.kernel_fences);
        let access = |contents: &mut Contents| {
            self.merge_counts(contents);
            access(self, &mut contents.stacks)
        };
        // SAFETY: `self` shows that the lock is held, and the cache is this thread's.
        Some(unsafe { caches[number].with(access) })
    }

    /// Takes a piece unless others are waiting, and refills the caller's cache from the depot.
    pub fn take(&mut self, caches: &[Cache], blocks: usize) -> Option<Piece> {
        if !self.waiters.is_empty() {
            return None;
        }
        let cached = self.with_own_cache(caches, |central, stacks| {
            stacks.of_len(blocks).and_then(Stack::pop).or_else(|| {
                let batch = central.depot.get_mut(&blocks)?.pop()?;
                let stack = claim(&mut central.free, stacks, blocks);
                central.empty_batches.push(replace(&mut stack.top, batch));
                stack.pop()
            })
        });
        let cached = cached.flatten();
        let is_large = self.regions.first().is_some_and(|first| blocks >= first.blocks() / LARGE_FRACTION);
        // Try an offset that is a multiple of the length first, so that cached pieces cannot cause a
        // placement that fragments the region.
        let piece = cached
            .or_else(|| (!is_large).then(|| self.take_free(blocks, FreeRanges::take_aligned))?)
            .or_else(|| {
                self.flush_caches(caches);
                self.take_free(blocks, FreeRanges::take)
            });
        piece.inspect(|_| self.count_lent(blocks))
    }

    fn take_free(
        &mut self,
        blocks: usize,
        take: fn(&mut FreeRanges, usize) -> Option<Position>,
    ) -> Option<Piece> {
        take(&mut self.free, blocks).map(|(region, block)| Piece::new(&self.regions[region], block))
    }

    /// Takes a piece back, into the caller's cache if caches may be used.
    pub fn give(&mut self, caches: &[Cache], piece: Piece, blocks: usize) {
        let push = |central: &mut Self, stacks: &mut Stacks| {
            let stack = claim(&mut central.free, stacks, blocks);
            if stack.push(piece).is_none() {
                let full = replace(&mut stack.top, central.empty_batches.pop().unwrap_or_default());
                if !full.is_empty() {
                    central.depot.entry(blocks).or_default().push(full);
                }
                stack.top.reserve_exact(BATCH);
                stack.top.push(piece);
            }
        };
        let may_cache = self.waiters.is_empty() && self.keep_alive.is_none();
        if !may_cache || self.with_own_cache(caches, push).is_none() {
            free_all(&mut self.free, [piece].into_iter(), blocks);
        }
        self.lent -= blocks as isize;
    }

    /// Grants requests in order, as far as they fit. The wakers must be woken with no lock held.
    #[must_use]
    pub fn serve_waiters(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        while let Some(blocks) = self.waiters.first_key_value().map(|(_, waiter)| waiter.blocks)
            && let Some(piece) = self.take_free(blocks, FreeRanges::take)
            && let Some((ticket, waiter)) = self.waiters.pop_first()
        {
            self.count_lent(blocks);
            self.granted.insert(ticket, piece);
            wakers.push(waiter.waker);
        }
        wakers
    }
}
