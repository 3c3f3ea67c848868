//! Objects that are too large, or too strictly aligned, for a class.
//!
//! Such an object is a range of blocks. The MBlocks that it covers fully come straight from the
//! MBlock layer, and its ends lie in chunks. It is *dense* and lies on hugepages, or *sparse* and lies
//! on small pages, as the `forecast` for its size says. The `sampler` keeps that up to date.
//!
//! A thread that may not measure, such as a background thread, only follows the forecast.
#![allow(unsafe_code, reason = "callers vouch for the objects that they give back")]

mod contents;
mod forecast;
mod resize;
mod sampler;

use core::alloc::Layout;

use forecast::{History, Outlook};
use sampler::Sampler;

use super::arena::{Request, Taken};
use super::arenas::Arenas;
use super::binding::Client;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use super::class::MAX_SMALL;
use super::depot::{self, Offer};
use super::shared::Shared;
use crate::mblock::{MAX_BYTES, Placement, Reach, round_up};
use crate::meta::MBLOCK;
use crate::sys::Backing;
use crate::tuning::{
    ALWAYS_UNMAPPED_BY_GLIBC, DENSE_PERCENT, INSPECTION_SLOWNESS, MAX_INSPECTION_GAP, REMAPPABLE, SAMPLES,
    SPARSE_PERCENT, WORTH_DISCARDING,
};

/// The hugepage that `mremap` moves whole.
const REMAP_UNIT: usize = 2 << 20;

/// The request for a dense object, unless it is beyond the address space.
#[inline]
fn request_for(layout: Layout) -> Option<Request> {
    let unit = if layout.size() >= REMAPPABLE { REMAP_UNIT } else { BLOCK };
    (layout.size().max(layout.align()) <= MAX_BYTES).then(|| Request {
        len: round_up(layout.size().max(1), unit) / BLOCK,
        align: layout.align().max(unit) / BLOCK,
        placement: Placement::Dense,
    })
}

#[inline]
pub(super) fn blocks_of(object: usize, layout: Layout) -> Blocks {
    Blocks::new(object / BLOCK, request_for(layout).map_or(0, |request| request.len))
}

fn sparse(request: Request) -> Request {
    Request { placement: Placement::Sparse, ..request }
}

pub(super) struct LargeObjects {
    shared: &'static Shared,
    arenas: &'static Arenas,
    pub sampler: Sampler,
}

impl LargeObjects {
    pub fn new(arenas: &'static Arenas) -> Option<&'static Self> {
        let (shared, sampler) = (arenas.shared, Sampler::new(arenas)?);
        shared.mblocks.metadata().place(|| Self { shared, arenas, sampler })
    }

    fn history(&self, request: Request, is_zeroed: bool) -> Option<&'static History> {
        let is_predicted = self.shared.predicts && request.len > MAX_SMALL / BLOCK;
        is_predicted.then(|| &self.sampler.forecast.histories(request.len)[usize::from(is_zeroed)])
    }

    /// The caller holds no lock.
    #[inline]
    pub fn allocate(&self, client: Client<'_>, layout: Layout, is_zeroed: bool) -> Option<Blocks> {
        let mut request = request_for(layout)?;
        let may_be_recycled = !is_zeroed && request.align == 1 && depot::LENGTHS.contains(&request.len);
        match client.arena().depot.get().filter(|_| may_be_recycled).and_then(|depot| depot.take(request.len))
        {
            Some(Offer::Object(object)) => return Some(object),
            Some(Offer::Length(len)) => request.len = len,
            None => {}
        }
        let dense =
            |reach| self.arenas.take_blocks(client, request, reach).map(|taken| self.ready(taken, is_zeroed));
        let Some(history) = self.history(request, is_zeroed) else { return dense(Reach::Kernel) };
        match history.outlook() {
            Outlook::Dense => dense(Reach::Lists),
            Outlook::Sparse if !self.has_window(request) => {
                let request = self.aligned_if_hurried(request);
                let reused = self.arenas.take_blocks(client, sparse(request), Reach::Lists);
                let reused = reused.map(|taken| self.ready_reused(client, taken, history, is_zeroed));
                return reused.or_else(|| self.allocate_by_forecast(client, request, history, is_zeroed));
            }
            Outlook::Sparse | Outlook::Unknown => None,
        }
        .or_else(|| self.allocate_by_forecast(client, request, history, is_zeroed))
    }

