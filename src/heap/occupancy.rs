//! Walks the heap to say which sizes its memory serves, and how full its hugepages are.
//!
//! It holds locks for one hugepage at a time. Other threads go on meanwhile, so parts may not add up.

use super::arenas::Arenas;
use super::blocks::{BLOCKS_PER_MBLOCK, Blocks};
use super::cache::CacheRegistry;
use super::class::{Class, MAX_SMALL};
use super::scavenger::Scavenger;
use crate::mblock::{Run, State};
use crate::meta::{ADDRESS_BITS, MBLOCK, MBLOCK_SHIFT};
use crate::sync::Wait;
use crate::sys::Backing;

const DOUBLINGS: usize = (ADDRESS_BITS - MAX_SMALL.ilog2()) as usize;

/// The objects of one class, or the large objects of one doubling of sizes.
#[derive(Clone, Copy, Default)]
pub(crate) struct SizeTally {
    /// Lent, or in a thread's bin. `cached` are the latter.
    pub objects: usize,
    pub bytes: usize,
    pub cached: usize,
    /// The bytes of the free objects in spans.
    pub free: usize,
}

pub(crate) struct Occupancy {
    sizes: [SizeTally; Class::COUNT + DOUBLINGS],
    /// For each backing, and for whole and split hugepages: how many have so many tenths in use.
    pub hugepages: [[[usize; 10]; 2]; Backing::COUNT],
}

impl Default for Occupancy {
    fn default() -> Self {
        Self { sizes: [SizeTally::default(); _], hugepages: Default::default() }
    }
}

impl Occupancy {
    /// Fills in a new value, which is too large for a small stack.
    pub(super) fn measure(&mut self, arenas: &Arenas, caches: &CacheRegistry, scavenger: &Scavenger) {
        let mut from = 0;
        while let Some(run) = scavenger.while_paused(|| self.visit_next_hugepage(arenas, from)) {
            from = run.end();
        }
        for cache in caches.iter() {
            cache.for_each_object(|object| {
                if let Some(class) = arenas.shared.page_map.class_hint(object) {
                    self.sizes[class.index()].cached += 1;
                }
            });
        }
    }

    /// Each tally, with the size of its largest objects.
    pub fn sizes(&self) -> impl Iterator<Item = (usize, SizeTally)> {
        let size = |index| {
            Class::from_index(index).map_or_else(|| MAX_SMALL << (index + 1 - Class::COUNT), Class::size)
        };
        self.sizes.iter().enumerate().map(move |(index, &tally)| (size(index), tally))
    }

    /// For an object of whole blocks.
    fn tally_of(&mut self, bytes: usize) -> &mut SizeTally {
        let doubling = || Class::COUNT + ((bytes - 1) / MAX_SMALL).ilog2() as usize;
        let index = Class::of_size(bytes).map_or_else(doubling, Class::index);
        &mut self.sizes[index.min(Class::COUNT + DOUBLINGS - 1)]
    }

    /// Counts the first hugepage at or after the MBlock `from`, and returns it.
    fn visit_next_hugepage(&mut self, arenas: &Arenas, from: usize) -> Option<Run> {
        let (page_heap, run) = arenas.shared.mblocks.next_hugepage(from)?;
        let context = page_heap.context;
        let held = run.indices().filter(|&mblock| context.state(mblock) == State::InUse);
        let used: usize = held.map(|mblock| self.visit_mblock(arenas, mblock)).sum();
        let is_split = context.hugepage(run.start).is_split() || page_heap.hints.is_in_initial_region.get();
        let tenths = used * 10 / (run.len << MBLOCK_SHIFT);
        self.hugepages[context.backing as usize][usize::from(is_split)][tenths.min(9)] += 1;
        Some(run)
    }

    /// Returns the bytes that objects take of it.
    fn visit_mblock(&mut self, arenas: &Arenas, mblock: usize) -> usize {
        let Some(record) = arenas.shared.page_map.record(mblock) else { return MBLOCK };
        let arena = arenas.lock_chunk(record, Wait::Forever);
        let mut free = arena.as_ref().map_or(0, |_| Blocks(record.free_blocks.count()).bytes());
        if arena.is_some() && record.holds_spans() {
            for (_, span) in record.each_span() {
                let class = span.class();
                let unused = span.free_count();
                let tally = &mut self.sizes[class.index()];
                let lent = usize::from(class.shape().objects) - unused;
                tally.objects += lent;
                tally.bytes += lent * class.size();
                (tally.free, free) = (tally.free + unused * class.size(), free + unused * class.size());
            }
        } else {
            // An MBlock that is no chunk holds a part of one object at most.
            let starts = 0..if arena.is_some() { BLOCKS_PER_MBLOCK } else { 1 };
            for bytes in starts.map(|block| record.large_len(block).bytes()).filter(|&bytes| bytes > 0) {
                let tally = self.tally_of(bytes);
                tally.objects += 1;
                tally.bytes += bytes;
            }
        }
        MBLOCK - free
    }
}
