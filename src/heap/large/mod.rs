//! Objects that are too large, or too strictly aligned, for a class.
//!
//! Such an object is a range of blocks. The MBlocks that it covers fully come straight from the
//! MBlock layer, and its ends lie in chunks. It is *dense* and lies on hugepages, or *sparse* and lies on small pages.
//!
//! A request goes down this list until it is served:
//!
//! 1. The cache: the thread's `LargeBins`, and then its arena's `LargeStacks`.
//! 2. Free memory of the kind that objects of its size have been.
//! 3. New memory, of the kind that the predictor then chooses.
#![allow(unsafe_code, reason = "callers vouch for the objects that they give back")]

mod contents;
mod resize;

use crate::meta::Record;
use core::alloc::Layout;

use super::arena::{BlockRequest, Taken};
use super::arenas::Arenas;
use super::binding::Client;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use super::large_class::{self, LargeClass};
use super::predictor::{Group, Method, Verdict, is_organic};
use super::sampler::{self, Sampler};
use super::scheduler::Check;
use super::shared::Shared;
use crate::heap::tuning::{DENSE_PERCENT, FAULT_TO_ZEROING_PRICE, REMAPPABLE, SPARSE_PERCENT};
use crate::mblock::{MAX_BYTES, Placement, Reach, round_up};
use crate::sync::Wait;
use crate::sys::Extent;
use crate::sys::memory::ALWAYS_UNMAPPED_BY_GLIBC;

/// The hugepage that `mremap` moves whole.
const REMAP_UNIT: usize = 2 << 20;

/// The request for a dense object, unless it is beyond the address space.
#[inline]
fn request_for(layout: Layout) -> Option<BlockRequest> {
    let unit = if layout.size() >= REMAPPABLE { REMAP_UNIT } else { BLOCK };
    (layout.size().max(layout.align()) <= MAX_BYTES).then(|| BlockRequest {
        len: Blocks::within(round_up(layout.size().max(1), unit)),
        align: Blocks::within(layout.align().max(unit)),
        placement: Placement::Dense,
    })
}

#[inline]
pub(super) fn blocks_of(object: usize, layout: Layout) -> BlockRange {
    BlockRange::at(object, request_for(layout).map_or(Blocks::ZERO, |request| request.len))
}

fn sparse(request: BlockRequest) -> BlockRequest {
    BlockRequest { placement: Placement::Sparse, ..request }
}

/// What a new large object starts with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contents {
    Any,
    Zeroes,
    /// The bytes of a smaller object that the program has filled.
    Filled,
}

impl Contents {
    /// For a small object that is about to be copied into a large one of `size` bytes.
    ///
    /// # Safety
    ///
    /// The caller holds the small object, and is resizing it.
    #[inline(never)]
    pub unsafe fn grown_from(small: Extent, size: usize) -> Self {
        // SAFETY: the caller may read the object.
        let is_filled = is_organic(small.len, size) && unsafe { sampler::is_mostly_written(small) };
        if is_filled { Self::Filled } else { Self::Any }
    }
}

pub(super) struct LargeObjects {
    shared: Record<Shared>,
    arenas: Record<Arenas>,
}

impl LargeObjects {
    pub fn new(arenas: Record<Arenas>) -> Self {
        Self { shared: arenas.shared, arenas }
    }

    /// Whether objects of this length are rounded up to their class, so that any of them can stand in for another.
    #[inline]
    fn is_rounded(&self, len: Blocks) -> bool {
        large_class::ROUNDED.contains(&len)
            && !self.shared.guidance.has_address_limit()
            && self.shared.predictor.is_far_from_dense(Group::of_large(len, false))
    }

    /// Whether an object that is being freed may go on its arena's stacks.
    #[inline]
    pub fn is_recyclable(&self, object: BlockRange) -> bool {
        let len = object.len();
        self.is_rounded(len)
            && len == LargeClass::of(len).rounded()
            && self.shared.page_map.chunk_at(object.addr()).placement() == Placement::Sparse
    }

    /// The blocks that a layout gets, unless it is beyond the address space.
    #[inline]
    pub fn request(&self, layout: Layout, contents: Contents) -> Option<BlockRequest> {
        let request = request_for(layout)?;
        let rounded = if contents == Contents::Any { self.rounded(request) } else { None };
        Some(rounded.unwrap_or(request))
    }

    /// The request for a recyclable object that can stand in for this one, if there is such. That sets `has_rounded`, which
    /// makes sized frees look up their object's true length.
    #[inline]
    fn rounded(&self, request: BlockRequest) -> Option<BlockRequest> {
        if request.align != Blocks::ONE || !self.is_rounded(request.len) {
            return None;
        }
        self.shared.page_map.has_rounded.set_if_changed(true);
        Some(sparse(BlockRequest { len: LargeClass::of(request.len).rounded(), ..request }))
    }

