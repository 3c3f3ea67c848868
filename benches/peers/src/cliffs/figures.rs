//! An allocator's figures for a pattern, and the rule that says which are cliffs.

use crate::pattern::MIB;

/// The allocators whose median sets the bounds. They come first in every list, in this order.
pub const PEERS: [&str; 3] = ["glibc", "jemalloc", "mimalloc"];
/// glibc's place in every list.
pub const GLIBC: usize = 0;
/// mimalloc's place in every list.
pub const MIMALLOC: usize = 2;

/// A cliff is over this multiple of the peers' median, plus the slack.
const FACTOR: f64 = 1.5;
/// The slack in CPU time, in microseconds.
const TIME_SLACK: f64 = 20_000.0;
/// The slack in peak memory, in bytes.
const PEAK_SLACK: f64 = (16 * MIB) as f64;

#[derive(Clone, Copy)]
pub struct Figures {
    /// User and system time, with that of forked children.
    pub micros: u64,
    /// Resident bytes.
    pub peak: u64,
}

/// The best of an allocator's runs of one pattern.
#[derive(Clone, Copy, Default)]
pub struct Best {
    pub runs: u32,
    /// There are none once a run has failed.
    pub figures: Option<Figures>,
}

impl Best {
    pub fn add(&mut self, run: Option<Figures>) {
        self.figures = match (self.figures, run) {
            (Some(best), Some(run)) => {
                Some(Figures { micros: best.micros.min(run.micros), peak: best.peak.min(run.peak) })
            }
            _ if self.runs == 0 => run,
            _ => None,
        };
        self.runs += 1;
    }
}

/// An allocator's figures as multiples of the bounds.
pub struct Verdict {
    pub time: f64,
    pub peak: f64,
}

impl Verdict {
    /// Judges one of all the allocators' results. A failure is infinitely far over the bounds.
    pub fn of(results: &[Best], index: usize) -> Self {
        let over_bound = |figure: fn(Figures) -> u64, slack: f64| {
            let value = |best: &Best| best.figures.map(|figures| figure(figures) as f64);
            let mut peers: Vec<_> =
                results[..PEERS.len()].iter().map(|peer| value(peer).unwrap_or(f64::INFINITY)).collect();
            peers.sort_by(f64::total_cmp);
            let bound = FACTOR * peers[peers.len() / 2] + slack;
            value(&results[index]).map_or(f64::INFINITY, |value| value / bound)
        };
        Self {
            time: over_bound(|figures| figures.micros, TIME_SLACK),
            peak: over_bound(|figures| figures.peak, PEAK_SLACK),
        }
    }

    pub fn worst(&self) -> f64 {
        self.time.max(self.peak)
    }

    pub fn is_cliff(&self) -> bool {
        self.worst() > 1.0
    }
}

/// Whether an allocator that is not a peer has a cliff.
pub fn has_judged_cliff(results: &[Best]) -> bool {
    (PEERS.len()..results.len()).any(|index| Verdict::of(results, index).is_cliff())
}
