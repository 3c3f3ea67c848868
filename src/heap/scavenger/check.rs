//! Carries out the controller's decision at once, inside the call that has freed hugepages or grown the heap.

use super::controller::{Keep, Limit, Reading};
use super::{Scavenger, State};
use crate::heap::scheduler::Check;
use crate::heap::tuning::{
    ARENAS_PER_SHARD, CALL_BUDGET_MS, COLLAPSE_DIVISOR, EVIDENCE_LIFE_MS, IDLE_ALLOWANCE_DIVISOR,
    REST_FACTOR, SPLIT_SIXTEENTHS, UNOFFERED, WORTH_RELEASING,
};
use crate::mblock::Hints;
use crate::mblock::tuning::SPARE_ADDRESSES_DIVISOR;
use crate::meta::{MBLOCK, MBlocks, TICK_MS, Ticks};
use crate::sync::{SlowGuard, Wait};

/// The holes that were left when the walker found no more pages to release. Frees may empty pages without adding to the
/// holes, so it expires.
#[derive(Default)]
pub(super) struct Exhausted {
    holes: usize,
    until_ms: u64,
    /// The fewest free sixteenths of a hugepage that the walker then accepted.
    least: usize,
}

impl Exhausted {
    /// Whether `step` more bytes have been freed since, or the walker would now accept fuller hugepages.
    fn may_find_more(&mut self, holes: usize, step: usize, least: usize, now_ms: u64) -> bool {
        self.holes = self.holes.min(holes);
        now_ms >= self.until_ms || least < self.least || holes >= self.holes + step
    }
}

impl Scavenger {
    pub(super) fn check(&self, check: Check, now_ms: u64) {
        let shared = self.shared;
        self.choices.follow_cgroup(&*shared.kernel, now_ms);
        let reading = self.read(now_ms);
        // The footprint is a sum of gauges, which counts twice what another thread frees between two of them.
        let open = shared.mblocks.total(Hints::open);
        self.peak((reading.footprint.resident() + shared.untouched()).min(open));
        let surplus = match reading.limit {
            // The kernel takes what has been offered by itself.
            Limit::OfCgroup(_) => shared.mblocks.total(|hints| hints.unoffered() + hints.deferred()),
            Limit::None | Limit::Chosen(_) => reading.footprint.surplus,
        };
        let is_pressed = surplus + reading.footprint.holes > reading.limit.most_holes(reading.footprint.used);
        let turn = if is_pressed { self.wait_for_turn() } else { self.state.try_lock(Wait::Short) };
        if let Some(mut state) = turn {
            self.enforce(&mut state, check == Check::Grew, now_ms);
        } else {
            // The next poll tries again, and the helper does so after its tick.
            shared.scheduler.ask_for(check);
            shared.scheduler.notice_if(true);
        }
        self.leave_addresses_to_the_program();
    }

    fn enforce(&self, state: &mut State, has_grown: bool, now_ms: u64) {
        let reading = self.read(now_ms);
        state.controller.update(&reading);
        let keep = state.controller.keep(&reading, has_grown);
        let surplus = self.shared.mblocks.total(|hints| hints.surplus() + hints.deferred());
        if surplus > keep.surplus {
            let released = self.release_hugepages(state, surplus - keep.surplus, Wait::Long);
            // Only what the controller did not want can teach it to want more.
            let unwanted = surplus.saturating_sub(state.controller.wanted(&reading));
            state.controller.note_release(released.min(unwanted), Ticks::ZERO, reading.now);
            state.controller.note_calls(usize::from(released > unwanted), reading.now);
        }
        if self.shared.mblocks.total(Hints::unoffered) > keep.unoffered {
            let offers =
                self.shared.mblocks.page_heaps().map(|page_heap| page_heap.offer_surplus(Wait::Long));
            state.controller.note_calls(offers.sum(), reading.now);
        }
        if reading.footprint.holes > keep.holes && self.policy.may_split {
            self.release_holes(state, &reading, keep, now_ms);
        }
        self.share_out_room(&reading, state.controller.keep(&reading, false), now_ms);
    }

