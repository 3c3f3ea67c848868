//! A random pointer chase, in which each load waits for the one before. The benchmark shares it.

use std::cell::Cell;
use std::hint::black_box;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use perf_event::events::{Cache, CacheId, CacheOp, CacheResult, Event};
use perf_event::{Builder, Counter};
use serde::{Deserialize, Serialize};

const ROUNDS: usize = 3;
const STEPS_BETWEEN_CLOCKS: u32 = 1 << 14;
const DTLB_MISSES: Cache =
    Cache { which: CacheId::DTLB, operation: CacheOp::READ, result: CacheResult::MISS };

/// One cache line.
#[derive(Default)]
#[repr(align(64))]
pub struct Node(Cell<Option<&'static Node>>);

/// Nodes in one random cycle.
pub struct Chase {
    nodes: Vec<&'static Node>,
    random: fastrand::Rng,
    faults_at_start: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    pub ns_per_access: f64,
    /// `None` where the CPU or the kernel does not expose the counter.
    pub dtlb_misses_per_access: Option<f64>,
    /// The page faults that were taken while the working set was built.
    pub page_faults: u64,
}

fn page_faults() -> u64 {
    getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.minor_page_faults() as u64)
}

/// A running counter of this thread's events in user space.
pub fn count(event: impl Event) -> std::io::Result<Counter> {
    Builder::new(event).enabled(true).build()
}

impl Chase {
    pub fn new() -> Self {
        Self { nodes: Vec::new(), random: fastrand::Rng::with_seed(0), faults_at_start: page_faults() }
    }

    /// Adds nodes until they fill `bytes`. Putting each after a random one keeps the cycle uniform.
    pub fn grow(&mut self, bytes: usize, mut new_node: impl FnMut() -> &'static Node) {
        while self.nodes.len() * size_of::<Node>() < bytes {
            let node = new_node();
            let before = self.random.choice(&self.nodes).map_or(node, |before| before);
            node.0.set(before.0.replace(Some(node)).or(Some(node)));
            self.nodes.push(node);
        }
    }

    /// The best of a few rounds of this length.
    pub fn time(&self, round: Duration) -> Timing {
        let (page_faults, mut counter) = (page_faults() - self.faults_at_start, count(DTLB_MISSES).ok());
        let (mut node, mut all_steps, mut ns_per_access) = (self.nodes.first().copied(), 0.0, f64::MAX);
        for _ in 0..ROUNDS {
            let (start, mut steps) = (Instant::now(), 0.0);
            while start.elapsed() < round {
                node = black_box((0..STEPS_BETWEEN_CLOCKS).fold(node, |node, _| node?.0.get()));
                steps += f64::from(STEPS_BETWEEN_CLOCKS);
            }
            ns_per_access = ns_per_access.min(start.elapsed().as_nanos() as f64 / steps);
            all_steps += steps;
        }
        // A counter that had to share the hardware, or that a hypervisor only pretends to have, is no use.
        let reading = counter.as_mut().and_then(|counter| counter.read_count_and_time().ok());
        let misses = reading
            .filter(|reading| reading.time_running > 0 && reading.time_running == reading.time_enabled);
        Timing {
            ns_per_access,
            dtlb_misses_per_access: misses.map(|misses| misses.count as f64 / all_steps),
            page_faults,
        }
    }
}
