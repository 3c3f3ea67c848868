//! One node's arenas, and which of them a thread takes memory from.
//!
//! Threads start in their node's first arena, so that many quiet ones share spans. A thread that keeps
//! meeting others moves to an emptier arena, and one that finds the holder stalled moves at once.
//! Each search looks at a few arenas, however many there are.

use core::ptr;

use super::arena::{Arena, LockedArena};
use super::bitmap::Bitmap;
use super::large_stacks::LargeStacks;
use super::scheduler::Check;
use super::shared::Shared;
use crate::heap::tuning::{
    ARENAS_PER_CPU, ARENAS_PER_SHARD, BYTES_TO_MOVE, COLLISIONS_TO_MOVE, MAX_STOLEN, PROBES, QUIET_MS,
    REQUESTS_PER_CLOCK,
};
use crate::mblock::{Home, Node};
use crate::meta::{Link, Record, Slot, U32, Word, seed_from_address};
use crate::sync::{HeldLocks, RETRY_MS, SlowMutex, Wait};

/// CPUs are told apart modulo this.
const CPUS: usize = 1024;

pub(super) struct NodeArenas {
    shared: Record<Shared>,
    pub node: Record<Node>,
    pub first: Record<Arena>,
    /// Filled from the front, and never emptied.
    slots: Record<[Slot<Arena>]>,
    count: Word,
    /// Held to make an arena or its stacks of large objects, so that `fork` knows of every lock.
    creating: SlowMutex<()>,
    /// The CPUs on which threads have met. Unlike any thread's mask, it includes isolated CPUs.
    cpus: Bitmap<{ CPUS / 64 }>,
}

impl NodeArenas {
    /// An arena's id is `first_id` plus its position.
    pub fn new(
        shared: Record<Shared>,
        node: Record<Node>,
        slots: Record<[Slot<Arena>]>,
        first_id: u16,
    ) -> Option<Self> {
        let first = Arena::new(shared, first_id, node, Home::default())?;
        let count = Word::default();
        slots.first()?.publish(first);
        count.set(1);
        Some(Self { shared, node, first, slots, count, creating: SlowMutex::new(()), cpus: Bitmap::empty() })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arena> {
        self.slots.iter().map_while(Slot::get)
    }

    /// The sum of `Arena::unreported`, estimated from up to `most` arenas that are spread evenly.
    pub fn unreported(&self, most: usize) -> [isize; 2] {
        let count = self.count.get();
        let read = count.min(most);
        let arenas = (0..read).filter_map(|index| self.slots.get(index * count / read)?.get());
        let sum = arenas.map(Arena::unreported).fold([0; 2], |sum, one| [sum[0] + one[0], sum[1] + one[1]]);
        sum.map(|sum| sum * count as isize / read.max(1) as isize)
    }

    /// Gives `None` if there are `most` already, or if another thread is making one.
    fn create(&self, most: usize) -> Option<&Arena> {
        if self.count.get() >= most {
            return None;
        }
        let _creating = self.creating.try_lock(Wait::Long)?;
        let position = Some(self.count.get()).filter(|&count| count < most)?;
        let slot = self.slots.get(position)?;
        let id = self.first.id + position as u16;
        let arena = Arena::new(self.shared, id, self.node, Home::new(position / ARENAS_PER_SHARD))?;
        slot.publish(arena);
        self.count.set(position + 1);
        slot.get()
    }

    /// The stacks of one of the node's arenas, made if need be.
    pub fn large_stacks_of<'a>(&self, arena: &'a Arena) -> Option<&'a LargeStacks> {
        if arena.large_stacks.get().is_none() {
            let _creating = self.creating.try_lock(Wait::Never)?;
            if arena.large_stacks.get().is_none() {
                arena.large_stacks.publish(LargeStacks::new(self.shared.mblocks.metadata())?);
            }
        }
        arena.large_stacks.get()
    }

    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.creating);
        for arena in self.iter() {
            arena.hold_locks(held);
        }
    }
}

