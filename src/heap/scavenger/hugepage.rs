//! The scavenger's work on one hugepage that is partly in use: finding its idle pages, releasing them, and collapsing it.
#![allow(unsafe_code, reason = "discards free pages")]

use core::cell::Cell;

use crate::heap::arena::Withdrawn;
use crate::heap::arenas::Arenas;
use crate::heap::blocks::Blocks;
use crate::heap::chunk::Chunk;
use crate::mblock::{Hugepage, PageHeap, Releaser, Run, State};
use crate::meta::{MBLOCK, Tick, Ticks};
use crate::sync::Wait;
use crate::sys::Backing;

/// The scavenger's tick, and for how many ticks a page must have been idle to go back.
#[derive(Clone, Copy)]
pub(super) struct Age {
    pub now: Tick,
    pub needed: Ticks,
}

/// Pages that could not be restored, since their arena was busy, and whether they were released.
/// No others are withdrawn until they are back.
#[derive(Default)]
pub(super) struct PendingRestore(Cell<Option<(Withdrawn, bool)>>);

impl PendingRestore {
    /// Says whether no restore is pending now.
    pub fn retry(&self, arenas: &Arenas, wait: Wait) -> bool {
        let Some((withdrawn, is_released)) = self.0.take() else { return true };
        // SAFETY: only `try_restore` stores pages here, which are still withdrawn from these arenas.
        unsafe { self.try_restore(arenas, withdrawn, is_released, wait) }.is_some()
    }

    /// Returns the bytes that now count as released.
    ///
    /// # Safety
    ///
    /// If `is_released`, the pages hold only zeroes.
    unsafe fn try_restore(
        &self,
        arenas: &Arenas,
        withdrawn: Withdrawn,
        is_released: bool,
        wait: Wait,
    ) -> Option<usize> {
        let page_heap = arenas.shared.mblocks.page_heap_of(withdrawn.chunk.mblock.get() as usize);
        let Some(mut arena) = arenas.of(&withdrawn.chunk).try_lock(wait) else {
            self.0.set(Some((withdrawn, is_released)));
            arenas.shared.scheduler.notice_if(true);
            return None;
        };
        // SAFETY: the caller sets `is_released` only for zeroed pages, and the pages keep their chunk in this arena.
        let bytes = unsafe { arena.restore(withdrawn, is_released) };
        Some(page_heap.map_or(0, |page_heap| page_heap.count_returned(bytes)))
    }
}

/// The thread that does the scavenger's work. The helper and a trim wait for locks, and other calls do not.
#[derive(Clone, Copy)]
pub(super) struct Worker<'a> {
    pub arenas: &'a Arenas,
    pub wait: Wait,
    pub pending_restore: &'a PendingRestore,
    /// Whether it may release single pages.
    pub may_split: bool,
}

/// What a hugepage holds besides objects, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Survey {
    /// Free pages that may be resident.
    pub idle: usize,
    /// Those of them that have been idle for long enough.
    pub expired: usize,
    pub released: usize,
    /// Whether something was freed that the figures do not show yet.
    pub has_changed: bool,
}

pub(super) struct Visit<'a> {
    pub worker: Worker<'a>,
    pub page_heap: &'a PageHeap,
    pub run: Run,
    pub age: Age,
}

