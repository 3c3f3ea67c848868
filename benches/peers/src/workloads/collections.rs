//! Programs built on real crates' maps and graphs.

use fastrand::Rng;
use indexmap::{IndexMap, IndexSet};
use petgraph::algo;
use petgraph::graph::{DiGraph, NodeIndex};

use super::programs::word;

/// Indexes documents by their words, answers queries, and drops the older documents.
pub fn inverted_index() -> u64 {
    let mut random = Rng::with_seed(24);
    let words: Vec<_> = (0..40_000).map(|_| word(&mut random)).collect();
    // Earlier words are the more common.
    let mut pick = || {
        let bound = random.usize(..words.len());
        &words[random.usize(..=bound) >> random.u8(..6)]
    };
    let mut index: IndexMap<String, IndexSet<u32>> = IndexMap::new();
    let mut checksum = 0;
    for document in 0..20_000 {
        for _ in 0..40 {
            index.entry(pick().to_uppercase()).or_default().insert(document);
        }
        if let Some(first) = index.get(&pick().to_uppercase())
            && let Some(second) = index.get(&pick().to_uppercase())
        {
            checksum += (first | second).len() as u64;
        }
        if document % 5000 == 4999 {
            index.retain(|_, documents| {
                documents.retain(|&other| other + 2500 > document);
                documents.shrink_to_fit();
                !documents.is_empty()
            });
            index.sort_keys();
        }
    }
    checksum + index.len() as u64
}

/// Builds dependency graphs, finds their shortest paths, and collapses their cycles.
pub fn graphs() -> u64 {
    let mut random = Rng::with_seed(25);
    let mut checksum = 0;
    for _ in 0..120 {
        let nodes = 1 << random.u8(8..15);
        let mut graph = DiGraph::<String, u32>::new();
        for _ in 0..nodes {
            graph.add_node(word(&mut random));
        }
        for _ in 0..2 * nodes {
            let [from, to] = [(); 2].map(|()| NodeIndex::new(random.usize(..nodes)));
            graph.add_edge(from, to, random.u32(1..100));
        }
        let distances = algo::dijkstra(&graph, NodeIndex::new(0), None, |edge| *edge.weight());
        checksum += distances.values().map(|&distance| u64::from(distance)).sum::<u64>();
        let light = graph.filter_map(|_, name| Some(name.clone()), |_, &cost| (cost < 70).then_some(cost));
        checksum += algo::condensation(light, false).node_count() as u64;
    }
    checksum
}
