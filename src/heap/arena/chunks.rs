//! How an arena shares its chunks out in blocks.
//!
//! It fills the chunk whose longest free run is the shortest that fits, so that others can empty.
#![allow(unsafe_code, reason = "gives MBlocks back")]

use core::ops::Range;

use super::{Arena, LockedArena};
use crate::heap::blocks::{BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use crate::heap::chunk::Chunk;
use crate::heap::shared::Shared;
use crate::heap::tuning::WORTH_RELEASING;
use crate::mblock::{Order, Placement, Reach, Run, RunShape};
use crate::meta::{Record, Tick};
use crate::sys::invariant;

/// `len` blocks at a multiple of `align` blocks.
#[derive(Clone, Copy)]
pub(in crate::heap) struct BlockRequest {
    pub len: Blocks,
    pub align: Blocks,
    pub placement: Placement,
}

impl BlockRequest {
    /// The length and alignment of a run of MBlocks that is sure to hold it.
    pub fn in_mblocks(self) -> RunShape {
        RunShape { len: self.len.in_mblocks(), align: self.align.in_mblocks() }
    }

    /// Whether it may start in the free end of the chunk before its MBlocks. That packs sizes such
    /// as 0.6 or 1.1 MiB with no gaps.
    fn may_straddle(self) -> bool {
        !self.placement.holds_spans()
            && self.align == Blocks::ONE
            && !self.len.0.is_multiple_of(BLOCKS_PER_MBLOCK)
    }
}

/// Blocks that were just taken.
#[derive(Clone, Copy)]
pub(in crate::heap) struct Taken {
    pub blocks: BlockRange,
    /// Whether `BlockRange::head` and `BlockRange::tail` are known to hold only zeroes.
    pub fresh: [bool; 2],
}

impl Taken {
    /// Whether all of the blocks are known to hold only zeroes.
    pub fn is_fresh(self, shared: &Shared) -> bool {
        let mut ends = [self.blocks.head(), self.blocks.tail()].into_iter().zip(self.fresh);
        ends.all(|(end, is_fresh)| end.is_none() || is_fresh)
            && self.blocks.whole().indices().all(|mblock| shared.mblocks.was_zeroed(mblock))
    }
}

impl Arena {
    /// Takes MBlocks that are sure to hold the request. `unless_grown_since` is as in `Order`.
    #[inline]
    pub fn take_mblocks(
        &self,
        request: BlockRequest,
        reach: Reach,
        unless_grown_since: Option<usize>,
    ) -> Option<Run> {
        let Self { backing, ref home, .. } = *self;
        let shape = request.in_mblocks();
        self.node
            .allocate(Order { backing, placement: request.placement, shape, home, unless_grown_since }, reach)
    }

    /// This changes whenever the heap has grown for this arena.
    pub fn growths(&self) -> usize {
        self.home.growths()
    }
}

impl<'a> LockedArena<'a> {
    /// Takes blocks from a chunk, or else from the free lists.
    #[inline]
    pub fn take_blocks(&mut self, request: BlockRequest) -> Option<Taken> {
        self.take_from_chunk(request).or_else(|| self.take_from_lists(request))
    }

    #[inline(never)]
    fn take_from_lists(&mut self, request: BlockRequest) -> Option<Taken> {
        let shared = self.shared;
        let last_tail = self.state.last_tail[request.placement as usize];
        let after_last_tail = self.free_end_of(last_tail, request).and_then(|(_, overlap)| {
            shared.mblocks.extend(last_tail, (request.len - overlap).in_mblocks(), Reach::Lists)
        });
        let listed = || self.arena.take_mblocks(request, Reach::Lists, None);
        self.take_from_run(request, after_last_tail.or_else(listed)?)
    }

    /// Like `take_blocks`, with a run that the caller got while the lock was dropped.
    ///
    /// # Safety
    ///
    /// The caller has just been given the run, for this request, and gives it up.
    pub unsafe fn take_blocks_with(&mut self, request: BlockRequest, run: Run) -> Option<Taken> {
        // Another thread may have added a chunk meanwhile.
        let Some(taken) = self.take_from_chunk(request) else { return self.take_from_run(request, run) };
        // SAFETY: the caller gives up the run, which is new and so holds no chunk.
        unsafe { self.shared.free_mblocks(run) };
        Some(taken)
    }

    #[inline]
    fn take_from_chunk(&mut self, BlockRequest { len, align, placement }: BlockRequest) -> Option<Taken> {
        let chunks =
            Some(&self.state.chunks[placement as usize]).filter(|_| len.max(align).0 < BLOCKS_PER_MBLOCK)?;
        // The gaps between aligned objects are long enough and never fit, so this asks for a run that is sure to.
        let (chunk, (blocks, longest)) = chunks.find(len.0 + align.0 - 1, |chunk| {
            Some((Record::of(chunk), chunk.take_first_fit(len, align)?))
        })?;
        Some(Taken { blocks, fresh: [self.note_taken(&chunk, blocks, longest); 2] })
    }

    /// The chunk at `mblock`, if the request can start in its free end, and with how many blocks.
    fn free_end_of(&self, mblock: usize, request: BlockRequest) -> Option<(&'a Chunk, Blocks)> {
        if !request.may_straddle() {
            return None;
        }
        let chunk = self.shared.page_map.chunk(mblock)?;
        if !self.owns(chunk) || chunk.placement() != request.placement {
            return None;
        }
        let overlap = chunk.trailing_free().min(request.len - Blocks::ONE);
        (overlap > Blocks::ZERO).then_some((chunk, overlap))
    }

    fn take_from_run(&mut self, request: BlockRequest, run: Run) -> Option<Taken> {
        let before = self.free_end_of(run.start - 1, request);
        let blocks =
            BlockRange::new(run.start * BLOCKS_PER_MBLOCK - before.map_or(0, |(_, len)| len.0), request.len);
        let fresh_tail = self.keep_run(run, blocks.end, request.placement)?;
        if request.may_straddle() {
            self.state.last_tail[request.placement as usize] = blocks.end / BLOCKS_PER_MBLOCK;
        }
        let fresh_head =
            before.zip(blocks.head()).is_some_and(|((chunk, _), head)| self.mark_used(chunk, head));
        Some(Taken { blocks, fresh: [fresh_head, fresh_tail] })
    }

    /// Keeps a run that was just taken up to the block `end`, and says whether its tail is fresh.
    /// On failure the whole run goes back.
    fn keep_run(&mut self, run: Run, end: usize, placement: Placement) -> Option<bool> {
        let shared = self.shared;
        if let Some(heap) = shared
            .mblocks
            .page_heap_of(run.start)
            .filter(|heap| heap.hints.split().bytes() >= 2 * WORTH_RELEASING)
        {
            // A split hugepage that is put to use may become dense.
            shared.scheduler.notice_if(
                [run.start, run.end() - 1].iter().any(|&end| heap.context.hugepage(end).is_split()),
            );
        }
        let tail = BlockRange { start: run.start * BLOCKS_PER_MBLOCK, end }.tail();
        let fresh = tail.is_some_and(|tail| shared.mblocks.was_zeroed(tail.mblock()));
        let kept = tail.map_or(Some(()), |tail| self.add_chunk(tail, placement, fresh));
        let kept_end = kept.map_or(run.start, |()| end.div_ceil(BLOCKS_PER_MBLOCK));
        // SAFETY: the run was just taken, and this part of it is not handed on.
        unsafe { shared.free_mblocks(Run::between(kept_end, run.end())) };
        kept.map(|()| fresh)
    }

    /// Makes a chunk of an MBlock whose first blocks are `used` and whose others are free. It
    /// fails if the page map has yet to be prepared for that.
    pub fn add_chunk(&mut self, used: BlockRange, placement: Placement, fresh: bool) -> Option<()> {
        let mblock = used.mblock();
        let free = used.len().0..BLOCKS_PER_MBLOCK;
        let context = self.shared.mblocks.page_heap_of(mblock)?.context;
        let chunk = self.shared.page_map.record(mblock)?;
        if placement.holds_spans() {
            self.shared.page_map.span_table(chunk, Reach::Lists)?;
            if self.shared.page_map.classes().is_some_and(|classes| !classes.covers(mblock)) {
                return None;
            }
        }
        invariant!(chunk.arena.get() == 0 && context.node == self.arena.node.id);
        chunk.mblock.set(mblock as u32);
        chunk.node.set(context.node as u16);
        chunk.backing.set(context.backing as u8);
        chunk.placement.set(placement as u8);
        chunk.fresh_from.set(if fresh { free.start } else { free.end } as u16);
        chunk.longest.set(free.len() as u16);
        chunk.free_blocks.reset_to(free.clone());
        chunk.has_changed.set(true);
        chunk.marked_at.set(Tick::LONG_AGO);
        chunk.arena.set(self.arena.id);
        self.count_free(chunk, Blocks(free.len()).bytes() as isize);
        self.state.chunks[placement as usize].insert(chunk, free.len());
        Some(())
    }

    /// Lets go of a chunk that is all free, or that one object has come to cover.
    fn remove_chunk(&mut self, chunk: &Chunk) {
        let free = usize::from(chunk.longest.get());
        invariant!(self.owns(chunk) && (free == 0 || free == BLOCKS_PER_MBLOCK));
        self.state.chunks[chunk.placement() as usize].remove(chunk, free);
        self.count_free(chunk, -(Blocks(free).bytes() as isize));
        self.note_use(chunk, 0..BLOCKS_PER_MBLOCK);
        chunk.has_idle.set(false);
        if chunk.placement().holds_spans() {
            chunk.clear_entries();
        }
        chunk.arena.set(0);
    }

    /// Marks free blocks as used, and says whether they hold only zeroes.
    pub fn mark_used(&mut self, chunk: &Chunk, blocks: BlockRange) -> bool {
        self.note_taken(chunk, blocks, chunk.take(blocks.within_mblock()))
    }

    /// The rest of `mark_used`, once the chunk has marked the blocks and has this `longest` free run.
    #[inline]
    pub(super) fn note_taken(&mut self, chunk: &Chunk, blocks: BlockRange, longest: usize) -> bool {
        let within = blocks.within_mblock();
        let fresh_from = usize::from(chunk.fresh_from.get());
        chunk.fresh_from.set(fresh_from.max(within.end) as u16);
        self.count_free(chunk, -(blocks.bytes() as isize));
        self.relist_chunk(chunk, longest);
        let released = self.note_use(chunk, within.clone());
        within.start >= fresh_from || released == within.len()
    }

    /// Notes that blocks are no longer idle, and returns how many of them were released.
    #[inline(always)]
    pub(super) fn note_use(&mut self, chunk: &Chunk, within: Range<usize>) -> usize {
        if chunk.has_idle.get() { self.clear_marks(chunk, within) } else { 0 }
    }

    fn clear_marks(&mut self, chunk: &Chunk, within: Range<usize>) -> usize {
        if chunk.idle.remove(within.clone()) == 0 {
            return 0;
        }
        let released = chunk.released.remove(within);
        self.count_released(chunk, -(Blocks(released).bytes() as isize));
        released
    }

    /// Extends an object to the block `end`. It already has the rest of its last MBlock.
    ///
    /// # Safety
    ///
    /// The caller holds the object, and gives up `added`: the MBlocks that it has just been given
    /// behind it. If the object's last MBlock is a chunk, that is this arena's.
    pub unsafe fn finish_extending(
        &mut self,
        object: BlockRange,
        added: Run,
        end: usize,
        placement: Placement,
    ) -> Option<()> {
        if added.len > 0 {
            self.keep_run(added, end, placement)?;
        }
        let is_covered =
            BlockRange { start: object.start, end }.whole().indices().contains(&(added.start - 1));
        if let Some(chunk) = self.shared.page_map.chunk(added.start - 1).filter(|_| is_covered) {
            self.remove_chunk(chunk);
        }
        Some(())
    }

    /// # Safety
    ///
    /// The caller holds the blocks, which lie in this chunk of this arena. Nothing uses them again.
    pub unsafe fn give_blocks(&mut self, chunk: &Chunk, blocks: BlockRange) {
        self.count_free(chunk, blocks.bytes() as isize);
        chunk.note_change();
        // SAFETY: the caller gives up the blocks, which lie in this chunk and now count as free.
        unsafe { self.list_blocks(chunk, blocks.within_mblock()) };
    }

    /// # Safety
    ///
    /// As for `give_blocks`. The blocks already count as free.
    pub(super) unsafe fn list_blocks(&mut self, chunk: &Chunk, within: Range<usize>) {
        invariant!(self.owns(chunk));
        self.relist_chunk(chunk, chunk.give(within));
        if usize::from(chunk.longest.get()) == BLOCKS_PER_MBLOCK {
            self.remove_chunk(chunk);
            // SAFETY: every block of the MBlock is free, and the arena has let go of it.
            unsafe { self.shared.free_mblocks(Run::new(chunk.mblock.get() as usize, 1)) };
        }
    }

    #[inline]
    pub(super) fn relist_chunk(&mut self, chunk: &Chunk, longest: usize) {
        let before = chunk.longest.get().into();
        if longest != before {
            let chunks = &mut self.state.chunks[chunk.placement() as usize];
            chunk.longest.set(longest as u16);
            chunks.remove(chunk, before);
            chunks.insert(chunk, longest);
        }
    }
}
