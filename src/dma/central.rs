//! What a pool's central lock guards: the free list, the depot and the queue of waiters.
//!
//! A free piece is in a cache, in the depot through which caches trade magazines, or on the free
//! list. Only there does it merge with its neighbours, so a request that finds no room first moves
//! every piece there. That also takes the caches out of use, and they stay so while anyone waits:
//! every drop then comes here, and no wake-up can be lost. They also stay so while the pool packs.
#![allow(unsafe_code, reason = "reaches into threads' caches")]

use std::collections::BTreeMap;
use std::mem::replace;
use std::sync::Arc;
use std::task::Waker;

use super::backoff::GrowthFailure;
use super::bin::{Bin, Magazine, bin_of, magazine_len, prefetch};
use super::cache::{Caches, Contents, Counts};
use super::depot::Depot;
use super::free_list::FreeList;
use super::packing::Packing;
use super::piece::Piece;
use super::switch::fence_all_threads;
use super::threads::{NO_NUMBER, claim_id, is_own, is_unheld};

/// A request for at least 1/8 of the longest buffer flushes the caches before it takes from the free list.
const LARGE_FRACTION: usize = 8;
/// After a refusal, this many drops pass the caches by. While refusals keep coming there is then nothing
/// to flush, and no other thread is interrupted.
const UNCACHED_DROPS: u32 = if cfg!(loom) { 1 } else { 64 };

pub(super) struct Waiter {
    pub blocks: usize,
    pub waker: Waker,
}

/// The state of the helper that grows the pool for its waiters.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Grower {
    #[default]
    Absent,
    /// A request has come since the last attempt began. Each gets an attempt, however many have failed.
    Asked,
    Growing,
}

/// The fields that every trade with the depot writes come first, on the lock's own cache line.
#[derive(Default)]
#[repr(C)]
pub(super) struct Central {
    /// These two count blocks. `lent` leaves out what caches have not yet reported.
    pub lent: isize,
    pub most_lent: isize,
    depot: Depot,
    pub free: FreeList,
    /// The numbers of the caches that may be open or hold pieces, in order.
    caches_in_use: Vec<usize>,
    /// The caches that were closed after a seccomp filter had come to refuse `membarrier`. Their owners may not have
    /// seen that, so each is out of reach until its owner takes this lock or exits.
    unfenced: Vec<usize>,
    uncached_drops_left: u32,
    packing: Packing,
    /// The blocks that were trimmed, but are still mapped because a device would not let go.
    pub leaked: usize,
    /// The key is a ticket, so waiters are in order of arrival.
    pub waiters: BTreeMap<u64, Waiter>,
    pub granted: BTreeMap<u64, Piece>,
    next_ticket: u64,
    /// Keeps the pool alive from the drop of its last handle until its last buffer is back.
    pub keep_alive: Option<Arc<dyn Send + Sync>>,
    pub registrars: Vec<(u64, String)>,
    pub growth_failure: Option<Arc<GrowthFailure>>,
    pub grower: Grower,
}

impl Central {
    pub fn new(packing_reuses: u32) -> Self {
        Self { packing: Packing::new(packing_reuses), ..Self::default() }
    }

    /// Adds a cache's counts to the pool's, and resets them.
    fn merge_counts(&mut self, contents: &mut Contents) {
        let Counts { peak, below_peak, most_below } = contents.counts;
        contents.counts = Counts { most_below: most_below - below_peak, ..Counts::default() };
        self.most_lent = self.most_lent.max(self.lent + peak);
        self.lent += peak - below_peak;
    }

    fn count_lent(&mut self, blocks: usize) {
        self.lent += blocks as isize;
        self.most_lent = self.most_lent.max(self.lent);
    }

