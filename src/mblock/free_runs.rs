//! A set of free runs that merge with their neighbours, and the choice of which one to use.
//!
//! Both ends of a run are tagged, so merging takes constant time. Runs are listed by shape, so that
//! a request fills hugepages that are partly used before it opens an empty one.

use super::context::Context;
use super::descriptor::Descriptor;
use super::run::Run;
use crate::meta::{AddressMap, Buckets, Record, Table};
use crate::sys::{OrAbort, invariant};

#[derive(Clone, Copy)]
enum Shape {
    /// Lies wholly in hugepages that are partly used.
    Tight,
    /// Has whole hugepages, and reaches into a partly used one.
    Ragged,
    /// Is whole hugepages and nothing else.
    Whole,
}

pub(super) struct FreeRuns {
    id: u32,
    granule: usize,
    descriptors: Record<AddressMap<Descriptor>>,
    by_shape: Table<Buckets<Descriptor>, 3>,
    len: usize,
    in_whole_granules: usize,
}

fn run_of(edge: &Descriptor) -> Run {
    Run::new(edge.start.get() as usize, edge.len.get() as usize)
}

impl FreeRuns {
    /// `id` is not zero, and no other set over these descriptors has it.
    pub fn new(id: u32, Context { shared, granule, .. }: Context) -> Option<Self> {
        let by_shape = shared.metadata.try_table(|_| Buckets::new(&shared.metadata))?;
        Some(Self {
            id,
            granule,
            descriptors: Record::map(shared, |shared| &shared.descriptors),
            by_shape,
            len: 0,
            in_whole_granules: 0,
        })
    }

    /// The number of MBlocks in the set.
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many of them make up whole, aligned hugepages.
    pub fn in_whole_granules(&self) -> usize {
        self.in_whole_granules
    }

    pub fn starting_at(&self, index: usize) -> Option<Run> {
        self.with_edge_at(index).filter(|run| run.start == index)
    }

    fn ending_at(&self, end: usize) -> Option<Run> {
        self.with_edge_at(end.checked_sub(1)?).filter(|run| run.end() == end)
    }

    pub fn with_edge_at(&self, index: usize) -> Option<Run> {
        self.descriptors.get(index).filter(|edge| edge.edge_of.get() == self.id).map(run_of)
    }

    /// Adds a run, and returns what it became by merging.
    pub fn insert(&mut self, run: Run) -> Run {
        if run.len == 0 {
            return run;
        }
        let before = self.ending_at(run.start);
        let after = self.starting_at(run.end());
        for neighbour in [before, after].into_iter().flatten() {
            self.unlist(neighbour);
        }
        let merged = Run::between(before.unwrap_or(run).start, after.unwrap_or(run).end());
        self.list(merged);
        merged
    }

    /// Removes `part` of the member `run`.
    pub fn cut(&mut self, run: Run, part: Run) {
        invariant!(
            self.starting_at(run.start) == Some(run) && run.start <= part.start && part.end() <= run.end()
        );
        self.unlist(run);
        self.list(Run::between(run.start, part.start));
        self.list(Run::between(part.end(), run.end()));
    }

    /// Removes `len` MBlocks at a multiple of `align`.
    pub fn take(&mut self, len: usize, align: usize) -> Option<Run> {
        if self.len < len {
            return None;
        }
        let (run, part) = self.choose(len, align)?;
        self.cut(run, part);
        Some(part)
    }

    fn choose(&self, len: usize, align: usize) -> Option<(Run, Run)> {
        let front = |run: Run| run.first_fit(len, align);
        let ragged_end = |run: Run| {
            let whole = run.whole_granules(self.granule);
            let back = Run::new(run.end().saturating_sub(len), len);
            front(Run::between(run.start, whole.start))
                .or_else(|| (back.start >= whole.end()).then(|| front(back))?)
        };
        self.find(Shape::Tight, len, front)
            .or_else(|| (len < self.granule).then(|| self.find(Shape::Ragged, len, ragged_end))?)
            .or_else(|| self.shortest_with_granules(len, front))
            // A search looks at few runs of each length, so ask for one that is sure to fit.
            .or_else(|| self.shortest_with_granules(len + len / 4 + align, front))
    }

    fn shortest_with_granules(&self, len: usize, fit: impl Fn(Run) -> Option<Run>) -> Option<(Run, Run)> {
        match (self.find(Shape::Ragged, len, &fit), self.find(Shape::Whole, len, &fit)) {
            (Some(ragged), Some(whole)) if whole.0.len < ragged.0.len => Some(whole),
            (ragged, whole) => ragged.or(whole),
        }
    }

    fn find(&self, shape: Shape, len: usize, fit: impl Fn(Run) -> Option<Run>) -> Option<(Run, Run)> {
        self.by_shape[shape as usize].find(len, |edge| Some((run_of(edge), fit(run_of(edge))?)))
    }

    /// One of the longest runs.
    pub fn longest(&self) -> Option<Run> {
        self.by_shape
            .iter()
            .filter_map(Buckets::longest)
            .map(|first| run_of(&first))
            .max_by_key(|run| run.len)
    }

    /// The runs that have a whole hugepage.
    pub fn with_whole_granules(&self) -> impl Iterator<Item = Run> {
        [Shape::Ragged, Shape::Whole]
            .into_iter()
            .flat_map(|shape| self.by_shape[shape as usize].iter())
            .map(run_of)
    }

    /// One of the shortest runs that have a whole hugepage.
    pub fn shortest_releasable(&self) -> Option<Run> {
        self.shortest_with_granules(1, Some).map(|(run, _)| run)
    }

    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        assert_eq!(self.iter().map(|run| run.len).sum::<usize>(), self.len);
        assert!(self.iter().all(|run| self.starting_at(run.end()).is_none()), "neighbours did not merge");
    }

    #[cfg(any(test, fuzzing))]
    pub fn iter(&self) -> impl Iterator<Item = Run> {
        self.by_shape.iter().flat_map(Buckets::iter).map(run_of)
    }

    fn shape(&self, run: Run) -> Shape {
        match run.whole_granules(self.granule).len {
            0 => Shape::Tight,
            whole if whole == run.len => Shape::Whole,
            _ => Shape::Ragged,
        }
    }

    fn edges(&self, run: Run) -> [Record<Descriptor>; 2] {
        let edge = |mblock| Record::of(self.descriptors.get(mblock).or_abort("a free run is mapped"));
        [edge(run.start), edge(run.end() - 1)]
    }

    fn list(&mut self, run: Run) {
        if run.len == 0 {
            return;
        }
        let edges @ [first, _] = self.edges(run);
        for edge in edges {
            edge.start.set(run.start as u32);
            edge.len.set(run.len as u32);
            edge.edge_of.set(self.id);
        }
        let shape = self.shape(run);
        self.by_shape[shape as usize].insert(&first, run.len);
        self.len += run.len;
        self.in_whole_granules += run.whole_granules(self.granule).len;
    }

    fn unlist(&mut self, run: Run) {
        let edges @ [first, _] = self.edges(run);
        for edge in edges.iter() {
            edge.edge_of.set(0);
        }
        let shape = self.shape(run);
        self.by_shape[shape as usize].remove(&first, run.len);
        self.len -= run.len;
        self.in_whole_granules -= run.whole_granules(self.granule).len;
    }
}
