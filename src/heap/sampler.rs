//! Measures how much of its samples a program touches, and tells the predictor.
//!
//! A THP is resident after one touch, so the kernel can report only on small pages. A sample therefore lies on those,
//! wholly or with one part. The exception is an object that its holder is freeing or resizing, which may be read.
#![allow(unsafe_code, reason = "reads and discards objects that the caller holds")]

use super::blocks::{BLOCK, BlockRange};
use super::predictor::{Group, Growth, Method, Sample, Verdict};
use super::shared::Shared;
use crate::heap::tuning::{DENSE_PERCENT, PROBES, SAMPLED_PART};
use crate::mblock::Run;
use crate::meta::{MBLOCK, seed_from_address};
use crate::sync::Wait;
use crate::sys::{Backing, Extent, memory};

#[derive(Clone, Copy)]
pub(super) struct Sampler<'a>(pub &'a Shared);

/// `PROBES` positions below `len`, or all of them. They are spread over the range, and keep out of step with any
/// regular pattern.
fn spread_over(len: usize, seed: usize) -> impl ExactSizeIterator<Item = usize> {
    let count = len.min(PROBES);
    (0..count).map(move |index| {
        let start = index * len / count;
        let end = (index + 1) * len / count;
        start + scramble(seed + index) % (end - start)
    })
}

fn scramble(number: usize) -> usize {
    number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32
}

/// Whether a few blocks of an object hold anything but zeroes, for each of them in turn.
///
/// # Safety
///
/// The caller holds the range, and is freeing or resizing it. At any other time the program may have a guard page in it.
unsafe fn probe_contents(extent: Extent) -> impl ExactSizeIterator<Item = bool> {
    spread_over(extent.len / BLOCK, extent.len).map(move |block| {
        // SAFETY: the block lies in the range, which the caller may read.
        !unsafe { memory::is_zero(Extent::new(extent.addr + block * BLOCK, BLOCK)) }
    })
}

/// Whether enough of an object has been written for hugepages to suit it.
///
/// # Safety
///
/// As for `probe_contents`.
pub(super) unsafe fn is_mostly_written(extent: Extent) -> bool {
    // SAFETY: the caller may read the range.
    let probes = unsafe { probe_contents(extent) };
    let most_empty = probes.len() * (100 - DENSE_PERCENT) / 100;
    // Reading an untouched page costs a fault, so this stops as soon as the answer is known.
    probes.filter(|is_written| !is_written).nth(most_empty).is_none()
}

