//! What every part of one heap is handed: the MBlock layer, the page map, the pacer and the gauges.
#![allow(unsafe_code, reason = "gives MBlocks back")]

use super::exclusion::Exclusion;
use super::pacer::{Check, Pacer};
use super::page_map::PageMap;
use crate::mblock::{MBlocks, PageHeap, Run};
use crate::meta::{Flag, Gauge, MBLOCK, U64, Word};
use crate::sys::{Backing, Kernel};
use crate::tuning::{EXPLICIT_SHIFT, WORTH_RELEASING, WORTH_SWEEPING};

/// Numbers of bytes. Threads change them in large steps, and not at all in a steady state.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Gauges {
    /// Free in chunks and spans, and perhaps resident.
    pub dirty: Gauge,
    /// Free in chunks and spans, and given back to the kernel.
    pub released: Gauge,
    /// What all thread caches together may hold, and what arenas may leave out of `dirty`.
    pub cache_capacity: Gauge,
    /// The parts of that which are the threads' bins, and their large objects.
    pub bin_capacity: Gauge,
    pub large_capacity: Gauge,
    /// So much of `dirty` is no news to the scavenger.
    pub settled: Word,
    /// Released blocks that were used again, since the start.
    pub refaulted: Gauge,
    /// Frees that have bypassed the thread caches, since the start.
    pub bypassed: Gauge,
    /// Parts of objects that had no pages when the scavenger last looked.
    pub untouched: Word,
    /// How far the heap may grow before it is near its limit.
    pub headroom: Word,
    /// How much more each arena and page heap may have free before the limit needs a check.
    pub tolerance: Word,
    pub has_limit: Flag,
    /// With a limit: when a check is due even if nothing has changed, since the limit may have.
    pub check_due_ms: U64,
    /// Whether frees should bypass the thread caches for a while.
    pub is_compacting: Flag,
}

/// The heap's resident bytes, by its own records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// Objects, the thread caches and the reserve.
    pub used: usize,
    /// Free memory that may be resident.
    pub slack: usize,
}

impl Footprint {
    pub fn resident(self) -> usize {
        self.used + self.slack
    }
}

pub(super) struct Shared {
    pub kernel: &'static dyn Kernel,
    pub mblocks: &'static MBlocks,
    /// The backing to try first.
    pub backing: Backing,
    /// The machine's memory and swap.
    machine_bytes: usize,
    /// What `scaled` shifts by.
    shift: u8,
    pub page_map: PageMap,
    /// Whether large objects get small pages where they are expected to stay mostly untouched.
    pub predicts: bool,
    /// The mean bytes between a profile's samples, or zero while none are taken.
    pub profile_interval: Word,
    pub exclusion: Exclusion,
    pub pacer: Pacer,
    pub gauges: Gauges,
}

