//! An arena: a lock, and the chunks and spans of one node that it guards.
//!
//! Objects have no owning thread: any thread may cache any object, and gives it back to the arena
//! of its chunk. So nothing is stranded when a thread exits or falls asleep.
//!
//! An arena takes MBlocks only from the free lists. Growth and release happen with its lock dropped.
//! A free that finds the lock taken is `deferred`.
#![allow(unsafe_code, reason = "declares the record placed")]

#[cfg(any(test, fuzzing))]
mod audit;
mod chunks;
mod deferred;
mod idle;
mod spans;

pub(super) use chunks::{BlockRequest, Taken};
pub(super) use deferred::Freed;
pub(super) use idle::Withdrawn;
pub(super) use spans::shift_down;

use deferred::Deferred;

use super::chunk::Chunk;
use super::class::Class;
use super::large_stacks::LargeStacks;
use super::scheduler::Check;
use super::shared::Shared;
use super::span::Span;
use super::totals::Cache;
use crate::heap::tuning::{DEFERRED_PER_LOCK, GAUGE_STEP, SPAN_LISTS, UNOFFERED};
use crate::mblock::{Home, Node, Placement};
use crate::meta::{Buckets, Flag, Gauge, List, MBLOCK, Placed, Record, Slot, Table, U64, Word};
use crate::sync::{Guard, HeldLocks, Mutex, Wait};
use crate::sys::Backing;

/// Fields that any thread reads come first, on cache lines that stay unwritten.
#[repr(C, align(128))]
pub(super) struct Arena {
    shared: Record<Shared>,
    /// Not zero, and different for each arena of the heap.
    pub id: u16,
    pub node: Record<Node>,
    /// The backing to try first.
    backing: Backing,
    /// Whether it may have left more than `GAUGE_STEP` out of the gauges.
    has_raised_step: Flag,
    /// Made when a thread first recycles one of its large objects.
    pub large_stacks: Slot<LargeStacks>,
    pub deferred: Deferred,
    /// Hints for choosing an arena: how many threads are bound to it, whether much of it is free, who
    /// last had it, and about when.
    pub users: Gauge,
    pub has_room: Flag,
    pub last_user: Word,
    pub last_used_ms: U64,
    /// Copies of what the heap's gauges were not told yet.
    unreported: Word,
    unreported_released: Word,
    home: Home,
    state: Mutex<ArenaState>,
}

// SAFETY: its only constructor places it.
unsafe impl Placed for Arena {}

/// The bytes in an arena's free blocks and free objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FreeBytes {
    /// The released ones among them too.
    pub all: usize,
    pub released: usize,
}

struct ArenaState {
    /// What `free` has gained since the heap's gauges were last told.
    unreported: isize,
    unreported_released: isize,
    /// How large that may get, and whether it was a gain the last time.
    step: usize,
    has_reported_gain: bool,
    /// The first of the deferred frees that were taken from their stack, or zero.
    backlog: usize,
    free: [FreeBytes; Backing::COUNT],
    /// For each placement, a hint: the MBlock in which the newest large object ends.
    last_tail: [usize; Placement::COUNT],
    /// Each class's spans that have both free and lent objects, in lists from fullest to emptiest.
    partial: Table<[List<Span>; SPAN_LISTS], { Class::COUNT }>,
    /// For each placement, listed by their longest run of free blocks.
    chunks: Table<Buckets<Chunk>, { Placement::COUNT }>,
}

impl Arena {
    #[inline(never)]
    pub fn new(shared: Record<Shared>, id: u16, node: Record<Node>, home: Home) -> Option<Record<Self>> {
        let metadata = shared.mblocks.metadata();
        let state = ArenaState {
            unreported: 0,
            unreported_released: 0,
            step: GAUGE_STEP,
            has_reported_gain: false,
            backlog: 0,
            free: Default::default(),
            last_tail: [0; Placement::COUNT],
            partial: metadata.table(|| [List::EMPTY; _])?,
            chunks: metadata.try_table(|_| Buckets::new(metadata))?,
        };
        // A few samples are not worth a hugetlb page.
        let is_for_samples =
            shared.mblocks.profile_node.is_some_and(|profile| core::ptr::eq(&*profile, &*node));
        let is_hugetlb = shared.backing.hugetlb_size().is_some();
        metadata.place(|| Self {
            backing: if is_for_samples && is_hugetlb { Backing::Thp } else { shared.backing },
            unreported: Word::default(),
            unreported_released: Word::default(),
            state: Mutex::new(state),
            shared,
            id,
            node,
            home,
            has_raised_step: Flag::default(),
            large_stacks: Slot::empty(),
            deferred: Deferred::default(),
            users: Gauge::default(),
            has_room: Flag::default(),
            last_user: Word::default(),
            last_used_ms: U64::default(),
        })
    }

