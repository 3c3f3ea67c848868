//! Gives a large object another large size.
//!
//! An object that grows is judged by what it holds: it is dense if most of it has been written.
//!
//! Faulting memory in costs more than copying it, so for a dense object what is resident is tried
//! first. A sparse object stays sparse: its pages move, or only those that hold anything are copied.
//!
//! The ways to resize are not inlined, so that the stack holds the variables of only one.
#![allow(unsafe_code, reason = "moves objects")]

use core::alloc::Layout;
use core::ptr;

use super::{Contents, LargeObjects, contents, request_for, sparse};
use crate::heap::arena::{Arena, BlockRequest, Taken};
use crate::heap::binding::Client;
use crate::heap::blocks::{BLOCKS_PER_MBLOCK, BlockRange};
use crate::heap::predictor::is_organic;
use crate::heap::sampler::{Sampler, is_mostly_written};
use crate::heap::tuning::REMAPPABLE;
use crate::mblock::{Placement, Reach, Run};
use crate::meta::MBlocks;
use crate::sync::Wait;
use crate::sys::Extent;

impl LargeObjects {
    /// Returns the object's new blocks.
    ///
    /// # Safety
    ///
    /// The caller holds the object, whose layout is `old`, and no lock. The alignment stays. After
    /// success nothing uses the old address.
    pub unsafe fn resize(
        &self,
        client: Client<'_>,
        blocks: BlockRange,
        old: Layout,
        new: Layout,
    ) -> Option<BlockRange> {
        let request = request_for(new)?;
        let resized = BlockRange::new(blocks.start, request.len);
        // An object that was rounded up may grow into its slack.
        if resized == blocks || (new.size() >= old.size() && resized.end < blocks.end) {
            return Some(blocks);
        }
        // SAFETY: the caller gives up the old blocks on success, and the target was just taken.
        let copy_to = |target| unsafe { self.move_contents(blocks, target, old.size().min(new.size())) };
        // SAFETY: the caller holds the object, and is resizing it.
        unsafe { Sampler(&self.shared).finish(blocks) };
        if resized.end < blocks.end {
            // SAFETY: the caller gives up the end.
            let shrunk = unsafe { self.shrink(client, blocks, resized) };
            return shrunk.or_else(|| self.allocate(client, request, Contents::Any).map(copy_to));
        }
        let predicts =
            client.arena().predicts_for_mblocks(request.len.in_mblocks() - MBlocks(blocks.whole().len));
        // SAFETY: the caller holds the object, and is resizing it.
        let is_written = !predicts || unsafe { is_mostly_written(Extent::new(blocks.addr(), old.size())) };
        // The old contents say little about much more capacity.
        let is_jump = predicts && !is_organic(blocks.bytes(), request.len.bytes());
        if is_written && is_jump && blocks.bytes() < REMAPPABLE {
            return self.allocate(client, request, Contents::Any).map(copy_to);
        }
        let would_fit = (request.len - blocks.len()).bytes() <= self.shared.guidance.headroom();
        let is_sparse = predicts && (!is_written || is_jump || !would_fit);
        let request = if is_sparse { sparse(request) } else { request };
        let in_place = |reach| self.grow_in_place(client, blocks, resized, request.placement, reach);
        let elsewhere = |reach| {
            let taken = self.arenas.take_blocks(client, request, reach)?;
            Some(if is_sparse {
                // SAFETY: as for `copy_to`.
                unsafe { self.move_sparsely(blocks, taken, old.size()) }
            } else {
                copy_to(taken.blocks)
            })
        };
        // The arena's stacks take objects that have grown, so they must serve growth too. Otherwise they would only fill up.
        let recycled = || {
            let blocks_taken = self.pop_recycled(client, self.rounded(request)?.len)?;
            let taken = Taken { blocks: blocks_taken, fresh: [false; 2] };
            // SAFETY: as for `copy_to`.
            Some(unsafe { self.move_sparsely(blocks, taken, old.size()) })
        };
        // SAFETY: the caller holds the object, and after success uses only its new address.
        let remap = || unsafe { self.remap(blocks, request) };
        // Under `ulimit -v` a copy may not fit beside the object. Only a single mapping can move, and an object that
        // has moved would become two by growing into its neighbours.
        if blocks.bytes() >= REMAPPABLE
            && self.shared.kernel.address_limit().is_some()
            && let Some(moved) = remap()
        {
            return Some(moved);
        }
        in_place(Reach::Lists)
            .or_else(|| if is_sparse { recycled() } else { elsewhere(Reach::Lists) })
            .or_else(|| in_place(Reach::Kernel))
            .or_else(remap)
            .or_else(|| elsewhere(Reach::Kernel))
    }

    /// Copies `len` bytes to `target`, frees `object`, and returns `target`.
    ///
    /// # Safety
    ///
    /// The caller holds both, and they are at least that long. Nothing uses `object` again.
    pub unsafe fn move_contents(&self, object: BlockRange, target: BlockRange, len: usize) -> BlockRange {
        // SAFETY: the caller holds both ranges, which have at least `len` bytes, and gives up `object`.
        unsafe {
            ptr::copy_nonoverlapping(object.addr() as *const u8, target.addr() as *mut u8, len);
            self.free(object);
        }
        target
    }

