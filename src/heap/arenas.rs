//! A heap's arenas: takes memory from them, grows the heap when they have none, and gives memory back.
#![allow(unsafe_code, reason = "callers vouch for the memory that they give back")]

use core::iter;
use core::sync::atomic::Ordering::Relaxed;

use super::arena::{Arena, BlockRequest, Freed, LockedArena, Taken};
use super::binding::{Client, NodeArenas};
use super::blocks::BlockRange;
use super::chunk::Chunk;
use super::class::Class;
use super::predictor::{Group, Method, Verdict};
use super::sampler::Sampler;
use super::shared::Shared;
use crate::heap::tuning::{ARENAS_PER_SHARD, WORTH_RELEASING};
use crate::mblock::tuning::{MAX_SHARDS, PROFILE_SHARDS};
use crate::mblock::{Placement, Reach, Run};
use crate::meta::{Record, Slot};
use crate::sync::{AtomicUsize, HeldLocks, Wait};
use crate::sys::OrAbort;

/// Twice the arenas that fill a node's shards, which leaves room for stalled holders.
const MAX_ARENAS_PER_NODE: usize = if cfg!(loom) { 2 } else { 2 * MAX_SHARDS * ARENAS_PER_SHARD };
const PROFILE_ARENAS: usize = if cfg!(loom) { 1 } else { PROFILE_SHARDS * ARENAS_PER_SHARD };

/// Why the heap has not grown for a span.
enum NoSpan {
    Refused,
    /// Another thread has grown the arena while this one waited. Hundreds may wait together for one small object each, and
    /// must not each get an MBlock.
    Overtaken,
}

pub(super) struct Arenas {
    pub shared: Record<Shared>,
    nodes: Record<[NodeArenas]>,
    first_node: Record<NodeArenas>,
    /// Those of `nodes`, and then those of the profile node.
    pub all: Record<[NodeArenas]>,
    /// Each node's slots in turn. An arena's id is its position plus one.
    slots: Record<[Slot<Arena>]>,
}

impl Arenas {
    pub fn new(shared: Record<Shared>) -> Option<Record<Self>> {
        let metadata = shared.mblocks.metadata();
        let ordinary = shared.mblocks.nodes().len();
        let per_node = MAX_ARENAS_PER_NODE.min((usize::from(u16::MAX) - PROFILE_ARENAS) / ordinary);
        let of_profile = shared.mblocks.profile_node.map_or(0, |_| PROFILE_ARENAS.min(per_node));
        let slot_count = ordinary * per_node + of_profile;
        let slots = metadata.place_slice(slot_count, iter::repeat_with(Slot::empty), Reach::Kernel)?;
        let make = |(position, slots): (usize, _)| {
            let node = Record::filter_map(shared.mblocks.all_nodes, |all| all.get(position))?;
            NodeArenas::new(shared, node, slots, (position * per_node + 1) as u16)
        };
        let count = slot_count.div_ceil(per_node);
        let all = Record::chunks(slots, per_node).enumerate().map_while(make);
        let all = metadata.place_slice(count, all, Reach::Kernel).filter(|all| all.len() == count)?;
        let nodes = Record::filter_map(all, |all| all.get(..ordinary))?;
        let first_node = Record::filter_map(all, <[_]>::first)?;
        metadata.place(|| Self { shared, nodes, first_node, all, slots })
    }

    pub fn on_profile_node(&self) -> Option<&NodeArenas> {
        self.all.get(self.nodes.len())
    }

    #[inline(always)]
    pub fn is_numa(&self) -> bool {
        self.nodes.len() > 1
    }

    /// The arenas of the node that the calling thread runs on.
    #[inline]
    pub fn current_node(&self) -> &NodeArenas {
        if self.is_numa() { self.on_node(self.shared.kernel.current_node()) } else { &self.first_node }
    }

