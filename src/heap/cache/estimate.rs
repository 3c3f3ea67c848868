//! How much the thread caches hold, in bounded time and with no lock.
//!
//! The heap's totals say what all caches may hold. A few are read, and the rest is taken to be as full.

use core::ptr;

use super::{CacheRegistry, ThreadCache};
use crate::heap::totals::Cache;
use crate::heap::tuning::PROBES;

/// What some caches hold, and their part of the gauge.
#[derive(Clone, Copy, Default)]
struct Fill {
    held: usize,
    capacity: usize,
}

impl Fill {
    fn add(&mut self, other: Self) {
        self.held += other.held;
        self.capacity += other.capacity;
    }

    /// What all caches hold, if `self` is other threads'. The caller's own is known, and is no guide to them.
    /// If none of them holds anything of this kind, they are taken to be `usual_share` 1024ths full.
    fn scaled(self, own: Self, total_capacity: usize, usual_share: usize) -> usize {
        let unread = total_capacity.saturating_sub(self.capacity + own.capacity);
        let share = (self.held.min(self.capacity) * 1024).checked_div(self.capacity).unwrap_or(usual_share);
        own.held + self.held + unread / 1024 * share
    }
}

/// Of the bins, and of the large objects.
fn fills(cache: &ThreadCache) -> [Fill; 2] {
    let kept = cache.large.kept().map(|object| object.bytes());
    [
        Fill { held: cache.bins.bytes_held(), capacity: cache.bins.reported_capacity.get() },
        Fill { held: kept.sum(), capacity: cache.large.capacity() },
    ]
}

impl CacheRegistry {
    pub(in crate::heap) fn estimate_held(&self, own: Option<&ThreadCache>) -> usize {
        let is_other = |cache: &&ThreadCache| own.is_none_or(|own| !ptr::eq(own, *cache));
        let is_used = |cache: &&ThreadCache| cache.bins.reported_capacity.get() + cache.large.capacity() > 0;
        // A sweep may relink the stack meanwhile. That only changes which caches are read.
        let listed = self.in_use.iter().take(4 * PROBES);
        let mut others = [Fill::default(); 2];
        for cache in listed.filter(is_other).filter(is_used).take(PROBES) {
            for (sum, fill) in others.iter_mut().zip(fills(cache)) {
                sum.add(fill);
            }
        }
        let own = own.map(fills).unwrap_or_default();
        let totals = &self.arenas.shared.cache_totals;
        // A bin in use swings around half of its capacity, and a slot for a large object is mostly full.
        others[0].scaled(own[0], totals.capacity(Cache::Bins), 512)
            + others[1].scaled(own[1], totals.capacity(Cache::LargeBins), 1024)
    }
}
