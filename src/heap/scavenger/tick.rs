//! The work that waits for memory to stay unused.
//!
//! Ticks run from the time that another part notices something, until one finds nothing left to do. Each sweeps the
//! thread caches, releases the free hugepages that have expired, and lets the walker go on if the timer says so.

use super::compaction::Progress;
use super::controller::Reading;
use super::hugepage::Age;
use super::{Scavenger, State};
use crate::heap::cache::Flush;
use crate::heap::scheduler::{Check, Ticker};
use crate::heap::tuning::{CALL_BUDGET_MS, WORK_SHARE_DIVISOR, WORTH_RELEASING};
use crate::mblock::PageHeap;
use crate::meta::{TICK_MS, Ticks};
use crate::sync::Wait;

/// The helper's time for each tick, in milliseconds. It then sleeps for a tick, which keeps it to its share.
pub(in crate::heap) const HELPER_BUDGET_MS: u64 = TICK_MS / (WORK_SHARE_DIVISOR - 1);

impl Scavenger {
    /// Runs one tick on the helper thread, and says whether that thread must go on.
    pub fn helper_tick(&self) -> bool {
        let Some(mut state) = self.state.try_lock(Wait::UnlessForking) else { return true };
        let has_work = self.tick(&mut state, Wait::UnlessForking, HELPER_BUDGET_MS);
        drop(state);
        // A request stays, or the thread that made it could return from its free before the memory has gone back.
        let check = self.shared.scheduler.pending_check().unwrap_or(Check::Changed);
        self.check(check, self.shared.kernel.now_ms());
        has_work || !self.shared.scheduler.try_stop(Ticker::Helper)
    }

    /// Does a little of the work on one of the program's threads, if any is due. Says whether it did, and more is left.
    pub(super) fn tick_inside_call(&self, now_ms: u64) -> bool {
        if now_ms < self.next_call_ms.get() {
            return false;
        }
        let Some(mut state) = self.state.try_lock(Wait::Never) else { return false };
        let has_work = self.tick(&mut state, Wait::Long, CALL_BUDGET_MS.into());
        self.next_call_ms.set(state.timer.next_call_ms(self.shared.kernel.now_ms()));
        drop(state);
        // The caches that it has emptied may have freed hugepages, and the program may make no other call.
        if let Some(check) = self.shared.scheduler.take_check() {
            self.check(check, now_ms);
        }
        has_work || !self.shared.scheduler.try_stop(Ticker::Callers)
    }

    /// Says whether there is more to do.
    fn tick(&self, state: &mut State, wait: Wait, budget_ms: u64) -> bool {
        let shared = self.shared;
        let started_ms = self.shared.kernel.now_ms();
        let reading = self.read(started_ms);
        state.controller.update(&reading);
        let mut has_more = true;
        // A call may come again within a tick, only to go on with the walk.
        if core::mem::replace(&mut state.ticked_at, reading.now) != reading.now {
            has_more = self.sweep(state, &reading, wait);
            self.release_expired(state, &reading, wait);
        }
        if state.timer.try_start(reading.now)
            && shared.guidance.is_sharing_pages()
            && !shared.kernel.shares_pages()
        {
            shared.guidance.end_sharing();
        }
        if state.timer.is_walking() {
            self.walk(state, &reading, wait, started_ms + budget_ms);
        }
        let surplus = shared.mblocks.total(|hints| hints.surplus() + hints.deferred());
        let has_surplus =
            surplus >= shared.scaled(WORTH_RELEASING / 2) && reading.delay != Some(Ticks::NEVER);
        has_more || has_surplus || !state.timer.is_off()
    }

    /// Gets free memory out of the caches and the arenas' queues. Says whether another sweep must follow.
    fn sweep(&self, state: &mut State, reading: &Reading, wait: Wait) -> bool {
        let shared = self.shared;
        let guidance = &self.shared.guidance;
        // What the caches and arenas may hold counts before they give it up.
        let are_caches_large = shared.are_caches_large();
        let is_restored = state.pending_restore.retry(&self.arenas, wait);
        let is_settled = self.arenas.settle(wait);
        let has_news = shared.scheduler.take_notice();
        if has_news {
            state.timer.notice(reading.now);
        }
        if has_news || guidance.is_compacting() {
            let holes = shared.arena_totals.holes();
            let bypassed = shared.cache_totals.bypassed();
            let progress = Progress { holes, used: reading.footprint.used, bypassed, now: reading.now };
            guidance.set_compacting(state.compaction.update(progress));
            // While the heap compacts, any free may empty a page. Otherwise only more holes are news.
            shared.arena_totals.count_new_holes_from(if guidance.is_compacting() { 0 } else { holes });
        }
        let flush = if has_news && guidance.is_compacting() {
            Some(Flush::All)
        } else {
            (has_news || are_caches_large).then_some(Flush::Unused)
        };
        if state.is_sweeping || flush.is_some() {
            state.is_sweeping = self.caches.sweep(flush);
        }
        has_news || state.is_sweeping || !is_restored || !is_settled
    }

    fn release_expired(&self, state: &mut State, reading: &Reading, wait: Wait) {
        if !state.controller.has_period_ended(reading) {
            return;
        }
        let page_heaps = self.shared.mblocks.page_heaps();
        let unused = page_heaps.clone().map(|page_heap| page_heap.unused(wait)).sum();
        let expired = state.controller.end_period(reading, unused);
        let released = self.release_with(state, expired, wait, PageHeap::release_unused);
        state.controller.note_release(released, state.controller.decay(reading), reading.now);
        for page_heap in page_heaps {
            page_heap.start_period(wait);
        }
    }

    fn walk(&self, state: &mut State, reading: &Reading, wait: Wait, deadline_ms: u64) {
        let kernel = self.shared.kernel;
        let started_ms = self.shared.kernel.now_ms();
        let age = Age { now: reading.now, needed: state.controller.decay(reading) };
        let may_go_on = || !self.is_wanted.get() && kernel.now_ms() < deadline_ms;
        let (released, findings) =
            state.walker.walk(self.worker(&state.pending_restore, wait), age, &may_go_on);
        state.controller.note_release(released, age.needed, reading.now);
        let now_ms = kernel.now_ms();
        state.timer.charge(now_ms - started_ms, now_ms);
        if let Some(findings) = findings {
            if let Some(untouched) = findings.untouched() {
                self.shared.guidance.set_untouched(untouched);
            }
            let period = if age.needed == Ticks::NEVER { Ticks(1) } else { state.controller.period(reading) };
            state.timer.end_walk(findings.outlook, period, reading.now);
        }
    }
}
