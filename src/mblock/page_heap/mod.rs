//! One node's MBlocks of one backing: its free lists and its address space, each under a lock.
//!
//! The address space's lock is taken first. Pages are freed and collapsed with neither held.
#![allow(unsafe_code, reason = "moves and touches memory")]

mod release;
mod split;

use super::address_space::{AddressSpace, Place};
use super::context::Context;
use super::descriptor::{Placement, State};
use super::free_lists::{self, FreeLists};
use super::run::{Run, round_up};
use crate::meta::{Flag, MBLOCK, Word};
use crate::sync::{HeldLocks, Mutex};
use crate::sys::{Backing, Errno, Extent, FallbackCause};
use crate::tuning::{MAX_GRANULE_APART, MOST_TO_WARM, STARTER};

/// A page heap's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub in_use: usize,
    pub cached: usize,
    pub returned: usize,
}

/// Copies of figures that the locks guard, for readers that will not wait. They count MBlocks.
#[derive(Default)]
pub(crate) struct Hints {
    pub in_use: Word,
    /// Listed, whether dirty or released.
    listed: Word,
    /// Dirty, and not in the reserve.
    pub dirty: Word,
    /// The dirty ones that make up whole hugepages.
    pub surplus: Word,
    pub free_in_reserve: Word,
    /// On hugepages that are split.
    pub split: Word,
    /// Taken from retained runs or from the kernel since the start.
    pub opened: Word,
    is_starting: Flag,
}

pub(crate) struct PageHeap {
    pub context: Context,
    pub hints: Hints,
    space: Mutex<AddressSpace>,
    lists: Mutex<FreeLists>,
    /// The bytes that were given back so far. Only the one thread that may release writes it.
    returned: Word,
}

impl PageHeap {
    pub(super) fn new(context: Context, nodes: usize) -> Self {
        let first_id = u32::from(context.owner) * (free_lists::IDS + 1);
        let (space, hints) = (AddressSpace::new(context, first_id, nodes), Hints::default());
        hints.is_starting.set(space.is_starting());
        let lists = Mutex::new(FreeLists::new(context, first_id + 1));
        Self { context, hints, space: Mutex::new(space), lists, returned: Word::default() }
    }

    #[inline]
    fn with_lists<R>(&self, change: impl FnOnce(&mut FreeLists) -> R) -> R {
        let (lists, hints) = (&mut *self.lists.lock(), &self.hints);
        let result = change(lists);
        lists.note_levels();
        hints.in_use.set(lists.in_use);
        hints.listed.set(lists.len());
        hints.dirty.set(lists.len() - lists.released - lists.free_in_reserve());
        hints.surplus.set(lists.surplus());
        hints.free_in_reserve.set(lists.free_in_reserve());
        result
    }

    fn with_space<R>(&self, change: impl FnOnce(&mut AddressSpace) -> R) -> R {
        let space = &mut *self.space.lock();
        let result = change(space);
        self.hints.split.set(space.advice.split * self.context.granule);
        self.hints.is_starting.set(space.is_starting());
        result
    }

    /// Whether `len` more MBlocks would still lie in the starter, on small pages.
    pub fn fits_starter(&self, len: usize) -> bool {
        self.hints.is_starting.get() && self.hints.in_use.get() + len <= STARTER / MBLOCK
    }

    /// Placements share hugepages where keeping them apart would gain nothing, or cost too much.
    #[inline]
    fn effective(&self, placement: Placement) -> Placement {
        let is_apart = match placement {
            Placement::Dense => true,
            Placement::Spans => {
                (2..=MAX_GRANULE_APART / MBLOCK).contains(&self.context.granule)
                    && !self.hints.is_starting.get()
            }
            Placement::Sparse => self.context.backing == Backing::Thp,
        };
        if is_apart { placement } else { Placement::Dense }
    }

    pub(super) fn take_listed(&self, placement: Placement, len: usize, align: usize) -> Option<Run> {
        if self.hints.listed.get() < len {
            return None;
        }
        self.with_lists(|lists| lists.take(self.effective(placement), len, align))
    }

    /// Takes `len` MBlocks, opening whole hugepages if need be. The excess goes on a list.
    pub(super) fn take_or_grow(
        &self,
        wanted: Placement,
        len: usize,
        align: usize,
    ) -> Result<Run, FallbackCause> {
        let run = self.with_space(|space| {
            // Other threads take from the lists without the address space's lock, so a round may be in vain.
            loop {
                if let Some(run) = self.take_or_open(space, self.effective(wanted), len, align) {
                    return Ok(run);
                }
                self.map_step(space, len, Place::Aligned(align), wanted)?;
                self.hints.is_starting.set(space.is_starting());
            }
        })?;
        self.warm(run);
        Ok(run)
    }