/// A thread's binding to an arena. Only that thread uses it.
pub(super) struct Binding {
    arena: Link<Arena>,
    collisions: U32,
    bytes_taken: Word,
    requests: U32,
    /// The bytes that it has taken from arenas that other threads were using. A thread that has moved away from them
    /// by `note_cached` counts as having taken all that it may.
    stolen: Word,
    /// Where the next search starts.
    cursor: Word,
}

impl Binding {
    pub fn new() -> Self {
        Self {
            arena: Link::new(),
            collisions: U32::new(0),
            bytes_taken: Word::new(0),
            requests: U32::new(0),
            stolen: Word::new(0),
            cursor: Word::new(0),
        }
    }

    /// For a thread that exits.
    pub fn end(&self) {
        self.leave();
        self.stolen.set(0);
    }

    fn leave(&self) {
        if let Some(arena) = self.arena.get() {
            arena.users.add(-1);
        }
        self.arena.set(None);
        self.collisions.set(0);
        self.bytes_taken.set(0);
        self.requests.set(0);
    }

    fn move_to<'a>(&self, arena: &'a Arena) -> &'a Arena {
        self.leave();
        arena.users.add(1);
        self.arena.set(Some(Record::of(arena)));
        arena
    }

    fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

/// The thread that asks for memory: the node that it runs on, and its binding.
#[derive(Clone, Copy)]
pub(super) struct Client<'a> {
    pub arenas: &'a NodeArenas,
    pub binding: &'a Binding,
}