    /// # Safety
    ///
    /// As for `move_contents`. The caller has just taken `target`.
    #[inline(never)]
    unsafe fn move_sparsely(&self, object: BlockRange, target: Taken, len: usize) -> BlockRange {
        // SAFETY: the caller gives up `object` and has just taken `target`, and a sparse copy goes only onto zeroes.
        unsafe {
            let is_fresh = target.is_fresh(&self.shared);
            // The pages of a short target are resident already, and a discard would make each of them fault again.
            let is_long = target.blocks.bytes() >= REMAPPABLE;
            if is_fresh || (is_long && contents::discard(&self.shared, target.blocks)) {
                contents::copy_sparsely(object.addr(), target.blocks.addr(), len);
            } else {
                contents::copy_differences(object.addr(), target.blocks.addr(), len);
            }
            self.free(object);
        }
        target.blocks
    }

    fn arena_on<'a>(&'a self, client: Client<'a>, node: u32) -> &'a Arena {
        Client { arenas: self.arenas.on_node(node), ..client }.arena()
    }

    #[inline(never)]
    fn grow_in_place(
        &self,
        client: Client<'_>,
        object: BlockRange,
        resized: BlockRange,
        placement: Placement,
        reach: Reach,
    ) -> Option<BlockRange> {
        let shared = self.shared;
        let last = (object.end - 1) / BLOCKS_PER_MBLOCK;
        let context = shared.mblocks.page_heap_of(last)?.context;
        let more = resized.end.div_ceil(BLOCKS_PER_MBLOCK) - (last + 1);
        // New MBlocks get the placement of the last one.
        if more > 0
            && (context.hugepage(last).placement() == Placement::Sparse) != (placement == Placement::Sparse)
        {
            return None;
        }
        let chunk = shared.page_map.chunk(last);
        // The rest of the last MBlock comes first, so that nobody takes it while the lock is dropped.
        let rest = BlockRange { start: object.end, end: resized.end }.head().zip(chunk);
        if let Some((rest, chunk)) = rest {
            let mut arena = self.arenas.of(chunk).try_lock(Wait::Long)?;
            if !chunk.is_free(rest) {
                return None;
            }
            arena.mark_used(chunk, rest);
        }
        let added = if more == 0 {
            Some(Run::new(last + 1, 0))
        } else {
            shared.mblocks.extend(last, MBlocks(more), reach)
        };
        let finish = |added: Run| {
            shared.page_map.prepare(Run::between(last, added.end()));
            let arena =
                chunk.map_or_else(|| self.arena_on(client, context.node), |chunk| self.arenas.of(chunk));
            // SAFETY: the caller holds the object, the MBlocks were just taken, and the arena is the chunk's.
            unsafe {
                let Some(mut arena) = arena.try_lock(Wait::Long) else {
                    shared.free_mblocks(added);
                    return None;
                };
                arena.finish_extending(object, added, resized.end, placement)
            }
        };
        if added.and_then(finish).is_none() {
            if let Some((rest, _)) = rest {
                // SAFETY: these blocks were taken above, and not handed on.
                unsafe { self.arenas.give_to_chunk(rest) };
            }
            return None;
        }
        if reach == Reach::Kernel {
            shared.note_growth();
        }
        Some(resized)
    }

    /// # Safety
    ///
    /// The caller holds `object`, and nothing uses what lies beyond `kept` again.
    #[inline(never)]
    unsafe fn shrink(&self, client: Client<'_>, object: BlockRange, kept: BlockRange) -> Option<BlockRange> {
        let mut dropped = BlockRange { start: kept.end, end: object.end };
        // SAFETY: the caller gives up those blocks.
        unsafe { self.reset_attributes(object, dropped) };
        if let Some(tail) = kept.tail().filter(|tail| object.whole().indices().contains(&tail.mblock())) {
            let context = self.shared.mblocks.page_heap_of(tail.mblock())?.context;
            self.shared.page_map.prepare(Run::new(tail.mblock(), 1))?;
            let mut arena = self.arena_on(client, context.node).try_lock(Wait::Long)?;
            // The object may lie on a hugepage that serves spans, but its chunk has none.
            let is_sparse = context.hugepage(tail.mblock()).placement() == Placement::Sparse;
            arena.add_chunk(tail, if is_sparse { Placement::Sparse } else { Placement::Dense }, false)?;
            dropped.start = tail.start + BLOCKS_PER_MBLOCK;
        }
        // SAFETY: the caller gives up the dropped blocks, and the new end now lies in a chunk or on a boundary.
        unsafe { self.arenas.give_blocks(dropped) };
        Some(kept)
    }

    /// # Safety
    ///
    /// The caller holds `object`, and after success nothing uses its old addresses.
    #[inline(never)]
    unsafe fn remap(&self, object: BlockRange, request: BlockRequest) -> Option<BlockRange> {
        if object.bytes() < REMAPPABLE || object.head().or(object.tail()).is_some() {
            return None;
        }
        let shared = self.shared;
        let old = object.whole();
        // Discard the span tables first: after `mremap`, another thread may map these addresses.
        shared.page_map.discard_span_tables(old);
        // SAFETY: the caller holds the object, and after success nothing uses its old addresses.
        let new = unsafe {
            shared.mblocks.page_heap_of(old.start)?.remap(old, request.in_mblocks(), request.placement)
        }?;
        shared.note_growth();
        Some(BlockRange::new(new.start * BLOCKS_PER_MBLOCK, request.len))
    }
}
