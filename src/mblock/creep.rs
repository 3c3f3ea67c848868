//! Says when a slight heap's next hugepage should start on small pages. This is policy: it is handed the time.
//!
//! At a heap's peak, the last hugepage of each placement is partly used, and one touch has made all of it resident. That
//! is a tenth of a heap of 40 MiB. A heap that *creeps*, by passing its peak after an unusually long pause, is probably about to
//! stop. If it goes on to fill the hugepage, the guess has cost 512 faults and a collapse.

use crate::mblock::tuning::{BURST_PAUSE_MS, CREEP_PAUSE_MS, SLIGHT_HEAP};

pub(super) struct Creep {
    started_ms: u64,
    opened_ms: u64,
    /// The most bytes that have been open, when that last rose, and how often it has.
    peak: usize,
    peak_ms: u64,
    rises: u64,
}

impl Creep {
    pub fn new(now_ms: u64) -> Self {
        Self { started_ms: now_ms, opened_ms: now_ms, peak: 0, peak_ms: now_ms, rises: 0 }
    }

    /// Notes that `count` more hugepages bring a heap to `open` bytes, and says whether they should start on small pages.
    pub fn note_opening(&mut self, count: usize, open: usize, now_ms: u64) -> bool {
        let pause_ms = now_ms.saturating_sub(core::mem::replace(&mut self.opened_ms, now_ms));
        if open <= self.peak {
            return false;
        }
        let mean_pause_ms = self.peak_ms.saturating_sub(self.started_ms) / self.rises.max(1);
        *self = Self { peak: open, peak_ms: now_ms, rises: self.rises + 1, ..*self };
        count == 1
            && open < SLIGHT_HEAP
            && (CREEP_PAUSE_MS.max(2 * mean_pause_ms)..BURST_PAUSE_MS).contains(&pause_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HUGEPAGE: usize = 2 << 20;

    /// Which hugepages start on small pages, if a heap of `open` bytes opens one after each of the pauses.
    fn small(open: usize, pauses_ms: &[u64]) -> Vec<usize> {
        let mut creep = Creep::new(1000);
        let mut now_ms = 1000;
        let mut creeps = |&index: &usize| {
            now_ms += pauses_ms[index];
            creep.note_opening(1, open + (index + 1) * HUGEPAGE, now_ms)
        };
        (0..pauses_ms.len()).filter(&mut creeps).collect()
    }

    #[test]
    fn only_a_slight_heap_that_slows_down_gets_small_pages() {
        assert_eq!(small(0, &[1, 1, 1, 50, 1, 200]), [3, 5]);
        assert_eq!(small(SLIGHT_HEAP, &[1, 1, 1, 50, 1, 200]), []);
        assert_eq!(small(0, &[1, 1, 1, CREEP_PAUSE_MS - 1]), []);
        assert_eq!(small(0, &[100; 30]), [0], "steady growth is no sign of an end");
    }

    #[test]
    fn a_burst_after_a_pause_gets_hugepages() {
        let mut creep = Creep::new(0);
        creep.note_opening(10, 10 * HUGEPAGE, 1);
        assert!(!creep.note_opening(1, 10 * HUGEPAGE, 500));
        assert!(
            !creep.note_opening(1, 11 * HUGEPAGE, 500),
            "a burst that goes past the last one is no creep"
        );
        assert!(creep.note_opening(1, 12 * HUGEPAGE, 1500));
        assert!(!creep.note_opening(1, 13 * HUGEPAGE, 1500 + BURST_PAUSE_MS));
    }
}