impl Sampler<'_> {
    /// The heap must grow by `bytes` for an object of a group. The caller holds no lock.
    #[inline(never)]
    pub fn decide(self, group: Group, bytes: usize) -> Verdict {
        let shared = self.0;
        let predictor = self.0.predictor;
        let now = shared.now();
        let thp_size = shared.kernel.thp_size();
        let may_measure = shared.may_measure();
        if may_measure {
            if let Some(other) = predictor.other_evidence_for(group) {
                self.scan(other, false);
            }
            self.scan(group, true);
        }
        let has_parts = may_measure && bytes >= 2 * thp_size;
        let growth = Growth {
            bytes: bytes.max(thp_size),
            headroom: shared.guidance.headroom(),
            on_hugepages: shared.in_use_on_hugepages(),
            has_parts,
            now,
        };
        match predictor.decide(group, growth) {
            Verdict::Sample(_) if !may_measure => Verdict::Sparse,
            verdict => verdict,
        }
    }

    /// Looks at a group's sample, and ends it if it is dense or has had its last scan.
    fn scan(self, group: Group, counts: bool) {
        let shared = self.0;
        let predictor = self.0.predictor;
        let Some(sample) = predictor.sample(group) else { return };
        // A span's end is not reported, so it shows only here.
        let has_gone = group == Group::SPANS && shared.page_map.class_hint(sample.object.addr()).is_none();
        if sample.method == Method::ReadBack || has_gone {
            return predictor.abandon(group);
        }
        let is_last = counts && predictor.is_last_scan(group, shared.now());
        // An early look pays only if the sample may well be dense.
        let looks = is_last || !predictor.is_far_from_dense(group);
        let percent = if looks { self.percent_touched(group, sample) } else { 0 };
        if counts {
            predictor.count_scan(group);
        }
        if percent >= DENSE_PERCENT || is_last {
            predictor.record(group, sample, percent, shared.in_use_on_hugepages());
        }
    }

    /// Of a large sample, only the hugepages that are touched at all count, since the others would cost nothing.
    fn percent_touched(self, group: Group, sample: Sample) -> usize {
        let object = sample.object.extent();
        let thp_size = self.0.kernel.thp_size();
        let touched = |extent| self.bytes_touched(group, extent);
        if sample.method == Method::Part {
            return self.sampled_part(sample.object).map_or(0, |part| touched(part) * 100 / part.len);
        }
        if object.len < 2 * thp_size {
            return touched(object) * 100 / object.len;
        }
        // The first counts in any case, so that a prefix shows.
        let seed = seed_from_address(object.addr) / MBLOCK;
        let others = spread_over(object.len / thp_size - 1, seed).map(|index| index + 1);
        let mut bytes = 0;
        let mut hugepages = 0;
        for index in core::iter::once(0).chain(others) {
            let in_hugepage = touched(Extent::new(object.addr + index * thp_size, thp_size));
            bytes += in_hugepage;
            hugepages += usize::from(in_hugepage > 0);
        }
        bytes * 100 / (hugepages.max(1) * thp_size)
    }

    fn bytes_touched(self, group: Group, extent: Extent) -> usize {
        let kernel = self.0.kernel;
        let Some(resident) = self.0.resident(extent) else { return kernel.written(extent) };
        // Pages that were only read seem resident too. A program may read zeroes that it never writes, and an earlier
        // scan may have read a few pages, which matters where those are a large part of the sample.
        let is_short = extent.len <= 4 * PROBES * kernel.page_size();
        let may_be_read = group.is_zeroed() || (is_short && self.0.predictor.has_scanned(group));
        let seems_dense = resident * 100 >= extent.len * DENSE_PERCENT;
        if seems_dense && may_be_read { kernel.written(extent) } else { resident }
    }

    /// The part of an object on hugepages that is sampled: the end of one of them, which its address chooses.
    fn sampled_part(self, object: BlockRange) -> Option<Extent> {
        let thp_size = self.0.kernel.thp_size();
        let hugepages = object.extent().aligned_within(thp_size)?;
        // The object may have been rounded up to the end of its last hugepage, where no program would write.
        let count = (hugepages.len / thp_size - 1).max(1);
        let chosen = scramble((seed_from_address(object.addr()) + object.bytes()) / BLOCK) % count;
        Some(Extent::new(hugepages.addr + (chosen + 1) * thp_size - SAMPLED_PART, SAMPLED_PART))
    }

    /// Makes a sample of an object that lies on small pages, none of which is resident, or that was zeroed by hand.
    pub fn begin(self, group: Group, object: BlockRange, method: Method) {
        self.0.predictor.begin(group, Sample { object, method }, self.0.now());
    }

    /// Makes a sample of an object on hugepages, by freeing the pages of one part. The rest of that hugepage is faulted
    /// in as a THP first, which takes far less time.
    ///
    /// # Safety
    ///
    /// The caller has just taken the object, and wants nothing but zeroes in it.
    pub unsafe fn begin_with_part(self, group: Group, object: BlockRange) {
        let kernel = self.0.kernel;
        let Some(part) = self.sampled_part(object) else { return };
        let Some(page_heap) = self.0.mblocks.page_heap_of(part.addr / MBLOCK) else { return };
        let context = page_heap.context;
        if context.backing != Backing::Thp {
            return;
        }
        if !context.is_coarse() {
            let _ = kernel.populate(Extent::new(part.addr, kernel.page_size()));
        }
        let hugepage = Run::new(part.addr / MBLOCK, 1).widened(context.granule);
        // SAFETY: the part lies in the object, and a discard leaves zeroes.
        if page_heap.make_small(hugepage, Wait::Long) && unsafe { kernel.discard(part) }.is_ok() {
            self.begin(group, object, Method::Part);
        }
    }

    /// Takes a last look at a large object, if it is a sample.
    ///
    /// # Safety
    ///
    /// The caller holds the object, and is freeing or resizing it.
    #[inline]
    pub unsafe fn finish(self, object: BlockRange) {
        for is_zeroed in [false, true] {
            let group = Group::of_large(object.len(), is_zeroed);
            if let Some(sample) = self.0.predictor.sample(group).filter(|sample| sample.object == object) {
                // SAFETY: the sample is the caller's object.
                unsafe { self.finish_sample(group, sample) };
            }
        }
    }

    /// # Safety
    ///
    /// As for `finish`.
    #[cold]
    unsafe fn finish_sample(self, group: Group, sample: Sample) {
        let percent = if sample.method == Method::ReadBack {
            // SAFETY: the caller may read the object.
            let probes = unsafe { probe_contents(sample.object.extent()) };
            let count = probes.len();
            probes.filter(|&is_written| is_written).count() * 100 / count
        } else if self.0.may_measure() {
            self.percent_touched(group, sample)
        } else {
            return self.0.predictor.abandon(group);
        };
        self.0.predictor.record(group, sample, percent, self.0.in_use_on_hugepages());
    }
}
