//! One shard of a node's MBlocks of one backing: its free lists and its address space, each under a lock.
//!
//! The address space's lock is taken first. Pages are freed and collapsed with neither held. A request
//! that finds a lock taken fails as *busy*, and a run that finds the lists' lock taken is *deferred*:
//! the next holder lists it.
#![allow(unsafe_code, reason = "moves and touches memory")]

mod growth;
mod hints;
mod release;
mod split;

pub(super) use growth::Failure;
pub(crate) use hints::Hints;
pub(crate) use release::Releaser;

use super::address_space::{AddressSpace, Place};
use super::context::Context;
use super::descriptor::{Descriptor, Placement, State};
use super::free_lists::{self, FreeLists};
use super::run::{Run, RunShape};
use crate::mblock::tuning::{INITIAL_REGION, SLIGHT_HEAP};
use crate::meta::{Gauge, Link, MBLOCK, MBlocks, Placed, Record, Stack, Stacked};
use crate::sync::{HeldLocks, Mutex, RETRY_MS, SlowMutex, Wait, urgent_fork};
use crate::sys::{Backing, Errno, FallbackCause, OrAbort};

/// A page heap's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub in_use: usize,
    pub cached: usize,
    pub returned: usize,
}

#[repr(C, align(128))]
pub(crate) struct PageHeap {
    pub context: Context,
    older: Link<Self>,
    /// The bytes that were given back so far.
    returned: Gauge,
    /// This keeps the fields above, which every thread reads, off the cache lines that change.
    _next_line: [NextLine; 0],
    pub hints: Hints,
    deferred: Stack<Descriptor>,
    lists: Mutex<FreeLists>,
    space: Record<SlowMutex<AddressSpace>>,
}

// SAFETY: its only constructor places it.
unsafe impl Placed for PageHeap {}

#[repr(align(128))]
struct NextLine;

impl Stacked for PageHeap {
    fn below(&self) -> &Link<Self> {
        &self.older
    }
}

impl PageHeap {
    pub(super) fn new(context: Context, has_initial_region: bool) -> Option<Record<Self>> {
        let first_id = u32::from(context.owner) * (free_lists::IDS + 1);
        let space = AddressSpace::new(context, first_id, has_initial_region)?;
        let page_heap = Self::place(context, FreeLists::new(context, first_id + 1)?, space)?;
        page_heap.hints.is_in_initial_region.set(space.lock().is_in_initial_region());
        Some(page_heap)
    }

    #[inline(never)]
    fn place(
        context: Context,
        lists: FreeLists,
        space: Record<SlowMutex<AddressSpace>>,
    ) -> Option<Record<Self>> {
        context.shared.metadata.place(|| Self {
            context,
            older: Link::new(),
            returned: Gauge::default(),
            _next_line: [],
            hints: Hints::default(),
            deferred: Stack::empty(),
            lists: Mutex::new(lists),
            space,
        })
    }

    /// `None` means that the lock stayed taken.
    #[inline]
    fn with_lists<R>(&self, wait: Wait, change: impl FnOnce(&mut FreeLists) -> R) -> Option<R> {
        let lists = &mut *self.lists.try_lock(wait)?;
        let hints = &self.hints;
        if !self.deferred.is_empty() {
            self.list_deferred(lists);
        }
        let result = change(lists);
        hints.listed.set(lists.len());
        lists.note_levels();
        hints.dirty.set(lists.len() - lists.released - lists.free_in_reserve());
        hints.surplus.set(lists.surplus());
        hints.unoffered.set(lists.surplus() - lists.offered);
        hints.free_in_reserve.set(lists.free_in_reserve());
        Some(result)
    }

    /// `None` means that the lock stayed taken.
    fn with_space<R>(&self, wait: Wait, change: impl FnOnce(&mut AddressSpace) -> R) -> Option<R> {
        let space = &mut *self.space.try_lock(wait)?;
        space.advice.follow_size();
        let result = change(space);
        space.refund_budget();
        self.update_hints(space);
        Some(result)
    }

    fn update_hints(&self, space: &AddressSpace) {
        self.hints.open.set(space.open_len());
        self.hints.split.set(space.advice.split * self.context.granule);
        self.hints.forked.set(space.advice.forked * self.context.granule);
        self.hints.is_in_initial_region.set(space.is_in_initial_region());
    }

