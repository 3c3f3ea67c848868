//! Decides when memory goes back to the kernel, and when a hugepage is split or collapsed.
//!
//! It works in *ticks*, on a helper thread or else on the program's own, from the time that another
//! part notices something until a tick finds nothing left to do. Each tick sweeps the thread caches,
//! releases whole hugepages that demand has left alone, and walks the rest within a budget of time.
//! Apart from that, a *check* releases at once what the limit or the heap's growth demands.
//!
//! Its lock is held while pages are out of circulation, so `fork`, which takes it, loses none.
//! Allocation waits for that lock only when the heap is over its limit.

mod hugepage;
mod limit;
mod patience;
mod plan;
mod sweep;

use core::sync::atomic::Ordering::Relaxed;

use hugepage::Age;
use limit::{Excess, Limit, NO_LIMIT};
use patience::Patience;
use sweep::{Reclaim, Sweep};

use super::arenas::Arenas;
use super::cache::CacheRegistry;
use super::large::LargeObjects;
use super::pacer::{Check, Ticker};
use super::shared::Shared;
use crate::mblock::{PageHeap, Run};
use crate::meta::{MBLOCK, U64};
use crate::sync::{HeldLocks, Mutex};
use crate::tuning::{
    BUSY_LOOK_TICKS, CALLER_BUDGET_MS, COMPACTING_DIVISOR, FREES_TO_BYPASS, HELPER_BUDGET_MS, MAX_IDLE_TICKS,
    MAX_LOOK_TICKS, TICK_MS, WORTH_A_CHILDS_HELPER, WORTH_COMPACTING, WORTH_FINISHING, WORTH_WATCHING,
};

/// How a heap gives memory back.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// Whether transparent hugepages may be split, and large objects put on small pages.
    pub may_split: bool,
    /// The soft limit. `None` follows the cgroup's.
    pub limit: Option<usize>,
    /// Starts a thread that calls `helper_tick` until that returns false, and says whether it did.
    pub start_helper: fn() -> bool,
}

struct State {
    /// Counts ticks. It starts so late that a chunk that was never marked is due for it.
    now: u32,
    for_hugepages: Patience,
    for_pages: Patience,
    sweep: Sweep,
    reclaim: Reclaim,
    /// Whether a walk is due at the next tick.
    wants_walk: bool,
    /// When the kernel is next asked how dense split hugepages are, and the pause after that.
    next_look: u32,
    look_interval: u32,
    /// Whether something has happened since the last look, and whether that found anything to watch.
    owes_look: bool,
    is_watching: bool,
    /// The slack that the last walk had no plans for.
    settled_slack: usize,
}

pub(crate) struct Scavenger {
    shared: &'static Shared,
    arenas: &'static Arenas,
    large: &'static LargeObjects,
    caches: &'static CacheRegistry,
    policy: Policy,
    limit: Limit,
    last_tick_ms: U64,
    state: Mutex<State>,
}

impl Scavenger {
    pub(super) fn new(
        arenas: &'static Arenas,
        large: &'static LargeObjects,
        caches: &'static CacheRegistry,
        policy: Policy,
    ) -> Self {
        let state = State {
            now: MAX_IDLE_TICKS as u32 + 1,
            for_hugepages: Patience::NEW,
            for_pages: Patience::NEW,
            sweep: Sweep::default(),
            reclaim: Reclaim::default(),
            wants_walk: false,
            next_look: 0,
            look_interval: 1,
            owes_look: false,
            is_watching: false,
            settled_slack: 0,
        };
        // A memory cgroup does not count hugetlb pages, so such a heap may well be larger than its limit.
        let limit = Limit::new(policy.limit.or(arenas.shared.backing.hugetlb_size().map(|_| NO_LIMIT)));
        let (shared, state) = (arenas.shared, Mutex::new(state));
        Self { shared, arenas, large, caches, policy, limit, last_tick_ms: U64::default(), state }
    }

