//! Adds a process's mappings up by category, and divides each category among the nodes.

use std::collections::BTreeMap;

use super::numa_maps::{ByNode, NumaMaps};
use super::smaps::{Category, Mapping};

#[derive(Clone, Default)]
pub struct Amount {
    pub bytes: usize,
    /// These may sum to less, since the kernel does not give the node of every page.
    pub nodes: ByNode,
    /// The bytes whose nodes are estimated.
    pub apportioned: usize,
}

#[derive(Default)]
pub struct Tally {
    pub amounts: BTreeMap<Category, Amount>,
    pub swap: usize,
    pub has_nodes: bool,
}

impl Tally {
    pub fn new(mappings: &[Mapping], numa_maps: Option<&NumaMaps>) -> Self {
        let mut tally = Self { has_nodes: numa_maps.is_some(), ..Self::default() };
        for mapping in mappings {
            tally.add(mapping, numa_maps.map(|maps| maps.within(mapping.range.clone())).unwrap_or_default());
        }
        tally
    }

    /// The kernel gives a mapping's bytes by category and by node, but not by both. So each category takes
    /// from the nodes in proportion to what they have left, which keeps both sets of sums as they were.
    fn add(&mut self, mapping: &Mapping, mut nodes: ByNode) {
        self.swap += mapping.swap;
        let resident: usize = mapping.parts.iter().map(|(_, bytes)| bytes).sum();
        let on_nodes: usize = nodes.values().sum();
        // The two files may disagree. Bytes that `numa_maps` lacks are in effect on one more node.
        let places = nodes.len() + usize::from(on_nodes < resident);
        let is_exact = places == 1 || (mapping.parts.len() == 1 && on_nodes <= resident);
        let mut unassigned = resident.max(on_nodes);
        for &(category, bytes) in &mapping.parts {
            let amount = self.amounts.entry(category).or_default();
            amount.bytes += bytes;
            amount.apportioned += if is_exact { 0 } else { bytes };
            let (mut wanted, mut available) = (bytes, unassigned);
            for (&node, left) in nodes.iter_mut().filter(|(_, left)| **left > 0) {
                let share = (wanted as u128 * *left as u128 / available as u128) as usize;
                *amount.nodes.entry(node).or_default() += share;
                available -= *left;
                wanted -= share;
                *left -= share;
            }
            unassigned -= bytes;
        }
    }

    pub fn total(&self) -> Amount {
        let mut total = Amount::default();
        for amount in self.amounts.values() {
            total.bytes += amount.bytes;
            amount.nodes.iter().for_each(|(&node, bytes)| *total.nodes.entry(node).or_default() += bytes);
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::super::smaps::{Kind, Pages};
    use super::*;

    fn tally(parts: &[usize], nodes: &[usize]) -> Tally {
        let categories = [Pages::Thp, Pages::Small].map(|pages| Category { kind: Kind::Anonymous, pages });
        let mapping =
            Mapping { range: 0..1, parts: categories.into_iter().zip(parts.to_vec()).collect(), swap: 0 };
        let mut tally = Tally::default();
        tally.add(&mapping, (0..).zip(nodes.to_vec()).collect());
        tally
    }

    #[test]
    fn only_what_the_kernel_leaves_open_is_apportioned() {
        let check = |parts: &[usize], nodes: &[usize], expected: &[&[usize]], apportioned: usize| {
            let amounts = tally(parts, nodes).amounts;
            let found: Vec<Vec<_>> =
                amounts.values().map(|amount| amount.nodes.values().copied().collect()).collect();
            assert_eq!(found, expected);
            assert_eq!(amounts.values().map(|amount| amount.apportioned).sum::<usize>(), apportioned);
        };
        check(&[80, 40], &[120], &[&[80], &[40]], 0);
        check(&[120], &[90, 30], &[&[90, 30]], 0);
        check(&[80, 40], &[], &[&[], &[]], 0);
        check(&[80, 40], &[90, 30], &[&[60, 20], &[30, 10]], 120);
        check(&[80, 40], &[60], &[&[40], &[20]], 120);
        check(&[40], &[90, 30], &[&[30, 10]], 40);
    }

    #[test]
    fn apportioning_keeps_the_kernels_sums() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let scale = 1 << random.u32(1..44);
            let nodes = [(); 3].map(|()| random.usize(1..=scale));
            let all: usize = nodes.iter().sum();
            let thp = random.usize(1..all);
            let tally = tally(&[thp, all - thp], &nodes);
            assert!(tally.total().nodes.into_values().eq(nodes));
            assert!(
                tally.amounts.values().all(|amount| amount.nodes.values().sum::<usize>() == amount.bytes)
            );
        }
    }
}
