//! Gives a page heap's dirty runs back to the kernel. Each function returns the bytes that went back.
//!
//! A run that is on its way to the kernel is on no list. So only one thread may release at a time,
//! and not while the process forks.
#![allow(unsafe_code, reason = "discards and unmaps memory")]

use super::PageHeap;
use crate::mblock::address_space::AddressSpace;
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::free_lists::RELEASABLE;
use crate::mblock::run::{Run, round_up};
use crate::meta::MBLOCK;
use crate::sync::Wait;
use crate::tuning::{OVERSHOOT_DIVISOR, OVERSHOOT_FLOOR, RELEASE_PIECE};

/// The thread that releases.
#[derive(Clone, Copy)]
pub(crate) struct Releaser<'a> {
    pub wait: Wait,
    /// Told of each run just before it goes back, while nothing else can use it.
    pub on_release: &'a dyn Fn(Run),
}

#[cfg(any(test, fuzzing))]
impl Releaser<'static> {
    pub const PATIENT: Self = Self { wait: Wait::Forever, on_release: &|_| () };
}

impl PageHeap {
    /// Ends a period of `ticks` ticks, and releases the hugepages that the last `window` did not need.
    pub fn release_idle(&self, ticks: usize, window: usize, releaser: Releaser<'_>) -> usize {
        let idle = self.with_lists(releaser.wait, |lists| lists.advance(ticks, window)).unwrap_or_default();
        RELEASABLE.into_iter().zip(idle).map(|(list, idle)| self.release_from(list, idle, releaser)).sum()
    }

    /// Dirty runs may be too short for new requests. This releases those that would take the
    /// footprint far beyond its highest use.
    pub fn release_overshoot(&self, releaser: Releaser<'_>) -> usize {
        let overshoot = self.with_lists(releaser.wait, |lists| {
            let allowed =
                lists.most_in_use + lists.most_in_use / OVERSHOOT_DIVISOR + OVERSHOOT_FLOOR / MBLOCK;
            self.hints.open.get().saturating_sub(lists.released + lists.free_in_reserve() + allowed)
        });
        self.release(overshoot.unwrap_or(0) * MBLOCK, releaser)
    }

    /// Releases up to `bytes` in whole hugepages.
    pub fn release(&self, bytes: usize, releaser: Releaser<'_>) -> usize {
        if !self.deferred.is_empty() {
            self.with_lists(releaser.wait, |_| ());
        }
        let release = |done, list| done + self.release_from(list, (bytes - done) / MBLOCK, releaser);
        RELEASABLE.into_iter().fold(0, release)
    }

    fn release_from(&self, list: Placement, limit: usize, releaser: Releaser<'_>) -> usize {
        // A thread that frees as fast as this releases must not keep it here.
        let (mut left, mut released) = (limit.min(self.hints.surplus.get()), 0);
        let longest = round_up(RELEASE_PIECE / MBLOCK, self.context.granule);
        while left > 0
            && let Some(Some((piece, dirty))) =
                self.with_lists(releaser.wait, |lists| lists.take_for_release(list, left.min(longest)))
        {
            self.hints.releasing.set(piece.len);
            (releaser.on_release)(piece);
            // SAFETY: the piece was free, and is on no list now.
            let is_gone = unsafe { self.release_piece(piece, releaser.wait) };
            self.hints.releasing.set(0);
            if !is_gone {
                break;
            }
            (left, released) = (left - piece.len, released + dirty * MBLOCK);
        }
        self.count_returned(released)
    }

    /// # Safety
    ///
    /// The caller holds the run, which is whole hugepages, and nothing uses it again.
    unsafe fn release_piece(&self, run: Run, wait: Wait) -> bool {
        // Discarding keeps the addresses, but fails on locked memory and under some emulators.
        // SAFETY: the caller's promise.
        let is_empty =
            !self.context.is_hugetlb() && unsafe { self.context.kernel().discard(run.extent()) }.is_ok();
        let let_go = |space: &mut AddressSpace| {
            // SAFETY: the caller's promise.
            is_empty.then(|| space.retain(run)).is_some() || unsafe { space.unmap(run) }
        };
        let is_gone = self.with_space(wait, let_go) == Some(true);
        if !is_gone {
            self.give(run, if is_empty { State::Released } else { State::Dirty }, wait);
        }
        is_gone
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
    pub fn release_mblock(&self, mblock: usize, releaser: Releaser<'_>) -> usize {
        let Some(Some(run)) = self.with_lists(releaser.wait, |lists| lists.take_dirty_mblock(mblock)) else {
            return 0;
        };
        let (descriptor, idle_since) =
            (self.context.descriptor(mblock), self.context.descriptor(mblock).idle_since.get());
        (releaser.on_release)(run);
        // SAFETY: the MBlock was free, and is on no list now.
        let is_empty = self.split_at(run.extent().addr, releaser.wait)
            && unsafe { self.context.kernel().discard(run.extent()) }.is_ok();
        if is_empty {
            descriptor.zeroed.set(true);
        }
        self.give(run, if is_empty { State::Released } else { State::Dirty }, releaser.wait);
        // After a failure, the scavenger must not start to wait for it again.
        descriptor.idle_since.set(idle_since);
        self.count_returned(if is_empty { MBLOCK } else { 0 })
    }

    pub fn returned(&self) -> usize {
        self.returned.get()
    }

    /// Adds to the statistics, also for pages that a layer above has released.
    pub fn count_returned(&self, bytes: usize) -> usize {
        self.returned.set(self.returned.get().wrapping_add(bytes));
        bytes
    }

    /// Unmaps all retained addresses, for when address space is short.
    pub fn unmap_retained(&self, wait: Wait) {
        self.with_space(
            wait,
            |space| while space.retained.longest().is_some_and(|run| space.unmap_retained(run)) {},
        );
    }
}
