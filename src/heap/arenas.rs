//! A heap's arenas, and which of them a thread takes memory from.
//!
//! Threads start in their node's first arena, so that many quiet ones share spans. A thread that
//! keeps meeting others moves to an emptier arena. Before the heap grows, a thread moves to any
//! quiet arena that can serve it, which is how the memory of exited and idle threads is reused.
#![allow(unsafe_code, reason = "callers vouch for the memory that they give back")]

use core::sync::atomic::Ordering::Relaxed;
use core::{iter, ptr};

use super::arena::{Arena, LockedArena, Request, Taken};
use super::blocks::{BLOCK, Blocks};
use super::chunk::Chunk;
use super::class::Class;
use super::pacer::Check;
use super::shared::Shared;
use crate::mblock::{Reach, Run};
use crate::meta::{Link, U32, Word};
use crate::sync::{AtomicUsize, HeldLocks, Mutex};
use crate::sys::OrAbort;
use crate::tuning::{ARENAS_PER_CPU, BYTES_TO_MOVE, COLLISIONS_TO_MOVE, MAX_ARENAS_PER_NODE, QUIET_MS};

/// One node's arenas.
pub(super) struct NodeArenas {
    pub first: &'static Arena,
    /// Filled from the front, and never emptied.
    slots: &'static [Link<Arena>],
}

impl NodeArenas {
    pub fn node_id(&self) -> u32 {
        self.first.node_id
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static Arena> + use<> {
        self.slots.iter().map_while(Link::get)
    }
}

/// A thread's binding to an arena. Only that thread uses it.
pub(super) struct Binding {
    arena: Link<Arena>,
    collisions: U32,
    bytes_taken: Word,
}

impl Binding {
    pub fn new() -> Self {
        Self { arena: Link::new(), collisions: U32::default(), bytes_taken: Word::default() }
    }

    pub fn leave(&self) {
        self.arena.get().map(|arena| arena.users.fetch_sub(1, Relaxed));
        self.arena.set(None);
        self.collisions.set(0);
        self.bytes_taken.set(0);
    }

    fn move_to(&self, arena: &'static Arena) -> &'static Arena {
        self.leave();
        arena.users.fetch_add(1, Relaxed);
        self.arena.set(Some(arena));
        arena
    }

    fn id(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// The bound arena if that is on `node`, and otherwise the node's first.
    pub fn arena_on(&self, node: &NodeArenas) -> &'static Arena {
        self.arena.get().filter(|arena| arena.node_id == node.node_id()).unwrap_or(node.first)
    }
}

/// The thread that asks for memory: the node that it runs on, and its binding.
#[derive(Clone, Copy)]
pub(super) struct Client<'a> {
    pub node: &'a NodeArenas,
    pub binding: &'a Binding,
}

pub(super) struct Arenas {
    pub shared: &'static Shared,
    nodes: &'static [NodeArenas],
    first_node: &'static NodeArenas,
    /// Each node's slots in turn. An arena's id is its position plus one.
    slots: &'static [Link<Arena>],
    /// Guards additions to the slots.
    creating: Mutex<()>,
}

impl Arenas {
    pub fn new(shared: &'static Shared) -> Option<&'static Self> {
        let (metadata, nodes) = (shared.mblocks.metadata(), shared.mblocks.nodes());
        let most = MAX_ARENAS_PER_NODE.min(usize::from(u16::MAX) / nodes.len());
        let per_node = shared.kernel.cpus().saturating_mul(ARENAS_PER_CPU).clamp(1, most);
        let slots = metadata.place_slice(nodes.len() * per_node, iter::repeat_with(Link::new))?;
        let count = nodes.len();
        let nodes = nodes.zip(slots.chunks(per_node)).enumerate().map_while(|(position, (node, slots))| {
            let first = metadata.place(|| Arena::new(shared, (position * per_node + 1) as u16, node))?;
            slots.first()?.set(Some(first));
            Some(NodeArenas { first, slots })
        });
        let nodes = metadata.place_slice(count, nodes).filter(|nodes| nodes.len() == count)?;
        let first_node = nodes.first()?;
        metadata.place(|| Self { shared, nodes, first_node, slots, creating: Mutex::new(()) })
    }

    #[inline(always)]
    pub fn is_numa(&self) -> bool {
        self.nodes.len() > 1
    }

    /// The arenas of the node that the calling thread runs on.
    #[inline]
    pub fn current_node(&self) -> &'static NodeArenas {
        if self.is_numa() { self.on_node(self.shared.kernel.current_node()) } else { self.first_node }
    }

