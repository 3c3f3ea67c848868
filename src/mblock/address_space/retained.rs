//! Opens hugepages for use, and retains those whose pages have gone back.
#![allow(unsafe_code, reason = "replaces and unmaps free memory")]

use super::AddressSpace;
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::run::Run;
use crate::mblock::tuning::WORTH_UNMAPPING;
use crate::meta::{MBLOCK, Tick};
use crate::sys::Backing;

impl AddressSpace {
    /// Readies whole hugepages, which the caller has taken off a list, for a placement. Their contents may be lost.
    pub fn open(&mut self, run: Run, placement: Placement) {
        let context = self.context;
        for descriptor in context.descriptors(run) {
            descriptor.set_state(State::InUse);
        }
        if placement == Placement::Sparse || self.avoids_thp(run) {
            // If that fails, the memory merely gets hugepages.
            let _ = self.advice.make_small(run);
        } else if !self.is_in_initial_region() {
            self.drop_page_tables(run);
            self.advice.make_huge(run);
            for (_, one) in context.hugepages(run) {
                let is_small = one.is_split() || one.has_page_table.get() || one.is_advised_small.get();
                self.advice.set_split(one, is_small);
            }
        }
        for (_, hugepage) in context.hugepages(run) {
            hugepage.has_page_table.set(false);
            hugepage.collapse_after.set(Tick::LONG_AGO);
        }
    }

    /// Whether dense memory should start on small pages, for the scavenger to collapse once it is full.
    fn avoids_thp(&mut self, run: Run) -> bool {
        let context = self.context;
        let stalls = &context.shared.stalls;
        if context.backing != Backing::Thp || self.is_in_initial_region() || !stalls.is_watching.get() {
            return false;
        }
        // A program makes an explicit heap for tables that it will fill.
        (!context.shared.limits.is_explicit && self.creeps(run)) || stalls.is_avoiding(context.kernel())
    }

    fn creeps(&mut self, opened: Run) -> bool {
        let context = self.context;
        // This assumes that the node's other shards retain nothing, since their locks are not held.
        let open = context.territory.mapped.get().saturating_sub(self.retained.len()) * MBLOCK;
        self.creep.note_opening(opened.len / context.granule, open, context.kernel().now_ms())
    }

    /// A fault gives a THP only where there is no page table, and before Linux 6.14 only a new mapping has none. So this
    /// maps free hugepages that have had small pages afresh. If that fails, they stay split.
    fn drop_page_tables(&mut self, run: Run) {
        let context = self.context;
        let mut with_tables =
            context.hugepages(run).filter(|(_, one)| one.is_split() || one.has_page_table.get());
        let Some((first, _)) = with_tables.next() else { return };
        let last = with_tables.last().map_or(first, |(last, _)| last);
        // SAFETY: the hugepages are free, and the caller has taken them off their list.
        if unsafe { self.map_afresh(Run::between(first.start, last.end()), false) } {
            self.advice.rejoin(first);
            self.advice.rejoin(last);
        }
    }

    /// Replaces whole THPs by a new mapping, which has the advice for small pages or not. Says whether it did.
    ///
    /// # Safety
    ///
    /// The caller holds the run, and has no use for its contents.
    unsafe fn map_afresh(&mut self, run: Run, is_small: bool) -> bool {
        let context = self.context;
        let kernel = self.context.kernel();
        let extent = run.extent();
        // Libraries that register memory with a device see the discard, and would miss the new mapping.
        // SAFETY: the caller has no use for the contents.
        if unsafe { kernel.discard(extent).and_then(|()| kernel.map_afresh(extent)) }.is_err() {
            return false;
        }
        let _ = kernel.set_policy(extent, context.node);
        // Without advice, the pages are small or the kernel's choice. They count as small, so advice is given again.
        let is_advised = kernel.advise_thp(extent, !is_small).is_ok();
        for descriptor in context.descriptors(run) {
            descriptor.zeroed.set(true);
        }
        for (_, hugepage) in context.hugepages(run) {
            hugepage.has_page_table.set(false);
            hugepage.is_advised_small.set(is_small || !is_advised);
            self.advice.set_split(hugepage, false);
        }
        true
    }

    /// Like `retain`, for sparse THPs that still have their pages. It says whether it could. The addresses stay mapped,
    /// since a program that frees such an object soon takes another.
    ///
    /// # Safety
    ///
    /// As for `map_afresh`.
    pub unsafe fn retain_afresh(&mut self, run: Run) -> bool {
        // SAFETY: the caller has no use for the contents.
        if !unsafe { self.map_afresh(run, true) } {
            return false;
        }
        for descriptor in self.context.descriptors(run) {
            descriptor.set_state(State::Retained);
        }
        self.retained.insert(run);
        true
    }

    /// Takes whole hugepages whose pages were just freed, and which the caller holds.
    pub fn retain(&mut self, run: Run) {
        for (_, hugepage) in self.context.hugepages(run) {
            hugepage.has_page_table.set(hugepage.is_split());
            self.advice.set_split(hugepage, false);
        }
        for descriptor in self.context.descriptors(run) {
            descriptor.zeroed.set(true);
            descriptor.set_state(State::Retained);
        }
        let merged = self.retained.insert(run);
        if merged.len >= WORTH_UNMAPPING / MBLOCK {
            self.unmap_retained(merged);
        }
    }

    pub fn unmap_retained(&mut self, run: Run) -> bool {
        self.retained.cut(run, run);
        // SAFETY: the run was free, and is on no list now.
        let unmapped = unsafe { self.unmap(run) };
        if !unmapped {
            self.retained.insert(run);
        }
        unmapped
    }
}
