//! An arena: a lock, and the chunks and spans of one node that it guards.
//!
//! Objects have no owning thread: any thread may cache any object, and gives it back to the arena
//! of its chunk. So nothing is stranded when a thread exits or falls asleep.
//!
//! An arena takes MBlocks only from the free lists. Growth and release happen with its lock dropped.

#[cfg(any(test, fuzzing))]
mod audit;
mod chunks;
mod idle;
mod spans;

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(super) use chunks::{Request, Taken};
pub(super) use spans::shift_down;

use super::chunk::Chunk;
use super::class::Class;
use super::shared::Shared;
use super::span::Span;
use crate::mblock::{Node, Placement};
use crate::meta::{Buckets, List, U64, Word};
use crate::sync::{Guard, HeldLocks, Mutex};
use crate::sys::Backing;
use crate::tuning::{GAUGE_STEP, SPAN_LISTS};

#[repr(align(128))]
pub(super) struct Arena {
    state: Mutex<ArenaState>,
    shared: &'static Shared,
    /// Not zero, and different for each arena of the heap.
    pub id: u16,
    pub node: Node,
    pub node_id: u32,
    /// Hints for choosing an arena: how many threads are bound to it, who last took memory, and when.
    pub users: AtomicU32,
    pub last_user: Word,
    pub last_used_ms: U64,
}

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
    free: [FreeBytes; Backing::COUNT],
    /// For each placement, a hint: the MBlock in which the newest large object ends.
    last_tail: [usize; Placement::COUNT],
    /// Each class's spans that have both free and lent objects, in lists from fullest to emptiest.
    partial: [[List<Span>; SPAN_LISTS]; Class::COUNT],
    /// For each placement, listed by their longest run of free blocks.
    chunks: [Buckets<Chunk>; Placement::COUNT],
}

impl Arena {
    pub fn new(shared: &'static Shared, id: u16, node: Node) -> Self {
        let state = ArenaState {
            unreported: 0,
            unreported_released: 0,
            free: Default::default(),
            last_tail: [0; Placement::COUNT],
            partial: [const { [List::EMPTY; SPAN_LISTS] }; Class::COUNT],
            chunks: [Buckets::EMPTY; Placement::COUNT],
        };
        Self {
            state: Mutex::new(state),
            shared,
            id,
            node,
            node_id: node.id(),
            users: AtomicU32::new(0),
            last_user: Word::default(),
            last_used_ms: U64::default(),
        }
    }

    #[inline]
    pub fn lock(&self) -> LockedArena<'_> {
        LockedArena { arena: self, shared: self.shared, state: self.state.lock() }
    }

    pub fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.state);
    }
}

/// An arena whose lock is held. `chunks` shares out blocks, `spans` objects, and `idle` lends free
/// pages to the scavenger.
pub(super) struct LockedArena<'a> {
    arena: &'a Arena,
    shared: &'static Shared,
    state: Guard<'a, ArenaState>,
}

impl LockedArena<'_> {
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
    }

    #[cold]
    fn report(&mut self) {
        let (gauges, state) = (&self.shared.gauges, &mut *self.state);
        let (free, released) =
            (core::mem::take(&mut state.unreported), core::mem::take(&mut state.unreported_released));
        gauges.dirty.add(free - released);
        gauges.released.add(released);
        if gauges.dirty.get() < gauges.settled.get() {
            gauges.settled.set(gauges.dirty.get());
        }
        if free < 0 && released < 0 {
            gauges.refaulted.fetch_add(free.max(released).unsigned_abs(), Relaxed);
        }
        // Split hugepages may have become dense again.
        self.shared.pacer.notice_if(released < 0);
        self.shared.note_change();
    }
}

impl Drop for LockedArena<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.state.unreported.unsigned_abs() | self.state.unreported_released.unsigned_abs() >= GAUGE_STEP
        {
            self.report();
        }
    }
}
