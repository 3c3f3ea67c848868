//! Large objects that a thread has freed, on their way to the depots of their arenas.
//!
//! Only the owner fills a slot. A sweep empties one with a swap.
#![allow(unsafe_code, reason = "keeps and frees objects that callers give up")]

use crate::heap::arenas::Arenas;
use crate::heap::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use crate::meta::{Flag, U32, U64, Word};
use crate::sync::AtomicUsize;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::tuning::{FREES_TO_RECYCLE, RECYCLE_WITHIN_MS, RECYCLED_BATCH, RECYCLED_BATCH_BYTES};

fn object_in(word: usize) -> Option<Blocks> {
    (word != 0).then(|| Blocks::new(word / BLOCKS_PER_MBLOCK, word % BLOCKS_PER_MBLOCK))
}

fn take(slot: &AtomicUsize) -> Option<Blocks> {
    object_in(slot.load(Relaxed)).and_then(|_| object_in(slot.swap(0, Acquire)))
}

/// Only the owner uses the fields other than the slots and `is_counted`.
pub(in crate::heap) struct Outbox {
    arenas: &'static Arenas,
    /// How many frees there have been since `counting_since_ms`, and whether those before came fast.
    frees: U32,
    counting_since_ms: U64,
    is_fast: Flag,
    /// Whether the heap's gauge includes its capacity.
    is_counted: core::sync::atomic::AtomicBool,
    len: Word,
    bytes: Word,
    slots: [AtomicUsize; RECYCLED_BATCH],
}

impl Outbox {
    pub fn new(arenas: &'static Arenas) -> Self {
        let (frees, counting_since_ms, is_fast, is_counted, len, bytes, slots) = Default::default();
        Self { arenas, frees, counting_since_ms, is_fast, is_counted, len, bytes, slots }
    }

    /// Notes a free of an object that could be recycled, and says whether such frees come fast enough to recycle.
    #[inline]
    pub(super) fn is_worth_using(&self) -> bool {
        self.frees.set(self.frees.get() + 1);
        if self.frees.get() == FREES_TO_RECYCLE {
            let now_ms = self.arenas.shared.kernel.now_ms();
            self.is_fast.set(now_ms <= self.counting_since_ms.get() + RECYCLE_WITHIN_MS);
            self.counting_since_ms.set(now_ms);
            self.frees.set(0);
        }
        self.is_fast.get()
    }

    /// # Safety
    ///
    /// The calling thread owns the outbox and holds the object, which is no sample and whose length is in
    /// `depot::LENGTHS`. Nothing uses it again.
    #[inline]
    pub unsafe fn push(&self, object: Blocks) {
        if !self.is_counted.load(Relaxed) && !self.is_counted.swap(true, Relaxed) {
            self.arenas.shared.change_large_capacity(RECYCLED_BATCH_BYTES as isize);
        }
        let (len, bytes) = (self.len.get(), self.bytes.get() + object.len() * BLOCK);
        // Release: a sweep that takes the object must see the program's writes to it.
        self.slots[len % RECYCLED_BATCH].store(object.start * BLOCKS_PER_MBLOCK + object.len(), Release);
        let is_full = len + 1 == RECYCLED_BATCH || bytes >= RECYCLED_BATCH_BYTES;
        self.len.set(if is_full { 0 } else { len + 1 });
        self.bytes.set(if is_full { 0 } else { bytes });
        if is_full {
            self.pass_on();
        }
    }

    /// Not inlined, so that only this path has the batch on its stack.
    #[inline(never)]
    fn pass_on(&self) {
        let mut batch: [_; RECYCLED_BATCH] = core::array::from_fn(|index| take(&self.slots[index]));
        // SAFETY: each object was given up, and the swap has made it this thread's.
        unsafe { self.arenas.recycle(&mut batch) };
    }

    /// What the heap's gauge was told that it may hold.
    pub(super) fn capacity(&self) -> usize {
        if self.is_counted.load(Relaxed) { RECYCLED_BATCH_BYTES } else { 0 }
    }

    /// Unless the caller owns the outbox, they may be changing.
    pub fn kept(&self) -> impl Iterator<Item = Blocks> {
        self.slots.iter().filter_map(|slot| object_in(slot.load(Relaxed)))
    }

    /// Any thread may call this.
    pub(super) fn empty(&self) {
        if self.is_counted.load(Relaxed) && self.is_counted.swap(false, Relaxed) {
            self.arenas.shared.change_large_capacity(-(RECYCLED_BATCH_BYTES as isize));
        }
        for object in self.slots.iter().filter_map(take) {
            // SAFETY: as in `push`.
            unsafe { self.arenas.give_recycled(object) };
        }
    }
}
