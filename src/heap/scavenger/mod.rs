//! Gives memory back to the kernel, and keeps dense memory on hugepages.
//!
//! | Part | Job |
//! |---|---|
//! | `controller`, `plan`, `timer`, `compaction` | policy, with no kernel: how much to keep, what to split, when to walk |
//! | `choices` | the limit and the decay time that are in force |
//! | `hugepage`, `walker` | splits and collapses hugepages |
//! | `check` | acts at once, inside the call that has freed hugepages or grown the heap |
//! | `tick` | acts on what has stayed unused, on the helper thread or else inside the program's calls |
//! | `trim` | acts on demand, and around `fork` |
//!
//! Its lock is held while pages are out of circulation, so `fork` and the statistics, which take it, miss none.
//! Allocation waits for that lock only while free memory exceeds what the limit allows, and only while the holder makes progress.

mod check;
mod choices;
mod compaction;
mod controller;
mod hugepage;
mod plan;
mod tick;
mod timer;
mod trim;
mod walker;

use core::time::Duration;

use check::Exhausted;
use choices::{Choices, NO_LIMIT};
use compaction::Compaction;
use controller::{Controller, Reading};
use hugepage::{PendingRestore, Worker};
#[cfg(all(test, not(loom)))]
pub(super) use tick::HELPER_BUDGET_MS;
use timer::Timer;
use walker::Walker;

use super::arenas::Arenas;
use super::cache::CacheRegistry;
use super::scheduler::Check;
use super::shared::Shared;
use crate::heap::tuning::{UNOFFERED, WORTH_RELEASING};
use crate::mblock::{Hints, PageHeap, Releaser};
use crate::meta::{Flag, MBLOCK, Record, TICK_MS, Tick, U64, Word};
use crate::sync::{HeldLocks, SlowMutex, Wait};

/// How a heap gives memory back.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// Whether transparent hugepages may be split, and objects put on small pages.
    pub may_split: bool,
    /// Whether a process may have many such heaps, as it may of shared libraries. Each then keeps less.
    pub is_one_of_many: bool,
    /// The soft limit. `None` follows the cgroup's.
    pub limit: Option<usize>,
    /// Wakes the thread that calls `helper_tick` until that returns false, and says whether there is one.
    pub wake_helper: fn() -> bool,
}

impl Policy {
    /// It splits, follows the cgroup's limit, and has no helper.
    pub const DEFAULT: Self =
        Self { may_split: true, is_one_of_many: false, limit: None, wake_helper: || false };
}

/// What the scavenger's lock guards.
struct State {
    controller: Controller,
    walker: Walker,
    timer: Timer,
    compaction: Compaction,
    pending_restore: PendingRestore,
    exhausted: Exhausted,
    /// The last tick that has run.
    ticked_at: Tick,
    /// Whether the thread caches were asked for a sign of life at that tick, so that another sweep must follow.
    is_sweeping: bool,
}

pub(crate) struct Scavenger {
    shared: Record<Shared>,
    arenas: Record<Arenas>,
    caches: Record<CacheRegistry>,
    policy: Policy,
    choices: Choices,
    most_resident: Word,
    /// When the program's own calls next have work to do, if the ticks are theirs.
    next_call_ms: U64,
    /// Set while a call waits for the lock, so that a tick ends early.
    is_wanted: Flag,
    is_trimming: Flag,
    /// One more than the bytes that had gone back when the holder was last seen to stall.
    stalled_at: Word,
    state: Record<SlowMutex<State>>,
}

/// A memory cgroup does not count hugetlb pages, so such a heap may well be larger than its limit.
fn default_limit(shared: &Shared) -> Option<usize> {
    shared.backing.hugetlb_size().map(|_| NO_LIMIT)
}

impl Scavenger {
    #[inline(never)]
    pub(super) fn new(arenas: Record<Arenas>, caches: Record<CacheRegistry>, policy: Policy) -> Option<Self> {
        let shared = arenas.shared;
        let state = shared.mblocks.metadata().place(|| {
            SlowMutex::new(State {
                controller: Controller::new(shared.scaled(WORTH_RELEASING / 2), shared.scaled(UNOFFERED)),
                walker: Walker::default(),
                timer: Timer::OFF,
                compaction: Compaction::Off,
                pending_restore: PendingRestore::default(),
                exhausted: Exhausted::default(),
                ticked_at: Tick::LONG_AGO,
                is_sweeping: false,
            })
        })?;
        let choices = Choices::default();
        choices.choose_limit(policy.limit.or(default_limit(&shared)));
        Some(Self {
            shared,
            arenas,
            caches,
            policy,
            choices,
            most_resident: Word::new(0),
            next_call_ms: U64::new(0),
            is_wanted: Flag::new(false),
            is_trimming: Flag::new(false),
            stalled_at: Word::new(0),
            state,
        })
    }

    /// The soft limit that is in force.
    pub fn limit(&self) -> Option<usize> {
        self.choices.limit(&*self.shared.kernel).bytes()
    }

