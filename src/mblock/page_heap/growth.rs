//! Opens retained and new hugepages for requests that the free lists cannot serve.
#![allow(unsafe_code, reason = "moves and touches memory")]

use super::PageHeap;
use crate::mblock::address_space::{AddressSpace, Place};
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::free_lists::FreeLists;
use crate::mblock::run::{Run, RunShape, round_up};
use crate::meta::{MBlocks, Reach};
use crate::sync::Wait;
use crate::sys::{Backing, FallbackCause, OrAbort};

pub(in crate::mblock) enum Failure {
    /// Another thread holds one of the page heap's locks.
    Busy,
    Refused(FallbackCause),
}

/// The end of the free runs, listed like the MBlock `like` or retained, that follow each other from `from`.
fn free_until(lists: &FreeLists, space: &AddressSpace, like: usize, from: usize, enough: usize) -> usize {
    let mut end = from;
    while end < enough
        && let Some(free) = lists.run_at(like, end).or_else(|| space.retained.starting_at(end))
    {
        end = free.end();
    }
    end
}

impl PageHeap {
    /// Takes `len` MBlocks, opening whole hugepages if need be. The excess goes on a list.
    pub(in crate::mblock) fn take_or_grow(&self, wanted: Placement, shape: RunShape) -> Result<Run, Failure> {
        let RunShape { len: MBlocks(len), align: MBlocks(align) } = shape;
        let grow = |space: &mut AddressSpace| {
            // Other threads take from the lists without the address space's lock, so a round may be in vain.
            loop {
                if let Some(run) = self.take_or_open(space, self.effective(wanted, len), len, align)? {
                    return Ok(run);
                }
                self.map_step(space, len, Place::Aligned(align)).map_err(Failure::Refused)?;
            }
        };
        let run = self.with_space(Wait::Long, grow).ok_or(Failure::Busy)??;
        // SAFETY: the run was just taken.
        unsafe { self.probe(run) };
        Ok(run)
    }

    fn take_or_open(
        &self,
        space: &mut AddressSpace,
        placement: Placement,
        len: usize,
        align: usize,
    ) -> Result<Option<Run>, Failure> {
        let look = |lists: &mut FreeLists| {
            let listed = lists.take(placement, len, align);
            // Split hugepages that are all free may hold pages that would otherwise be wasted.
            let may_be_split = listed.is_none() && placement != Placement::Sparse;
            let split = if may_be_split { lists.take_whole(Placement::Sparse, len, align) } else { None };
            (listed, split, lists.longest(placement))
        };
        let (listed, split, longest) = self.with_lists(Wait::Long, look).ok_or(Failure::Busy)?;
        if listed.is_some() {
            return Ok(listed);
        }
        if let Some(whole) = split {
            space.open(whole, placement);
            return Ok(Some(self.keep_front(whole, placement, len)));
        }
        // Memory that is resident already should be part of the answer.
        if let Some(warm) = longest.filter(|warm| round_up(warm.start, align) < warm.end())
            && let part = Run::new(round_up(warm.start, align), len)
            && let Some(run) = self.stretch_and_take(space, warm.start, warm.start, part)
        {
            return Ok(Some(run));
        }
        if self.context.is_hugetlb() {
            // Such memory is never retained.
            return Ok(None);
        }
        // Sparse memory comes in whole strides, so that its advice does not spill onto dense memory.
        let granule = self.context.granule;
        let units = [if placement == Placement::Sparse { space.advice.stride } else { granule }, granule];
        space.make_sure_of(round_up(len, granule)).map_err(Failure::Refused)?;
        let whole = units.into_iter().find_map(|unit| {
            space.make_sure_of(round_up(len, unit)).ok()?;
            space.retained.take(round_up(len, unit), align.max(unit))
        });
        Ok(whole.map(|whole| self.open(space, whole, placement, len)))
    }

    /// Puts hugepages that were on no free list to use, and returns the first `len` MBlocks.
    pub(super) fn open(&self, space: &mut AddressSpace, whole: Run, placement: Placement, len: usize) -> Run {
        space.open(whole, placement);
        self.hints.opened.set(self.hints.opened.get().wrapping_add(whole.len));
        self.update_hints(space);
        self.keep_front(whole, placement, len)
    }

    /// Gives whole hugepages that the caller holds a placement, and lists all but `len` MBlocks.
    fn keep_front(&self, whole: Run, placement: Placement, len: usize) -> Run {
        for (_, hugepage) in self.context.hugepages(whole) {
            hugepage.placement.set(placement as u8);
        }
        self.give(Run::between(whole.start + len, whole.end()), State::Dirty, Wait::Long);
        // This brings the hints up to date.
        self.with_lists(Wait::Never, |_| ());
        Run::new(whole.start, len)
    }

    fn map_step(&self, space: &mut AddressSpace, len: usize, place: Place) -> Result<(), FallbackCause> {
        if let Some(hugetlb) = space.map_step(len, place)? {
            self.open(space, hugetlb, Placement::Dense, 0);
        }
        self.update_hints(space);
        Ok(())
    }

