//! The heap's totals, read from its gauges and hints with no lock and in bounded time.

use super::arenas::Arenas;
use super::cache::{CacheRegistry, ThreadCache};
use crate::heap::tuning::PROBES;
use crate::sys::Backing;

/// Numbers of bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub in_use: usize,
    pub cached: usize,
    pub resident: usize,
    /// The resident bytes by the pages that they should lie on, so split THPs, and those that a fork may have split, count as small pages.
    pub on: [usize; Backing::COUNT],
    pub returned: usize,
    /// The part of `resident` that had no pages when the scavenger last looked.
    pub untouched: usize,
}

pub(super) fn count(arenas: &Arenas, caches: &CacheRegistry, own: Option<&ThreadCache>) -> Counts {
    let mut counts = Counts::default();
    let mut held = 0;
    let [holes, mut released] = arenas.shared.arena_totals.signed();
    let mut free = holes + released;
    for node in arenas.all.iter() {
        let [more_free, more_released] = node.unreported((4 * PROBES / arenas.all.len()).max(4));
        free += more_free;
        released += more_released;
        for page_heap in Backing::ALL.into_iter().flat_map(|backing| node.node.page_heaps(backing)) {
            let hints = &page_heap.hints;
            let backing = page_heap.context.backing;
            let unlisted = hints.in_use();
            let listed = hints.dirty() + hints.free_in_reserve();
            let leaving = unlisted.min(hints.deferred() + hints.releasing());
            held += (unlisted - leaving).bytes();
            counts.cached += (listed + leaving).bytes();
            counts.returned = counts.returned.wrapping_add(page_heap.returned());
            // Only split hugepages have free MBlocks with no pages.
            let on_small_pages =
                if hints.is_in_initial_region.get() { hints.open() } else { hints.split() + hints.forked() };
            let whole = hints.open().saturating_sub(on_small_pages).min(unlisted + listed);
            counts.on[backing as usize] += whole.bytes();
            counts.on[Backing::Small as usize] += (unlisted + listed - whole).bytes();
        }
    }
    // Other threads go on meanwhile, so the parts may not add up.
    let free = (free.max(0) as usize + caches.estimate_held(own)).min(held);
    let released = (released.max(0) as usize).min(free);
    let small = &mut counts.on[Backing::Small as usize];
    *small = small.saturating_sub(released);
    counts.untouched = arenas.shared.guidance.untouched().min(*small);
    counts.cached += free - released;
    Counts { in_use: held - free, resident: counts.on.iter().sum(), ..counts }
}
