//! Gives a page heap's dirty runs back to the kernel. Each release returns the bytes that went back.
//!
//! A run that is on its way to the kernel is on no list. So only one thread may release at a time,
//! and not while the process forks. `release_if_sparse` is the exception.
#![allow(unsafe_code, reason = "discards and unmaps memory")]

use super::PageHeap;
use crate::mblock::address_space::AddressSpace;
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::free_lists::{FreeLists, RELEASABLE};
use crate::mblock::run::{Run, round_up};
use crate::mblock::tuning::RELEASE_PIECE;
use crate::meta::{MBLOCK, Tick, Ticks};
use crate::sync::Wait;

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
    /// The bytes of the surplus that no request has needed since `start_period`.
    pub fn unused(&self, wait: Wait) -> usize {
        self.with_lists(wait, |lists| lists.least_surplus().iter().sum()).unwrap_or(0) * MBLOCK
    }

    pub fn start_period(&self, wait: Wait) {
        self.with_lists(wait, FreeLists::start_period);
    }

    /// Releases up to `bytes` of what is `unused`, in whole hugepages.
    pub fn release_unused(&self, bytes: usize, releaser: Releaser<'_>) -> usize {
        let unused = self.with_lists(releaser.wait, |lists| lists.least_surplus()).unwrap_or_default();
        let mut released = 0;
        for (list, unused) in RELEASABLE.into_iter().zip(unused) {
            released +=
                self.release_from(list, unused.min(bytes.saturating_sub(released) / MBLOCK), releaser);
        }
        released
    }

    /// Offers the whole surplus to the kernel, which takes it only if it needs memory. Returns the number of calls.
    pub fn offer_surplus(&self, wait: Wait) -> usize {
        // A thread that frees as fast as this offers must not keep it here.
        let mut left = self.hints.unoffered.get();
        let mut calls = 0;
        let longest = round_up(RELEASE_PIECE / MBLOCK, self.context.granule);
        let take = |lists: &mut FreeLists| Some((lists.least_surplus(), lists.take_for_offer(longest)?));
        while left > 0
            && let Some(Some((least_surplus, piece))) = self.with_lists(wait, take)
        {
            self.hints.releasing.set(piece.len);
            // SAFETY: the piece was free, and is on no list now.
            unsafe { self.renew_split(piece, wait) };
            // The kernel never takes hugetlb pages, and a memory cgroup does not count them.
            if !self.context.is_hugetlb() {
                // SAFETY: the piece was free, and is on no list now.
                unsafe { self.context.kernel().offer(piece.extent()) };
            }
            if self.with_lists(wait, |lists| lists.give_offered(piece, least_surplus)).is_none() {
                self.defer(piece, State::Offered);
            }
            self.hints.releasing.set(0);
            left = left.saturating_sub(piece.len);
            calls += 1;
        }
        calls
    }

    /// Gives up the small pages of hugepages that have served dense objects, so that the next object gets THPs. Offering
    /// small pages, and writing to them again, would cost more than that each time.
    ///
    /// # Safety
    ///
    /// The caller holds the run, which is whole hugepages, and has no use for its contents.
    unsafe fn renew_split(&self, run: Run, wait: Wait) {
        for (hugepage, record) in self.context.hugepages(run) {
            if record.is_split() && record.placement() == Placement::Dense {
                self.with_space(wait, |space| {
                    // In a wider stride, a split neighbour would keep it on small pages.
                    if space.advice.stride == self.context.granule {
                        space.open(hugepage, Placement::Dense);
                    }
                });
            }
        }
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
        let mut left = limit.min(self.hints.surplus.get());
        let mut released = 0;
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
            left -= piece.len;
            released += dirty * MBLOCK;
        }
        self.count_returned(released)
    }

    /// # Safety
    ///
    /// The caller holds the run, which is whole hugepages, and nothing uses it again.
    unsafe fn release_piece(&self, run: Run, wait: Wait) -> bool {
        // Discarding keeps the addresses, but fails on locked memory and under some emulators.
        // SAFETY: the caller holds the run, and nothing uses it again.
        let is_empty =
            !self.context.is_hugetlb() && unsafe { self.context.kernel().discard(run.extent()) }.is_ok();
        let let_go = |space: &mut AddressSpace| {
            if is_empty {
                space.retain(run);
                return true;
            }
            // SAFETY: the caller gives up the run.
            unsafe { space.unmap(run) }
        };
        let is_gone = self.with_space(wait, let_go) == Some(true);
        if !is_gone {
            self.give(run, if is_empty { State::Released } else { State::Dirty }, wait);
        }
        is_gone
    }

    /// Gives a run of sparse hugepages back at once, with its page tables and any attributes, and says whether it did.
    /// Any thread may call this, since it holds the address space's lock throughout.
    ///
    /// # Safety
    ///
    /// The caller holds the run. After success nothing uses it again, and otherwise its contents are lost.
    pub unsafe fn release_if_sparse(&self, run: Run) -> bool {
        let is_sparse = run.whole_granules(self.context.granule) == run
            && self
                .context
                .hugepages(run)
                .all(|(_, one)| one.placement() == Placement::Sparse && one.is_split());
        // SAFETY: the caller holds the run, and has no use for its contents.
        let is_gone = is_sparse
            && self.with_space(Wait::Long, |space| unsafe { space.retain_afresh(run) }) == Some(true);
        self.count_returned(if is_gone { run.len * MBLOCK } else { 0 });
        is_gone
    }

    /// For how long the scavenger has seen an MBlock dirty.
    pub fn ticks_idle(&self, mblock: usize, now: Tick) -> Ticks {
        let since = &self.context.descriptor(mblock).idle_since;
        if since.get() == Tick::LONG_AGO {
            since.set(now);
        }
        now.since(since.get())
    }

    /// Releases a dirty MBlock of a hugepage that is partly in use, which splits that.
    pub fn release_mblock(&self, mblock: usize, releaser: Releaser<'_>) -> usize {
        let Some(Some(run)) = self.with_lists(releaser.wait, |lists| lists.take_dirty_mblock(mblock)) else {
            return 0;
        };
        let descriptor = self.context.descriptor(mblock);
        let idle_since = self.context.descriptor(mblock).idle_since.get();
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
        self.returned.add(bytes as isize);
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