    pub fn on_node(&self, id: u32) -> &NodeArenas {
        self.nodes.iter().find(|node| node.node.id == id).unwrap_or(&self.first_node)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arena> {
        self.all.iter().flat_map(NodeArenas::iter)
    }

    #[inline]
    fn find(&self, chunk: &Chunk) -> Option<&Arena> {
        self.slots.get(usize::from(chunk.arena.get()).wrapping_sub(1))?.get()
    }

    /// The arena of a chunk of which the caller holds a part.
    #[inline]
    pub fn of(&self, chunk: &Chunk) -> &Arena {
        self.find(chunk).or_abort("an object lies in a chunk")
    }

    /// Locks the arena of any chunk, unless the MBlock stops being that arena's chunk first.
    pub fn lock_chunk(&self, chunk: &Chunk, wait: Wait) -> Option<LockedArena<'_>> {
        self.find(chunk)?.try_lock(wait).filter(|arena| arena.owns(chunk))
    }

    /// Fills the front of `slots` from memory that the heap has, and returns how many objects it got.
    /// It makes no system call, and so fails if the thread needs another arena.
    #[inline]
    pub fn take_objects(&self, client: Client<'_>, class: Class, slots: &[AtomicUsize]) -> Option<usize> {
        client.serve(client.arena().try_lock(Wait::Long)?, slots.len() * class.size(), |arena| {
            arena.take_objects(class, slots)
        })
    }

    /// Takes one object, and grows the heap if need be. The caller holds no lock.
    pub fn take_object(&self, client: Client<'_>, class: Class) -> Option<usize> {
        loop {
            match self.try_take_object(client, class) {
                Ok(object) => return Some(object),
                Err(NoSpan::Overtaken) => {}
                Err(NoSpan::Refused) => return None,
            }
        }
    }

    #[inline]
    fn try_take_object(&self, client: Client<'_>, class: Class) -> Result<usize, NoSpan> {
        let slot = [AtomicUsize::new(0)];
        if client.serve(client.lock(), class.size(), |arena| arena.take_objects(class, &slot)).is_some() {
            return Ok(slot[0].load(Relaxed));
        }
        let sampler = Sampler(&self.shared);
        let predicts = client.arena().predicts_for(class);
        let verdict = if predicts { sampler.decide(Group::SPANS, class.size()) } else { Verdict::Dense };
        let placement = if verdict == Verdict::Dense { Placement::Spans } else { Placement::SparseSpans };
        let (object, taken) = self.start_span(client, class, BlockRequest::for_span(class, placement))?;
        if matches!(verdict, Verdict::Sample(_)) && taken.is_fresh(&self.shared) {
            sampler.begin(Group::SPANS, taken.blocks, Method::Whole);
        }
        Ok(object)
    }

    /// Makes a new span, and takes its first object.
    fn start_span(
        &self,
        client: Client<'_>,
        class: Class,
        request: BlockRequest,
    ) -> Result<(usize, Taken), NoSpan> {
        let mut arena = client.lock();
        let taken = if let Some(taken) = arena.take_blocks(request) {
            taken
        } else {
            let full = arena.arena();
            let growths = full.growths();
            drop(arena);
            let Some(run) = self.grow(full, request, Some(growths)) else {
                return Err(if full.growths() == growths { NoSpan::Refused } else { NoSpan::Overtaken });
            };
            arena = client.lock();
            // SAFETY: the run was just taken, on this node, for this.
            unsafe { arena.take_blocks_with(request, run) }.ok_or(NoSpan::Refused)?
        };
        // SAFETY: the blocks were just taken from this arena, for this class.
        Ok((unsafe { arena.start_span(class, taken.blocks) }, taken))
    }

    /// With `Reach::Kernel`, the caller holds no lock.
    pub fn take_blocks(&self, client: Client<'_>, request: BlockRequest, reach: Reach) -> Option<Taken> {
        let listed = client.serve(client.lock(), request.len.bytes(), |arena| arena.take_blocks(request));
        if listed.is_some() || reach == Reach::Lists { listed } else { self.grow_for_blocks(client, request) }
    }

    /// Takes MBlocks, and makes the records that they will need under the arena's lock.
    fn grow(&self, arena: &Arena, request: BlockRequest, unless_grown_since: Option<usize>) -> Option<Run> {
        let run = arena.take_mblocks(request, Reach::Kernel, unless_grown_since)?;
        let page_map = &self.shared.page_map;
        self.shared.note_growth();
        // If there is no memory for them, the arena fails, and frees the run.
        if page_map.prepare(run).is_some() && request.placement.holds_spans() {
            page_map.record(run.start).and_then(|chunk| page_map.span_table(chunk, Reach::Kernel));
        }
        Some(run)
    }

