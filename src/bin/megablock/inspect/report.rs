//! What `inspect` prints about one sample, with the change since the one before.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use megablock::Backing;
use serde::Serialize;

use super::process::Sample;
use super::smaps::{Category, Kind, Pages};
use super::tally::{Amount, Tally};

#[derive(Serialize)]
pub struct Report {
    pub pid: i32,
    pub command: String,
    pub kernel_thread: bool,
    pub seconds: Option<f64>,
    pub resident_bytes: usize,
    pub change_bytes: Option<isize>,
    pub swap_bytes: usize,
    pub swap_change_bytes: Option<isize>,
    pub hugepage_share: Option<f64>,
    pub nodes: Option<Vec<OnNode>>,
    pub unknown_node_bytes: usize,
    pub memory: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub kind: Kind,
    pub pages: &'static str,
    /// Only for hugetlb.
    pub page_bytes: Option<usize>,
    pub bytes: usize,
    pub change_bytes: Option<isize>,
    /// The same nodes as in the report, in the same order.
    pub nodes: Option<Vec<OnNode>>,
    pub apportioned_bytes: usize,
}

#[derive(Serialize)]
pub struct OnNode {
    pub node: u32,
    pub bytes: usize,
}

/// What a watch has seen before.
pub struct History<'a> {
    pub previous: &'a Tally,
    pub since_first: Duration,
}

fn name_and_size(pages: Pages) -> (&'static str, Option<usize>) {
    match pages {
        Pages::Hugetlb(Reverse(size)) if size == 1 << 30 => (Backing::Huge1G.name(), Some(size)),
        Pages::Hugetlb(Reverse(size)) if size == 2 << 20 => (Backing::Huge2M.name(), Some(size)),
        Pages::Hugetlb(Reverse(size)) => ("hugetlb", Some(size)),
        Pages::Thp => (Backing::Thp.name(), None),
        Pages::Small => (Backing::Small.name(), None),
    }
}

impl Report {
    pub fn new(sample: &Sample, history: Option<&History>) -> Self {
        let (tally, total) = (&sample.tally, sample.tally.total());
        let previous = history.map(|history| history.previous);
        let change =
            |figure: &dyn Fn(&Tally) -> usize| Some(figure(tally) as isize - figure(previous?) as isize);
        let nodes = |amount: &Amount| {
            let on_node = |&node| OnNode { node, bytes: amount.nodes.get(&node).copied().unwrap_or(0) };
            tally.has_nodes.then(|| total.nodes.keys().map(on_node).collect())
        };
        let row = |category: &Category| {
            let amount_in = |tally: &Tally| tally.amounts.get(category).cloned().unwrap_or_default();
            let (amount, (pages, page_bytes)) = (amount_in(tally), name_and_size(category.pages));
            Row {
                kind: category.kind,
                pages,
                page_bytes,
                bytes: amount.bytes,
                change_bytes: change(&|tally| amount_in(tally).bytes),
                nodes: nodes(&amount),
                apportioned_bytes: amount.apportioned,
            }
        };
        // A row that has emptied is shown once more, for its change.
        let categories: BTreeSet<_> =
            previous.into_iter().chain([tally]).flat_map(|tally| tally.amounts.keys()).collect();
        let huge = tally.amounts.iter().filter(|(category, _)| category.pages != Pages::Small);
        let huge_bytes: usize = huge.map(|(_, amount)| amount.bytes).sum();
        Self {
            pid: sample.pid,
            command: sample.command.clone(),
            kernel_thread: sample.is_kernel_thread,
            seconds: history.map(|history| history.since_first.as_secs_f64()),
            resident_bytes: total.bytes,
            change_bytes: change(&|tally| tally.total().bytes),
            swap_bytes: tally.swap,
            swap_change_bytes: change(&|tally| tally.swap),
            hugepage_share: (total.bytes > 0).then(|| huge_bytes as f64 / total.bytes as f64),
            nodes: nodes(&total),
            unknown_node_bytes: total.bytes - total.nodes.values().sum::<usize>(),
            memory: categories.into_iter().map(row).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hugetlb_is_named_by_its_size() {
        for (size, name) in [(1 << 30, "1g"), (2 << 20, "2m"), (32 << 20, "hugetlb")] {
            assert_eq!(name_and_size(Pages::Hugetlb(Reverse(size))), (name, Some(size)));
        }
    }
}
