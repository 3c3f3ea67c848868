//! A page heap's dirty runs: a list for each placement, and one for the reserve.
//!
//! Nothing here calls the kernel, so the lock around it is only ever held briefly.

use super::context::Context;
use super::descriptor::{Hugepage, Placement, State};
use super::free_runs::FreeRuns;
use super::run::{Run, round_up};
use crate::meta::{Table, Tick};
use crate::sys::invariant;

/// No hugepage has the last placement, so its index is free.
const RESERVE: usize = Placement::SparseSpans as usize;
const LISTS: usize = RESERVE + 1;
const DENSE: usize = Placement::Dense as usize;
const SPARSE: usize = Placement::Sparse as usize;

/// How many `FreeRuns` ids the lists of one page heap take.
pub(super) const IDS: u32 = LISTS as u32;

/// The lists on which a hugepage that is all free can lie, and from which it is released.
pub(super) const RELEASABLE: [Placement; 2] = [Placement::Sparse, Placement::Dense];

/// All amounts are in MBlocks.
pub(super) struct FreeLists {
    context: Context,
    lists: Table<FreeRuns, LISTS>,
    /// The lowest surplus of each list since `start_period`, in the order of `RELEASABLE`.
    least_surplus: [usize; 2],
    /// The listed MBlocks whose state is `Released`, and those whose state is `Offered`.
    pub released: usize,
    pub offered: usize,
}

fn list_of(hugepage: &Hugepage) -> usize {
    if hugepage.is_reserved() { RESERVE } else { hugepage.placement() as usize }
}

impl FreeLists {
    pub fn new(context: Context, first_id: u32) -> Option<Self> {
        let metadata = context.shared.metadata;
        let lists = metadata.try_table(|index| FreeRuns::new(first_id + index as u32, context))?;
        Some(Self { context, lists, least_surplus: [0; 2], released: 0, offered: 0 })
    }

    pub fn len(&self) -> usize {
        self.lists.iter().map(FreeRuns::len).sum()
    }

    pub fn free_in_reserve(&self) -> usize {
        self.lists[RESERVE].len()
    }

    /// What could go back to the kernel in whole hugepages.
    pub fn surplus(&self) -> usize {
        self.lists[DENSE].in_whole_granules() + self.lists[SPARSE].in_whole_granules()
    }

    /// Call this after each change.
    pub fn note_levels(&mut self) {
        for (least, placement) in self.least_surplus.iter_mut().zip(RELEASABLE) {
            *least = self.lists[placement as usize].in_whole_granules().min(*least);
        }
    }

    /// Takes `len` MBlocks at a multiple of `align`. The reserve serves any placement, and goes first.
    pub fn take(&mut self, placement: Placement, len: usize, align: usize) -> Option<Run> {
        let listed =
            [RESERVE, placement as usize].into_iter().find_map(|list| self.lists[list].take(len, align));
        match listed {
            None if placement == Placement::Spans => {
                let whole = self.take_whole(Placement::Dense, len, align)?;
                Some(self.keep_front(whole, placement, len))
            }
            listed => listed.map(|run| self.mark_used(run)),
        }
    }

    /// Like `take`, only from hugepages that have the placement already.
    pub fn take_placed(&mut self, placement: Placement, len: usize, align: usize) -> Option<Run> {
        let run = self.lists[placement as usize].take(len, align)?;
        Some(self.mark_used(run))
    }

    /// Takes enough whole hugepages for `len` MBlocks, so that they can change their placement.
    pub fn take_whole(&mut self, from: Placement, len: usize, align: usize) -> Option<Run> {
        let granule = self.context.granule;
        let whole = self.lists[from as usize].take(round_up(len, granule), align.max(granule))?;
        Some(self.mark_used(whole))
    }

    /// Gives whole hugepages that the caller holds a placement, and lists all but `len` MBlocks.
    fn keep_front(&mut self, whole: Run, placement: Placement, len: usize) -> Run {
        for (_, hugepage) in self.context.hugepages(whole) {
            hugepage.placement.set(placement as u8);
        }
        let rest = Run::between(whole.start + len, whole.end());
        if rest.len > 0 {
            self.mark_free(rest, State::Dirty);
            self.lists[list_of(self.context.hugepage(rest.start))].insert(rest);
        }
        Run::new(whole.start, len)
    }

    /// The run that starts at `start` on the list that the MBlock `like` would go to.
    pub fn run_at(&self, like: usize, start: usize) -> Option<Run> {
        self.lists[list_of(self.context.hugepage(like))].starting_at(start)
    }

    /// Takes exactly `part`, if `run_at(like, from)` holds it.
    pub fn take_exactly(&mut self, like: usize, from: usize, part: Run) -> Option<Run> {
        let run = self.run_at(like, from).filter(|run| run.end() >= part.end())?;
        self.lists[list_of(self.context.hugepage(like))].cut(run, part);
        Some(self.mark_used(part))
    }

    pub fn longest(&self, placement: Placement) -> Option<Run> {
        self.lists[placement as usize].longest()
    }

    /// Takes a dirty MBlock out of a hugepage that is partly in use.
    pub fn take_dirty_mblock(&mut self, mblock: usize) -> Option<Run> {
        let (hugepage, record) = self.context.hugepages(Run::new(mblock, 1)).next()?;
        let list = &mut self.lists[list_of(record)];
        // A run in such a hugepage has an end in it.
        let mut runs = hugepage.indices().filter_map(|edge| list.with_edge_at(edge));
        let run = runs.find(|run| run.indices().contains(&mblock))?;
        if self.context.state(mblock) != State::Dirty {
            return None;
        }
        list.cut(run, Run::new(mblock, 1));
        Some(self.mark_used(Run::new(mblock, 1)))
    }

