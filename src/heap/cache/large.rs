//! A thread's cache of large objects, for lengths that it asks for again and again.
//!
//! A slot first only remembers a length that was freed, and is *armed* once that has been asked for
//! a few times. So sizes that do not repeat are never kept, and go on merging with their neighbours.
//! A slot is one word, and a sweep empties it with a swap.
#![allow(unsafe_code, reason = "keeps and frees objects that callers give up")]

use core::alloc::Layout;
use core::sync::atomic;

use crate::heap::blocks::{BLOCK, Blocks};
use crate::heap::large::LargeObjects;
use crate::heap::shared::Shared;
use crate::meta::U8;
use crate::sync::AtomicUsize;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::tuning::{LARGE_CACHE_SLOTS, MAX_CACHED_LARGE, REQUESTS_TO_KEEP};

/// A slot's fields, from the lowest: a length in blocks, a count of requests, and a first block or zero.
const REQUEST: usize = 1 << 16;
const START: usize = 1 << 20;
const ARMED: usize = REQUESTS_TO_KEEP * REQUEST;

fn len_in(word: usize) -> usize {
    word % REQUEST
}

fn kept_in(word: usize) -> Option<Blocks> {
    (word >= START).then(|| Blocks::new(word / START, len_in(word)))
}

pub(in crate::heap) struct LargeCache {
    slots: [AtomicUsize; LARGE_CACHE_SLOTS],
    /// The most bytes that were armed since the last sweep. They count as the cache's capacity.
    counted: atomic::AtomicUsize,
    next_victim: U8,
    shared: &'static Shared,
    large: &'static LargeObjects,
}

impl LargeCache {
    pub fn new(shared: &'static Shared, large: &'static LargeObjects) -> Self {
        let slots = core::array::from_fn(|_| AtomicUsize::new(0));
        Self { slots, counted: 0.into(), next_victim: U8::default(), shared, large }
    }

    fn words(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().map(|slot| slot.load(Relaxed))
    }

    #[inline]
    fn find(&self, len: usize) -> Option<(&AtomicUsize, usize)> {
        self.slots.iter().zip(self.words()).find(|&(_, word)| len_in(word) == len)
    }

    /// Whether it would keep an object of this length.
    #[inline]
    pub fn awaits(&self, len: usize) -> bool {
        self.words().any(|word| word == ARMED + len)
    }

    /// What the heap's gauge was told that it may hold.
    pub(super) fn capacity(&self) -> usize {
        self.counted.load(Relaxed)
    }

    /// Unless the caller owns the cache, they may be changing.
    pub fn kept(&self) -> impl Iterator<Item = Blocks> {
        self.words().filter_map(kept_in)
    }

    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub unsafe fn take(&self, layout: Layout) -> Option<Blocks> {
        let (slot, word) = self.find(layout.size().max(1).div_ceil(BLOCK))?;
        if word < ARMED {
            // A sweep may have come between, but this slot has no object to lose.
            slot.store(word + REQUEST, Relaxed);
            if word + REQUEST >= ARMED {
                self.count_capacity();
            }
        }
        let object = kept_in(word).filter(|object| object.addr() & (layout.align() - 1) == 0)?;
        slot.compare_exchange(word, word % START, Relaxed, Relaxed).ok().map(|_| object)
    }

    #[cold]
    fn count_capacity(&self) {
        let armed = BLOCK * self.words().filter(|&word| word >= ARMED).map(len_in).sum::<usize>();
        self.shared
            .change_large_capacity(armed.saturating_sub(self.counted.fetch_max(armed, Relaxed)) as isize);
    }

    /// Says whether it has kept the object.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache and holds the large object. If it is kept, nothing uses it again.
    #[inline]
    pub unsafe fn keep(&self, object: Blocks) -> bool {
        let len = object.len();
        if len > MAX_CACHED_LARGE / BLOCK {
            return false;
        }
        let Some((slot, word)) = self.find(len) else {
            let victim = usize::from(self.next_victim.get()) % LARGE_CACHE_SLOTS;
            self.next_victim.set(victim as u8 + 1);
            self.reset_slot(&self.slots[victim], len);
            return false;
        };
        let holding = object.start * START + word % START;
        // Release: a sweep that takes the object must see the program's writes to it.
        word == ARMED + len && slot.compare_exchange(word, holding, Release, Relaxed).is_ok()
    }

    /// Any thread may call this.
    pub fn empty(&self) {
        self.shared.change_large_capacity(-(self.counted.swap(0, Relaxed) as isize));
        self.slots.iter().filter(|slot| slot.load(Relaxed) != 0).for_each(|slot| self.reset_slot(slot, 0));
    }

    fn reset_slot(&self, slot: &AtomicUsize, len: usize) {
        if let Some(kept) = kept_in(slot.swap(len, Acquire)) {
            // SAFETY: the object was given up, and the swap has made it this thread's.
            unsafe { self.large.free(kept) };
        }
    }
}
