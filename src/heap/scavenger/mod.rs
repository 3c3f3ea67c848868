//! Decides when memory goes back to the kernel, and when a hugepage is split or collapsed.
//!
//! It works in *ticks*, on a helper thread or else on the program's own, from the time that another
//! part notices something until a tick finds nothing left to do. Each tick sweeps the thread caches,
//! releases whole hugepages that demand has left alone, and walks the rest within a budget of time.
//! Apart from that, a *check* releases at once what the limit or the heap's growth demands.
//!
//! Its lock is held while pages are out of circulation, so `fork`, which takes it, loses none.
//! Allocation waits for that lock only over the limit, and only while the holder makes progress.

mod check;
mod compaction;
mod delay;
mod hugepage;
mod limit;
mod patience;
mod plan;
mod sweep;
mod trim;

use core::time::Duration;

use compaction::{Compaction, Reading};
use delay::Delay;
use hugepage::{Age, Stranded, Worker};
use limit::{Limit, NO_LIMIT};
use patience::Patience;
use sweep::{Reclaim, Sweep};

use super::arenas::Arenas;
use super::cache::{CacheRegistry, Request};
use super::large::LargeObjects;
use super::pacer::{Check, Ticker};
use super::shared::Shared;
use crate::mblock::{PageHeap, Releaser};
use crate::meta::{Flag, MBLOCK, U64, Word};
use crate::sync::{HeldLocks, SlowMutex, Wait};
use crate::tuning::{
    BUSY_LOOK_TICKS, CALLER_BUDGET_MS, HELPER_BUDGET_MS, MAX_DELAY_TICKS, MAX_LOOK_TICKS, TICK_MS,
    WORTH_FINISHING, WORTH_SWEEPING, WORTH_WATCHING,
};

/// How a heap gives memory back.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// Whether transparent hugepages may be split, and large objects put on small pages.
    pub may_split: bool,
    /// Whether the kernel may be asked only to map, advise and unmap, so that nothing can be measured.
    pub is_confined: bool,
    /// The soft limit. `None` follows the cgroup's.
    pub limit: Option<usize>,
    /// Starts a thread that calls `helper_tick` until that returns false, and says whether it did.
    pub start_helper: fn() -> bool,
    /// Whether this call may try that. If not, the callers tick until the first that may.
    pub may_start_helper: fn() -> bool,
}

impl Policy {
    /// It splits, measures and follows the cgroup's limit, and has no helper.
    pub const DEFAULT: Self = Self {
        may_split: true,
        is_confined: false,
        limit: None,
        start_helper: || false,
        may_start_helper: || true,
    };
}

struct State {
    /// Counts ticks. It starts so late that a chunk that was never marked is due for it.
    now: u32,
    for_hugepages: Patience,
    for_pages: Patience,
    compaction: Compaction,
    /// Whether the thread caches were asked for a sign of life at the last tick.
    is_asking: bool,
    stranded: Stranded,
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
    delay: Delay,
    most_resident: Word,
    last_tick_ms: U64,
    /// Set while a call waits for the lock, so that a tick ends early.
    is_wanted: Flag,
    is_trimming: Flag,
    /// Whether a helper was wanted during a call that could not start one.
    is_helper_put_off: Flag,
    /// One more than the bytes that had gone back when the holder was last seen to stall.
    stalled_at: Word,
    state: SlowMutex<State>,
}

/// A memory cgroup does not count hugetlb pages, so such a heap may well be larger than its limit.
fn default_limit(shared: &Shared) -> Option<usize> {
    shared.backing.hugetlb_size().map(|_| NO_LIMIT)
}

impl Scavenger {
    pub(super) fn new(
        arenas: &'static Arenas,
        large: &'static LargeObjects,
        caches: &'static CacheRegistry,
        policy: Policy,
    ) -> Self {
        let state = State {
            now: MAX_DELAY_TICKS + 1,
            for_hugepages: Patience::NEW,
            for_pages: Patience::NEW,
            compaction: Compaction::Off,
            is_asking: false,
            stranded: Stranded::default(),
            sweep: Sweep::default(),
            reclaim: Reclaim::default(),
            wants_walk: false,
            next_look: 0,
            look_interval: 1,
            owes_look: false,
            is_watching: false,
            settled_slack: 0,
        };
        Self {
            shared: arenas.shared,
            arenas,
            large,
            caches,
            policy,
            limit: Limit::new(policy.limit.or(default_limit(arenas.shared))),
            delay: Delay::default(),
            most_resident: Word::new(0),
            last_tick_ms: U64::new(0),
            is_wanted: Flag::new(false),
            is_trimming: Flag::new(false),
            is_helper_put_off: Flag::new(false),
            stalled_at: Word::new(0),
            state: SlowMutex::new(state),
        }
    }