    #[inline(never)]
    fn grow_for_blocks(&self, client: Client<'_>, request: BlockRequest) -> Option<Taken> {
        let run = self.grow(client.arena(), request, None)?;
        // SAFETY: the run was just taken, on this node, for this.
        unsafe { client.lock().take_blocks_with(request, run) }
    }

    /// The last resort of a request: runs `attempt` in every arena, the calling thread's node first,
    /// and then with a new run. It waits for locks.
    fn take_anywhere<R>(
        &self,
        request: BlockRequest,
        attempt: impl Fn(&mut LockedArena<'_>, Option<Run>) -> Option<R>,
    ) -> Option<R> {
        let others = self.nodes.iter().flat_map(NodeArenas::iter);
        [&*self.current_node().first].into_iter().chain(others).find_map(|arena| {
            let listed = attempt(&mut arena.lock(), None);
            listed.or_else(|| {
                self.grow(arena, request, None).and_then(|run| attempt(&mut arena.lock(), Some(run)))
            })
        })
    }

    pub fn take_object_anywhere(&self, class: Class) -> Option<usize> {
        let slot = [AtomicUsize::new(0)];
        let take = |placement| {
            let request = BlockRequest::for_span(class, placement);
            self.take_anywhere(request, |arena, run| {
                if run.is_none() && arena.take_objects(class, &slot).is_some() {
                    return Some(slot[0].load(Relaxed));
                }
                // SAFETY: any run was just taken for this request, and the blocks come from this arena.
                unsafe {
                    let taken = match run {
                        Some(run) => arena.take_blocks_with(request, run),
                        None => arena.take_blocks(request),
                    };
                    Some(arena.start_span(class, taken?.blocks))
                }
            })
        };
        match take(Placement::Spans) {
            None if self.shared.predicts => take(Placement::SparseSpans),
            taken => taken,
        }
    }

    pub fn take_blocks_anywhere(&self, request: BlockRequest) -> Option<Taken> {
        self.take_anywhere(request, |arena, run| match run {
            // SAFETY: the run was just taken, for this.
            Some(run) => unsafe { arena.take_blocks_with(request, run) },
            None => arena.take_blocks(request),
        })
    }

    /// A free that has to wait counts as a collision for the threads that allocate there.
    #[inline]
    fn lock_for_free<'a>(&self, arena: &'a Arena) -> Option<LockedArena<'a>> {
        arena.try_lock(Wait::Never).or_else(|| {
            arena.last_user.set_if_changed(0);
            arena.try_lock(Wait::Long)
        })
    }

    /// # Safety
    ///
    /// As for `Deferred::push`.
    unsafe fn defer(&self, arena: &Arena, all: impl Iterator<Item = Freed>) {
        // SAFETY: the caller gives up all of the memory, which is this arena's.
        unsafe { arena.deferred.push(all) };
        self.shared.scheduler.notice_if(arena.deferred.bytes.get() >= self.shared.scaled(WORTH_RELEASING));
    }

    /// Frees small objects of any classes and arenas. The array is left in disorder.
    ///
    /// # Safety
    ///
    /// The caller holds each of the objects, and nothing uses them again.
    pub unsafe fn give_objects(&self, mut objects: &[AtomicUsize]) {
        while let Some(first) = objects.first() {
            let arena = self.of(self.shared.page_map.chunk_at(first.load(Relaxed)));
            // SAFETY: the caller gives up each of the objects.
            objects = unsafe {
                match self.lock_for_free(arena) {
                    Some(mut locked) => locked.give_own_objects(objects),
                    None => self.defer_own_objects(arena, objects),
                }
            };
            self.shared.scheduler.notice_if(self.shared.has_new_holes());
        }
    }

    /// Like `LockedArena::give_own_objects`, with no lock.
    ///
    /// # Safety
    ///
    /// As for `give_objects`.
    #[cold]
    unsafe fn defer_own_objects<'s>(&self, arena: &Arena, objects: &'s [AtomicUsize]) -> &'s [AtomicUsize] {
        let mut keep = objects.iter();
        let own = objects.iter().map(|slot| slot.load(Relaxed)).filter_map(|addr| {
            let chunk = self.shared.page_map.chunk_at(addr);
            if chunk.arena.get() == arena.id {
                return Some(Freed::Object { addr, size: chunk.span_at(addr).class().size() });
            }
            keep.next().or_abort("no more objects are kept than were read").store(addr, Relaxed);
            None
        });
        // SAFETY: the caller gives up the objects, and the filter passes only this arena's.
        unsafe { self.defer(arena, own) };
        objects.get(..objects.len() - keep.len()).or_abort("no more objects are kept than were read")
    }

    /// # Safety
    ///
    /// The caller holds the blocks, and nothing uses them again. They are a large object, or an end
    /// of one whose new end lies in a chunk or on a boundary.
    pub unsafe fn give_blocks(&self, blocks: BlockRange) {
        for end in [blocks.head(), blocks.tail()].into_iter().flatten() {
            // SAFETY: the caller gives up the blocks, and each end lies in one chunk.
            unsafe { self.give_to_chunk(end) };
        }
        self.shared.scheduler.notice_if(self.shared.has_new_holes());
        // SAFETY: the caller gives up the blocks, and the whole MBlocks among them are no chunks.
        unsafe { self.shared.free_mblocks(blocks.whole()) };
    }

    /// # Safety
    ///
    /// The caller holds the blocks, which lie in one chunk, and nothing uses them again.
    #[inline]
    pub unsafe fn give_to_chunk(&self, blocks: BlockRange) {
        let chunk = self.shared.page_map.chunk_at(blocks.addr());
        let arena = self.of(chunk);
        // SAFETY: the caller gives up the blocks, which lie in this chunk of this arena.
        unsafe {
            match self.lock_for_free(arena) {
                Some(mut locked) => locked.give_blocks(chunk, blocks),
                None => self.defer(arena, iter::once(Freed::Blocks(blocks))),
            }
        }
    }

    /// Pushes large objects on the stacks of their arenas, and frees those that find no room.
    ///
    /// # Safety
    ///
    /// The caller holds the objects, each of which has the rounded length of its class. Nothing uses them again.
    pub unsafe fn recycle(&self, objects: &mut dyn Iterator<Item = BlockRange>) {
        // Most objects of a batch have one arena, so its lock is kept from one to the next.
        let mut locked = None;
        let mut locked_id = 0;
        for object in objects {
            let arena = self.of(self.shared.page_map.chunk_at(object.addr()));
            if locked.is_none() || locked_id != arena.id {
                drop(locked.take());
                let stacks = self.on_node(arena.node.id).large_stacks_of(arena);
                locked = stacks.and_then(|stacks| stacks.try_lock(Wait::Short));
                locked_id = arena.id;
            }
            if !locked.as_mut().is_some_and(|stacks| stacks.push(object, &self.shared)) {
                locked = None;
                // SAFETY: the caller gives up the object, and no stack has taken it.
                unsafe { self.give_blocks(object) };
            }
        }
    }

    /// Empties every arena's stacks of large objects, and says whether it could.
    pub fn empty_large_stacks(&self, wait: Wait) -> bool {
        // SAFETY: the stacks hold only what `recycle` was given.
        let free = |object| unsafe { self.give_blocks(object) };
        let all = self.iter().filter_map(|arena| arena.large_stacks.get());
        all.filter(|stacks| !stacks.empty(wait, &self.shared, free)).count() == 0
    }

    /// Empties those stacks and settles every arena. Says whether that left nothing behind.
    pub fn settle(&self, wait: Wait) -> bool {
        let are_empty = self.empty_large_stacks(wait);
        let unsettled = self.iter().filter(|arena| !arena.settle(wait)).count();
        are_empty && unsettled == 0
    }

    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        for node in self.all.iter() {
            node.hold_locks(held);
        }
    }
}
