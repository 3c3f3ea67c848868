//! Tells the kernel which hugepages of a THP page heap must lie on small pages.
//!
//! Neighbours with different advice are separate mappings, and `vm.max_map_count` limits those. So
//! advice changes only at multiples of a *stride*, which doubles whenever the heap outgrows its share
//! of that limit. Advice for small pages does no harm to a THP that already exists, so a stride
//! that holds any split hugepage has that advice throughout.

use super::context::Context;
use super::descriptor::{Hugepage, State};
use super::run::Run;
use crate::mblock::tuning::MAPPINGS_DIVISOR;
use crate::sys::{Backing, Errno};

/// The address space's lock guards this, so that advice never reaches memory that is being unmapped.
pub(super) struct Advice {
    context: Context,
    /// The most strides that the node's page heaps together may have.
    budget: usize,
    /// In MBlocks.
    pub stride: usize,
    /// The number of hugepages that are split.
    pub split: usize,
    /// The number of the others that were THPs at a fork, and have not been collapsed since.
    pub forked: usize,
}

impl Advice {
    pub fn new(context: Context) -> Self {
        let budget = (context.kernel().max_mappings() / MAPPINGS_DIVISOR / context.shared.nodes).max(1);
        Self { context, budget, stride: context.granule, split: 0, forked: 0 }
    }

    pub fn follow_size(&mut self) {
        let mapped = self.context.territory.mapped.get();
        self.stride = mapped.div_ceil(self.budget).next_power_of_two().max(self.context.granule);
    }

    /// The hugepage has just been split, collapsed, or given back.
    pub fn set_split(&mut self, hugepage: &Hugepage, is_split: bool) {
        self.forked -= usize::from(hugepage.is_forked() && !hugepage.is_split());
        // Splitting a hugepage does not end its sharing.
        hugepage.is_forked.set(hugepage.is_forked() && is_split);
        self.split = self.split + usize::from(is_split) - usize::from(hugepage.is_split());
        hugepage.is_split.set(is_split);
    }

    pub fn set_forked(&mut self, hugepage: &Hugepage) {
        self.forked += usize::from(!hugepage.is_forked() && !hugepage.is_split());
        hugepage.is_forked.set_if_changed(true);
    }

    /// Gives exactly these whole hugepages the advice.
    pub fn set(&self, run: Run, is_small: bool) -> Result<(), Errno> {
        let records = || self.context.hugepages(run).map(|(_, hugepage)| hugepage);
        if self.context.backing == Backing::Thp && records().any(|one| one.is_advised_small.get() != is_small)
        {
            self.context.kernel().advise_thp(run.extent(), !is_small)?;
            for hugepage in records() {
                hugepage.is_advised_small.set(is_small);
            }
        }
        Ok(())
    }

    /// Keeps the kernel from filling whole hugepages, none of which is retained, and marks them split.
    pub fn make_small(&mut self, run: Run) -> Result<(), Errno> {
        let context = self.context;
        let strides = self.strides_around(run);
        let is_new = context.hugepages(run).any(|(_, hugepage)| !hugepage.is_advised_small.get());
        let affected = if is_new { strides } else { run };
        self.set(affected, true)?;
        for (_, hugepage) in
            context.hugepages(affected).filter(|(run, _)| context.state(run.start) != State::Retained)
        {
            self.set_split(hugepage, true);
        }
        Ok(())
    }

    /// Lets whole hugepages be huge again, except where they share a stride with one that is split.
    pub fn make_huge(&mut self, run: Run) {
        let context = self.context;
        let strides = self.strides_around(run);
        let has_split = |part: Run| part.len > 0 && context.hugepages(part).any(|(_, one)| one.is_split());
        let inner = run.whole_granules(self.stride);
        let start =
            if has_split(Run::between(strides.start, run.start)) { inner.start } else { strides.start };
        let end = if has_split(Run::between(run.end(), strides.end())) {
            run.end() & !(self.stride - 1)
        } else {
            strides.end()
        };
        if start < end {
            // On failure the records keep the old advice, which is all that callers look at.
            let _ = self.set(Run::between(start, end), false);
        }
    }

    /// After a collapse, which needed advice of its own: makes the hugepage's stride uniform again.
    pub fn rejoin(&mut self, hugepage: Run) {
        let stride = self.strides_around(hugepage);
        if stride != hugepage {
            let _ = self.set(stride, self.context.hugepages(stride).any(|(_, one)| one.is_split()));
        }
    }

    /// Widens whole hugepages to whole strides, as far as the memory is ours and not the reserve.
    fn strides_around(&self, run: Run) -> Run {
        let granule = self.context.granule;
        let widest = run.widened(self.stride);
        let is_ours =
            |mblock: usize| self.context.owns(mblock) && !self.context.hugepage(mblock).is_reserved();
        let mut start = run.start;
        let mut end = run.end();
        while start > widest.start && is_ours(start - granule) {
            start -= granule;
        }
        while end < widest.end() && is_ours(end) {
            end += granule;
        }
        Run::between(start, end)
    }
}