    fn take_or_open(
        &self,
        space: &mut AddressSpace,
        placement: Placement,
        len: usize,
        align: usize,
    ) -> Option<Run> {
        let (listed, longest) =
            self.with_lists(|lists| (lists.take(placement, len, align), lists.longest(placement)));
        if listed.is_some() {
            return listed;
        }
        // Split hugepages that are all free may hold pages that would otherwise be wasted.
        if placement != Placement::Sparse
            && let Some(whole) = self.with_lists(|lists| lists.take_whole(Placement::Sparse, len, align))
        {
            space.open(whole, placement);
            return Some(self.with_lists(|lists| lists.keep_front(whole, placement, len)));
        }
        // Memory that is resident already should be part of the answer.
        if let Some(warm) = longest.filter(|warm| round_up(warm.start, align) < warm.end())
            && let part = Run::new(round_up(warm.start, align), len)
            && let Some(run) = self.stretch_and_take(space, warm.start, warm.start, part)
        {
            return Some(run);
        }
        // Sparse memory comes in whole strides, so that its advice does not spill onto dense memory.
        let granule = self.context.granule;
        let units = [if placement == Placement::Sparse { space.advice.stride } else { granule }, granule];
        let whole =
            units.into_iter().find_map(|unit| space.retained.take(round_up(len, unit), align.max(unit)))?;
        Some(self.open(space, whole, placement, len))
    }

    /// Puts hugepages that were on no free list to use, and returns the first `len` MBlocks.
    fn open(&self, space: &mut AddressSpace, whole: Run, placement: Placement, len: usize) -> Run {
        space.open(whole, placement);
        self.hints.opened.set(self.hints.opened.get().wrapping_add(whole.len));
        self.with_lists(|lists| {
            lists.in_use += whole.len;
            lists.keep_front(whole, placement, len)
        })
    }

    fn map_step(
        &self,
        space: &mut AddressSpace,
        len: usize,
        place: Place,
        placement: Placement,
    ) -> Result<(), FallbackCause> {
        if let Some(hugetlb) = space.map_step(len, place, placement)? {
            self.open(space, hugetlb, Placement::Dense, 0);
        }
        Ok(())
    }

    /// Takes exactly `part`, if all from `from` to its end is retained, can be mapped, or is on the
    /// list that the MBlock `like` belongs to.
    fn stretch_and_take(&self, space: &mut AddressSpace, like: usize, from: usize, part: Run) -> Option<Run> {
        let (context, hugepage) = (self.context, self.context.hugepage(like));
        let (placement, mut reach) = (hugepage.placement(), from);
        if hugepage.is_reserved() || placement == Placement::Spans {
            return None;
        }
        self.with_lists(|lists| {
            while reach < part.end()
                && let Some(free) = lists.run_at(like, reach).or_else(|| space.retained.starting_at(reach))
            {
                reach = free.end();
            }
        });
        if reach < part.end() {
            self.map_step(space, part.end() - reach, Place::At(reach), placement).ok()?;
        }
        loop {
            let end = self.lists.lock().run_at(like, from).map_or(from, Run::end);
            if end >= part.end() {
                return self.with_lists(|lists| lists.take_exactly(like, from, part));
            }
            let retained = space.retained.starting_at(end)?;
            let needed = Run::between(end, round_up(part.end(), context.granule).min(retained.end()));
            space.retained.cut(retained, needed);
            self.open(space, needed, placement, 0);
        }
    }

    /// Moves hugepages that were just opened for dense use, and once were split, onto THPs.
    fn warm(&self, run: Run) {
        let (context, kernel) = (self.context, self.context.kernel());
        let opened = Run::between(
            round_up(run.start, context.granule),
            run.end().min(run.start + MOST_TO_WARM / MBLOCK),
        );
        for (hugepage, record) in context.hugepages(opened).filter(|_| opened.len > 0) {
            if record.is_split() && record.placement() != Placement::Sparse {
                // A collapse needs a page to start from.
                let _ = kernel.populate(Extent::new(hugepage.extent().addr, kernel.page_size()));
                self.collapse(hugepage);
            }
        }
    }

    /// Takes the `len` MBlocks that follow `last`, which the caller holds, if they are free.
    pub(super) fn extend(&self, last: usize, len: usize, may_grow: bool) -> Option<Run> {
        let wanted = Run::new(last + 1, len);
        self.with_lists(|lists| lists.take_exactly(last, wanted.start, wanted)).or_else(|| {
            let run = may_grow
                .then(|| self.with_space(|space| self.stretch_and_take(space, last, wanted.start, wanted)))?;
            run.inspect(|&run| self.warm(run))
        })
    }

    /// # Safety
    ///
    /// The caller holds the run, which is this page heap's, and nothing uses it again.
    pub(super) unsafe fn put_back(&self, run: Run) {
        self.context.descriptors(run).for_each(|descriptor| descriptor.zeroed.set(false));
        self.with_lists(|lists| lists.give(run, State::Dirty));
    }

