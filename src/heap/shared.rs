//! What every part of one heap is handed: the MBlock layer, the page map, the predictor, and the ways to reach the
//! scavenger and to hear from it.
#![allow(unsafe_code, reason = "gives MBlocks back")]

use super::exclusion::Exclusion;
use super::guidance::Guidance;
use super::page_map::PageMap;
use super::predictor::Predictor;
use super::scheduler::{Check, Scheduler};
use super::totals::{ArenaTotals, Cache, CacheTotals};
use crate::heap::tuning::{CACHE_PER_CPU, FAVOURED_CACHE_FACTOR, ONE_OF_MANY_SHIFT, WORTH_RELEASING};
use crate::mblock::tuning::{SLIGHT_HEAP, SMALL_HEAP};
use crate::mblock::{Hints, MBlockLayer, PageHeap, Reach, Run};
use crate::meta::{MBlocks, Record, Tick, Word};
use crate::sys::{Backing, Extent, Kernel};

/// The heap's resident bytes, by its own records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// Objects, the caches and the reserve.
    pub used: usize,
    /// Free hugepages.
    pub surplus: usize,
    /// Free memory in hugepages that are partly used.
    pub holes: usize,
}

impl Footprint {
    pub fn resident(self) -> usize {
        self.used + self.surplus + self.holes
    }
}

pub(super) struct Shared {
    pub kernel: Record<dyn Kernel>,
    pub mblocks: Record<MBlockLayer>,
    /// The backing to try first.
    pub backing: Backing,
    /// The machine's memory and swap.
    machine_bytes: usize,
    /// The most bytes that all caches of one kind may hold.
    cache_limit: usize,
    /// What `scaled` shifts by.
    shift: u8,
    pub page_map: PageMap,
    /// Whether objects get small pages where they are expected to stay mostly untouched.
    pub predicts: bool,
    pub predictor: Record<Predictor>,
    /// The mean bytes between a profile's samples, or zero while none are taken.
    pub profile_interval: Word,
    pub exclusion: Exclusion,
    pub scheduler: Scheduler,
    pub arena_totals: ArenaTotals,
    pub cache_totals: CacheTotals,
    pub guidance: Guidance,
}

impl Shared {
    pub fn new(
        mblocks: Record<MBlockLayer>,
        backing: Backing,
        may_predict: bool,
        is_one_of_many: bool,
    ) -> Option<Record<Self>> {
        let kernel = mblocks.kernel_record();
        let page_map = PageMap::new(mblocks)?;
        let predictor = mblocks.metadata().zeroed_pages(Reach::Kernel)?;
        mblocks.metadata().place(|| Self {
            kernel,
            mblocks,
            backing,
            machine_bytes: kernel.total_memory().saturating_add(kernel.total_swap()),
            cache_limit: SMALL_HEAP.max(kernel.cpus() * CACHE_PER_CPU),
            shift: if is_one_of_many || mblocks.limits().is_explicit { ONE_OF_MANY_SHIFT } else { 0 },
            page_map,
            // A program makes an explicit heap for tables that it will fill, often only after making several.
            predicts: may_predict && backing == Backing::Thp && !mblocks.limits().is_explicit,
            predictor,
            profile_interval: Word::default(),
            exclusion: Exclusion::new(),
            scheduler: Scheduler::default(),
            arena_totals: ArenaTotals::default(),
            cache_totals: CacheTotals::default(),
            guidance: Guidance::new(),
        })
    }

    pub fn now(&self) -> Tick {
        Tick::at_ms(self.kernel.now_ms())
    }

    /// An amount that is too small for the global heap's scavenger, as it applies to this heap.
    #[inline]
    pub fn scaled(&self, bytes: usize) -> usize {
        bytes >> self.shift
    }

    /// This takes no lock, and its time does not depend on the heap's size.
    pub fn footprint(&self) -> Footprint {
        let mut held = 0;
        let mut dirty = 0;
        let mut surplus = 0;
        for hints in self.mblocks.page_heaps().map(|page_heap| &page_heap.hints) {
            held += (hints.in_use() + hints.free_in_reserve()).bytes();
            dirty += hints.dirty().bytes();
            surplus += hints.surplus().min(hints.dirty()).bytes();
        }
        let in_arenas = self.arena_totals.holes();
        Footprint {
            used: held.saturating_sub(in_arenas + self.arena_totals.released() + self.untouched()),
            surplus,
            holes: dirty.saturating_sub(surplus) + in_arenas,
        }
    }

    pub fn untouched(&self) -> usize {
        // The objects that were measured may have gone since.
        match self.guidance.untouched() {
            0 => 0,
            measured => measured.min(self.mblocks.total(Hints::split)),
        }
    }