impl Shared {
    pub fn new(mblocks: &'static MBlocks, backing: Backing, may_predict: bool) -> Option<&'static Self> {
        let (kernel, page_map, gauges) = (mblocks.kernel(), PageMap::new(mblocks)?, Gauges::default());
        gauges.headroom.set(usize::MAX);
        gauges.tolerance.set(usize::MAX);
        mblocks.metadata().place(|| Self {
            kernel,
            mblocks,
            backing,
            machine_bytes: kernel.total_memory().saturating_add(kernel.total_swap()),
            shift: if mblocks.terms().is_explicit { EXPLICIT_SHIFT } else { 0 },
            page_map,
            // A program makes an explicit heap for tables that it will fill, often only after making several.
            predicts: may_predict && backing == Backing::Thp && !mblocks.terms().is_explicit,
            profile_interval: Word::default(),
            exclusion: Exclusion::new(),
            pacer: Pacer::default(),
            gauges,
        })
    }

    /// An amount that is too small for the global heap's scavenger, as it applies to this heap.
    #[inline]
    pub fn scaled(&self, bytes: usize) -> usize {
        bytes >> self.shift
    }

    /// This takes no lock, and its time does not depend on the heap's size.
    pub fn footprint(&self) -> Footprint {
        let (gauges, in_arenas) = (&self.gauges, self.gauges.dirty.get());
        let held = self.mblocks.total(|hints| hints.in_use() + hints.free_in_reserve.get());
        Footprint {
            used: held.saturating_sub(in_arenas + gauges.released.get() + self.untouched()),
            slack: self.mblocks.total(|hints| hints.dirty.get()) + in_arenas,
        }
    }

    pub fn untouched(&self) -> usize {
        // The objects that were measured may have gone since.
        match self.gauges.untouched.get() {
            0 => 0,
            measured => measured.min(self.mblocks.total(|hints| hints.split.get())),
        }
    }

    /// Whether a request is larger than the machine, and the kernel does not overcommit that far.
    #[inline]
    pub fn is_beyond_the_machine(&self, bytes: usize) -> bool {
        bytes > self.machine_bytes && !self.kernel.could_map(bytes)
    }

    /// The most that the heap could unmap.
    pub fn unused_address_space(&self) -> usize {
        self.mblocks.mapped().saturating_sub(self.footprint().used) + self.gauges.cache_capacity.get()
    }

    /// Whether so much is free in the arenas that a few more frees may empty pages.
    #[inline]
    pub fn has_slack(&self) -> bool {
        self.gauges.dirty.get() >= self.gauges.settled.get() + self.scaled(WORTH_RELEASING)
    }

    /// Tells the scavenger that the footprint has changed, if there is a limit to check it against.
    #[inline]
    pub fn note_change(&self) {
        if self.gauges.has_limit.get() {
            self.pacer.ask_for(Check::Changed);
        }
    }

    /// Whether a measurement is unlikely to wait in the kernel, or to make another thread wait there.
    pub fn may_measure(&self) -> bool {
        !self.kernel.is_background_thread() && !self.mblocks.page_heaps().any(PageHeap::is_remapping)
    }

    /// A busy thread has read the clock.
    #[inline]
    pub fn note_time(&self, now_ms: u64) {
        if now_ms >= self.gauges.check_due_ms.get() {
            self.note_change();
        }
    }

    /// After growth: asks for a check. It calls for the scavenger if threads may have left collapses to it,
    /// or if THPs are so large that the unused rest of one is worth releasing.
    pub fn note_growth(&self, check: Check) {
        self.pacer.ask_for(check);
        let stalls = self.mblocks.stalls();
        let is_left = stalls.has_busy_threads(self.kernel) || stalls.is_avoiding(self.kernel);
        self.pacer.notice_if(is_left && self.mblocks.total(|hints| hints.split.get()) > 0);
        let has_much_unused = |heap: &PageHeap| {
            heap.context.backing == Backing::Thp && heap.hints.dirty.get() * MBLOCK >= WORTH_RELEASING
        };
        let has_large_thps = self.kernel.thp_size() > WORTH_RELEASING;
        self.pacer.notice_if(has_large_thps && self.mblocks.page_heaps().any(has_much_unused));
    }

    pub fn change_cache_capacity(&self, bytes: isize) {
        self.gauges.cache_capacity.add(bytes);
        self.pacer.notice_if(bytes > 0 && self.gauges.cache_capacity.get() > self.scaled(WORTH_SWEEPING));
    }

    pub fn change_bin_capacity(&self, bytes: isize) {
        self.gauges.bin_capacity.add(bytes);
        self.change_cache_capacity(bytes);
    }

    pub fn change_large_capacity(&self, bytes: isize) {
        self.gauges.large_capacity.add(bytes);
        self.change_cache_capacity(bytes);
    }

    /// # Safety
    ///
    /// The heap holds the run, none of it is a chunk, and nothing uses it again.
    #[inline]
    pub unsafe fn free_mblocks(&self, run: Run) {
        // SAFETY: the caller's promise.
        if let Some(page_heap) = (run.len > 0).then(|| unsafe { self.mblocks.free(run) }).flatten() {
            let free = page_heap.hints.dirty.get() + page_heap.hints.deferred.get();
            self.pacer.notice_if(free * MBLOCK >= self.scaled(WORTH_RELEASING));
            if free > page_heap.hints.check_above.get() {
                self.pacer.ask_for(Check::Changed);
            }
        }
    }
}