    /// Grows a run of whole hugepages, other than hugetlb or the reserve, by moving its pages.
    ///
    /// # Safety
    ///
    /// The caller holds the run, and after success nothing uses its old addresses.
    pub unsafe fn remap(&self, old: Run, (len, align): (usize, usize), placement: Placement) -> Option<Run> {
        let context = self.context;
        if !self.may_discard(old) || !(old.start | old.len | len).is_multiple_of(context.granule) {
            return None;
        }
        let (shape, is_sparse) =
            ((len, align.max(context.granule)), self.effective(placement) == Placement::Sparse);
        self.with_space(|space| {
            // SAFETY: the caller's promise.
            let new = unsafe { space.remap(old, shape, is_sparse) }?;
            let adopted = if context.owns(new.start) { len } else { 0 };
            self.hints.opened.set(self.hints.opened.get().wrapping_add(len - old.len));
            self.with_lists(|lists| lists.in_use = lists.in_use - old.len + adopted);
            Some(new)
        })
    }

    /// # Safety
    ///
    /// The caller holds the run, which holds only zeroes.
    pub unsafe fn fault_in(&self, run: Run) -> Result<(), Errno> {
        let (kernel, extent) = (self.context.kernel(), run.extent());
        match kernel.populate(extent) {
            // Before Linux 5.14.
            Err(Errno(libc::EINVAL)) => {
                let pages = (extent.addr..extent.end()).step_by(kernel.page_size());
                // SAFETY: the caller's promise.
                pages.for_each(|page| unsafe { (page as *mut u8).write_volatile(0) });
                Ok(())
            }
            result => result,
        }
    }

    pub(super) fn end_starter(&self) {
        self.with_space(|space| space.end_starter(Placement::Dense));
    }

    /// Faults in `len` MBlocks, a whole number of granules. They are never released or split.
    pub(super) fn reserve(&self, len: usize) -> Result<(), FallbackCause> {
        self.with_space(|space| {
            let run = space.map(len, Place::Aligned(1))?;
            // SAFETY: the run was just mapped, and is on no list.
            let is_resident = unsafe { self.fault_in(run) }.is_ok();
            self.context.hugepages(run).for_each(|(_, hugepage)| hugepage.is_reserved.set(is_resident));
            // SAFETY: as above.
            if is_resident || !unsafe { space.unmap(run) } {
                self.open(space, run, Placement::Dense, 0);
            }
            if is_resident { Ok(()) } else { Err(FallbackCause::Refused) }
        })
    }

    pub fn usage(&self) -> Usage {
        let lists = self.lists.lock();
        let cached = (lists.len() - lists.released) * MBLOCK;
        Usage { in_use: lists.in_use * MBLOCK, cached, returned: self.returned.get() }
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.space);
        held.hold(&self.lists);
    }
}

/// Memory that never enters the lists, for an owner that changes its mapping's attributes.
#[cfg(feature = "dma")]
impl PageHeap {
    /// Maps `len` MBlocks, rounded up to whole hugepages.
    pub fn map_apart(&self, len: usize) -> Result<Run, FallbackCause> {
        let run =
            self.with_space(|space| space.map(round_up(len, self.context.granule), Place::Aligned(1)))?;
        self.with_lists(|lists| lists.in_use += run.len);
        Ok(run)
    }

    /// If the kernel refuses, the run stays mapped and is never used again.
    ///
    /// # Safety
    ///
    /// The run came from `map_apart` of this page heap, and nothing uses it again.
    pub unsafe fn unmap_apart(&self, run: Run) {
        // SAFETY: the caller's promise.
        if self.with_space(|space| unsafe { space.unmap(run) }) {
            self.with_lists(|lists| lists.in_use -= run.len);
        }
    }
}

#[cfg(any(test, fuzzing))]
impl PageHeap {
    /// Checks that the lists, the records and the counts agree, and returns the bytes that are mapped.
    pub fn audit(&self) -> usize {
        let (space, lists, context) = (self.space.lock(), self.lists.lock(), self.context);
        lists.audit();
        space.retained.audit();
        assert_eq!(space.retained.len(), space.retained.in_whole_granules());
        let mut retained = space.retained.iter().flat_map(Run::indices);
        assert!(retained.all(|mblock| context.state(mblock) == State::Retained));
        assert_eq!(space.mapped, lists.in_use + lists.len() + space.retained.len());
        let next = |from| context.shared.descriptors.find_from(from, |one| one.owner.get() == context.owner);
        let first = (space.mapped > 0).then(|| next(0)).flatten();
        let hugepages = core::iter::successors(first, |&start| next(start + context.granule));
        assert_eq!(hugepages.filter(|&start| context.hugepage(start).is_split()).count(), space.advice.split);
        space.mapped * MBLOCK
    }
}
