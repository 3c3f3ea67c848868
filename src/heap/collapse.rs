//! Moves a split hugepage back onto a THP, if the kernel agrees that it is dense.

use super::arenas::Arenas;
use crate::mblock::{PageHeap, Placement, Run};
use crate::sync::Wait;
use crate::tuning::COLLAPSE_DIVISOR;

/// Whether a hugepage with `missing` bytes that are not resident should be collapsed.
pub(super) fn is_dense(arenas: &Arenas, hugepage: Run, missing: usize) -> bool {
    // Near the limit, a collapse must add nothing to the footprint.
    missing <= (hugepage.extent().len / COLLAPSE_DIVISOR).min(arenas.shared.gauges.headroom.get())
}

/// `resident` is what `Kernel::resident` says of the hugepage. Returns whether it is whole now.
pub(super) fn collapse_if_dense(
    arenas: &Arenas,
    page_heap: &PageHeap,
    hugepage: Run,
    resident: usize,
    wait: Wait,
) -> bool {
    let (shared, extent) = (arenas.shared, hugepage.extent());
    let is_dense = |bytes: usize| is_dense(arenas, hugepage, extent.len - bytes);
    // Pages that were only read, or that a fork shares, cost nothing until they are collapsed. A process that has
    // changed its user cannot tell those from others.
    let is_expected_full = page_heap.context.hugepage(hugepage.start).placement() != Placement::Sparse;
    let is_written = || shared.kernel.written(extent).map_or(is_expected_full, is_dense);
    if !(is_dense(resident) && is_written() && page_heap.collapse(hugepage, wait)) {
        return false;
    }
    for chunk in hugepage.indices().filter_map(|mblock| shared.page_map.chunk(mblock)) {
        if let Some(mut arena) = arenas.lock_chunk(chunk, wait) {
            arena.forget_released(chunk);
        }
    }
    true
}