    /// Closes the caches that are in use, takes over their counts, and passes each to `visit`.
    pub fn visit_caches(&mut self, caches: &Caches, mut visit: impl FnMut(&mut Self, &mut Contents)) {
        if !caches.close(&self.caches_in_use) {
            self.unfenced.append(&mut self.caches_in_use);
        }
        self.recover_unfenced(|number| is_own(number) || is_unheld(number));
        if !self.unfenced.is_empty() && fence_all_threads() {
            self.recover_unfenced(|_| true);
        }
        for position in 0..self.caches_in_use.len() {
            let number = self.caches_in_use[position];
            let visit = |contents: &mut Contents| {
                self.merge_counts(contents);
                visit(self, contents);
            };
            // SAFETY: `self` shows that the lock is held, and the cache is closed, as its owner must see.
            unsafe { caches.with(number, visit) };
        }
    }

    /// Puts those unfenced caches back into use whose owners are known to see that they are closed.
    fn recover_unfenced(&mut self, sees_closing: impl Fn(usize) -> bool) {
        if !self.unfenced.is_empty() {
            self.caches_in_use.extend(self.unfenced.extract_if(.., |number| sees_closing(*number)));
            self.caches_in_use.sort_unstable();
        }
    }

    /// Moves every cached piece to the free list.
    pub fn flush_caches(&mut self, caches: &Caches) {
        let empty = |central: &mut Self, contents: &mut Contents| {
            contents.bins().iter_mut().for_each(|bin| central.assign(bin, 0));
            contents.counts = Counts::default();
        };
        self.visit_caches(caches, empty);
        self.caches_in_use.clear();
        self.depot.drain().for_each(|(blocks, magazine)| self.free.give(magazine, blocks));
        self.note_if_empty();
    }

    fn note_if_empty(&mut self) {
        if self.free.is_all_free() {
            self.packing.note_empty(self.free.capacity());
        }
    }

    fn is_large(&self, blocks: usize) -> bool {
        blocks >= self.free.longest_buffer() / LARGE_FRACTION
    }

    /// Empties the caches, and packs the requests that come next.
    fn start_packing(&mut self, caches: &Caches) {
        self.flush_caches(caches);
        self.packing.start();
    }

    /// Packs the requests that come next, if this sum of their blocks is large.
    #[cfg(feature = "storage")]
    pub fn expect(&mut self, caches: &Caches, blocks: usize) {
        if self.is_large(blocks) {
            self.start_packing(caches);
        }
    }

    /// Makes a bin hold this length, after freeing its pieces of any other.
    fn assign(&mut self, bin: &mut Bin, blocks: usize) {
        if bin.blocks != blocks {
            let old = replace(&mut bin.blocks, blocks);
            self.free.give(bin.drain(), old);
        }
    }

    /// If caches may be used and the calling thread has one, opens it, takes over its counts, and passes
    /// on the bin that this length would use. Another length may have that bin. `dropped` is the blocks that the
    /// thread is giving back, and zero for a get.
    fn with_own_bin<R>(
        &mut self,
        caches: &Caches,
        blocks: usize,
        dropped: usize,
        access: impl FnOnce(&mut Self, &mut Bin) -> Option<R>,
    ) -> Option<R> {
        let is_bypassed = self.uncached_drops_left > 0 || self.packing.bypasses_caches(self.free.usage());
        let may_cache = self.waiters.is_empty() && self.keep_alive.is_none() && !is_bypassed;
        let id = may_cache.then(claim_id).filter(|id| id.number() != NO_NUMBER)?;
        self.recover_unfenced(is_own);
        if let Err(position) = self.caches_in_use.binary_search(&id.number()) {
            self.caches_in_use.insert(position, id.number());
        }
        let longest_fall = self.packing.longest_fall(self.free.usage());
        let mut is_long_fall = false;
        let access = |contents: &mut Contents| {
            let counts = &mut contents.counts;
            counts.most_below = match dropped {
                // A get ends the thread's fall.
                0 => longest_fall.saturating_add(counts.below_peak),
                _ => counts.most_below.min(longest_fall) - dropped as isize,
            };
            self.merge_counts(contents);
            is_long_fall = contents.counts.most_below < 0;
            if is_long_fall { None } else { access(self, &mut contents.bins()[bin_of(blocks)]) }
        };
        // SAFETY: `self` shows that the lock is held, and the cache is this thread's.
        let result = unsafe {
            caches.open(id);
            caches.with(id.number(), access)
        };
        if is_long_fall {
            self.packing.note_long_fall();
            self.start_packing(caches);
        }
        result
    }