    /// `request` is a result of the function of that name. The caller holds no lock.
    #[inline]
    pub fn allocate(
        &self,
        client: Client<'_>,
        request: BlockRequest,
        contents: Contents,
    ) -> Option<BlockRange> {
        let is_zeroed = contents == Contents::Zeroes;
        let is_rounded = request.placement == Placement::Sparse;
        if is_rounded && let Some(object) = self.pop_recycled(client, request.len) {
            return Some(object);
        }
        let take = |request, reach| self.arenas.take_blocks(client, request, reach);
        if contents == Contents::Filled || !client.arena().predicts_for_mblocks(request.len.in_mblocks()) {
            return take(request, Reach::Kernel).map(|taken| self.zero_if(is_zeroed, taken));
        }
        if request.len.0 * 100 < request.align.0 * DENSE_PERCENT {
            // The gaps that such alignment leaves would make any hugepage sparse.
            return take(sparse(request), Reach::Kernel).map(|taken| self.zero_if(is_zeroed, taken));
        }
        let group = Group::of_large(request.len, is_zeroed);
        let request = self.on_boundary_if_sparse(request, group);
        // So large an object is zeroed by replacing its pages, which makes it new memory wherever it lies.
        let is_renewed = is_zeroed && request.len.bytes() >= ALWAYS_UNMAPPED_BY_GLIBC;
        if !is_renewed && let Some(percent) = self.shared.predictor.density(group) {
            let request = if percent < DENSE_PERCENT { sparse(request) } else { request };
            if let Some(taken) = take(request, Reach::Lists) {
                return Some(if is_zeroed { self.zero_reused(taken, group, percent) } else { taken.blocks });
            }
        }
        self.allocate_by_verdict(client, BlockRequest { placement: Placement::Dense, ..request }, group)
    }

    /// Makes a barely written object of an MBlock or more start on one. It then touches the pages that others before it
    /// did, where packing would add a page for each. The patterns that write only a header need that.
    #[inline]
    fn on_boundary_if_sparse(&self, request: BlockRequest, group: Group) -> BlockRequest {
        let mblock = Blocks(BLOCKS_PER_MBLOCK);
        let guidance = &self.shared.guidance;
        // The gap behind such an object counts against a limit.
        let has_room = || guidance.headroom() >= request.len.bytes() && !guidance.has_address_limit();
        if request.len >= mblock && self.shared.predictor.is_far_from_dense(group) && has_room() {
            return BlockRequest { align: request.align.max(mblock), ..request };
        }
        request
    }

    #[inline]
    fn pop_recycled(&self, client: Client<'_>, len: Blocks) -> Option<BlockRange> {
        let arena = client.choose();
        let stacks = arena.large_stacks.get().filter(|stacks| stacks.bytes.get() > 0)?;
        let object = stacks.try_lock(Wait::Short)?.pop(LargeClass::of(len))?;
        client.note_recycled(arena, object.bytes());
        Some(object)
    }

    /// The heap may have to grow, so this is the time to look at the last sample, and to take another.
    #[inline(never)]
    fn allocate_by_verdict(
        &self,
        client: Client<'_>,
        request: BlockRequest,
        group: Group,
    ) -> Option<BlockRange> {
        let shared = self.shared;
        let sampler = Sampler(&self.shared);
        let verdict = sampler.decide(group, request.len.bytes());
        let is_dense = matches!(verdict, Verdict::Dense | Verdict::Sample(Method::Part));
        let taken = self.arenas.take_blocks(
            client,
            if is_dense { request } else { sparse(request) },
            Reach::Kernel,
        )?;
        // SAFETY: the blocks were just taken, and a discard leaves zeroes.
        if verdict == Verdict::Sample(Method::Whole) && unsafe { self.empty_small_pages(taken) } {
            sampler.begin(group, taken.blocks, Method::Whole);
            return Some(taken.blocks);
        }
        let object = self.zero_if(group.is_zeroed(), taken);
        if verdict == Verdict::Sample(Method::Part) && shared.may_measure() {
            // SAFETY: the object was just taken, and holds nothing but zeroes of value.
            unsafe { sampler.begin_with_part(group, object) };
        }
        Some(object)
    }

    /// Says whether the blocks now lie on small pages of which none is resident.
    ///
    /// # Safety
    ///
    /// The caller has just taken the blocks.
    unsafe fn empty_small_pages(&self, taken: Taken) -> bool {
        if taken.is_fresh(&self.shared) {
            return self.shared.mblocks.on_small_pages(taken.blocks.extent()).all(|is_small| is_small);
        }
        // SAFETY: the caller has no use for the contents.
        unsafe { contents::discard(&self.shared, taken.blocks) }
    }

