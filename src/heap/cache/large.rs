//! A thread's side of the cache of large objects: one slot for each class.
//!
//! A slot keeps an object whose length the thread has asked for twice in a row. So lengths that do not repeat are never
//! kept, and go on merging with their neighbours. It also keeps any *recyclable* object: a sparse one that was rounded
//! up to its class. When such an object finds its slot taken, all of them go on to their arenas' `LargeStacks`.
//!
//! A slot is one word. Only the owner fills it, and a sweep empties it with a swap.
#![allow(unsafe_code, reason = "keeps and frees objects that callers give up")]

use crate::meta::{Record, Table};
use core::sync::atomic::AtomicU64;

use crate::heap::arenas::Arenas;
use crate::heap::blocks::{BlockRange, Blocks};
use crate::heap::large_class::{self, LargeClass};
use crate::heap::totals::Cache;
use crate::sync::AtomicUsize;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// loom's time grows with the number of atomics, so there classes share slots.
const SLOTS: usize = if cfg!(loom) { 2 } else { LargeClass::COUNT };

/// A slot's fields, from the lowest: a length in blocks, two flags, and the object's first block or zero.
const IS_REPEATED: usize = 1 << 12;
const IS_RECYCLABLE: usize = 1 << 13;
const START: usize = 1 << 14;

const _: () = assert!(large_class::CACHED.end.0 <= IS_REPEATED && LargeClass::COUNT <= u64::BITS as usize);

fn len_in(word: usize) -> Blocks {
    Blocks(word % IS_REPEATED)
}

fn object_in(word: usize) -> Option<BlockRange> {
    (word >= START).then(|| BlockRange::new(word / START, len_in(word)))
}

fn indices_in(mut bits: u64) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let index = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(index)
    })
}

fn capacity_of(classes: u64) -> usize {
    indices_in(classes).map(|index| LargeClass::from_index(index).longest().bytes()).sum()
}

pub(in crate::heap) struct LargeBins {
    arenas: Record<Arenas>,
    /// A bit for each class for which the cache has taken a part of the caches' limit.
    granted: AtomicU64,
    slots: Table<AtomicUsize, SLOTS>,
}

impl LargeBins {
    pub fn new(arenas: Record<Arenas>) -> Option<Self> {
        let slots = arenas.shared.mblocks.metadata().table(|| AtomicUsize::new(0))?;
        Some(Self { arenas, granted: AtomicU64::new(0), slots })
    }

    /// What the heap's totals were told that it may hold, in bytes.
    pub(super) fn capacity(&self) -> usize {
        capacity_of(self.granted.load(Relaxed))
    }

    /// Unless the caller owns the cache, they may be changing.
    pub fn kept(&self) -> impl Iterator<Item = BlockRange> {
        self.slots.iter().filter_map(|slot| object_in(slot.load(Relaxed)))
    }

    /// Takes an object of `len` blocks at a multiple of `align` blocks. `len` has a class. Only the owner calls this.
    #[inline]
    pub(super) fn take(&self, len: Blocks, align: Blocks) -> Option<BlockRange> {
        let slot = &self.slots[LargeClass::of(len).index() % SLOTS];
        let word = slot.load(Relaxed);
        let request = len.0 + if len_in(word) == len { IS_REPEATED } else { 0 };
        if word < START {
            // A sweep may have come between, but this slot has no object to lose.
            slot.store(request, Relaxed);
            return None;
        }
        let object = object_in(slot.swap(request, Relaxed))?;
        if object.len() == len && object.start & (align.0 - 1) == 0 {
            return Some(object);
        }
        // SAFETY: the object was given up, and the swap has taken it out of the cache.
        unsafe { self.arenas.give_blocks(object) };
        None
    }

    /// Says whether it has kept the object.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache and holds the object, whose length has a class. If it is kept, nothing uses it
    /// again.
    #[inline]
    pub(super) unsafe fn keep(&self, object: BlockRange, is_recyclable: bool) -> bool {
        let class = LargeClass::of(object.len());
        let slot = &self.slots[class.index() % SLOTS];
        let is_wanted = is_recyclable || slot.load(Relaxed) == object.len().0 + IS_REPEATED;
        if !(is_wanted && self.has_room_for(class, is_recyclable)) {
            return false;
        }
        if slot.load(Relaxed) >= START {
            self.pass_on_recyclable();
            self.empty_slot(slot);
        }
        let flag = if is_recyclable { IS_RECYCLABLE } else { 0 };
        // Release: a sweep that takes the object must see the program's writes to it.
        #[cfg(not(loom))]
        slot.store(object.start * START + flag + object.len().0, Release);
        // loom does not order a store after a sweep's earlier swap of the empty slot, and would lose the object.
        #[cfg(loom)]
        slot.swap(object.start * START + flag + object.len().0, Release);
        true
    }

    #[inline]
    fn has_room_for(&self, class: LargeClass, is_sparse: bool) -> bool {
        let bit = 1 << class.index();
        if self.granted.load(Relaxed) & bit != 0 {
            return true;
        }
        let is_granted = self.arenas.shared.try_grow_cache(Cache::LargeBins, capacity_of(bit), is_sparse);
        if is_granted {
            self.granted.fetch_or(bit, Relaxed);
        }
        is_granted
    }

    #[inline(never)]
    fn pass_on_recyclable(&self) {
        let slots = indices_in(self.granted.load(Relaxed)).map(|index| &self.slots[index % SLOTS]);
        let recyclable = slots.filter(|slot| slot.load(Relaxed) & IS_RECYCLABLE != 0);
        // SAFETY: each object was given up as recyclable, and the swap has taken it out of the cache.
        unsafe { self.arenas.recycle(&mut recyclable.filter_map(|slot| object_in(slot.swap(0, Relaxed)))) };
    }

    /// Any thread may call this.
    pub(super) fn empty(&self) {
        self.arenas.shared.shrink_cache(Cache::LargeBins, capacity_of(self.granted.swap(0, Relaxed)));
        for slot in self.slots.iter() {
            self.empty_slot(slot);
        }
    }

    fn empty_slot(&self, slot: &AtomicUsize) {
        if slot.load(Relaxed) >= START
            && let Some(object) = object_in(slot.swap(0, Acquire))
        {
            // SAFETY: the object was given up, and the swap has made it this thread's.
            unsafe { self.arenas.give_blocks(object) };
        }
    }
}