    /// Takes a piece unless others are waiting, and refills the caller's cache from the depot.
    pub fn take(&mut self, caches: &Caches, blocks: usize) -> Option<Piece> {
        if !self.waiters.is_empty() {
            return None;
        }
        let cached = self.with_own_bin(caches, blocks, 0, |central, bin| {
            (bin.blocks == blocks).then(|| bin.pop()).flatten().or_else(|| {
                central.depot.has(blocks).then(|| central.assign(bin, blocks))?;
                central.depot.get(blocks, usize::MAX, &mut bin.loaded)?;
                prefetch(&bin.loaded);
                bin.pop()
            })
        });
        let piece = cached.or_else(|| self.take_from_free_list(caches, blocks));
        match piece {
            Some(_) => self.count_lent(blocks),
            None => self.uncached_drops_left = UNCACHED_DROPS,
        }
        piece
    }

    fn take_from_free_list(&mut self, caches: &Caches, blocks: usize) -> Option<Piece> {
        let is_flushed = self.is_large(blocks) || self.packing.needs_flush(blocks, self.free.usage());
        if is_flushed {
            self.flush_caches(caches);
        }
        self.packing.note_miss(blocks);
        let mut piece = self.free.take(blocks);
        if piece.is_none() && !is_flushed {
            self.flush_caches(caches);
            piece = self.free.take(blocks);
        }
        self.packing.note_taken(self.free.usage());
        piece
    }

    /// Takes a piece back, into the caller's cache if caches may be used.
    pub fn give(&mut self, caches: &Caches, piece: Piece, blocks: usize) {
        let cached = self.with_own_bin(caches, blocks, blocks, |central, bin| {
            central.assign(bin, blocks);
            bin.push(piece).or_else(|| {
                if !bin.loaded.is_empty() {
                    central.depot.put(blocks, &mut bin.loaded);
                }
                bin.loaded.reserve_exact(magazine_len(central.free.capacity(), blocks));
                prefetch(&bin.loaded);
                bin.push(piece)
            })
        });
        if cached.is_none() {
            self.free.give([piece], blocks);
            self.uncached_drops_left = self.uncached_drops_left.saturating_sub(1);
            self.packing.note_drop();
            self.note_if_empty();
            if self.unfenced.iter().copied().any(is_own) {
                self.flush_caches(caches);
            }
        }
        self.lent -= blocks as isize;
    }

    /// Exchanges an empty vector for a magazine of the depot's, if there is one of at most `most` pieces.
    pub fn take_magazine(&mut self, caches: &Caches, blocks: usize, most: usize, pieces: &mut Magazine) {
        self.with_own_bin(caches, blocks, 0, |central, _| {
            central.depot.get(blocks, most, pieces).map(|()| central.count_lent(pieces.len() * blocks))
        });
    }

    /// Exchanges a vector of pieces for an empty one, if caches may be used.
    pub fn give_magazine(&mut self, caches: &Caches, blocks: usize, pieces: &mut Magazine) {
        self.with_own_bin(caches, blocks, pieces.len() * blocks, |central, _| {
            central.lent -= (pieces.len() * blocks) as isize;
            central.depot.put(blocks, pieces);
            Some(())
        });
    }

    /// Returns the waiter's ticket.
    pub fn join_line(&mut self, waiter: Waiter) -> u64 {
        self.next_ticket += 1;
        self.waiters.insert(self.next_ticket, waiter);
        self.next_ticket
    }

    /// Grants requests in order, as far as they fit. The wakers must be woken with no lock held.
    #[must_use]
    pub fn serve_waiters(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        while let Some(blocks) = self.waiters.first_key_value().map(|(_, waiter)| waiter.blocks)
            && let Some(piece) = self.free.take(blocks)
            && let Some((ticket, waiter)) = self.waiters.pop_first()
        {
            self.count_lent(blocks);
            self.packing.note_taken(self.free.usage());
            self.granted.insert(ticket, piece);
            wakers.push(waiter.waker);
        }
        wakers
    }
}
