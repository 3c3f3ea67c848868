//! Counts the heap's bytes when asked, so that the fast path counts nothing.

use super::arenas::Arenas;
use super::binding::NodeArenas;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK};
use super::cache::CacheRegistry;
use super::class::Class;
use crate::mblock::{Node, PageHeap, Usage};
use crate::meta::MBLOCK_SHIFT;
use crate::sync::Wait;
use crate::sys::Backing;

/// A node's figures for one backing, with free blocks and objects counted as cached rather than in use.
pub(super) fn usage(arenas: &Arenas, caches: &CacheRegistry, node: &Node, backing: Backing) -> Usage {
    arenas.empty_large_stacks(Wait::Long);
    // The profile node counts as part of the node whose id it has.
    let parts = || arenas.all.iter().filter(|part| part.node.id == node.id);
    let own_arenas = || parts().flat_map(NodeArenas::iter);
    for arena in own_arenas().filter(|arena| arena.deferred.bytes.get() > 0) {
        drop(arena.lock());
    }
    let of_page_heaps = || {
        let page_heaps = parts().flat_map(|part| part.node.page_heaps(backing));
        page_heaps.map(PageHeap::usage).fold(Usage::default(), |sum, one| Usage {
            in_use: sum.in_use + one.in_use,
            cached: sum.cached + one.cached,
            returned: sum.returned.wrapping_add(one.returned),
        })
    };
    let before = of_page_heaps();
    if before.in_use == 0 {
        return before;
    }
    let mut free = bytes_in_caches(arenas, caches, node, backing);
    let mut released = 0;
    for in_arena in own_arenas().map(|arena| arena.lock().free_bytes(backing)) {
        free += in_arena.all;
        released += in_arena.released;
    }
    // Other threads go on meanwhile, so the parts may not add up. A chunk that came or went between the readings, as
    // those of an exiting thread do, is in only one of them, and must not count as in use.
    let usage = core::cmp::min_by_key(before, of_page_heaps(), |usage| usage.in_use);
    let free = free.min(usage.in_use);
    Usage { in_use: usage.in_use - free, cached: usage.cached + free.saturating_sub(released), ..usage }
}

fn bytes_in_caches(arenas: &Arenas, caches: &CacheRegistry, node: &Node, backing: Backing) -> usize {
    let shared = arenas.shared;
    let is_counted = |mblock| {
        shared
            .mblocks
            .page_heap_of(mblock)
            .is_some_and(|heap| (heap.context.node, heap.context.backing) == (node.id, backing))
    };
    let mut bytes = 0;
    for cache in caches.iter() {
        let blocks = cache.large.kept().flat_map(|kept| kept.start..kept.end);
        bytes += BLOCK * blocks.filter(|block| is_counted(block / BLOCKS_PER_MBLOCK)).count();
        cache.for_each_object(|object| {
            let class = shared.page_map.class_hint(object).filter(|_| is_counted(object >> MBLOCK_SHIFT));
            bytes += class.map_or(0, Class::size);
        });
    }
    bytes
}