impl<'a> Client<'a> {
    /// The bound arena if that is on the node, and otherwise the node's first.
    #[inline]
    pub fn arena(self) -> &'a Arena {
        self.binding
            .arena
            .get()
            .filter(|arena| ptr::eq(&*arena.node, &*self.arenas.node))
            .unwrap_or(&self.arenas.first)
    }

    /// The next few arenas other than the thread's own.
    fn others(self) -> impl Iterator<Item = &'a Arena> {
        let own = self.arena();
        let count = self.arenas.count.get();
        let slots = &self.arenas.slots;
        // Threads that have just started must not all look at the same few.
        let offset = seed_from_address(self.binding.id()) / 128;
        let first = if count > PROBES { self.binding.cursor.get() + offset } else { 0 };
        self.binding.cursor.set(self.binding.cursor.get() + PROBES);
        let positions = (first..first + count.min(PROBES)).map(move |position| position % count);
        positions
            .filter_map(move |position| slots.get(position)?.get())
            .filter(move |&arena| !ptr::eq(arena, own))
    }

    /// Locks an arena of the node. The caller holds no lock.
    #[inline]
    pub fn lock(self) -> LockedArena<'a> {
        self.choose().try_lock(Wait::Long).unwrap_or_else(|| self.lock_another())
    }

    /// Binds the thread, or moves it if it keeps meeting others. The caller holds no lock.
    #[inline]
    pub fn choose(self) -> &'a Arena {
        let arena = self.arena();
        let binding = self.binding;
        if !binding.arena.is(arena) {
            return binding.move_to(arena);
        }
        if arena.last_user.get() != binding.id() {
            binding.collisions.set(binding.collisions.get().saturating_add(1));
            if binding.collisions.get() >= COLLISIONS_TO_MOVE && binding.bytes_taken.get() >= BYTES_TO_MOVE {
                return self.move_away(arena);
            }
        }
        arena
    }

    #[cold]
    fn move_away(self, from: &'a Arena) -> &'a Arena {
        let cpus = &self.arenas.cpus;
        let cpu = self.arenas.shared.kernel.current_cpu() % CPUS;
        if !cpus.contains(cpu..cpu + 1) {
            cpus.insert(cpu..cpu + 1);
        }
        let others_in = |arena: &&Arena| arena.users.get().saturating_sub(ptr::eq(*arena, from).into());
        let emptiest = [from].into_iter().chain(self.others()).min_by_key(others_in).unwrap_or(from);
        if others_in(&emptiest) > 0
            && let Some(created) = self.arenas.create(cpus.count() * ARENAS_PER_CPU)
        {
            return self.binding.move_to(created);
        }
        self.binding.move_to(emptiest)
    }

    /// The holder of the thread's arena has stalled, or the process is forking.
    #[cold]
    fn lock_another(self) -> LockedArena<'a> {
        let at_once = |arena: &'a Arena| arena.try_lock(Wait::Never);
        loop {
            let locked = (self.others().find_map(|arena| arena.try_lock(Wait::Short)))
                .or_else(|| self.arenas.create(usize::MAX).and_then(at_once))
                .or_else(|| self.arena().try_lock(Wait::Ms(RETRY_MS)));
            if let Some(locked) = locked {
                self.binding.move_to(locked.arena());
                return locked;
            }
        }
    }

    /// Runs `attempt`, which takes about `bytes`, in the thread's arena. Before the heap would grow, it
    /// tries quiet arenas and those with much room, which reuses the memory of exited and idle threads.
    #[inline]
    pub fn serve<R>(
        self,
        mut own: LockedArena<'_>,
        bytes: usize,
        mut attempt: impl FnMut(&mut LockedArena<'_>) -> Option<R>,
    ) -> Option<R> {
        self.binding.bytes_taken.set(self.binding.bytes_taken.get().saturating_add(bytes));
        let served = attempt(&mut own);
        if served.is_some() {
            self.note_served(own.arena());
        }
        drop(own);
        if served.is_some() || self.arenas.count.get() == 1 {
            served
        } else {
            self.serve_elsewhere(bytes, &mut attempt)
        }
    }

    #[inline(never)]
    fn serve_elsewhere<R>(
        self,
        bytes: usize,
        attempt: &mut dyn FnMut(&mut LockedArena<'_>) -> Option<R>,
    ) -> Option<R> {
        let now_ms = self.arenas.shared.kernel.now_ms();
        let stolen = &self.binding.stolen;
        self.others().find_map(|arena| {
            let is_quiet =
                arena.users.get() == 0 || now_ms.saturating_sub(arena.last_used_ms.get()) > QUIET_MS;
            let may_try = is_quiet || (stolen.get() < MAX_STOLEN && arena.has_room.get());
            if !may_try {
                return None;
            }
            let served = attempt(&mut arena.try_lock(Wait::Never)?)?;
            if is_quiet {
                self.note_served(self.binding.move_to(arena));
            } else {
                stolen.set(stolen.get() + bytes);
            }
            Some(served)
        })
    }

    /// The thread's own cache has served about `bytes`, which counts as a visit to its arena. Says whether the thread has
    /// moved to another for that. The caller holds no lock.
    pub fn note_cached(self, bytes: usize) -> bool {
        let before = self.arena();
        let arena = self.choose();
        self.note_recycled(arena, bytes);
        // Such visits are rare, and an arena that seemed quiet would draw back the threads that have left it.
        arena.last_used_ms.set(self.arenas.shared.kernel.now_ms());
        let has_moved = !ptr::eq(arena, before);
        if has_moved {
            // Otherwise it would fill its cache again from the arena that it has left.
            self.binding.stolen.set(MAX_STOLEN);
        }
        has_moved
    }

    /// A cache has served `bytes` in the arena's place.
    #[inline]
    pub fn note_recycled(self, arena: &Arena, bytes: usize) {
        self.binding.bytes_taken.set(self.binding.bytes_taken.get().saturating_add(bytes));
        self.note_served(arena);
    }

    #[inline]
    fn note_served(self, arena: &Arena) {
        let requests = self.binding.requests.get();
        self.binding.requests.set(requests.wrapping_add(1));
        arena.last_user.set(self.binding.id());
        if requests.is_multiple_of(REQUESTS_PER_CLOCK) {
            let now_ms = self.arenas.shared.kernel.now_ms();
            arena.last_used_ms.set(now_ms);
            if self.arenas.shared.guidance.is_limit_due(now_ms) {
                self.arenas.shared.scheduler.ask_for(Check::Changed);
            }
        }
    }
}
