//! Releases memory on demand: for a trim, after a request has failed, and around `fork`.
//!
//! The calling thread waits for locks. It holds none for long that another thread needs.

use super::hugepage::Worker;
use super::sweep::{Reclaim, Sweep};
use super::{Scavenger, State};
use crate::heap::pacer::Ticker;
use crate::sync::Wait;
use crate::tuning::{
    IDLE_ALLOWANCE_DIVISOR, WORTH_A_SECOND_THREAD, WORTH_FINISHING, WORTH_UNMAPPING_DIVISOR,
};

impl Scavenger {
    fn trimming<R>(&self, work: impl FnOnce(&mut State) -> R) -> R {
        let state = &mut *self.state.lock();
        self.is_trimming.set(true);
        state.stranded.restore(self.arenas, Wait::Forever);
        let result = work(state);
        self.is_trimming.set(false);
        result
    }

    fn release_pages(&self, state: &State, goal: usize, is_pressed: bool) {
        let worker = Worker { arenas: self.arenas, wait: Wait::Forever, stranded: &state.stranded };
        Reclaim::default().release(worker, state.now, goal, is_pressed);
    }

    /// Empties every thread's cache, releases every free hugepage, and returns the bytes released.
    pub fn trim(&self) -> usize {
        self.trimming(|state| {
            self.caches.empty_all();
            self.arenas.settle(Wait::Forever);
            self.release_hugepages(state, usize::MAX, Wait::Forever)
        })
    }

    /// Releases every page that holds no object, even where that splits a transparent hugepage.
    pub fn release_free_pages(&self) {
        self.trimming(|state| self.release_pages(state, usize::MAX, true));
    }

    /// After a trim: does now what the next ticks would, so that no helper is needed until more is freed.
    pub fn finish(&self) {
        let (shared, pacer) = (self.shared, &self.shared.pacer);
        self.trimming(|state| {
            let footprint = shared.footprint();
            let goal = footprint.slack.saturating_sub(footprint.used / IDLE_ALLOWANCE_DIVISOR);
            if self.policy.may_split && pacer.has_work() && goal >= WORTH_FINISHING {
                self.release_pages(state, goal, false);
            }
            (state.sweep, state.wants_walk, state.owes_look) = (Sweep::default(), false, false);
            shared.gauges.is_compacting.set(false);
            shared.gauges.settled.set(shared.gauges.dirty.get());
            pacer.take_notice();
            pacer.stop(Ticker::Callers);
        });
    }

    /// Does the helper's remaining work at once, and takes the ticks from it.
    pub fn finish_without_helper(&self) {
        self.trim();
        self.finish();
        self.helper_quits();
    }

    /// For a call that could not start the helper, and may be the program's last.
    pub fn release_hugepages_now(&self) {
        if let Some(mut state) = self.state.try_lock(Wait::Never) {
            self.release_hugepages(&mut state, usize::MAX, Wait::Long);
        }
    }

    /// Frees all the memory and address space that can be freed.
    pub fn make_room(&self) {
        self.trim();
        self.trimming(|_| {
            self.shared.mblocks.page_heaps().for_each(|heap| heap.unmap_retained(Wait::Forever))
        });
    }

    /// After a request for `bytes` has failed: makes room, unless even all of that could not be enough.
    #[cold]
    pub fn make_room_for(&self, bytes: usize) -> bool {
        let missing = bytes.saturating_sub(self.shared.unused_address_space() + WORTH_FINISHING);
        let may_fit = self.shared.mblocks.terms().limit.is_none_or(|limit| bytes <= limit)
            && (missing == 0 || self.shared.kernel.could_map(missing));
        may_fit.then(|| self.make_room()).is_some()
    }

    /// Under strict overcommit, a child is charged again for every address that is mapped.
    pub fn before_fork(&self) {
        let kernel = self.shared.kernel;
        if kernel.is_overcommit_strict()
            && self.shared.unused_address_space() >= kernel.total_memory() / WORTH_UNMAPPING_DIVISOR
        {
            self.make_room();
        }
    }

    /// In a forked child, which has no helper and no thread that waits. Says whether the parent had work left.
    pub(in crate::heap) fn forget_other_threads(&self) -> bool {
        self.is_wanted.set_if_changed(false);
        self.stalled_at.set_if_changed(0);
        self.shared.pacer.restart()
    }

    /// In a forked child, which may never call the heap again.
    ///
    /// Inherited free memory is not warm, since each write would copy it, so whole hugepages go back
    /// now. A helper starts only if much more is left, as a child may count on having one thread.
    pub(in crate::heap) fn release_inherited(&self) {
        let mut state = self.state.lock();
        self.release_hugepages(&mut state, usize::MAX, Wait::Forever);
        let is_much_left = self.shared.footprint().slack >= state.settled_slack + WORTH_A_SECOND_THREAD;
        drop(state);
        if is_much_left && self.policy.may_split {
            self.poll();
        }
    }
}
