//! Where a node's mappings lie, over all of its page heaps. All of this is a hint.

use core::ops::Range;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::run::Run;
use crate::meta::{Gauge, written};

pub(super) struct Territory {
    /// The lowest MBlock that the node has ever had, and one past the highest.
    start: AtomicUsize,
    end: AtomicUsize,
    /// The MBlocks that it has now.
    pub mapped: Gauge,
}

impl Territory {
    pub fn new() -> Self {
        Self { start: usize::MAX.into(), end: 0.into(), mapped: Gauge::default() }
    }

    pub fn add(&self, run: Run) {
        written(&self.start).fetch_min(run.start, Relaxed);
        self.end.fetch_max(run.end(), Relaxed);
        self.mapped.add(run.len as isize);
    }

    pub fn hull(&self) -> Range<usize> {
        self.start.load(Relaxed)..self.end.load(Relaxed)
    }
}