impl Visit<'_> {
    pub fn record(&self) -> &Hugepage {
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
    pub fn may_release(&self) -> bool {
        self.worker.may_split && self.page_heap.may_discard(self.run) && self.is_in_use()
    }

    pub fn is_in_use(&self) -> bool {
        self.run.indices().any(|mblock| self.page_heap.context.state(mblock) == State::InUse)
    }

    /// Moves it onto a THP, and says whether it now counts as whole.
    pub fn collapse(&self) -> bool {
        if !self.page_heap.collapse(self.run, self.worker.wait) {
            return false;
        }
        for chunk in self.chunks().filter(|chunk| chunk.has_idle.get()) {
            if let Some(mut arena) = self.worker.arenas.lock_chunk(chunk, self.worker.wait) {
                arena.forget_released(chunk);
            }
        }
        true
    }

    fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.run.indices().filter_map(|mblock| self.worker.arenas.shared.page_map.chunk(mblock))
    }

    fn has_expired(&self, chunk: &Chunk) -> bool {
        self.age.now.since(chunk.marked_at.get()) >= self.age.needed
    }

    fn has_mblock_expired(&self, mblock: usize) -> bool {
        self.page_heap.ticks_idle(mblock, self.age.now) >= self.age.needed
    }

    /// Marks the chunks that have changed. A mark is not replaced before it has expired, or it never would be.
    pub fn mark(&self) {
        for chunk in self.chunks().filter(|chunk| chunk.has_changed.get() && self.has_expired(chunk)) {
            if let Some(mut arena) = self.worker.arenas.lock_chunk(chunk, self.worker.wait) {
                arena.mark_idle(chunk, self.age.now);
            }
        }
    }

    /// This takes no lock, so the figures are hints.
    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        let mut add = |idle: usize, has_expired: bool, released: usize| {
            survey.idle += idle;
            survey.expired += if has_expired { idle } else { 0 };
            survey.released += released;
        };
        for mblock in self.run.indices() {
            match self.page_heap.context.state(mblock) {
                State::Dirty | State::Offered => add(MBLOCK, self.has_mblock_expired(mblock), 0),
                State::Released => add(0, false, MBLOCK),
                State::InUse | State::Retained => {}
            }
        }
        for chunk in self.chunks().filter(|chunk| chunk.has_idle.get()) {
            let released = chunk.released.count();
            add(
                Blocks(chunk.idle.count().saturating_sub(released)).bytes(),
                self.has_expired(chunk),
                Blocks(released).bytes(),
            );
        }
        Survey { has_changed: self.chunks().any(|chunk| chunk.has_changed.get()), ..survey }
    }

    /// Releases the expired pages, and returns their size.
    pub fn release(&self) -> usize {
        let page_heap = self.page_heap;
        let page_map = &self.worker.arenas.shared.page_map;
        let releaser =
            Releaser { wait: self.worker.wait, on_release: &|run| page_map.discard_span_tables(run) };
        let dirty = self.run.indices().filter(|&mblock| page_heap.context.state(mblock) == State::Dirty);
        let of_mblocks: usize = dirty
            .filter(|&mblock| self.has_mblock_expired(mblock))
            .map(|mblock| page_heap.release_mblock(mblock, releaser))
            .sum();
        let of_chunks = self
            .chunks()
            .filter(|chunk| self.has_expired(chunk))
            .filter_map(|chunk| self.release_from(chunk));
        of_mblocks + of_chunks.sum::<usize>()
    }

    fn release_from(&self, chunk: &Chunk) -> Option<usize> {
        let Worker { arenas, wait, pending_restore, .. } = self.worker;
        if !pending_restore.retry(arenas, wait) {
            return None;
        }
        let withdrawn = arenas.lock_chunk(chunk, wait)?.withdraw_idle(chunk)?;
        // The withdrawn pages keep the chunk as it is, but until then its MBlock could have been anyone's.
        let shared = arenas.shared;
        let mblock = chunk.mblock.get() as usize;
        let page_heap =
            shared.mblocks.page_heap_of(mblock).filter(|heap| heap.may_discard(Run::new(mblock, 1)));
        let is_split = page_heap
            .zip(withdrawn.ranges().next())
            .is_some_and(|(heap, first)| heap.split_at(first.addr(), wait));
        if !is_split && !wait.is_unbounded() {
            // The page heap may only have been busy, so these pages get another try.
            chunk.note_change();
        }
        // SAFETY: the pages hold only free memory, which nothing can allocate while it is withdrawn. A
        // discard that succeeds leaves zeroes.
        unsafe {
            let is_released =
                is_split && withdrawn.ranges().all(|pages| shared.kernel.discard(pages.extent()).is_ok());
            pending_restore.try_restore(arenas, withdrawn, is_released, wait)
        }
    }
}
