//! Counts of the steps down from one backing to the next, by cause.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::{Backing, FallbackCause};

#[derive(Default)]
struct Tally {
    count: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Fallbacks([[Tally; FallbackCause::ALL.len()]; Backing::COUNT]);

/// Why each backing was passed over, on the way to the one that served a request.
pub(super) type Refusals = [Option<FallbackCause>; Backing::COUNT];

impl Fallbacks {
    pub(super) fn record(&self, refusals: &Refusals, bytes: usize) {
        for (tallies, cause) in self.0.iter().zip(refusals) {
            if let Some(cause) = *cause {
                tallies[cause as usize].count.fetch_add(1, Relaxed);
                tallies[cause as usize].bytes.fetch_add(bytes, Relaxed);
            }
        }
    }

    /// How often any backing was passed over.
    pub fn count(&self) -> usize {
        self.0.as_flattened().iter().map(|tally| tally.count.load(Relaxed)).sum()
    }

    /// How often a backing was passed over for a cause, and for how many bytes in all.
    pub fn get(&self, from: Backing, cause: FallbackCause) -> (usize, usize) {
        let tally = &self.0[from as usize][cause as usize];
        (tally.count.load(Relaxed), tally.bytes.load(Relaxed))
    }
}