    /// Lists a run that was in use.
    pub fn give(&mut self, run: Run, state: State) {
        self.mark_free(run, state);
        let context = self.context;
        let mut start = run.start;
        // An object that has grown may cover hugepages of several placements.
        while start < run.end() {
            let list = list_of(context.hugepage(start));
            let mut hugepages = context.hugepages(Run::between(start, run.end()));
            let other = hugepages.find(|(_, hugepage)| list_of(hugepage) != list);
            let part = Run::between(start, other.map_or(run.end(), |(hugepage, _)| hugepage.start));
            let merged = self.lists[list].insert(part);
            if list != RESERVE {
                self.reassign_empty_hugepages(list, merged, part);
            }
            start = part.end();
        }
    }

    /// A hugepage that has become all free serves spans and dense objects, or if it is split, sparse ones. One that served
    /// dense objects stays with its neighbours even then, or no object as large as the last would fit there again.
    fn reassign_empty_hugepages(&mut self, list: usize, mut merged: Run, freed: Run) {
        let context = self.context;
        let whole = merged.whole_granules(self.context.granule);
        for (hugepage, record) in
            context.hugepages(freed).filter(|(run, _)| whole.indices().contains(&run.start))
        {
            let target =
                if record.is_split() && record.placement() != Placement::Dense { SPARSE } else { DENSE };
            if target != list {
                self.lists[list].cut(merged, hugepage);
                merged = Run::between(hugepage.end(), merged.end());
                record.placement.set(target as u8);
                self.lists[target].insert(hugepage);
            }
        }
    }

    pub fn start_period(&mut self) {
        self.least_surplus = RELEASABLE.map(|placement| self.lists[placement as usize].in_whole_granules());
    }

    /// Takes up to `most` MBlocks in whole hugepages that have not been offered to the kernel.
    pub fn take_for_offer(&mut self, most: usize) -> Option<Run> {
        let context = self.context;
        let granule = self.context.granule;
        let is_offered = |&hugepage: &usize| context.state(hugepage) == State::Offered;
        let unoffered_in = |run: Run| {
            let whole = run.whole_granules(granule);
            let start = whole.indices().step_by(granule).find(|hugepage| !is_offered(hugepage))?;
            let limit = whole.end().min(start + most);
            let end = (start..limit).step_by(granule).find(is_offered).unwrap_or(limit);
            Some((run, Run::between(start, end)))
        };
        let in_list =
            |list: usize| Some((list, self.lists[list].with_whole_granules().find_map(unoffered_in)?));
        let (list, (run, piece)) = in_list(DENSE).or_else(|| in_list(SPARSE))?;
        self.lists[list].cut(run, piece);
        Some(self.mark_used(piece))
    }

    /// Lists what `take_for_offer` gave. `least_surplus` is what it was before that, since an offer is no sign of demand.
    pub fn give_offered(&mut self, run: Run, least_surplus: [usize; 2]) {
        self.give(run, State::Offered);
        self.least_surplus = least_surplus;
    }

    pub fn least_surplus(&self) -> [usize; 2] {
        self.least_surplus
    }

    /// Takes up to `most` MBlocks in whole hugepages, and says how many of them were still dirty.
    pub fn take_for_release(&mut self, from: Placement, most: usize) -> Option<(Run, usize)> {
        let granule = self.context.granule;
        let list = &mut self.lists[from as usize];
        // Short runs go first, and from the top, so that what stays is of most use.
        let run = list.shortest_releasable()?;
        let whole = run.whole_granules(granule);
        let len = Some(whole.len.min(most & !(granule - 1))).filter(|&len| len > 0)?;
        let piece = Run::new(whole.end() - len, len);
        list.cut(run, piece);
        // A release is no sign of demand.
        for (least, _) in self.least_surplus.iter_mut().zip(RELEASABLE).filter(|&(_, list)| list == from) {
            *least = least.saturating_sub(len);
        }
        let released = self.released;
        self.mark_used(piece);
        Some((piece, len - (released - self.released)))
    }

    fn mark_used(&mut self, run: Run) -> Run {
        if self.offered > 0 {
            // A write to any part of a THP takes the offer back for all of it.
            let hugepages = self.context.descriptors(run.widened(self.context.granule));
            for descriptor in hugepages.filter(|descriptor| descriptor.state() == State::Offered) {
                descriptor.set_state(State::Dirty);
                self.offered -= 1;
            }
        }
        for descriptor in self.context.descriptors(run) {
            invariant!(matches!(descriptor.state(), State::Dirty | State::Released));
            self.released -= usize::from(descriptor.state() == State::Released);
            descriptor.set_state(State::InUse);
        }
        run
    }

    fn mark_free(&mut self, run: Run, state: State) {
        for descriptor in self.context.descriptors(run) {
            invariant!(descriptor.state() == State::InUse && descriptor.owner.get() == self.context.owner);
            descriptor.set_state(state);
            descriptor.idle_since.set(Tick::LONG_AGO);
        }
        self.released += if state == State::Released { run.len } else { 0 };
        self.offered += if state == State::Offered { run.len } else { 0 };
    }

    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        let mut released = 0;
        let mut offered = 0;
        for (index, list) in self.lists.iter().enumerate() {
            list.audit();
            assert!(index != Placement::Spans as usize || list.in_whole_granules() == 0);
            for run in list.iter() {
                assert!(self.context.hugepages(run).all(|(_, hugepage)| list_of(hugepage) == index));
                for state in run.indices().map(|mblock| self.context.state(mblock)) {
                    assert!(matches!(state, State::Dirty | State::Released | State::Offered));
                    offered += usize::from(state == State::Offered);
                    released += usize::from(state == State::Released);
                }
            }
        }
        assert_eq!((released, offered), (self.released, self.offered));
        assert!(offered <= self.surplus());
    }
}