    /// Lists a run that the caller holds, now or by deferring it.
    #[inline]
    fn give(&self, run: Run, state: State, wait: Wait) {
        if run.len > 0 && self.with_lists(wait, |lists| lists.give(run, state)).is_none() {
            self.defer(run, state);
        }
    }

    #[cold]
    fn defer(&self, run: Run, state: State) {
        let first = self.context.descriptor(run.start);
        first.start.set(run.start as u32);
        first.len.set(run.len as u32);
        first.deferred_state.set(state as u8);
        // A forked child recounts, which a signal handler's must not do between these two steps.
        urgent_fork::add_blocker();
        self.hints.deferred.add(run.len as isize);
        self.deferred.push(first);
        urgent_fork::remove_blocker();
    }

    #[cold]
    fn list_deferred(&self, lists: &mut FreeLists) {
        for first in self.deferred.take_all() {
            let run = Run::new(first.start.get() as usize, first.len.get() as usize);
            lists.give(run, State::from_index(first.deferred_state.get()));
            self.hints.deferred.add(-(run.len as isize));
        }
    }

    /// For a forked child: lists the deferred runs, and forgets any that were counted and never pushed.
    pub fn recount_deferred(&self) {
        if self.hints.deferred.signed() != 0 {
            self.with_lists(Wait::Forever, |_| ());
            self.hints.deferred.add(-self.hints.deferred.signed());
        }
    }

    /// Whether a thread may be changing the mappings, and so hold the kernel's lock on them. A hint.
    pub fn is_remapping(&self) -> bool {
        self.space.is_taken()
    }

    /// Sleeps for a moment, or until both locks have been free.
    pub(super) fn wait_a_moment(&self) {
        drop(self.space.try_lock(Wait::Ms(RETRY_MS)));
        drop(self.lists.try_lock(Wait::Ms(RETRY_MS)));
    }

    /// Whether `len` more MBlocks would still lie in the initial region, on small pages.
    pub fn fits_initial_region(&self, len: MBlocks) -> bool {
        self.hints.is_in_initial_region.get() && (self.hints.in_use() + len).bytes() <= INITIAL_REGION
    }

    /// Placements share hugepages where keeping them apart would gain nothing, or cost too much.
    /// `more` MBlocks are about to be opened.
    #[inline]
    fn effective(&self, placement: Placement, more: usize) -> Placement {
        let is_apart = match placement {
            Placement::Dense => true,
            Placement::SparseSpans => return self.effective(Placement::Sparse, more),
            Placement::Spans => {
                self.context.granule > 1
                    && !self.context.is_coarse()
                    // Each placement has a hugepage that is partly used, which crate-indexmap would notice.
                    && (self.hints.open() + MBlocks(more)).bytes() > SLIGHT_HEAP / 2
            }
            Placement::Sparse => self.context.backing == Backing::Thp,
        };
        if is_apart { placement } else { Placement::Dense }
    }

    #[inline]
    pub(super) fn take_listed(&self, placement: Placement, shape: RunShape, wait: Wait) -> Option<Run> {
        let RunShape { len: MBlocks(len), align: MBlocks(align) } = shape;
        if self.hints.listed.get() + self.hints.deferred.get() < len {
            return None;
        }
        let effective = self.effective(placement, 0);
        self.with_lists(wait, |lists| {
            // A heap that has shrunk may still have hugepages for spans alone.
            let is_shared = placement == Placement::Spans && effective != placement;
            let own = if is_shared { lists.take_placed(placement, len, align) } else { None };
            own.or_else(|| lists.take(effective, len, align))
        })?
    }

    /// # Safety
    ///
    /// The caller holds the run, which is this page heap's, and nothing uses it again.
    pub(super) unsafe fn put_back(&self, run: Run) {
        for descriptor in self.context.descriptors(run) {
            descriptor.zeroed.set(false);
        }
        self.give(run, State::Dirty, Wait::Short);
    }

    /// # Safety
    ///
    /// The caller holds the run, which holds only zeroes.
    pub unsafe fn fault_in(&self, run: Run) -> Result<(), Errno> {
        let kernel = self.context.kernel();
        let extent = run.extent();
        match kernel.populate(extent) {
            // Before Linux 5.14.
            Err(Errno(libc::EINVAL)) => {
                let pages = (extent.addr..extent.end()).step_by(kernel.page_size());
                for page in pages {
                    // SAFETY: the caller holds the page, and it has a zero there already.
                    unsafe { (page as *mut u8).write_volatile(0) };
                }
                Ok(())
            }
            result => result,
        }
    }