    /// The free bytes that the heap's gauges lack, and the released ones among them. It takes no lock.
    pub fn unreported(&self) -> [isize; 2] {
        let aside =
            self.deferred.bytes.get() + self.large_stacks.get().map_or(0, |stacks| stacks.bytes.get());
        [self.unreported.get().wrapping_add(aside), self.unreported_released.get()].map(usize::cast_signed)
    }

    /// Waits for as long as it takes, and finishes all deferred frees.
    pub fn lock(&self) -> LockedArena<'_> {
        self.locked(self.state.lock(), usize::MAX)
    }

    #[inline]
    pub fn try_lock(&self, wait: Wait) -> Option<LockedArena<'_>> {
        let state = self.state.try_lock(wait)?;
        Some(self.locked(state, if wait.is_unbounded() { usize::MAX } else { DEFERRED_PER_LOCK }))
    }

    #[inline]
    fn locked<'a>(&'a self, state: Guard<'a, ArenaState>, most_deferred: usize) -> LockedArena<'a> {
        let mut locked = LockedArena { arena: self, shared: &self.shared, state };
        if self.deferred.bytes.get() > 0 {
            locked.finish_deferred(most_deferred);
        }
        locked
    }

    /// For the scavenger: finishes deferred frees, and brings the gauges up to date. Says whether it could.
    pub fn settle(&self, wait: Wait) -> bool {
        if (self.has_raised_step.get() || self.deferred.bytes.get() > 0)
            && let Some(mut locked) = self.try_lock(wait)
        {
            locked.report();
            locked.set_step(GAUGE_STEP);
        }
        self.deferred.bytes.get() == 0
    }

    /// For a forked child: finishes the deferred frees, and forgets any that were counted and never pushed.
    pub fn recount_deferred(&self) {
        if self.deferred.bytes.signed() != 0 {
            drop(self.lock());
            self.deferred.bytes.add(-self.deferred.bytes.signed());
        }
    }

    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        if let Some(stacks) = self.large_stacks.get() {
            stacks.hold_locks(held);
        }
        held.hold(&self.state);
    }
}

/// An arena whose lock is held. `chunks` shares out blocks, `spans` objects, and `idle` lends free
/// pages to the scavenger.
pub(super) struct LockedArena<'a> {
    arena: &'a Arena,
    shared: &'a Shared,
    state: Guard<'a, ArenaState>,
}

impl<'a> LockedArena<'a> {
    pub fn arena(&self) -> &'a Arena {
        self.arena
    }

    pub fn free_bytes(&self, backing: Backing) -> FreeBytes {
        self.state.free[backing as usize]
    }

    pub fn owns(&self, chunk: &Chunk) -> bool {
        chunk.arena.get() == self.arena.id
    }

    #[inline(always)]
    fn count_free(&mut self, chunk: &Chunk, bytes: isize) {
        let free = &mut self.state.free[usize::from(chunk.backing.get()) % Backing::COUNT];
        free.all = free.all.wrapping_add_signed(bytes);
        self.state.unreported += bytes;
    }

    fn count_released(&mut self, chunk: &Chunk, bytes: isize) {
        let free = &mut self.state.free[usize::from(chunk.backing.get()) % Backing::COUNT];
        free.released = free.released.wrapping_add_signed(bytes);
        self.state.unreported_released += bytes;
        self.arena.unreported_released.set(self.state.unreported_released.cast_unsigned());
    }

    fn set_step(&mut self, step: usize) {
        self.shared.resize_cache(Cache::Unreported, step as isize - self.state.step as isize);
        self.state.step = step;
        self.arena.has_raised_step.set_if_changed(step > GAUGE_STEP);
    }

    #[cold]
    fn report_and_adapt(&mut self) {
        let is_gain = self.state.unreported > 0;
        let is_undoing = core::mem::replace(&mut self.state.has_reported_gain, is_gain) != is_gain;
        let most = self.shared.guidance.tolerance().clamp(GAUGE_STEP, UNOFFERED);
        self.set_step((self.state.step << u32::from(is_undoing)).min(most));
        self.report();
    }

    fn report(&mut self) {
        let shared = self.shared;
        let state = &mut *self.state;
        let free = core::mem::take(&mut state.unreported);
        let released = core::mem::take(&mut state.unreported_released);
        let holes: usize = state.free.iter().map(|free| free.all - free.released).sum();
        self.arena.has_room.set(holes >= MBLOCK);
        self.arena.unreported_released.set(0);
        shared.arena_totals.report(free, released);
        // Split hugepages may have become dense again.
        shared.scheduler.notice_if(released < 0);
        if shared.guidance.has_limit() {
            shared.scheduler.ask_for(Check::Changed);
        }
    }
}

impl Drop for LockedArena<'_> {
    #[inline]
    fn drop(&mut self) {
        let state = &*self.state;
        if state.unreported.unsigned_abs() >= state.step
            || state.unreported_released.unsigned_abs() >= GAUGE_STEP
        {
            self.report_and_adapt();
        }
        self.arena.unreported.set(self.state.unreported.cast_unsigned());
    }
}
