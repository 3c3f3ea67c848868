//! Measures how much of a sampled object has been touched, and moves it to the pages that suit it.
#![allow(unsafe_code, reason = "discards parts of objects that were just taken")]

use super::forecast::{Forecast, History, Sample};
use crate::heap::arenas::Arenas;
use crate::heap::blocks::{BLOCK, Blocks};
use crate::heap::collapse::collapse_if_dense;
use crate::heap::shared::Shared;
use crate::mblock::{PageHeap, Reach, Run, State};
use crate::meta::MBLOCK;
use crate::sync::Wait;
use crate::sys::{Backing, Extent};
use crate::tuning::{DENSE_PERCENT, REMAPPABLE, SAMPLE_WINDOW, SETTLED_PERCENT, SPARSE_PERCENT};

pub(in crate::heap) struct Sampler {
    shared: &'static Shared,
    arenas: &'static Arenas,
    pub(super) forecast: &'static Forecast,
}

/// The whole hugepages of an object that is too large to sample all of.
struct Hugepages {
    page_heap: &'static PageHeap,
    head: Run,
    body: Run,
}

impl Hugepages {
    /// The part that is sampled: the end of the head.
    fn window(&self) -> Extent {
        Extent::new(self.head.extent().end() - SAMPLE_WINDOW, SAMPLE_WINDOW)
    }
}

impl Sampler {
    pub fn new(arenas: &'static Arenas) -> Option<Self> {
        Some(Self {
            shared: arenas.shared,
            arenas,
            forecast: arenas.shared.mblocks.metadata().zeroed_pages(Reach::Kernel)?,
        })
    }

    fn hugepages_of(&self, object: Blocks) -> Option<Hugepages> {
        let page_heap = self.shared.mblocks.page_heap_of(object.whole().start)?;
        let granule = page_heap.context.granule;
        let whole = object.whole().whole_granules(granule);
        (page_heap.context.backing == Backing::Thp && object.len() * BLOCK >= 2 * granule * MBLOCK).then(
            || {
                let head = Run::new(whole.start, granule);
                Hugepages { page_heap, head, body: Run::between(head.end(), whole.end()) }
            },
        )
    }

    /// Where the kernel will not say, nothing counts as touched. Small pages then cost at worst what glibc pays.
    pub(super) fn percent_resident(&self, extent: Extent) -> usize {
        self.shared.kernel.resident(extent).map_or(0, |bytes| bytes * 100 / extent.len)
    }

    fn measure(&self, history: &History, sample: &Sample, is_zeroed: bool) {
        let Some(object) = sample.object() else { return };
        let extent = self.hugepages_of(object).map_or(object.extent(), |hugepages| hugepages.window());
        let mut percent = self.percent_resident(extent);
        if is_zeroed && percent >= SPARSE_PERCENT {
            // A program may read zeroes that it never writes.
            percent = self.shared.kernel.written(extent).map_or(0, |bytes| bytes * 100 / extent.len);
        }
        history.record(sample, percent);
        if percent >= SETTLED_PERCENT && self.shared.mblocks.stalls().may_collapse(self.shared.kernel) {
            self.collapse_under(extent);
        }
    }

    fn collapse_under(&self, extent: Extent) {
        let run = Run::between(extent.addr / MBLOCK, extent.end().div_ceil(MBLOCK));
        let (mut mblock, kernel) = (run.start, self.shared.kernel);
        while mblock < run.end()
            && let Some(page_heap) = self.shared.mblocks.page_heap_of(mblock)
        {
            let hugepage = Run::new(mblock, 1).widened(page_heap.context.granule);
            // Where the scavenger may be releasing pages, the collapse is left to it.
            let is_left_alone = |mblock| {
                page_heap.context.state(mblock) == State::InUse
                    && self.shared.page_map.chunk(mblock).is_none_or(|chunk| !chunk.has_idle.get())
            };
            if page_heap.context.hugepage(mblock).is_split()
                && hugepage.indices().all(is_left_alone)
                && let Some(resident) = kernel.resident(hugepage.extent())
            {
                collapse_if_dense(self.arenas, page_heap, hugepage, resident, Wait::Long);
            }
            mblock = hugepage.end();
        }
    }

    /// Brings a history up to date.
    pub(super) fn refresh(&self, history: &History, is_zeroed: bool) {
        let unsettled = history.samples.iter().filter(|sample| sample.is_unsettled());
        unsettled.for_each(|sample| self.measure(history, sample, is_zeroed));
    }

    /// Makes a sample of an object that lies on small pages, none of which is resident.
    pub(super) fn add(&self, history: &History, object: Blocks, has_huge_body: bool) {
        self.start_gap(history);
        history.push(object, has_huge_body);
    }

    pub(super) fn start_gap(&self, history: &History) {
        history.start_gap(self.shared.footprint().used, self.shared.kernel.now_ms());
    }