    /// When sparse objects come and go too fast for their stale pages to be freed, they start at few
    /// addresses, so that they touch the same pages again. The gaps cost only address space.
    #[inline(always)]
    fn aligned_if_hurried(&self, request: Request) -> Request {
        if self.sampler.forecast.is_hurried(self.shared.kernel.now_ms()) {
            Request { align: request.align.max((1 << request.len.ilog2()).min(BLOCKS_PER_MBLOCK)), ..request }
        } else {
            request
        }
    }

    /// Whether an object is so large that only a window of it is sampled.
    fn has_window(&self, request: Request) -> bool {
        request.len * BLOCK >= 2 * self.shared.kernel.thp_size()
    }

    /// The heap may have to grow, so this is the time to look at the samples, and to take another.
    #[inline(never)]
    fn allocate_by_forecast(
        &self,
        client: Client<'_>,
        request: Request,
        history: &History,
        is_zeroed: bool,
    ) -> Option<Blocks> {
        let (shared, bytes) = (self.shared, request.len * BLOCK);
        let (thp, mblocks) =
            (client.arenas.node.page_heap(Backing::Thp), request.len.div_ceil(BLOCKS_PER_MBLOCK));
        let take = |request| self.arenas.take_blocks(client, request, Reach::Kernel);
        // The starter lies on small pages anyway, and the reserve is resident anyway.
        if thp.fits_starter(mblocks) || thp.hints.free_in_reserve.get() >= mblocks {
            return take(request).map(|taken| self.ready(taken, is_zeroed));
        }
        if !shared.may_measure() {
            let is_dense = history.outlook() == Outlook::Dense && bytes <= shared.gauges.headroom.get();
            let taken = take(if is_dense { request } else { sparse(request) })?;
            return Some(if is_dense {
                self.ready(taken, is_zeroed)
            } else {
                self.ready_reused(client, taken, history, is_zeroed)
            });
        }
        self.sampler.refresh(history, is_zeroed);
        let is_sample = history.wants_sample(bytes.max(thp.context.granule * MBLOCK), shared.kernel.now_ms());
        let is_sparse = history.outlook() == Outlook::Sparse || bytes > shared.gauges.headroom.get();
        if is_sparse || (is_sample && !self.has_window(request)) {
            return take(sparse(request)).map(|taken| self.ready_sample(taken, history, is_zeroed));
        }
        let object = self.ready(take(request)?, is_zeroed);
        if is_sample {
            // SAFETY: the object was just taken, and a discard leaves zeroes.
            unsafe { self.sampler.add_by_window(history, object) };
        }
        Some(object)
    }

    /// For a small object that has outgrown its class. What it holds already makes it dense, unless
    /// the program's objects tend to grow while they are nearly empty.
    pub fn allocate_for_growth(&self, client: Client<'_>, layout: Layout) -> Option<Blocks> {
        let request = request_for(layout)?;
        let is_sparse = self.shared.predicts
            && !client.arenas.node.page_heap(Backing::Thp).fits_starter(1)
            && self.sampler.forecast.regrowth.wants_small_pages(&client.binding.regrowths);
        let taken = self.arenas.take_blocks(
            client,
            if is_sparse { sparse(request) } else { request },
            Reach::Kernel,
        )?;
        if is_sparse && !contents::is_fresh(self.shared, taken) && self.may_call() {
            // SAFETY: the blocks were just taken.
            unsafe { contents::discard(self.shared, taken.blocks) };
        }
        Some(taken.blocks)
    }

    /// Whether the budget allows a system call. If so, it is charged with that.
    fn may_call(&self) -> bool {
        let (forecast, now_ms) = (self.sampler.forecast, self.shared.kernel.now_ms());
        let may_call = forecast.has_budget(now_ms) && self.shared.may_measure();
        may_call.then(|| forecast.spend(1, now_ms)).is_some()
    }

    /// The last resort of `allocate`.
    pub fn allocate_anywhere(&self, layout: Layout, is_zeroed: bool) -> Option<Blocks> {
        let request = request_for(layout)?;
        let mut requests = [request, sparse(request)].into_iter().take(1 + usize::from(self.shared.predicts));
        requests
            .find_map(|request| self.arenas.take_blocks_anywhere(request))
            .map(|taken| self.ready(taken, is_zeroed))
    }

    #[inline]
    fn ready(&self, taken: Taken, is_zeroed: bool) -> Blocks {
        if is_zeroed {
            // SAFETY: only this module holds a `Taken`, and only until it hands the blocks out.
            unsafe { contents::zero(self.shared, taken) };
        }
        taken.blocks
    }