    /// Changes the soft limit. `None` is the default. The next poll releases what that demands.
    pub fn set_limit(&self, limit: Option<usize>) {
        self.choices.choose_limit(limit.or(default_limit(&self.shared)));
        self.arenas.settle(Wait::Long);
        self.shared.scheduler.ask_for(Check::Changed);
    }

    /// Changes how long free memory stays. `None` adapts to the program. The next poll acts on that.
    pub fn set_delay(&self, delay: Option<Duration>) {
        self.choices.choose_delay(delay);
        let footprint = self.shared.footprint();
        self.shared
            .scheduler
            .notice_if(footprint.surplus + footprint.holes >= self.shared.scaled(WORTH_RELEASING / 2));
        self.shared.scheduler.ask_for(Check::Changed);
    }

    /// The highest footprint so far with untouched capacity, of which `resident` is the newest.
    pub fn peak(&self, resident: usize) -> usize {
        self.most_resident.raise_to(resident)
    }

    pub(super) fn forget_peak(&self) {
        self.most_resident.set(0);
    }

    /// Acts on what slow paths have asked for. The caller holds no lock.
    #[inline]
    pub fn poll(&self) {
        if self.shared.scheduler.wants_poll() {
            self.answer_poll();
        }
    }

    #[cold]
    pub(super) fn answer_poll(&self) {
        let scheduler = &self.shared.scheduler;
        let now_ms = self.shared.kernel.now_ms();
        if scheduler.take_metadata_request() {
            self.shared.mblocks.metadata().replenish();
        }
        let check = scheduler.take_check();
        if let Some(check) = check {
            self.check(check, now_ms);
        }
        let wants_helper = if scheduler.try_start() {
            self.next_call_ms.set(now_ms + TICK_MS);
            true
        } else {
            // A helper may have started since the last tick, and a heap that has grown may now get one.
            scheduler.is_left_to_callers()
                && (self.tick_inside_call(now_ms) || check == Some(Check::Grew))
                && scheduler.try_relieve_callers()
        };
        if wants_helper && !(self.policy.wake_helper)() {
            scheduler.leave_to_callers();
        }
    }

    pub fn has_work(&self) -> bool {
        self.shared.scheduler.has_work()
    }

    /// For the helper: whether it must tick this heap. It takes over from the callers, and takes up a notice that no call
    /// has answered, such as that of a fork.
    pub fn wants_helper(&self) -> bool {
        let scheduler = &self.shared.scheduler;
        scheduler.is_left_to_helper() || scheduler.try_relieve_callers() || scheduler.try_start()
    }

    /// For a helper thread that ends. The program's calls go on with any work that it has left.
    pub fn helper_quits(&self) {
        if self.shared.scheduler.is_left_to_helper() {
            self.shared.scheduler.leave_to_callers();
        }
    }

    /// Runs `count` while no memory is in the scavenger's hands. Such memory is free but on no list, so it would seem to be
    /// in use. Nothing goes back to the kernel meanwhile, and `count` may not allocate.
    pub(super) fn while_paused<R>(&self, count: impl FnOnce() -> R) -> R {
        let _state = self.state.lock();
        count()
    }

    fn read(&self, now_ms: u64) -> Reading {
        let shared = self.shared;
        Reading {
            now: Tick::at_ms(now_ms),
            footprint: shared.footprint(),
            dense: shared.in_use_on_hugepages(),
            faulted: shared.mblocks.total(Hints::opened).wrapping_add(shared.arena_totals.refaulted()),
            limit: self.choices.limit(&*shared.kernel),
            delay: self.choices.delay(),
        }
    }

    fn worker<'a>(&'a self, pending_restore: &'a PendingRestore, wait: Wait) -> Worker<'a> {
        Worker { arenas: &self.arenas, wait, pending_restore, may_split: self.policy.may_split }
    }

    /// Runs `release` on each page heap with the bytes that are still to go, and returns the bytes that went.
    fn release_with(
        &self,
        _: &mut State,
        bytes: usize,
        wait: Wait,
        release: impl Fn(&PageHeap, usize, Releaser<'_>) -> usize,
    ) -> usize {
        let releaser = Releaser { wait, on_release: &|run| self.shared.page_map.discard_span_tables(run) };
        let mut released = 0;
        for page_heap in self.shared.mblocks.page_heaps() {
            if released < bytes {
                let whole = (bytes - released).saturating_add(page_heap.context.granule * MBLOCK - 1);
                released += release(page_heap, whole, releaser);
            }
        }
        released
    }

    /// Releases about `bytes` in whole hugepages, and returns their size.
    fn release_hugepages(&self, state: &mut State, bytes: usize, wait: Wait) -> usize {
        self.release_with(state, bytes, wait, PageHeap::release)
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn is_wanted(&self) -> bool {
        self.is_wanted.get()
    }

    pub(super) fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.state);
    }
}