    /// The soft limit that is in force.
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.bytes()).filter(|&bytes| bytes != NO_LIMIT)
    }

    /// The highest footprint so far with untouched capacity, of which `resident` is the newest.
    pub fn peak(&self, resident: usize) -> usize {
        self.most_resident.raise_to(resident)
    }

    /// Changes how long free memory stays. `None` adapts to the program. The next poll acts on that.
    pub fn set_delay(&self, delay: Option<Duration>) {
        self.delay.choose(delay);
        self.shared.pacer.notice_if(self.shared.footprint().slack >= self.shared.scaled(WORTH_FINISHING));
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
        if pacer.take_metadata_request() {
            self.shared.mblocks.metadata().replenish();
        }
        if let Some(check) = pacer.take_check() {
            self.check(check, now_ms);
        }
        let ticks_due = || now_ms.saturating_sub(self.last_tick_ms.get()) / TICK_MS;
        let mut wants_helper = pacer.try_start();
        if wants_helper {
            self.last_tick_ms.set(now_ms);
        } else if pacer.is_left_to_callers()
            && ticks_due() > 0
            && let Some(mut state) = self.state.try_lock(Wait::Never)
            && let ticks @ 1.. = ticks_due()
        {
            self.last_tick_ms.set(now_ms);
            let has_work = self.tick(&mut state, ticks.min(MAX_DELAY_TICKS.into()) as u32, Ticker::Callers);
            // What kept the helper from starting may have passed.
            wants_helper = (has_work || !pacer.try_stop(Ticker::Callers)) && pacer.try_relieve_callers();
        }
        if wants_helper || self.is_helper_put_off.get() {
            self.start_helper(wants_helper);
        }
    }

    /// With `has_turn`, the caller has handed the ticks to a helper already.
    fn start_helper(&self, has_turn: bool) {
        let (pacer, may_start) = (&self.shared.pacer, (self.policy.may_start_helper)());
        self.is_helper_put_off.set_if_changed(!may_start);
        if (has_turn || (may_start && pacer.try_relieve_callers()))
            && !(may_start && (self.policy.start_helper)())
        {
            pacer.leave_to_callers();
        }
    }

    /// Runs one tick on the helper thread, and says whether that thread must go on.
    pub fn helper_tick(&self) -> bool {
        let Some(mut state) = self.state.try_lock(Wait::UnlessForking) else { return true };
        let has_work = self.tick(&mut state, 1, Ticker::Helper);
        drop(state);
        self.check(Check::Changed, self.shared.kernel.now_ms());
        has_work || !self.shared.pacer.try_stop(Ticker::Helper)
    }

    /// Whether a call waits for the lock, so that a tick should end early.
    pub(super) fn is_wanted(&self) -> bool {
        self.is_wanted.get()
    }

    pub fn has_work(&self) -> bool {
        self.shared.pacer.has_work()
    }

    /// For a helper that serves many heaps: whether it must tick this one. It takes over from the callers.
    pub fn wants_helper(&self) -> bool {
        self.shared.pacer.is_left_to_helper() || self.shared.pacer.try_relieve_callers()
    }

    /// For a helper thread that ends before its work does.
    pub fn helper_quits(&self) {
        self.shared.pacer.stop(Ticker::Helper);
    }

    /// Runs `release` on each page heap, and returns the sum of its results.
    fn release_with(&self, wait: Wait, mut release: impl FnMut(&PageHeap, Releaser<'_>) -> usize) -> usize {
        let releaser = Releaser { wait, on_release: &|run| self.shared.page_map.discard_span_tables(run) };
        self.shared.mblocks.page_heaps().map(|page_heap| release(page_heap, releaser)).sum()
    }

    /// Releases whole hugepages, up to `bytes`, and returns their size.
    fn release_hugepages(&self, _: &mut State, mut bytes: usize, wait: Wait) -> usize {
        self.release_with(wait, |page_heap, releaser| {
            let whole = bytes.saturating_add(page_heap.context.granule * MBLOCK - 1);
            let released = page_heap.release(whole, releaser);
            bytes = bytes.saturating_sub(released);
            released
        })
    }

    /// Ends a period of `ticks` ticks, and says whether there is more to do.
    fn tick(&self, state: &mut State, ticks: u32, ticker: Ticker) -> bool {
        let (shared, started_ms) = (self.shared, self.shared.kernel.now_ms());
        let (wait, budget_ms) = if ticker == Ticker::Helper {
            (Wait::UnlessForking, HELPER_BUDGET_MS)
        } else {
            (Wait::Long, CALLER_BUDGET_MS)
        };
        // What the caches and arenas may hold counts before they give it up.
        let is_holding_much = shared.gauges.cache_capacity.get() > shared.scaled(WORTH_SWEEPING);
        let is_settled = state.stranded.restore(self.arenas, wait) & self.arenas.settle(wait);
        let noticed = shared.pacer.take_notice();
        let before = state.now;
        state.now = before.wrapping_add(ticks);
        self.sweep_caches(state, noticed, is_holding_much);
        let opened = shared.mblocks.total(|hints| hints.opened.get());
        state.for_hugepages.update(opened, started_ms);
        let history = self.delay.history(state.for_hugepages.ticks, before, state.now);
        let released = history.filter(|history| history.ended > 0).map_or(0, |history| {
            self.release_with(wait, |heap, releaser| {
                heap.release_idle(history.ended, history.window, releaser)
            })
        });
        state.for_hugepages.note_release(released, opened, started_ms);
        let may_go_on = || !self.is_wanted() && shared.kernel.now_ms().saturating_sub(started_ms) < budget_ms;
        // A long delay would otherwise cost a walk at every tick until it is over.
        let is_deferred =
            history.is_none_or(|history| history.ended == 0) && core::mem::take(&mut state.wants_walk);
        let is_walking = self.policy.may_split && self.walk(state, noticed, wait, &may_go_on);
        state.wants_walk = history.is_some() && (state.wants_walk || is_deferred);
        let surplus = shared.mblocks.total(|hints| hints.surplus.get() + hints.deferred.get());
        let has_more = is_walking
            || state.wants_walk
            || (history.is_some() && surplus >= shared.scaled(WORTH_FINISHING));
        noticed || state.is_asking || !is_settled || has_more
    }

    fn sweep_caches(&self, state: &mut State, noticed: bool, is_holding_much: bool) {
        let (shared, gauges) = (self.shared, &self.shared.gauges);
        if noticed || gauges.is_compacting.get() {
            let (dirty, used, bypassed) =
                (gauges.dirty.get(), shared.footprint().used, gauges.bypassed.get());
            let compacts =
                state.compaction.update(Reading { dirty, used, bypassed, now_ms: shared.kernel.now_ms() });
            gauges.is_compacting.set_if_changed(compacts);
            // While the heap compacts, any free may empty a page. Otherwise only more slack is news.
            gauges.settled.set_if_changed(if compacts { 0 } else { dirty });
        }
        let request = if noticed && gauges.is_compacting.get() { Request::Compact } else { Request::Review };
        let request = (noticed || is_holding_much).then_some(request);
        if state.is_asking || request.is_some() {
            state.is_asking = self.caches.sweep(request);
        }
    }

    /// Walks the hugepages that are partly in use, if that is due. Says whether a look will be.
    fn walk(&self, state: &mut State, noticed: bool, wait: Wait, may_go_on: &dyn Fn() -> bool) -> bool {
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
        let refaulted = shared.gauges.refaulted.get();
        state.for_pages.update(refaulted, now_ms);
        let needed = self.delay.ticks(state.for_pages.ticks.max(state.for_hugepages.ticks));
        let age = Age { now: state.now, needed };
        let worker = Worker { arenas: self.arenas, wait, stranded: &state.stranded };
        let (released, findings) = state.sweep.advance(worker, age, may_go_on);
        state.for_pages.note_release(released, refaulted, now_ms);
        let Some(findings) = findings else { return true };
        let slack = shared.footprint().slack;
        state.settled_slack =
            slack.saturating_sub(findings.releasable + shared.mblocks.total(|hints| hints.surplus.get()));
        state.wants_walk |=
            findings.is_ripening || (findings.has_changed && slack >= shared.scaled(WORTH_FINISHING));
        if state.sweep.looks {
            let watched = findings.watched + self.large.sampler.examine_bodies(may_go_on);
            let is_progressing = findings.collapsed > 0 || !may_go_on();
            state.look_interval =
                if is_progressing { 1 } else { (2 * state.look_interval).min(MAX_LOOK_TICKS) };
            state.next_look = state.now + state.look_interval;
            (state.owes_look, state.is_watching) =
                (findings.is_ripening && needed != delay::NEVER, watched >= WORTH_WATCHING);
            shared.gauges.untouched.set(findings.untouched);
        }
        state.owes_look || state.is_watching
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.state);
    }
}
