//! Splits and collapses a page heap's transparent hugepages.
//!
//! All of this keeps contents, and ignores a run that has left the page heap. So a caller need not
//! hold the memory, and may act on a hint. Each function fails if the lock stays taken.

use super::PageHeap;
use crate::mblock::address_space::AddressSpace;
use crate::mblock::descriptor::State;
use crate::mblock::run::Run;
use crate::meta::MBLOCK;
use crate::sync::Wait;
use crate::sys::Backing;

impl PageHeap {
    /// Whether the pages of a run may go back one by one: not from hugetlb, and not from the reserve.
    pub fn may_discard(&self, run: Run) -> bool {
        !self.context.is_hugetlb() && !self.context.hugepages(run).any(|(_, hugepage)| hugepage.is_reserved())
    }

    fn is_open_thp(&self, hugepages: Run) -> bool {
        let is_open = |mblock| self.context.owns(mblock) && self.context.state(mblock) != State::Retained;
        self.context.backing == Backing::Thp && hugepages.indices().step_by(self.context.granule).all(is_open)
    }

    /// Marks whole hugepages as split, so that from now on they get only small pages.
    pub fn make_small(&self, hugepages: Run, wait: Wait) -> bool {
        self.with_space(wait, |space| {
            let before = space.advice.split;
            let is_small = self.is_open_thp(hugepages)
                && self.may_discard(hugepages)
                && space.advice.make_small(hugepages).is_ok();
            self.context.shared.splits.add((space.advice.split - before) as isize);
            is_small
        }) == Some(true)
    }

    /// Moves a split hugepage onto a THP, and says whether it now counts as whole.
    pub fn collapse(&self, hugepage: Run, wait: Wait) -> bool {
        let advise = |space: &mut AddressSpace| {
            self.is_open_thp(hugepage) && space.advice.set(hugepage, false).is_ok()
        };
        if self.with_space(wait, advise) != Some(true) {
            return false;
        }
        let is_done = self.context.collapse(hugepage);
        let finish = |space: &mut AddressSpace| {
            let record = self.context.hugepage(hugepage.start);
            // Another thread may have split it again meanwhile.
            let is_untouched = self.is_open_thp(hugepage) && !record.is_advised_small.get();
            if is_untouched && is_done {
                space.advice.set_split(record, false);
            }
            if is_untouched {
                space.advice.rejoin(hugepage);
            }
            is_untouched && is_done
        };
        self.with_space(wait, finish) == Some(true)
    }

    /// Notes that a fork is about to share a hugepage.
    pub fn note_fork(&self, hugepage: Run) {
        if self.is_open_thp(hugepage) && !self.context.hugepage(hugepage.start).is_forked() {
            self.in_space(|space| {
                if self.is_open_thp(hugepage) && !space.is_in_initial_region() {
                    space.advice.set_forked(self.context.hugepage(hugepage.start));
                }
            });
        }
    }

    /// Readies an MBlock for `discard` of some of its pages, of which the one at `addr` is the first.
    pub fn split_at(&self, addr: usize, wait: Wait) -> bool {
        let context = self.context;
        let mblock = addr / MBLOCK;
        if context.backing != Backing::Thp {
            return context.backing == Backing::Small;
        }
        let record = context.hugepage(mblock);
        let is_small = (record.is_split() && record.is_advised_small.get())
            || self.make_small(Run::new(mblock, 1).widened(context.granule), wait);
        if is_small {
            // The kernel may have declined an earlier split, so ask each time.
            context.kernel().split(addr);
        }
        is_small
    }
}
