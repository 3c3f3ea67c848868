//! Reads a heap's counters and statistics.

use crate::heap::{Counts, Heap, Occupancy, ThreadCache};
use crate::meta::{MBLOCK, MBLOCK_SHIFT};
use crate::stats::{Counters, Fallback, HeapId, Hugepages, Part, Resident, SizeClass, Stats, Usage};
use crate::sys::file::Files;
use crate::sys::smaps::{self, Mapping};
use crate::sys::{Backing, FallbackCause};

/// `own` is the calling thread's cache.
pub(super) fn counters(heap: &Heap, own: Option<&ThreadCache>) -> Counters {
    let Counts { in_use, cached, resident, on: [huge_1g, huge_2m, thp, small], returned, untouched } =
        heap.counts(own);
    let (splits, collapses) = heap.mblocks.splits_and_collapses();
    Counters {
        in_use,
        resident,
        untouched,
        peak_resident: heap.scavenger.peak(resident),
        cached,
        released: returned,
        huge_1g,
        huge_2m,
        thp,
        small,
        metadata: heap.metadata_bytes(),
        splits,
        collapses,
        fallbacks: heap.mblocks.fallbacks.count(),
        limit: heap.scavenger.limit(),
        heap: HeapId::UNKNOWN,
    }
}

/// This allocates, so it is never called with a lock of the heap held.
pub(super) fn stats(heap: &Heap) -> Stats {
    let nodes = heap.mblocks.nodes().iter();
    let parts =
        nodes.flat_map(|node| Backing::ALL.map(|backing| (node, backing))).filter_map(|(node, backing)| {
            let crate::mblock::Usage { in_use, cached, returned } = heap.usage(node, backing);
            let usage = Usage { in_use, cached, returned };
            (usage != Usage::default()).then_some(Part { node: node.id, backing, usage })
        });
    let steps = Backing::ALL.into_iter().flat_map(|from| FallbackCause::ALL.map(|cause| (from, cause)));
    let fallbacks = steps.filter_map(|(from, cause)| {
        let (count, bytes) = heap.mblocks.fallbacks.get(from, cause);
        (count > 0).then_some(Fallback { from, to: from.next_down()?, cause, count, bytes })
    });
    // Counting the parts finishes deferred frees, whose objects would otherwise seem to be in use.
    let parts = parts.collect();
    let mut occupancy = Box::<Occupancy>::default();
    heap.measure(&mut occupancy);
    let stats = Stats {
        preferred: Some(heap.backing()),
        total: Usage::default(),
        parts,
        fallbacks: fallbacks.collect(),
        kernel: resident(heap),
        limit: heap.scavenger.limit(),
        size_classes: size_classes(&occupancy),
        hugepages: hugepages(&occupancy, heap),
        ..Stats::default()
    };
    Stats { total: stats.sum(|_| true), ..stats }
}

#[inline(never)]
fn resident(heap: &Heap) -> Option<Resident> {
    /// Only its ends are looked at in a longer mapping, such as a sanitizer's shadow.
    const WORTH_SEARCHING: usize = 1 << 40;
    let mut resident = Resident::default();
    smaps::for_each(&Files::SHARED, |Mapping { extent, rss, thp, hugetlb }| {
        let Some(whole) = extent.aligned_within(MBLOCK).filter(|_| rss + hugetlb > 0) else { return };
        let mblocks = whole.addr >> MBLOCK_SHIFT..whole.end() >> MBLOCK_SHIFT;
        let is_ours = |mblock: &usize| heap.mblocks.page_heap_of(*mblock).is_some();
        if whole.len > WORTH_SEARCHING && ![mblocks.start, mblocks.end - 1].iter().any(is_ours) {
            return;
        }
        // The kernel merges like mappings that touch, so part of this one may be someone else's.
        let ours = (mblocks.filter(is_ours).count() * MBLOCK) as u128;
        let share = |bytes: usize| (bytes as u128 * ours / extent.len as u128) as usize;
        resident.small += share(rss.saturating_sub(thp));
        resident.thp += share(thp);
        resident.hugetlb += share(hugetlb);
    })?;
    Some(resident)
}

fn size_classes(occupancy: &Occupancy) -> Vec<SizeClass> {
    let classes = occupancy.sizes().filter(|(_, tally)| tally.bytes + tally.free > 0).map(|(size, tally)| {
        let cached = tally.cached.min(tally.objects);
        let objects = tally.objects - cached;
        let in_use = tally.bytes.saturating_sub(cached * size);
        SizeClass { size, objects, in_use, free: tally.free + cached * size }
    });
    classes.collect()
}

fn hugepages(occupancy: &Occupancy, heap: &Heap) -> Vec<Hugepages> {
    let backings = Backing::ALL.into_iter().filter(|&backing| backing != Backing::Small);
    let kinds =
        backings.flat_map(|backing| [(backing, false), (backing, true)]).map(|(backing, is_split)| {
            let size = backing.hugetlb_size().unwrap_or(heap.mblocks.kernel().thp_size().max(MBLOCK));
            let by_fullness = occupancy.hugepages[backing as usize][usize::from(is_split)];
            Hugepages { backing, size, is_split, by_fullness }
        });
    kinds.filter(|kind| kind.by_fullness != [0; 10]).collect()
}
