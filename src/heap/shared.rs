//! What every part of one heap is handed: the MBlock layer, the page map, the pacer and the gauges.
#![allow(unsafe_code, reason = "gives MBlocks back")]

use core::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

use super::pacer::{Check, Pacer};
use super::page_map::PageMap;
use crate::mblock::{MBlocks, Run};
use crate::meta::{Flag, MBLOCK, Word};
use crate::sys::{Backing, Kernel};
use crate::tuning::{WORTH_RELEASING, WORTH_SWEEPING};

/// A number of bytes that many threads change, each in large steps. It is a little out of date.
#[derive(Default)]
pub(super) struct Gauge(AtomicIsize);

impl Gauge {
    #[inline]
    pub fn get(&self) -> usize {
        self.0.load(Relaxed).max(0) as usize
    }

    pub fn add(&self, bytes: isize) {
        if bytes != 0 {
            self.0.fetch_add(bytes, Relaxed);
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
pub(super) struct Gauges {
    /// Free in chunks and spans, and perhaps resident.
    pub dirty: Gauge,
    /// Free in chunks and spans, and given back to the kernel.
    pub released: Gauge,
    /// What all thread caches together may hold.
    pub cache_capacity: Gauge,
    /// So much of `dirty` is no news to the scavenger.
    pub settled: Word,
    /// Released blocks that were used again, since the start.
    pub refaulted: AtomicUsize,
    /// Parts of objects that had no pages when the scavenger last looked.
    pub untouched: Word,
    /// How far the heap may grow before it is near its limit.
    pub headroom: Word,
    pub has_limit: Flag,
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
    pub page_map: PageMap,
    pub pacer: Pacer,
    pub gauges: Gauges,
}

impl Shared {
    pub fn new(mblocks: &'static MBlocks, backing: Backing) -> Option<&'static Self> {
        let (kernel, page_map, gauges) = (mblocks.kernel(), PageMap::new(mblocks)?, Gauges::default());
        gauges.headroom.set(usize::MAX);
        mblocks.metadata().place(|| Self {
            kernel,
            mblocks,
            backing,
            page_map,
            pacer: Pacer::default(),
            gauges,
        })
    }

    /// This takes no lock, and its time does not depend on the heap's size.
    pub fn footprint(&self) -> Footprint {
        let (gauges, in_arenas) = (&self.gauges, self.gauges.dirty.get());
        let held = self.mblocks.total(|hints| hints.in_use.get() + hints.free_in_reserve.get());
        // The objects that were measured may have gone since.
        let untouched = gauges.untouched.get().min(self.mblocks.total(|hints| hints.split.get()));
        Footprint {
            used: held.saturating_sub(in_arenas + gauges.released.get() + untouched),
            slack: self.mblocks.total(|hints| hints.dirty.get()) + in_arenas,
        }
    }

    /// Whether so much is free in the arenas that a few more frees may empty pages.
    #[inline]
    pub fn has_slack(&self) -> bool {
        self.gauges.dirty.get() >= self.gauges.settled.get() + WORTH_RELEASING
    }

    /// Tells the scavenger that the footprint has changed, if there is a limit to check it against.
    #[inline]
    pub fn note_change(&self) {
        if self.gauges.has_limit.get() {
            self.pacer.ask_for(Check::Changed);
        }
    }

    pub fn change_cache_capacity(&self, bytes: isize) {
        self.gauges.cache_capacity.add(bytes);
        self.pacer.notice_if(bytes > 0 && self.gauges.cache_capacity.get() > WORTH_SWEEPING);
    }

    /// # Safety
    ///
    /// The heap holds the run, none of it is a chunk, and nothing uses it again.
    #[inline]
    pub unsafe fn free_mblocks(&self, run: Run) {
        // SAFETY: the caller's promise.
        if let Some(page_heap) = (run.len > 0).then(|| unsafe { self.mblocks.free(run) }).flatten() {
            self.pacer.notice_if(page_heap.hints.dirty.get() * MBLOCK >= WORTH_RELEASING);
            self.note_change();
        }
    }
}