    /// The soft limit that is in force.
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.bytes()).filter(|&bytes| bytes != NO_LIMIT)
    }

    /// Acts on what slow paths have asked for. The caller holds no lock.
    #[inline]
    pub fn poll(&self) {
        if self.shared.pacer.wants_poll() {
            self.answer_poll();
        }
    }

    #[cold]
    fn answer_poll(&self) {
        let (pacer, now_ms) = (&self.shared.pacer, self.shared.kernel.now_ms());
        if let Some(check) = pacer.take_check() {
            self.check(check, now_ms);
        }
        let ticks_due = || now_ms.saturating_sub(self.last_tick_ms.get()) / TICK_MS;
        if pacer.try_start() {
            self.last_tick_ms.set(now_ms);
            if !(self.policy.start_helper)() {
                pacer.leave_to_callers();
            }
        } else if pacer.is_left_to_callers()
            && ticks_due() > 0
            && let Some(mut state) = self.state.try_lock()
            && let ticks @ 1.. = ticks_due()
        {
            self.last_tick_ms.set(now_ms);
            if !self.tick(&mut state, (ticks as usize).min(MAX_IDLE_TICKS), CALLER_BUDGET_MS) {
                pacer.try_stop(Ticker::Callers);
            }
        }
    }

    /// Runs one tick on the helper thread, and says whether that thread must go on.
    pub fn helper_tick(&self) -> bool {
        let has_work = self.tick(&mut self.state.lock(), 1, HELPER_BUDGET_MS);
        self.check(Check::Changed, self.shared.kernel.now_ms());
        has_work || !self.shared.pacer.try_stop(Ticker::Helper)
    }

    /// Runs `release` on each page heap, and returns the sum of its results.
    fn release_with(&self, mut release: impl FnMut(&PageHeap, &dyn Fn(Run)) -> usize) -> usize {
        let on_release = |run| self.shared.page_map.discard_span_tables(run);
        self.shared.mblocks.page_heaps().iter().map(|page_heap| release(page_heap, &on_release)).sum()
    }

    /// Releases whole hugepages, up to `bytes`, and returns their size.
    fn release_hugepages(&self, _: &mut State, mut bytes: usize) -> usize {
        self.release_with(|page_heap, on_release| {
            let whole = bytes.saturating_add(page_heap.context.granule * MBLOCK - 1);
            let released = page_heap.release(whole, on_release);
            bytes = bytes.saturating_sub(released);
            released
        })
    }

    /// Ends a period of `ticks` ticks, and says whether there is more to do.
    fn tick(&self, state: &mut State, ticks: usize, budget_ms: u64) -> bool {
        let (shared, started_ms) = (self.shared, self.shared.kernel.now_ms());
        let noticed = shared.pacer.take_notice();
        state.now = state.now.wrapping_add(ticks as u32);
        // A bin that is still closed has not been used since the last tick.
        self.caches.empty_closed();
        if noticed {
            let dirty = shared.gauges.dirty.get();
            let is_fragmented = dirty >= WORTH_COMPACTING.max(shared.footprint().used / COMPACTING_DIVISOR);
            self.caches.close_all(if is_fragmented { FREES_TO_BYPASS } else { 0 });
            // In a fragmented heap any free may empty a page. In another, only more slack is news.
            shared.gauges.settled.set(if is_fragmented { 0 } else { dirty });
        }
        let opened = shared.mblocks.total(|hints| hints.opened.get());
        state.for_hugepages.update(opened, started_ms);
        let window = state.for_hugepages.ticks;
        let released =
            self.release_with(|page_heap, on_release| page_heap.release_idle(ticks, window, on_release));
        state.for_hugepages.note_release(released, opened, started_ms);
        let may_go_on = || shared.kernel.now_ms().saturating_sub(started_ms) < budget_ms;
        let is_walking = self.policy.may_split && self.walk(state, noticed, &may_go_on);
        noticed || is_walking || shared.mblocks.total(|hints| hints.surplus.get()) >= WORTH_FINISHING
    }

    /// Walks the hugepages that are partly in use, if that is due. Says whether another walk will be.
    fn walk(&self, state: &mut State, noticed: bool, may_go_on: &dyn Fn() -> bool) -> bool {
        let (shared, now_ms) = (self.shared, self.shared.kernel.now_ms());
        if noticed {
            (state.wants_walk, state.owes_look) = (true, true);
            state.next_look = state.next_look.min(state.now + BUSY_LOOK_TICKS);
        }
        if !state.sweep.is_under_way() {
            state.sweep.looks = (state.owes_look || state.is_watching) && state.now >= state.next_look;
            if !(core::mem::take(&mut state.wants_walk) || state.sweep.looks) {
                return state.owes_look || state.is_watching;
            }
        }
        let refaulted = shared.gauges.refaulted.load(Relaxed);
        state.for_pages.update(refaulted, now_ms);
        let age = Age { now: state.now, needed: state.for_pages.ticks.max(state.for_hugepages.ticks) as u32 };
        let (released, findings) = state.sweep.advance(self.arenas, age, may_go_on);
        state.for_pages.note_release(released, refaulted, now_ms);
        let Some(findings) = findings else { return true };
        let slack = shared.footprint().slack;
        state.settled_slack =
            slack.saturating_sub(findings.releasable + shared.mblocks.total(|hints| hints.surplus.get()));
        state.wants_walk |= findings.is_ripening || (findings.has_changed && slack >= WORTH_FINISHING);
        if state.sweep.looks {
            let watched = findings.watched + self.large.sampler.examine_bodies(may_go_on);
            let is_progressing = findings.collapsed > 0 || !may_go_on();
            state.look_interval =
                if is_progressing { 1 } else { (2 * state.look_interval).min(MAX_LOOK_TICKS) };
            state.next_look = state.now + state.look_interval;
            (state.owes_look, state.is_watching) = (findings.is_ripening, watched >= WORTH_WATCHING);
            shared.gauges.untouched.set(findings.untouched);
        }
        state.wants_walk || state.owes_look || state.is_watching
    }

    /// Releases at once what the limit, or growth past memory that could not be used, demands.
    fn check(&self, check: Check, now_ms: u64) {
        let (shared, footprint) = (self.shared, self.shared.footprint());
        self.limit.follow_cgroup(footprint.resident(), now_ms, || shared.kernel.memory_limit());
        if self.limit().is_some() || shared.gauges.has_limit.get() {
            shared.gauges.has_limit.set(self.limit().is_some());
            shared.gauges.headroom.set(self.limit.headroom(footprint));
        }
        let has_grown = check == Check::Grew;
        match self.limit.excess(footprint, has_grown, now_ms) {
            Some(Excess { is_for_limit: true, .. }) => {
                let state = &mut *self.state.lock();
                self.caches.iter().for_each(|cache| cache.large.empty());
                // Whoever had the lock may have done the work.
                if let Some(excess) = self.limit.excess(shared.footprint(), has_grown, now_ms) {
                    self.reclaim(state, excess);
                }
            }
            excess
                if has_grown
                    && (excess.is_some() || shared.mblocks.total(|hints| hints.surplus.get()) > 0) =>
            {
                if let Some(mut state) = self.state.try_lock() {
                    let released = self.release_with(PageHeap::release_overshoot);
                    let left = excess
                        .map(|excess| Excess { bytes: excess.bytes.saturating_sub(released), ..excess });
                    left.filter(|left| left.bytes > 0).inspect(|&left| self.reclaim(&mut state, left));
                }
            }
            _ => {}
        }
    }

    fn reclaim(&self, state: &mut State, excess: Excess) {
        let left = excess.bytes.saturating_sub(self.release_hugepages(state, excess.bytes));
        let started_ms = self.shared.kernel.now_ms();
        let mut search = || {
            self.policy.may_split && state.reclaim.release(self.arenas, state.now, left, excess.is_for_limit)
        };
        if left > 0 && !search() {
            self.limit.note_exhausted(
                excess,
                self.shared.footprint().slack,
                started_ms..self.shared.kernel.now_ms(),
            );
        }
    }

    /// Empties every thread's cache, releases every free hugepage, and returns the bytes released.
    pub fn trim(&self) -> usize {
        let state = &mut *self.state.lock();
        self.caches.close_all(0);
        self.caches.empty_closed();
        self.release_hugepages(state, usize::MAX)
    }

    /// Releases every page that holds no object, even where that splits a transparent hugepage.
    pub fn release_free_pages(&self) {
        let state = &mut *self.state.lock();
        Reclaim::default().release(self.arenas, state.now, usize::MAX, true);
    }

    /// After a request has failed: frees all the memory and address space that can be freed.
    #[cold]
    pub fn make_room(&self) {
        self.trim();
        let _state = self.state.lock();
        self.shared.mblocks.page_heaps().iter().for_each(PageHeap::unmap_retained);
    }

    /// In a forked child, which has no helper thread and may never call the heap again.
    ///
    /// Inherited free memory is not warm, since each write would copy it, so whole hugepages go back
    /// now. A helper starts only if much more is left, as a child may count on having one thread.
    pub fn after_fork(&self) {
        if self.shared.pacer.restart() {
            let mut state = self.state.lock();
            self.release_hugepages(&mut state, usize::MAX);
            let is_much_left = self.shared.footprint().slack >= state.settled_slack + WORTH_A_CHILDS_HELPER;
            drop(state);
            if is_much_left && self.policy.may_split {
                self.poll();
            }
        }
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.state);
    }
}