    pub fn on_node(&self, id: u32) -> &'static NodeArenas {
        self.nodes.iter().find(|node| node.node_id() == id).unwrap_or(self.first_node)
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static Arena> {
        self.nodes.iter().flat_map(NodeArenas::iter)
    }

    #[inline]
    fn find(&self, chunk: &Chunk) -> Option<&'static Arena> {
        self.slots.get(usize::from(chunk.arena.get()).wrapping_sub(1))?.get()
    }

    /// The arena of a chunk of which the caller holds a part.
    #[inline]
    pub fn of(&self, chunk: &Chunk) -> &'static Arena {
        self.find(chunk).or_abort("an object lies in a chunk")
    }

    /// Locks the arena of any chunk, unless the MBlock stops being that arena's chunk first.
    pub fn lock_chunk(&self, chunk: &Chunk) -> Option<LockedArena<'static>> {
        Some(self.find(chunk)?.lock()).filter(|arena| arena.owns(chunk))
    }

    /// Fills the front of `slots` from memory that the heap has, and returns how many objects it got.
    #[inline]
    pub fn take_objects(&self, client: Client<'_>, class: Class, slots: &[AtomicUsize]) -> Option<usize> {
        self.serve(client, slots.len() * class.size(), |arena| arena.take_objects(class, slots))
    }

    /// Takes one object, and grows the heap if need be. The caller holds no lock.
    pub fn take_object(&self, client: Client<'_>, class: Class) -> Option<usize> {
        let slot = [AtomicUsize::new(0)];
        self.take_objects(client, class, &slot)
            .map(|_| slot[0].load(Relaxed))
            .or_else(|| self.grow_for_object(client.binding.arena_on(client.node), class))
    }

    /// With `Reach::Kernel`, the caller holds no lock.
    #[inline]
    pub fn take_blocks(&self, client: Client<'_>, request: Request, reach: Reach) -> Option<Taken> {
        self.serve(client, request.len * BLOCK, |arena| arena.take_blocks(request)).or_else(|| {
            (reach == Reach::Kernel)
                .then(|| self.grow_for_blocks(client.binding.arena_on(client.node), request))?
        })
    }

    fn grow(&self, arena: &Arena, request: Request) -> Option<Run> {
        let run = arena.node.allocate(
            self.shared.backing,
            request.placement,
            request.in_mblocks(),
            Reach::Kernel,
        )?;
        self.shared.pacer.ask_for(Check::Grew);
        Some(run)
    }

    fn grow_for_object(&self, arena: &Arena, class: Class) -> Option<usize> {
        let run = self.grow(arena, Request::for_span(class))?;
        // SAFETY: the run was just taken, for this.
        unsafe { arena.lock().take_object_with(class, run) }
    }

    #[inline(never)]
    pub fn grow_for_blocks(&self, arena: &Arena, request: Request) -> Option<Taken> {
        let run = self.grow(arena, request)?;
        // SAFETY: the run was just taken, for this.
        unsafe { arena.lock().take_blocks_with(request, run) }
    }

    /// Every arena of every node, the calling thread's node first.
    fn nearest_first(&self) -> impl Iterator<Item = &'static Arena> {
        [self.current_node().first].into_iter().chain(self.iter())
    }

    /// The last resort of `take_object`.
    pub fn take_object_anywhere(&self, class: Class) -> Option<usize> {
        let slot = [AtomicUsize::new(0)];
        self.nearest_first().find_map(|arena| {
            let listed = arena.lock().take_objects(class, &slot);
            listed.map(|_| slot[0].load(Relaxed)).or_else(|| self.grow_for_object(arena, class))
        })
    }

    /// The last resort of `take_blocks`.
    pub fn take_blocks_anywhere(&self, request: Request) -> Option<Taken> {
        self.nearest_first().find_map(|arena| {
            let listed = arena.lock().take_blocks(request);
            listed.or_else(|| self.grow_for_blocks(arena, request))
        })
    }

    /// Frees small objects of any classes and arenas. The array is left in disorder.
    ///
    /// # Safety
    ///
    /// The caller holds each of the objects, and nothing uses them again.
    pub unsafe fn give_objects(&self, mut objects: &[AtomicUsize]) {
        while let Some(first) = objects.first() {
            let arena = self.of(self.shared.page_map.chunk_at(first.load(Relaxed)));
            // SAFETY: the caller's promise.
            objects = unsafe { arena.lock().give_own_objects(objects) };
            self.shared.pacer.notice_if(self.shared.has_slack());
        }
    }

    /// # Safety
    ///
    /// The caller holds the blocks, and nothing uses them again. They are a large object, or an end
    /// of one whose new end lies in a chunk or on a boundary.
    #[inline]
    pub unsafe fn give_blocks(&self, blocks: Blocks) {
        for end in [blocks.head(), blocks.tail()].into_iter().flatten() {
            let chunk = self.shared.page_map.chunk_at(end.addr());
            // SAFETY: the caller's promise.
            unsafe { self.of(chunk).lock().give_blocks(chunk, end) };
        }
        self.shared.pacer.notice_if(self.shared.has_slack());
        // SAFETY: the caller's promise.
        unsafe { self.shared.free_mblocks(blocks.whole()) };
    }

    /// Finds an arena of the client's node in which `attempt` succeeds. It will take about `bytes`.
    #[inline]
    fn serve<R>(
        &self,
        Client { node, binding }: Client<'_>,
        bytes: usize,
        mut attempt: impl FnMut(&mut LockedArena<'_>) -> Option<R>,
    ) -> Option<R> {
        let (own, now) = (self.choose(node, binding, bytes), self.shared.kernel.now_ms());
        let mut attempt_in = |arena: &'static Arena| {
            let mut locked = arena.lock();
            let served = attempt(&mut locked)?;
            arena.last_user.set(binding.id());
            arena.last_used_ms.set(now);
            Some(served)
        };
        attempt_in(own).or_else(|| {
            let is_quiet = |arena: &&Arena| {
                !ptr::eq(*arena, own)
                    && (arena.users.load(Relaxed) == 0
                        || arena.last_user.get() == binding.id()
                        || now.saturating_sub(arena.last_used_ms.get()) > QUIET_MS)
            };
            node.iter()
                .filter(is_quiet)
                .find_map(|arena| attempt_in(arena).inspect(|_| _ = binding.move_to(arena)))
        })
    }

    fn choose(&self, node: &NodeArenas, binding: &Binding, bytes: usize) -> &'static Arena {
        let arena = binding.arena_on(node);
        if !binding.arena.is(arena) {
            return binding.move_to(arena);
        }
        binding.bytes_taken.set(binding.bytes_taken.get().saturating_add(bytes));
        if arena.last_user.get() != binding.id() {
            binding.collisions.set(binding.collisions.get().saturating_add(1));
            if binding.collisions.get() >= COLLISIONS_TO_MOVE && binding.bytes_taken.get() >= BYTES_TO_MOVE {
                return self.move_away(node, binding, arena);
            }
        }
        arena
    }

    #[cold]
    fn move_away(&self, node: &NodeArenas, binding: &Binding, from: &'static Arena) -> &'static Arena {
        let _creating = self.creating.lock();
        binding.leave();
        let users = |arena: &&Arena| arena.users.load(Relaxed);
        let emptiest = [from].into_iter().chain(node.iter()).min_by_key(users).unwrap_or(from);
        let count = node.iter().count();
        let created = node.slots.get(count).filter(|_| users(&emptiest) > 0).and_then(|slot| {
            let arena = || Arena::new(self.shared, node.first.id + count as u16, from.node);
            self.shared.mblocks.metadata().place(arena).inspect(|arena| slot.set(Some(arena)))
        });
        binding.move_to(created.unwrap_or(emptiest))
    }

    pub fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.creating);
        self.iter().for_each(|arena| arena.hold_locks(held));
    }
}
