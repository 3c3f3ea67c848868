//! Sums over all arenas and over all caches, in bytes. Each part reports only its own, in large steps, and not at all in
//! a steady state.

use crate::meta::{Gauge, Word};

/// What is free in the arenas' chunks and spans. Only arenas report here.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ArenaTotals {
    holes: Gauge,
    released: Gauge,
    refaulted: Gauge,
    least_holes: Word,
}

impl ArenaTotals {
    /// `free` is the change in all free bytes, and `released` that in those of them that have gone back to the kernel.
    pub fn report(&self, free: isize, released: isize) {
        self.holes.add(free - released);
        self.released.add(released);
        if self.holes() < self.least_holes.get() {
            self.least_holes.set(self.holes());
        }
        if free < 0 && released < 0 {
            self.refaulted.add(-free.max(released));
        }
    }

    /// Free, and perhaps resident.
    #[inline]
    pub fn holes(&self) -> usize {
        self.holes.get()
    }

    /// Free, and given back to the kernel.
    #[inline]
    pub fn released(&self) -> usize {
        self.released.get()
    }

    /// The holes and the released bytes. Either may be negative, where losses have been reported before the gains.
    pub fn signed(&self) -> [isize; 2] {
        [self.holes.signed(), self.released.signed()]
    }

    /// Released bytes that were used again, since the start.
    pub fn refaulted(&self) -> usize {
        self.refaulted.get()
    }

    /// How far the holes have grown from their lowest level since `count_new_holes_from`.
    #[inline]
    pub fn new_holes(&self) -> usize {
        self.holes().saturating_sub(self.least_holes.get())
    }

    pub fn count_new_holes_from(&self, level: usize) {
        self.least_holes.set_if_changed(level);
    }
}

/// The places in which free memory waits without showing in `ArenaTotals`.
#[derive(Clone, Copy)]
pub(super) enum Cache {
    Bins,
    LargeBins,
    LargeStacks,
    /// What arenas have yet to report.
    Unreported,
}

/// What all caches of each kind may hold. Only caches report here.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct CacheTotals {
    capacities: [Gauge; 4],
    bypassed: Gauge,
}

impl CacheTotals {
    pub fn report(&self, cache: Cache, change: isize) {
        self.capacities[cache as usize].add(change);
    }

    pub fn capacity(&self, cache: Cache) -> usize {
        self.capacities[cache as usize].get()
    }

    /// For a forked child, which counts a kind of cache again.
    pub fn correct(&self, cache: Cache, capacity: usize) {
        self.report(cache, capacity as isize - self.capacities[cache as usize].signed());
    }

    pub fn total_capacity(&self) -> usize {
        self.capacities.iter().map(Gauge::get).sum()
    }

    pub fn report_bypassed(&self, bytes: usize) {
        self.bypassed.add(bytes as isize);
    }

    /// The frees that have bypassed the thread caches, since the start.
    pub fn bypassed(&self) -> usize {
        self.bypassed.get()
    }
}
