//! An arena's side of the cache of large objects: a bounded stack for each class.
//!
//! It holds only sparse objects, whose lengths are rounded up to their class. The next holder of such an object touches
//! the same few pages, where any other place would add new ones. Threads bring objects from their own `LargeBins`, in
//! batches, so that a producer and a consumer rarely meet at the lock. Each tick of the scavenger empties the stacks.

use super::blocks::BlockRange;
use super::large_class::LargeClass;
use super::shared::Shared;
use super::totals::Cache;
use crate::heap::tuning::LARGE_STACK_DEPTH;
use crate::meta::{MetadataAllocator, Record, Table, Word};
use crate::sync::{Guard, HeldLocks, Mutex, Wait};

const CLASSES: usize = LargeClass::ROUNDED_COUNT;

struct Held {
    /// The part of the caches' limit that the stacks have taken, in bytes. They hold no more than that.
    capacity: usize,
    heights: [u8; CLASSES],
    /// Each object's first block.
    stacks: Table<[usize; LARGE_STACK_DEPTH], CLASSES>,
}

#[repr(C, align(128))]
pub(super) struct LargeStacks {
    /// What the stacks hold. Only the holder of the lock writes this, so it shares the lock's cache line.
    pub bytes: Word,
    contents: Mutex<Held>,
}

pub(super) struct LockedStacks<'a> {
    bytes: &'a Word,
    contents: Guard<'a, Held>,
}

impl LargeStacks {
    #[inline(never)]
    pub fn new(metadata: &MetadataAllocator) -> Option<Record<Self>> {
        let contents = Held { capacity: 0, heights: [0; _], stacks: metadata.table(|| [0; _])? };
        metadata.place(|| Self { bytes: Word::new(0), contents: Mutex::new(contents) })
    }

    #[inline]
    pub fn try_lock(&self, wait: Wait) -> Option<LockedStacks<'_>> {
        Some(LockedStacks { bytes: &self.bytes, contents: self.contents.try_lock(wait)? })
    }

    /// Hands each object to `free`, with the lock dropped. Says whether the stacks are then empty.
    pub fn empty(&self, wait: Wait, shared: &Shared, free: impl Fn(BlockRange)) -> bool {
        // Threads that bring objects as fast as this frees them must not keep it here.
        for _ in 0..=CLASSES * LARGE_STACK_DEPTH {
            let Some(mut locked) = self.try_lock(wait) else { return false };
            let Some(object) = (0..CLASSES).find_map(|index| locked.pop(LargeClass::from_index(index)))
            else {
                let capacity = core::mem::take(&mut locked.contents.capacity);
                shared.shrink_cache(Cache::LargeStacks, capacity);
                return true;
            };
            drop(locked);
            free(object);
        }
        false
    }

    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.contents);
    }
}

impl LockedStacks<'_> {
    /// Says whether it has taken the object, whose length is the rounded one of its class.
    #[inline]
    pub fn push(&mut self, object: BlockRange, shared: &Shared) -> bool {
        let contents = &mut *self.contents;
        let class = LargeClass::of(object.len()).index() % CLASSES;
        let bytes = self.bytes.get() + object.bytes();
        let Some(place) = contents.stacks[class].get_mut(usize::from(contents.heights[class])) else {
            return false;
        };
        if bytes > contents.capacity {
            // Capacity grows in steps, so that a steady load writes no line that all threads share.
            let more = bytes + bytes / 4 - contents.capacity;
            if !shared.try_grow_cache(Cache::LargeStacks, more, true) {
                return false;
            }
            contents.capacity += more;
        }
        *place = object.start;
        contents.heights[class] += 1;
        self.bytes.set(bytes);
        true
    }

    #[inline]
    pub fn pop(&mut self, class: LargeClass) -> Option<BlockRange> {
        let contents = &mut *self.contents;
        let height = contents.heights.get(class.index())?.checked_sub(1)?;
        contents.heights[class.index()] = height;
        self.bytes.set(self.bytes.get() - class.rounded().bytes());
        Some(BlockRange::new(
            contents.stacks[class.index()][usize::from(height) % LARGE_STACK_DEPTH],
            class.rounded(),
        ))
    }
}
