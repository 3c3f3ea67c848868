//! Gives a page heap's dirty runs back to the kernel. Each function returns the bytes that went back.
//!
//! A run that is on its way to the kernel is on no list. So only one thread may release at a time,
//! and not while the process forks.
#![allow(unsafe_code, reason = "discards and unmaps memory")]

use super::PageHeap;
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::free_lists::RELEASABLE;
use crate::mblock::run::{Run, round_up};
use crate::meta::MBLOCK;
use crate::tuning::{OVERSHOOT_DIVISOR, OVERSHOOT_FLOOR, RELEASE_PIECE};

/// Told of each run just before it goes back, while nothing else can use it.
type OnRelease<'a> = &'a dyn Fn(Run);

impl PageHeap {
    /// Ends a period of `ticks` ticks, and releases the hugepages that the last `window` did not need.
    pub fn release_idle(&self, ticks: usize, window: usize, on_release: OnRelease<'_>) -> usize {
        let idle = self.lists.lock().advance(ticks, window);
        RELEASABLE.into_iter().zip(idle).map(|(list, idle)| self.release_from(list, idle, on_release)).sum()
    }

    /// Dirty runs may be too short for new requests. This releases those that would take the
    /// footprint far beyond its highest use.
    pub fn release_overshoot(&self, on_release: OnRelease<'_>) -> usize {
        let overshoot = self.with_lists(|lists| {
            let allowed =
                lists.most_in_use + lists.most_in_use / OVERSHOOT_DIVISOR + OVERSHOOT_FLOOR / MBLOCK;
            (lists.in_use + lists.len() - lists.released - lists.free_in_reserve()).saturating_sub(allowed)
        });
        self.release(overshoot * MBLOCK, on_release)
    }

    /// Releases up to `bytes` in whole hugepages.
    pub fn release(&self, bytes: usize, on_release: OnRelease<'_>) -> usize {
        let release = |done, list| done + self.release_from(list, (bytes - done) / MBLOCK, on_release);
        RELEASABLE.into_iter().fold(0, release)
    }

    fn release_from(&self, list: Placement, limit: usize, on_release: OnRelease<'_>) -> usize {
        // A thread that frees as fast as this releases must not keep it here.
        let (mut left, mut released) = (limit.min(self.hints.surplus.get()), 0);
        let longest = round_up(RELEASE_PIECE / MBLOCK, self.context.granule);
        while left > 0
            && let Some((piece, dirty)) =
                self.with_lists(|lists| lists.take_for_release(list, left.min(longest)))
        {
            on_release(piece);
            // SAFETY: the piece was free, and is on no list now.
            if !unsafe { self.release_piece(piece) } {
                break;
            }
            (left, released) = (left - piece.len, released + dirty * MBLOCK);
        }
        self.count_returned(released)
    }

    /// # Safety
    ///
    /// The caller holds the run, which is whole hugepages, and nothing uses it again.
    unsafe fn release_piece(&self, run: Run) -> bool {
        // Discarding keeps the addresses, but fails on locked memory and under some emulators.
        // SAFETY: the caller's promise.
        let is_empty =
            !self.context.is_hugetlb() && unsafe { self.context.kernel().discard(run.extent()) }.is_ok();
        self.with_space(|space| {
            // SAFETY: the caller's promise.
            let is_gone = is_empty.then(|| space.retain(run)).is_some() || unsafe { space.unmap(run) };
            self.with_lists(
                |lists| if is_gone { lists.in_use -= run.len } else { lists.give(run, State::Dirty) },
            );
            is_gone
        })
    }

    /// For how many ticks the scavenger has seen an MBlock dirty. `now` is not zero.
    pub fn ticks_idle(&self, mblock: usize, now: u32) -> u32 {
        let since = &self.context.descriptor(mblock).idle_since;
        if since.get() == 0 {
            since.set(now);
        }
        now.wrapping_sub(since.get())
    }

    /// Releases a dirty MBlock of a hugepage that is partly in use, which splits that.
    pub fn release_mblock(&self, mblock: usize, on_release: OnRelease<'_>) -> usize {
        let Some(run) = self.with_lists(|lists| lists.take_dirty_mblock(mblock)) else { return 0 };
        let (descriptor, idle_since) =
            (self.context.descriptor(mblock), self.context.descriptor(mblock).idle_since.get());
        on_release(run);
        // SAFETY: the MBlock was free, and is on no list now.
        let is_empty = self.split_at(run.extent().addr)
            && unsafe { self.context.kernel().discard(run.extent()) }.is_ok();
        if is_empty {
            descriptor.zeroed.set(true);
        }
        self.with_lists(|lists| lists.give(run, if is_empty { State::Released } else { State::Dirty }));
        // After a failure, the scavenger must not start to wait for it again.
        descriptor.idle_since.set(idle_since);
        self.count_returned(if is_empty { MBLOCK } else { 0 })
    }

    /// Adds to the statistics, also for pages that a layer above has released.
    pub fn count_returned(&self, bytes: usize) -> usize {
        self.returned.set(self.returned.get().wrapping_add(bytes));
        bytes
    }

    /// Unmaps all retained addresses, for when address space is short.
    pub fn unmap_retained(&self) {
        self.with_space(
            |space| while space.retained.longest().is_some_and(|run| space.unmap_retained(run)) {},
        );
    }
}