    fn release_holes(&self, state: &mut State, reading: &Reading, keep: Keep, now_ms: u64) {
        let holes = reading.footprint.holes;
        // Each search pays for the next few frees too.
        let step = (reading.footprint.resident() / (2 * IDLE_ALLOWANCE_DIVISOR)).max(WORTH_RELEASING / 2);
        let is_for_limit = holes > reading.limit.most_holes(reading.footprint.used);
        let least = if is_for_limit { 16 / COLLAPSE_DIVISOR } else { SPLIT_SIXTEENTHS };
        if !state.exhausted.may_find_more(holes, step, least, now_ms) {
            return;
        }
        // A search makes a call for about each MBlock that it finds.
        state.controller.note_calls(step / MBLOCK, reading.now);
        let worker = self.worker(&state.pending_restore, Wait::Long);
        if !state.walker.release_now(worker, reading.now, (holes - keep.holes).max(step), least) {
            let ended_ms = self.shared.kernel.now_ms();
            let until_ms = ended_ms + ((ended_ms - now_ms) * REST_FACTOR).max(TICK_MS);
            state.exhausted = Exhausted { holes: self.shared.footprint().holes, until_ms, least };
        }
    }

    /// Tells the other parts how much may change before they must ask for the next check.
    fn share_out_room(&self, reading: &Reading, keep: Keep, now_ms: u64) {
        let mblocks = self.shared.mblocks;
        let guidance = &self.shared.guidance;
        let in_use =
            mblocks.page_heaps().filter(|page_heap| page_heap.hints.open() > MBlocks::ZERO).count().max(1);
        let until_release = keep.surplus.saturating_sub(mblocks.total(Hints::surplus));
        let until_offer = keep.unoffered.saturating_sub(mblocks.total(Hints::unoffered));
        let share = MBlocks::within(until_release.min(until_offer) / in_use);
        for hints in mblocks.page_heaps().map(|page_heap| &page_heap.hints) {
            hints.set_check_above(hints.unoffered() + share);
        }
        if reading.limit == Limit::None {
            return guidance.set_no_limit();
        }
        let tolerance = keep.holes.saturating_sub(reading.footprint.holes) / (2 * ARENAS_PER_SHARD * in_use);
        guidance.set_room(reading.limit.room(reading.footprint.used), tolerance, now_ms + EVIDENCE_LIFE_MS);
    }

    /// Under `ulimit -v`, addresses that the heap does not use would make the program's own `mmap` fail.
    fn leave_addresses_to_the_program(&self) {
        let mblocks = self.shared.mblocks;
        let retained = mblocks.mapped().saturating_sub(mblocks.total(Hints::open));
        let free = mblocks.total(|hints| hints.surplus() + hints.deferred());
        if retained + free < UNOFFERED {
            return;
        }
        let limit = self.shared.kernel.address_limit();
        self.shared.guidance.set_has_address_limit(limit.is_some());
        let Some(allowed) = limit.map(|limit| limit / SPARE_ADDRESSES_DIVISOR) else { return };
        if retained + free <= allowed {
            return;
        }
        // The program's next call may be that `mmap`, so this waits for a tick, which then ends early.
        let wait = Wait::Ms(TICK_MS as u8);
        self.is_wanted.set(true);
        let state = self.state.try_lock(wait);
        self.is_wanted.set(false);
        if let Some(mut state) = state {
            self.release_hugepages(&mut state, free.saturating_sub(allowed / 2), wait);
            for page_heap in mblocks.page_heaps() {
                page_heap.unmap_retained(wait);
            }
        }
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
            state = self.state.try_lock(Wait::Ms(CALL_BUDGET_MS));
            self.is_wanted.set(false);
            self.stalled_at.set(before);
        }
        if state.is_some() {
            self.stalled_at.set_if_changed(0);
        }
        state
    }
}