    /// Readies sparse memory that was reused with no need to grow, as far as the budget goes.
    fn ready_reused(&self, client: Client<'_>, taken: Taken, history: &History, is_zeroed: bool) -> Blocks {
        let (object, bytes) = (taken.blocks, taken.blocks.len() * BLOCK);
        let is_barely_used = || history.percents().any(|percent| percent < SPARSE_PERCENT);
        let stale = if contents::is_fresh(self.shared, taken) {
            None
        } else if is_zeroed {
            (bytes >= WORTH_DISCARDING || self.may_call()).then_some(0)
        } else {
            let reuses = &client.binding.reuses;
            let is_due =
                reuses.is_due(INSPECTION_SLOWNESS, MAX_INSPECTION_GAP) && is_barely_used() && self.may_call();
            is_due.then(|| self.stale_bytes(object, history)).flatten().inspect(|_| reuses.reset())
        };
        // SAFETY: the blocks were just taken.
        let Some(stale) = stale.filter(|_| unsafe { contents::discard(self.shared, object) }) else {
            return self.ready(taken, is_zeroed);
        };
        let now_ms = self.shared.kernel.now_ms();
        // Hurried objects leave gaps, which could take half of a limit on addresses.
        let kernel = self.shared.kernel;
        let has_addresses_to_spare = || !kernel.is_overcommit_strict() && kernel.address_limit().is_none();
        if self.sampler.forecast.note_stale(stale / BLOCK, now_ms) && has_addresses_to_spare() {
            self.sampler.forecast.hurry(now_ms);
        }
        // The object now shows its own use. Much stale memory suggests that the forecast is wrong.
        let is_due = history.has_expired(now_ms) || stale * 100 >= bytes * SPARSE_PERCENT;
        if (is_due && self.shared.may_measure()) || (is_zeroed && self.may_call()) {
            self.sampler.forecast.spend(SAMPLES, now_ms);
            self.sampler.refresh(history, is_zeroed);
            self.sampler.add(history, object, false);
        }
        object
    }

    /// Readies sparse memory as a sample.
    fn ready_sample(&self, taken: Taken, history: &History, is_zeroed: bool) -> Blocks {
        let (object, is_fresh) = (taken.blocks, contents::is_fresh(self.shared, taken));
        if !is_fresh
            && history.outlook() == Outlook::Dense
            && self.sampler.percent_resident(object.extent()) >= DENSE_PERCENT
        {
            // The heap has not grown after all. A sample would only cost faults.
            self.sampler.start_gap(history);
            return self.ready(taken, is_zeroed);
        }
        let wants_discard = !is_fresh && (is_zeroed || self.stale_bytes(object, history).is_some());
        // SAFETY: the blocks were just taken.
        let is_discarded = wants_discard && unsafe { contents::discard(self.shared, object) };
        if is_discarded == wants_discard
            && self.shared.mblocks.on_small_pages(object.extent()).all(|is_small| is_small)
        {
            self.sampler.add(history, object, false);
        }
        self.ready(taken, is_zeroed && !is_discarded)
    }

    /// Reused memory has the pages that earlier objects touched, and inside a sparse object they would
    /// stay for good. As many as it would touch anyway may stay, so that work in rounds takes no faults.
    fn stale_bytes(&self, object: Blocks, history: &History) -> Option<usize> {
        let (extent, most) = (object.extent(), history.percents().max().unwrap_or(0));
        let usual = (extent.len * (most + most / 4) / 100 + 2 * BLOCK).min(extent.len * SPARSE_PERCENT / 100);
        self.shared.kernel.resident(extent).filter(|&resident| resident > usual)
    }

    /// # Safety
    ///
    /// The caller holds the large object, and nothing uses it again.
    #[inline]
    pub unsafe fn free(&self, object: Blocks) {
        self.sampler.retire(object);
        // SAFETY: the caller gives up the object.
        unsafe {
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
    unsafe fn reset_attributes(&self, object: Blocks, freed: Blocks) {
        let kernel = self.shared.kernel;
        if object.len() * BLOCK >= ALWAYS_UNMAPPED_BY_GLIBC
            && let Some(pages) = freed.extent().aligned_within(kernel.page_size())
            && let Some(page_heap) = self.shared.mblocks.page_heap_of(freed.mblock())
        {
            // SAFETY: the pages lie in the part that the caller gives up.
            unsafe { kernel.reset_attributes(pages, page_heap.context.backing) };
        }
    }
}