    /// Whether the heap is so small that one more hugepage shows in its peak.
    pub fn is_slight(&self) -> bool {
        self.mblocks.total(Hints::open) < SLIGHT_HEAP
    }

    /// About how many bytes are in use on hugepages that are whole.
    pub fn in_use_on_hugepages(&self) -> usize {
        self.mblocks.total(|hints| hints.in_use().saturating_sub(hints.split()))
    }

    /// How many bytes of a range have a page. A small program may be in a sandbox that kills it for asking.
    pub fn resident(&self, extent: Extent) -> Option<usize> {
        let may_ask = self.kernel.allows_queries() || self.mblocks.total(Hints::in_use) >= SMALL_HEAP;
        if may_ask { self.kernel.resident(extent) } else { None }
    }

    /// Whether a request is larger than the machine, and the kernel does not overcommit that far.
    #[inline]
    pub fn is_beyond_the_machine(&self, bytes: usize) -> bool {
        bytes > self.machine_bytes && !self.kernel.could_map(bytes)
    }

    /// The most that the heap could unmap.
    pub fn unused_address_space(&self) -> usize {
        self.mblocks.mapped().saturating_sub(self.footprint().used) + self.cache_totals.total_capacity()
    }

    /// Whether so much has been freed in the arenas that pages may have become empty.
    #[inline]
    pub fn has_new_holes(&self) -> bool {
        self.arena_totals.new_holes() >= self.scaled(WORTH_RELEASING)
    }

    /// Whether a measurement is unlikely to wait in the kernel, or to make another thread wait there.
    pub fn may_measure(&self) -> bool {
        !self.kernel.is_background_thread() && !self.mblocks.page_heaps().any(PageHeap::is_remapping)
    }

    /// Asks for a check. It also calls for the scavenger if there are hugepages to collapse, or if THPs are so large
    /// that the unused rest of one is worth releasing.
    pub fn note_growth(&self) {
        self.scheduler.ask_for(Check::Grew);
        self.scheduler.notice_if(self.mblocks.page_heaps().any(|page_heap| {
            let has_much_unused =
                page_heap.context.is_coarse() && page_heap.hints.dirty().bytes() >= WORTH_RELEASING;
            page_heap.hints.split() > MBlocks::ZERO
                || (page_heap.context.backing == Backing::Thp && has_much_unused)
        }));
    }

    /// Whether all caches of a kind may hold `more` bytes than they may now. A *favoured* one may go beyond the limit: a
    /// busy bin, or a cache of sparse objects.
    pub fn has_cache_room(&self, cache: Cache, more: usize, is_favoured: bool) -> bool {
        let factor = match cache {
            _ if !is_favoured => 1,
            Cache::LargeStacks => 2 * FAVOURED_CACHE_FACTOR,
            _ => FAVOURED_CACHE_FACTOR,
        };
        self.cache_totals.capacity(cache) + more <= factor * self.cache_limit
    }

    /// Lets a cache hold `more` bytes, if `has_cache_room` and the heap's limit allow. Threads that race may each exceed the limit once.
    pub fn try_grow_cache(&self, cache: Cache, more: usize, is_sparse: bool) -> bool {
        let has_room =
            self.has_cache_room(cache, more, is_sparse) && (is_sparse || more <= self.guidance.headroom());
        if has_room {
            self.resize_cache(cache, more as isize);
        }
        has_room
    }

    pub fn shrink_cache(&self, cache: Cache, less: usize) {
        self.resize_cache(cache, -(less as isize));
    }

    pub fn resize_cache(&self, cache: Cache, change: isize) {
        self.cache_totals.report(cache, change);
        self.scheduler.notice_if(change > 0 && self.are_caches_large());
    }

    /// Whether the caches may hold enough for a sweep to be worth its while.
    pub fn are_caches_large(&self) -> bool {
        self.cache_totals.total_capacity() > self.scaled(2 * WORTH_RELEASING)
    }

    /// # Safety
    ///
    /// The heap holds the run, none of it is a chunk, and nothing uses it again.
    #[inline]
    pub unsafe fn free_mblocks(&self, run: Run) {
        if run.len == 0 {
            return;
        }
        // SAFETY: the caller gives up the run, which came from the MBlock layer.
        let Some(page_heap) = (unsafe { self.mblocks.free(run) }) else { return };
        let hints = &page_heap.hints;
        let deferred = page_heap.hints.deferred();
        self.scheduler.notice_if((hints.dirty() + deferred).bytes() >= self.scaled(WORTH_RELEASING));
        if hints.unoffered() + deferred > hints.check_above() {
            self.scheduler.ask_for(Check::Changed);
        }
    }
}
