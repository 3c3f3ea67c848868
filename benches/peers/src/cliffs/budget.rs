//! Gives a phase as much work as fits a budget of time and memory.

use crate::cost::{Estimate, Model};
use crate::pattern::{Lifetime, MIB, Phase};

/// The most bytes that a phase may write over all its threads and forks, in case none is reused.
const MOST_UNSHARED: f64 = (1536 * MIB) as f64;

#[derive(Clone, Copy)]
pub struct Budget {
    pub nanos: f64,
    pub touched: f64,
    pub capacity: f64,
}

impl Budget {
    fn allows(self, estimate: &Estimate) -> bool {
        estimate.nanos <= self.nanos
            && estimate.touched <= self.touched
            && estimate.capacity <= self.capacity
            && estimate.unshared <= MOST_UNSHARED
    }
}

/// The largest count from 1 to `most` that fits, or else 1.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut low = 1;
    let mut high = most;
    while low < high {
        let middle = (low + high).div_ceil(2);
        if fits(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}

/// Sets the counts of objects and rounds to fill `target`, with no more objects than the phase has.
/// It fails if the least work of the phase exceeds `ceiling`.
pub fn fit(mut phase: Phase, target: Budget, ceiling: Budget) -> Option<(Phase, Estimate)> {
    let model = Model::of(&phase);
    let estimate = |objects, rounds| model.estimate(&Phase { objects, rounds, ..phase });
    let (least_rounds, most_rounds) = match phase.lifetime {
        Lifetime::Kept => (1, 1),
        Lifetime::Survivors(_) => (1, 1 << 24),
        _ => (2, 1 << 24),
    };
    if !ceiling.allows(&estimate(1, least_rounds)) {
        return None;
    }
    let objects = largest(phase.objects, |objects| target.allows(&estimate(objects, least_rounds)));
    let in_time = Budget { nanos: target.nanos, ..ceiling };
    let rounds = largest(most_rounds, |rounds| in_time.allows(&estimate(objects, rounds)));
    phase.objects = objects;
    phase.rounds = rounds.max(least_rounds);
    Some((phase, model.estimate(&phase)))
}
