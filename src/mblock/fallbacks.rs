//! Counts of the steps down from one backing to the next, by cause.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::meta::U8;
use crate::sys::{Backing, FallbackCause};

#[derive(Default)]
struct Tally {
    count: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Fallbacks {
    tallies: [[Tally; FallbackCause::ALL.len()]; Backing::COUNT],
    /// One more than the cause for which the lowest backing was last refused, or zero.
    last_failure: U8,
}

/// Why each backing was passed over, on the way to the one that served a request.
pub(super) type Refusals = [Option<FallbackCause>; Backing::COUNT];

impl Fallbacks {
    pub(super) fn record(&self, refusals: &Refusals, bytes: usize) {
        for (tallies, cause) in self.tallies.iter().zip(refusals) {
            if let Some(cause) = *cause {
                tallies[cause as usize].count.fetch_add(1, Relaxed);
                tallies[cause as usize].bytes.fetch_add(bytes, Relaxed);
            }
        }
    }

    /// For a request that no backing has served.
    pub(super) fn record_failure(&self, refusals: &Refusals) {
        self.last_failure.set(refusals.iter().flatten().last().map_or(0, |&cause| cause as u8 + 1));
    }

    pub fn last_failure(&self) -> Option<FallbackCause> {
        FallbackCause::ALL.get(usize::from(self.last_failure.get()).wrapping_sub(1)).copied()
    }

    /// How often any backing was passed over.
    pub fn count(&self) -> usize {
        self.tallies.as_flattened().iter().map(|tally| tally.count.load(Relaxed)).sum()
    }

    /// How often a backing was passed over for a cause, and for how many bytes in all.
    pub fn get(&self, from: Backing, cause: FallbackCause) -> (usize, usize) {
        let tally = &self.tallies[from as usize][cause as usize];
        (tally.count.load(Relaxed), tally.bytes.load(Relaxed))
    }
}