    /// Takes exactly `part`, if all from `from` to its end is retained, can be mapped, or is on the
    /// list that the MBlock `like` belongs to. The part starts at `from`, or in a listed run that does.
    fn stretch_and_take(&self, space: &mut AddressSpace, like: usize, from: usize, part: Run) -> Option<Run> {
        let context = self.context;
        let hugepage = self.context.hugepage(like);
        let placement = hugepage.placement();
        if hugepage.is_reserved() || placement == Placement::Spans {
            return None;
        }
        let end = self.with_lists(Wait::Long, |lists| free_until(lists, space, like, from, part.end()))?;
        if context.shared.budget.is_some() && !context.is_hugetlb() {
            let closed = part.widened(context.granule).indices().take_while(|&mblock| mblock < end);
            let retained = closed.filter(|&mblock| context.state(mblock) == State::Retained).count();
            let unmapped =
                round_up(part.end(), context.granule).saturating_sub(round_up(end, context.granule));
            space.make_sure_of(retained + unmapped).ok()?;
        }
        if end < part.end() {
            self.map_step(space, part.end() - end, Place::At(end)).ok()?;
        }
        // Take the listed pieces first. Nobody else can take the retained ones.
        let take_listed = |lists: &mut FreeLists| {
            let starts_well = from == part.start || lists.run_at(like, from)?.end() > part.start;
            if !starts_well || free_until(lists, space, like, from, part.end()) < part.end() {
                return None;
            }
            let mut start = from;
            while start < part.end() {
                let listed = lists.run_at(like, start);
                let run =
                    listed.or_else(|| space.retained.starting_at(start)).or_abort("the pieces are free");
                if listed.is_some() {
                    lists.take_exactly(
                        like,
                        start,
                        Run::between(start.max(part.start), run.end().min(part.end())),
                    );
                }
                start = run.end();
            }
            Some(())
        };
        self.with_lists(Wait::Long, take_listed)??;
        let mut start = round_up(part.start, context.granule);
        while start < part.end() {
            let Some(retained) = space.retained.starting_at(start) else {
                start += context.granule;
                continue;
            };
            let needed = Run::between(start, round_up(part.end(), context.granule).min(retained.end()));
            space.retained.cut(retained, needed);
            self.open(space, needed, placement, needed.len.min(part.end() - start));
            start = needed.end();
        }
        Some(part)
    }

    /// Times the first touch of a new hugepage, and of a second if that was slow. If such faults
    /// compact memory, the rest of the run gets small pages.
    ///
    /// # Safety
    ///
    /// The caller has just taken the run.
    unsafe fn probe(&self, run: Run) {
        let context = self.context;
        let kernel = self.context.kernel();
        let stalls = &self.context.shared.stalls;
        let is_new =
            |one: &Run| context.descriptor(one.start).zeroed.get() && !context.hugepage(one.start).is_split();
        let may_watch = stalls.is_watching.get() && kernel.allows_queries();
        if !may_watch || self.hints.is_in_initial_region.get() || kernel.is_background_thread() {
            return;
        }
        // The program may never touch so long a run.
        if context.is_coarse() && run.len >= context.granule {
            return;
        }
        if context.backing != Backing::Thp || context.hugepage(run.start).placement() == Placement::Sparse {
            return;
        }
        let starts = (round_up(run.start, context.granule)..run.end()).step_by(context.granule);
        for hugepage in starts.map(|start| Run::new(start, context.granule)).take(2).filter(is_new) {
            // SAFETY: the caller holds the hugepage's first MBlock, which holds only zeroes.
            if !stalls.note_fault(unsafe { kernel.time_fault(hugepage.extent().addr) }, kernel) {
                return;
            }
            if stalls.is_avoiding(kernel) {
                let rest = Run::between(hugepage.end(), round_up(run.end(), context.granule));
                if rest.len > 0 {
                    self.make_small(rest, Wait::Long);
                }
                return;
            }
        }
    }

    /// Takes the `len` MBlocks that follow `last`, which the caller holds, if they are free.
    pub(in crate::mblock) fn extend(&self, last: usize, len: usize, reach: Reach) -> Option<Run> {
        let wanted = Run::new(last + 1, len);
        let listed = self.with_lists(Wait::Long, |lists| lists.take_exactly(last, wanted.start, wanted))?;
        if listed.is_some() || reach == Reach::Lists {
            return listed;
        }
        let run =
            self.with_space(Wait::Long, |space| self.stretch_and_take(space, last, wanted.start, wanted))??;
        // SAFETY: the run was just taken.
        unsafe { self.probe(run) };
        Some(run)
    }

    /// Grows a run of whole hugepages, other than hugetlb or the reserve, by moving its pages.
    ///
    /// # Safety
    ///
    /// The caller holds the run, and after success nothing uses its old addresses.
    pub unsafe fn remap(&self, old: Run, shape: RunShape, placement: Placement) -> Option<Run> {
        let RunShape { len: MBlocks(len), align: MBlocks(align) } = shape;
        let context = self.context;
        if !self.may_discard(old) || !(old.start | old.len | len).is_multiple_of(context.granule) {
            return None;
        }
        let is_sparse = self.effective(placement, 0) == Placement::Sparse;
        let new = self.with_space(Wait::Long, |space| {
            // SAFETY: the caller holds the run, and after success nothing uses its old addresses.
            let new = unsafe { space.remap(old, len, align.max(context.granule), is_sparse) }?;
            self.hints.opened.set(self.hints.opened.get().wrapping_add(len - old.len));
            Some(new)
        })??;
        self.with_lists(Wait::Never, |_| ());
        if context.owns(new.start) && !is_sparse {
            let added = Run::between(new.start + old.len, new.end());
            if context.shared.stalls.is_avoiding(context.kernel()) {
                self.make_small(added, Wait::Long);
            }
            // SAFETY: this part was just mapped.
            unsafe { self.probe(added) };
        }
        Some(new)
    }
}