    /// For callers that may wait.
    fn in_space<R>(&self, change: impl FnOnce(&mut AddressSpace) -> R) -> R {
        self.with_space(Wait::Forever, change).or_abort("a wait with no end gets the lock")
    }

    pub(super) fn end_initial_region(&self) {
        self.in_space(AddressSpace::end_initial_region);
    }

    /// Faults in `len` MBlocks, a whole number of granules. They are never released or split.
    pub(super) fn reserve(&self, len: usize) -> Result<(), FallbackCause> {
        self.in_space(|space| {
            space.make_sure_of(len)?;
            let run = space.map(len, Place::Aligned(1), false)?;
            // SAFETY: the run was just mapped, and is on no list.
            let is_resident = unsafe { self.fault_in(run) }.is_ok();
            for (_, hugepage) in self.context.hugepages(run) {
                hugepage.is_reserved.set(is_resident);
            }
            // SAFETY: the run was just mapped, is on no list, and is not in use.
            if is_resident || !unsafe { space.unmap(run) } {
                self.open(space, run, Placement::Dense, 0);
            }
            if is_resident { Ok(()) } else { Err(FallbackCause::Refused) }
        })
    }

    pub(super) fn forget_returned(&self) {
        self.returned.reset();
    }

    pub fn usage(&self) -> Usage {
        let cached = self.with_lists(Wait::Forever, |lists| lists.len() - lists.released).unwrap_or(0);
        Usage { in_use: self.hints.in_use().bytes(), cached: cached * MBLOCK, returned: self.returned.get() }
    }

    pub(super) fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.space);
        held.hold(&self.lists);
    }
}

/// Memory that never enters the lists, for an owner that changes its mapping's attributes.
#[cfg(feature = "dma")]
impl PageHeap {
    /// Maps `len` MBlocks, rounded up to whole hugepages.
    pub fn map_apart(&self, len: usize) -> Result<Run, FallbackCause> {
        self.in_space(|space| space.map(len.next_multiple_of(self.context.granule), Place::Aligned(1), false))
    }

    /// If the kernel refuses, the run stays mapped and is never used again.
    ///
    /// # Safety
    ///
    /// The run came from `map_apart` of this page heap, and nothing uses it again.
    pub unsafe fn unmap_apart(&self, run: Run) {
        // SAFETY: the caller gives up the run, which came from `map_apart` and so is on no list.
        self.in_space(|space| unsafe { space.unmap(run) });
    }
}

#[cfg(any(test, fuzzing))]
impl PageHeap {
    pub fn open_len(&self) -> usize {
        self.space.lock().open_len()
    }

    /// Checks that the lists, the records and the counts agree, and returns the bytes that are mapped.
    pub fn audit(&self) -> usize {
        self.usage();
        let space = self.space.lock();
        let lists = self.lists.lock();
        let context = self.context;
        lists.audit();
        space.retained.audit();
        assert_eq!(space.retained.len(), space.retained.in_whole_granules());
        let mut retained = space.retained.iter().flat_map(Run::indices);
        assert!(retained.all(|mblock| context.state(mblock) == State::Retained));
        assert_eq!(space.mapped, self.hints.in_use().0 + lists.len() + space.retained.len());
        let next = |from| context.shared.descriptors.find_from(from, |one| one.owner.get() == context.owner);
        let first = (space.mapped > 0).then(|| next(0)).flatten();
        let hugepages = core::iter::successors(first, |&start| next(start + context.granule));
        assert_eq!(hugepages.filter(|&start| context.hugepage(start).is_split()).count(), space.advice.split);
        let hugepages = core::iter::successors(first, |&start| next(start + context.granule));
        let forked =
            hugepages.map(|start| context.hugepage(start)).filter(|one| one.is_forked() && !one.is_split());
        assert_eq!(forked.count(), space.advice.forked);
        let mblocks = core::iter::successors(first, |&mblock| next(mblock + 1));
        assert_eq!(
            mblocks.filter(|&mblock| context.state(mblock) == State::InUse).count(),
            self.hints.in_use().0
        );
        space.mapped * MBLOCK
    }
}
