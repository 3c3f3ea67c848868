//! Releases memory on demand: for a trim, after a request has failed, and around `fork`.
//!
//! The calling thread waits for locks. It holds none for long that another thread needs.

use super::hugepage::Worker;
use super::timer::Timer;
use super::{Scavenger, State};
use crate::heap::scheduler::Ticker;
use crate::heap::tuning::{COLLAPSE_DIVISOR, IDLE_ALLOWANCE_DIVISOR, SPLIT_SIXTEENTHS, WORTH_RELEASING};
use crate::mblock::Hints;
use crate::mblock::tuning::SPARE_ADDRESSES_DIVISOR;
use crate::sync::Wait;

impl Scavenger {
    fn trimming<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let state = &mut *self.state.lock();
        self.is_trimming.set(true);
        state.pending_restore.retry(&self.arenas, Wait::Forever);
        let result = work(state);
        self.is_trimming.set(false);
        result
    }

    /// Releases `goal` bytes from hugepages of which at least `least` sixteenths are free.
    fn release_pages(&self, state: &mut State, goal: usize, least: usize) {
        let worker = Worker { may_split: true, ..self.worker(&state.pending_restore, Wait::Forever) };
        state.walker.release_now(worker, self.shared.now(), goal, least);
    }

    /// Empties every thread's cache, releases every free hugepage, and returns the bytes released.
    pub fn trim(&self) -> usize {
        self.trimming(|state| {
            self.caches.empty_all();
            self.arenas.settle(Wait::Forever);
            self.release_hugepages(state, usize::MAX, Wait::Forever)
        })
    }

    /// Releases the pages that hold no object, except from hugepages so dense that they would be collapsed again.
    pub fn release_free_pages(&self) {
        self.trimming(|state| self.release_pages(state, usize::MAX, 16 / COLLAPSE_DIVISOR));
    }

    /// After a trim: releases now what the next ticks would, so that no helper is needed until more is freed.
    pub fn finish(&self) {
        let shared = self.shared;
        let scheduler = &self.shared.scheduler;
        self.trimming(|state| {
            let footprint = shared.footprint();
            let goal = footprint.holes.saturating_sub(footprint.used / IDLE_ALLOWANCE_DIVISOR);
            if self.policy.may_split && scheduler.has_work() && goal >= WORTH_RELEASING / 2 {
                self.release_pages(state, goal, SPLIT_SIXTEENTHS);
            }
            shared.guidance.set_compacting(false);
            shared.arena_totals.count_new_holes_from(shared.arena_totals.holes());
            // Hugepages that wait to be collapsed still need ticks.
            if shared.mblocks.total(|hints| hints.split() + hints.forked()) == 0 {
                state.timer = Timer::OFF;
                scheduler.take_notice();
                scheduler.stop(Ticker::Callers);
            }
        });
    }

    /// Frees all the memory and address space that can be freed.
    pub fn make_room(&self) {
        self.shared.guidance.stop_avoiding_inherited();
        self.trim();
        self.trimming(|_| {
            for page_heap in self.shared.mblocks.page_heaps() {
                page_heap.unmap_retained(Wait::Forever);
            }
        });
    }

    /// After a request for `bytes` has failed: makes room, unless even all of that could not be enough.
    #[cold]
    pub fn make_room_for(&self, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(self.shared.unused_address_space() + WORTH_RELEASING / 2);
        let may_fit = self.shared.mblocks.limits().limit.is_none_or(|limit| bytes <= limit)
            && (missing == 0 || self.shared.kernel.could_map(missing));
        if may_fit {
            self.make_room();
        }
        may_fit
    }

    /// The calling thread is about to fork, and holds no lock of the heap.
    pub fn before_fork(&self) {
        let shared = self.shared;
        let kernel = self.shared.kernel;
        // Under strict overcommit, a child is charged again for every address that is mapped.
        let worth_unmapping = kernel.total_memory() / (2 * SPARE_ADDRESSES_DIVISOR);
        if kernel.is_overcommit_strict() && shared.unused_address_space() >= worth_unmapping {
            self.make_room();
        }
        let mut from = 0;
        while let Some((page_heap, hugepage)) = shared.mblocks.next_hugepage(from) {
            page_heap.note_fork(hugepage);
            from = hugepage.end();
        }
    }

    /// The calling thread is about to fork, and holds every lock of the heap. So no tick can ask whether pages are
    /// shared before they are.
    pub(in crate::heap) fn note_fork(&self) {
        let shared = self.shared;
        if shared.mblocks.total(Hints::open) > WORTH_RELEASING {
            shared.kernel.note_fork();
            shared.guidance.note_fork();
            shared.scheduler.notice_if(true);
        }
    }

    /// In a forked child, which has no helper and no thread that waits. Says whether the parent had work left.
    pub(in crate::heap) fn forget_other_threads(&self) -> bool {
        self.is_wanted.set_if_changed(false);
        self.stalled_at.set_if_changed(0);
        self.shared.scheduler.restart()
    }

    /// In a forked child. Inherited free memory is not warm, since each write would copy it, so whole hugepages go back.
    pub(in crate::heap) fn release_inherited(&self) {
        self.release_hugepages(&mut self.state.lock(), usize::MAX, Wait::Forever);
    }
}
