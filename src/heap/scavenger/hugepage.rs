//! The scavenger's work on one hugepage that is partly in use: finding its idle pages, and releasing them.
#![allow(unsafe_code, reason = "discards free pages")]

use crate::heap::arenas::Arenas;
use crate::heap::blocks::BLOCK;
use crate::heap::chunk::Chunk;
use crate::mblock::{Hugepage, PageHeap, Run, State};
use crate::meta::MBLOCK;
use crate::sys::Backing;

/// The scavenger's tick, and for how many ticks a page must have been idle to go back.
#[derive(Clone, Copy)]
pub(super) struct Age {
    pub now: u32,
    pub needed: u32,
}

/// What a hugepage holds besides objects, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    /// Free pages that may be resident.
    pub idle: usize,
    /// Those of them that have been idle for long enough.
    pub ripe: usize,
    pub released: usize,
    /// Whether something was freed that the figures do not show yet.
    pub has_changed: bool,
}

pub(super) struct Visit<'a> {
    pub arenas: &'a Arenas,
    pub page_heap: &'static PageHeap,
    pub run: Run,
    pub age: Age,
}

impl Visit<'_> {
    pub fn record(&self) -> &'static Hugepage {
        self.page_heap.context.hugepage(self.run.start)
    }

    pub fn len(&self) -> usize {
        self.run.len * MBLOCK
    }

    /// Whether releasing part of it would break up a THP.
    pub fn is_whole(&self) -> bool {
        self.page_heap.context.backing == Backing::Thp && !self.record().is_split()
    }

    /// Whether it is partly in use, and may give back single pages.
    pub fn may_split(&self) -> bool {
        self.page_heap.may_discard(self.run)
            && self.run.indices().any(|mblock| self.page_heap.context.state(mblock) == State::InUse)
    }

    fn chunks(&self) -> impl Iterator<Item = &'static Chunk> {
        self.run.indices().filter_map(|mblock| self.arenas.shared.page_map.chunk(mblock))
    }

    fn is_ripe(&self, chunk: &Chunk) -> bool {
        self.age.now.wrapping_sub(chunk.marked_at.get()) >= self.age.needed
    }

    fn is_ripe_mblock(&self, mblock: usize) -> bool {
        self.page_heap.ticks_idle(mblock, self.age.now) >= self.age.needed
    }

    /// Marks the chunks that have changed. A mark is not replaced before it is ripe, or it never would be.
    pub fn mark(&self) {
        for chunk in self.chunks().filter(|chunk| chunk.has_changed.get() && self.is_ripe(chunk)) {
            if let Some(mut arena) = self.arenas.lock_chunk(chunk) {
                arena.mark_idle(chunk, self.age.now);
            }
        }
    }

    /// This takes no lock, so the figures are hints.
    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        let mut add = |idle: usize, is_ripe: bool, released: usize| {
            survey.idle += idle;
            survey.ripe += if is_ripe { idle } else { 0 };
            survey.released += released;
        };
        for mblock in self.run.indices() {
            match self.page_heap.context.state(mblock) {
                State::Dirty => add(MBLOCK, self.is_ripe_mblock(mblock), 0),
                State::Released => add(0, false, MBLOCK),
                State::InUse | State::Retained => {}
            }
        }
        for chunk in self.chunks().filter(|chunk| chunk.has_idle.get()) {
            let released = chunk.released.count();
            add(chunk.idle.count().saturating_sub(released) * BLOCK, self.is_ripe(chunk), released * BLOCK);
        }
        Survey { has_changed: self.chunks().any(|chunk| chunk.has_changed.get()), ..survey }
    }

    /// Releases the ripe pages, and returns their size.
    pub fn release(&self) -> usize {
        let (page_heap, page_map) = (self.page_heap, &self.arenas.shared.page_map);
        let dirty = self.run.indices().filter(|&mblock| page_heap.context.state(mblock) == State::Dirty);
        let of_mblocks: usize = dirty
            .filter(|&mblock| self.is_ripe_mblock(mblock))
            .map(|mblock| page_heap.release_mblock(mblock, &|run| page_map.discard_span_tables(run)))
            .sum();
        let of_chunks =
            self.chunks().filter(|chunk| self.is_ripe(chunk)).filter_map(|chunk| self.release_from(chunk));
        of_mblocks + of_chunks.sum::<usize>()
    }

    fn release_from(&self, chunk: &'static Chunk) -> Option<usize> {
        let withdrawn = self.arenas.lock_chunk(chunk)?.withdraw_idle(chunk)?;
        // The withdrawn pages keep the chunk as it is, but until then its MBlock could have been anyone's.
        let (shared, mblock) = (self.arenas.shared, chunk.mblock.get() as usize);
        let page_heap =
            shared.mblocks.page_heap_of(mblock).filter(|heap| heap.may_discard(Run::new(mblock, 1)));
        let is_released = page_heap.zip(withdrawn.ranges().next()).is_some_and(|(heap, first)| heap.split_at(first.addr()))
            // SAFETY: the pages hold only free memory, which nothing can allocate while it is withdrawn.
            && withdrawn.ranges().all(|pages| unsafe { shared.kernel.discard(pages.extent()) }.is_ok());
        // SAFETY: they were withdrawn from this arena, and a discard that succeeds leaves zeroes.
        let bytes = unsafe { self.arenas.of(chunk).lock().restore(withdrawn, is_released) };
        Some(page_heap?.count_returned(bytes))
    }
}