    /// The last resort of `allocate`.
    pub fn allocate_anywhere(&self, layout: Layout, is_zeroed: bool) -> Option<BlockRange> {
        let request = request_for(layout)?;
        let mut requests = [request, sparse(request)].into_iter().take(1 + usize::from(self.shared.predicts));
        let taken = requests.find_map(|request| self.arenas.take_blocks_anywhere(request))?;
        Some(self.zero_if(is_zeroed, taken))
    }

    /// From the size at which glibc's are always new, a zeroed object gets new pages too. Much of it may stay untouched.
    #[inline]
    fn zero_if(&self, is_zeroed: bool, taken: Taken) -> BlockRange {
        let shared = self.shared;
        let object = taken.blocks;
        if is_zeroed && !taken.is_fresh(&shared) {
            let is_renewed = object.bytes() >= ALWAYS_UNMAPPED_BY_GLIBC;
            // SAFETY: only this module holds a `Taken`, and only until it hands the blocks out.
            unsafe {
                if !(is_renewed
                    && (contents::discard(&shared, object) || contents::discard_hugepages(&shared, object)))
                {
                    let density = shared.predictor.density(Group::of_large(object.len(), true));
                    contents::zero(&shared, taken, density.is_none_or(|percent| percent < SPARSE_PERCENT));
                }
            }
        }
        object
    }

    /// Zeroes used memory in the way that is cheaper for an object of which `percent` will be touched. Either way takes
    /// samples, so a change of habit soon changes the way.
    fn zero_reused(&self, taken: Taken, group: Group, percent: usize) -> BlockRange {
        let sampler = Sampler(&self.shared);
        let object = taken.blocks;
        // The call itself costs about as much as two faults.
        let faults = object.len().0 * percent / 100 + 2;
        // SAFETY: only this module holds a `Taken`, and only until it hands the blocks out.
        if faults * FAULT_TO_ZEROING_PRICE < object.len().0 && unsafe { self.empty_small_pages(taken) } {
            sampler.begin(group, object, Method::Whole);
            return object;
        }
        self.zero_if(true, taken);
        if self.shared.predictor.is_one_in(group, FAULT_TO_ZEROING_PRICE as u8) {
            sampler.begin(group, object, Method::ReadBack);
        }
        object
    }

    /// Frees an object, unless `keep` says that a cache has taken it.
    ///
    /// # Safety
    ///
    /// The caller holds the large object, and nothing uses it again.
    #[inline]
    pub unsafe fn free_unless(&self, object: BlockRange, keep: impl FnOnce() -> bool) {
        // SAFETY: the caller gives up the object.
        unsafe {
            if object.bytes() >= ALWAYS_UNMAPPED_BY_GLIBC {
                return self.free_mapped_apart(object);
            }
            Sampler(&self.shared).finish(object);
            if !keep() {
                self.arenas.give_blocks(object);
            }
        }
    }

    /// # Safety
    ///
    /// As for `free_unless`.
    unsafe fn free(&self, object: BlockRange) {
        // SAFETY: the caller gives up the object.
        unsafe { self.free_unless(object, || false) };
    }

    /// Frees an object that glibc would have unmapped. A sparse one goes back to the kernel as it would there: it has few
    /// pages to keep warm, and many page tables to search for guard pages. It is never read, since it may have those.
    ///
    /// # Safety
    ///
    /// As for `free_unless`.
    #[inline(never)]
    unsafe fn free_mapped_apart(&self, object: BlockRange) {
        let shared = self.shared;
        // SAFETY: the caller gives up the object. No sample of this size is judged by its contents.
        unsafe {
            Sampler(&shared).finish(object);
            let page_heap = shared.mblocks.page_heap_of(object.mblock());
            let is_whole = object.head().or(object.tail()).is_none();
            if is_whole && page_heap.is_some_and(|page_heap| page_heap.release_if_sparse(object.whole())) {
                // The addresses may count against a limit.
                return shared.scheduler.ask_for(Check::Changed);
            }
            self.reset_attributes(object, object);
            self.arenas.give_blocks(object);
        }
    }

    /// Makes the part of an object that is being freed plain memory again, if glibc would have unmapped it. That takes a
    /// few microseconds, and keeps its pages warm.
    ///
    /// # Safety
    ///
    /// The caller holds `object`, and nothing uses its part `freed` again.
    #[inline]
    unsafe fn reset_attributes(&self, object: BlockRange, freed: BlockRange) {
        let kernel = self.shared.kernel;
        if object.bytes() >= ALWAYS_UNMAPPED_BY_GLIBC
            && let Some(pages) = freed.extent().aligned_within(kernel.page_size())
            && let Some(page_heap) = self.shared.mblocks.page_heap_of(freed.mblock())
        {
            // SAFETY: the pages lie in the part that the caller gives up.
            unsafe { kernel.reset_attributes(pages, page_heap.context.backing) };
        }
    }
}
