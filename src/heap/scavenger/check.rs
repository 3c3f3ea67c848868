//! Releases at once what a limit, or growth past memory that could not be used, demands.

use super::hugepage::Worker;
use super::limit::Excess;
use super::{Scavenger, State, default_limit};
use crate::heap::pacer::Check;
use crate::heap::shared::Footprint;
use crate::mblock::PageHeap;
use crate::meta::MBLOCK;
use crate::sync::{SlowGuard, Wait};
use crate::tuning::{
    ADDRESS_CHECK_STEP, ADDRESS_WAIT_MS, ARENAS_PER_SHARD, LIMIT_REFRESH_MS, RELEASE_STALL_MS,
    SPARE_ADDRESSES_DIVISOR,
};

impl Scavenger {
    /// Changes the soft limit. `None` is the default. The next poll releases what that demands.
    pub fn set_limit(&self, limit: Option<usize>) {
        self.limit.choose(limit.or(default_limit(self.shared)));
        self.arenas.settle(Wait::Long);
        self.shared.pacer.ask_for(Check::Changed);
    }

    pub(super) fn check(&self, check: Check, now_ms: u64) {
        let (shared, footprint) = (self.shared, self.shared.footprint());
        // The footprint is a sum of gauges, which counts twice what another thread frees between two of them.
        let open = shared.mblocks.total(|hints| hints.open.get());
        self.peak((footprint.resident() + shared.untouched()).min(open));
        self.limit.follow_cgroup(footprint.resident(), now_ms, || shared.kernel.memory_limit());
        let has_grown = check != Check::Changed;
        match self.limit.excess(footprint, has_grown, now_ms) {
            Some(Excess { is_for_limit: true, .. }) => {
                let Some(mut state) = self.wait_for_turn() else { return shared.pacer.ask_for(check) };
                self.caches.empty_large();
                self.arenas.empty_depots(Wait::Long);
                // Whoever had the lock may have done the work.
                if let Some(excess) = self.limit.excess(shared.footprint(), has_grown, now_ms) {
                    self.reclaim(&mut state, excess);
                }
            }
            excess
                if has_grown
                    && (excess.is_some() || shared.mblocks.total(|hints| hints.surplus.get()) > 0) =>
            {
                if let Some(mut state) = self.state.try_lock(Wait::Never) {
                    let mut released = self.release_with(Wait::Long, PageHeap::release_overshoot);
                    if check == Check::Resized {
                        let overshoot = self.limit.overshoot_after_resize(shared.footprint());
                        released += self.release_hugepages(&mut state, overshoot, Wait::Long);
                    }
                    let left = excess
                        .map(|excess| Excess { bytes: excess.bytes.saturating_sub(released), ..excess });
                    left.filter(|left| left.bytes > 0).inspect(|&left| self.reclaim(&mut state, left));
                }
            }
            _ => {}
        }
        self.leave_addresses_to_the_program();
        if self.limit().is_some() || shared.gauges.has_limit.get() {
            shared.gauges.check_due_ms.set_if_changed(now_ms + LIMIT_REFRESH_MS);
            self.share_out_room(shared.footprint());
        }
        let step = shared.gauges.tolerance.get().min(ADDRESS_CHECK_STEP) / MBLOCK;
        for hints in shared.mblocks.page_heaps().map(|heap| &heap.hints) {
            hints.check_above.set_if_changed(hints.dirty.get() + step);
        }
    }

    /// Under `ulimit -v`, addresses that the heap does not use would make the program's own `mmap` fail.
    fn leave_addresses_to_the_program(&self) {
        let mblocks = self.shared.mblocks;
        let retained = mblocks.mapped().saturating_sub(mblocks.total(|hints| hints.open.get()));
        let free = mblocks.total(|hints| hints.surplus.get() + hints.deferred.get());
        if retained + free < ADDRESS_CHECK_STEP {
            return;
        }
        let Some(allowed) = self.shared.kernel.address_limit().map(|limit| limit / SPARE_ADDRESSES_DIVISOR)
        else {
            return;
        };
        if retained + free <= allowed {
            return;
        }
        // The program's next call may be that `mmap`, so this waits for a tick, which then ends early.
        let wait = Wait::Ms(ADDRESS_WAIT_MS);
        self.is_wanted.set(true);
        let state = self.state.try_lock(wait);
        self.is_wanted.set(false);
        if let Some(mut state) = state {
            self.release_hugepages(&mut state, free.saturating_sub(allowed / 2), wait);
            mblocks.page_heaps().for_each(|heap| heap.unmap_retained(wait));
        }
    }

    /// Tells the other parts how much may change before they must ask for the next check.
    fn share_out_room(&self, footprint: Footprint) {
        let (gauges, page_heaps) = (&self.shared.gauges, self.shared.mblocks.page_heaps());
        let parts = 2 * ARENAS_PER_SHARD * page_heaps.count().max(1);
        let tolerance = self.limit.allowed_slack().saturating_sub(footprint.slack) / parts;
        gauges.has_limit.set_if_changed(self.limit().is_some());
        gauges.headroom.set_if_changed(self.limit.headroom(footprint));
        gauges.tolerance.set_if_changed(tolerance);
    }

    /// Threads that outran the one that releases would get the process killed. So they wait, but not for
    /// a trim, and not for a holder that has stopped making progress.
    fn wait_for_turn(&self) -> Option<SlowGuard<'_, State>> {
        let progress =
            || self.shared.mblocks.page_heaps().fold(1, |sum: usize, heap| sum.wrapping_add(heap.returned()));
        let mut state = self.state.try_lock(Wait::Short);
        while state.is_none()
            && !self.is_trimming.get()
            && let before = progress()
            && before != self.stalled_at.get()
        {
            self.is_wanted.set(true);
            state = self.state.try_lock(Wait::Ms(RELEASE_STALL_MS));
            self.is_wanted.set(false);
            self.stalled_at.set(before);
        }
        state.inspect(|_| self.stalled_at.set_if_changed(0))
    }

    fn reclaim(&self, state: &mut State, excess: Excess) {
        let left = excess.bytes.saturating_sub(self.release_hugepages(state, excess.bytes, Wait::Long));
        let started_ms = self.shared.kernel.now_ms();
        let worker = Worker { arenas: self.arenas, wait: Wait::Long, stranded: &state.stranded };
        let mut search =
            || self.policy.may_split && state.reclaim.release(worker, state.now, left, excess.is_for_limit);
        if left > 0 && !search() {
            self.limit.note_exhausted(
                excess,
                self.shared.footprint().slack,
                started_ms..self.shared.kernel.now_ms(),
            );
        }
    }
}