    /// Makes a sample of a large object that lies on THPs, by freeing the pages of a window in its
    /// first whole hugepage. The rest of that is faulted in as a THP, which takes far less time, unless
    /// it would waste too much.
    ///
    /// # Safety
    ///
    /// The caller has just taken the object, and has no use for its contents.
    pub(super) unsafe fn add_by_window(&self, history: &History, object: Blocks) {
        let (kernel, Some(hugepages)) = (self.shared.kernel, self.hugepages_of(object)) else { return };
        if !hugepages.page_heap.context.is_coarse() {
            let _ = kernel.populate(Extent::new(hugepages.head.extent().addr, kernel.page_size()));
        }
        // SAFETY: the caller's promise.
        let discard = || unsafe { kernel.discard(hugepages.window()) };
        if hugepages.page_heap.make_small(hugepages.head, Wait::Long) && discard().is_ok() {
            self.add(history, object, true);
            self.shared.pacer.notice_if(object.len() * BLOCK >= REMAPPABLE);
        }
    }

    /// Takes a last look at an object that is about to be freed or resized, if it is a sample.
    #[inline]
    pub fn retire(&self, object: Blocks) {
        if let Some((sample, history, is_zeroed)) = self.forecast.find(object) {
            self.retire_sample(object, sample, history, is_zeroed);
        }
    }

    #[cold]
    fn retire_sample(&self, object: Blocks, sample: &Sample, history: &History, is_zeroed: bool) {
        if !self.shared.may_measure() {
            return sample.retire();
        }
        if sample.is_unsettled() {
            self.measure(history, sample, is_zeroed);
        }
        sample.retire();
        // Memory that was never touched is not warm, and as split memory nobody will take it for that.
        if let Some(Hugepages { page_heap, body, .. }) = self.suspect(object, sample)
            && self.percent_resident(body.extent()) < DENSE_PERCENT
        {
            page_heap.make_small(body, Wait::Long);
        }
    }

    /// The hugepages of a sample whose window is barely touched, while its body is on THPs.
    fn suspect(&self, object: Blocks, sample: &Sample) -> Option<Hugepages> {
        let is_suspect =
            sample.has_huge_body.get() && sample.percent().is_some_and(|percent| percent < SPARSE_PERCENT);
        is_suspect.then(|| self.hugepages_of(object))?.filter(|hugepages| hugepages.body.len > 0)
    }

    /// For the scavenger: looks at the samples whose bodies are on THPs, for as long as `may_go_on`.
    /// Returns the bytes of those that need another look later.
    pub fn examine_bodies(&self, may_go_on: &dyn Fn() -> bool) -> usize {
        let mut watched = 0;
        for (history, is_zeroed) in self.forecast.all() {
            for sample in
                history.samples.iter().filter(|sample| sample.has_huge_body.get() && sample.is_unsettled())
            {
                // The first look may come before the program has had time to fill the object.
                let is_first_look = sample.percent().is_none();
                self.measure(history, sample, is_zeroed);
                if let Some(hugepages) = sample.object().and_then(|object| self.suspect(object, sample)) {
                    let is_done = !is_first_look && self.split_body(&hugepages, may_go_on);
                    sample.has_huge_body.set(!is_done);
                    watched += if is_done { 0 } else { hugepages.body.extent().len };
                }
            }
        }
        watched
    }

    /// The first table of its size gets THPs before anyone knows that it will hold little, and each
    /// entry then faults one in. Splitting them frees their zero pages, where the kernel does that.
    /// Returns whether there is nothing more to do.
    fn split_body(
        &self,
        parts @ &Hugepages { page_heap, head, body }: &Hugepages,
        may_go_on: &dyn Fn() -> bool,
    ) -> bool {
        let (kernel, context) = (self.shared.kernel, page_heap.context);
        if kernel.written(parts.window()).is_none() {
            return true;
        }
        // The head was faulted in whole, before anything was known.
        page_heap.split_at(head.extent().addr, Wait::Long);
        let hugepages = || body.indices().step_by(head.len).map(|start| Run::new(start, head.len));
        let is_resident = |hugepage: &Run| self.percent_resident(hugepage.extent()) >= SETTLED_PERCENT;
        // A hash table writes its control bytes, at its end, before it has any entry.
        let filled_end =
            hugepages().rev().take(body.len.div_ceil(2 * head.len)).take_while(is_resident).count();
        let is_ours = |hugepage: &Run| {
            self.shared
                .mblocks
                .page_heap_of(hugepage.start)
                .is_some_and(|found| core::ptr::eq(found, page_heap))
        };
        let (mut has_freed, mut full_in_a_row) = (false, 0);
        for (index, hugepage) in hugepages().take_while(is_ours).enumerate() {
            let may_be_control = index >= body.len / head.len - filled_end && !has_freed;
            if may_be_control || context.hugepage(hugepage.start).is_split() || !is_resident(&hugepage) {
                continue;
            }
            if !may_go_on() {
                return false;
            }
            let extent = hugepage.extent();
            let is_full = !page_heap.split_at(extent.addr, Wait::Long)
                || kernel.written(extent).is_none_or(|bytes| bytes * 100 / extent.len >= DENSE_PERCENT);
            (has_freed, full_in_a_row) = if is_full { (has_freed, full_in_a_row + 1) } else { (true, 0) };
            if full_in_a_row == 2 {
                break;
            }
        }
        if has_freed {
            page_heap.make_small(body, Wait::Long);
        }
        // The hugepages that turned out to be full must be collapsed again.
        self.shared.pacer.notice_if(has_freed || full_in_a_row > 0);
        has_freed || full_in_a_row > 0
    }
}
