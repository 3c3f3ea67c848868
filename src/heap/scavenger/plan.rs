//! Which whole hugepages to split: the emptiest, and only as many as it takes. This is policy: it calls nothing.

use crate::heap::tuning::{COLLAPSE_DIVISOR, IDLE_ALLOWANCE_DIVISOR, SPLIT_SIXTEENTHS};

/// How much of a hugepage is idle, in sixteenths.
pub(super) fn sixteenths(idle: usize, len: usize) -> usize {
    (idle * 16 / len).min(16)
}

/// The idle bytes of whole hugepages, by the sixteenths of each that they make up.
#[derive(Default)]
pub(super) struct Histogram([usize; 17]);

impl Histogram {
    pub fn add(&mut self, idle: usize, len: usize) {
        self.0[sixteenths(idle, len)] += idle;
    }

    /// The most sixteenths such that hugepages that are at least as idle have `bytes` between them.
    fn covering(&self, bytes: usize) -> usize {
        let mut covered = 0;
        let enough = self.0.iter().rposition(|idle| {
            covered += idle;
            covered >= bytes
        });
        enough.unwrap_or(0)
    }

    /// Which hugepages an urgent walk splits for `bytes`. It takes the emptier half in any case, so that one walk serves
    /// many calls. With no count to go by, it takes those that are half empty.
    pub fn threshold_for(&self, bytes: usize) -> usize {
        match self.0.iter().sum::<usize>() {
            0 => 8,
            total => self.covering(bytes.max(total / 2)).min(8),
        }
    }
}

/// Release up to `quota` bytes from whole hugepages of which at least `least` sixteenths are idle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SplitPlan {
    pub least: usize,
    pub quota: usize,
}

impl SplitPlan {
    /// The plan that leaves a heap no more than its allowance. It has `used` bytes in use, and `gaps` between them:
    /// holes, and pages that have been released.
    pub fn new(histogram: &Histogram, used: usize, gaps: usize, min_allowance: usize) -> Self {
        // A heap that is two thirds gaps is far from dense, though few of its pages may be empty.
        let lowest = if gaps > 2 * used { 16 / COLLAPSE_DIVISOR } else { SPLIT_SIXTEENTHS };
        let allowance = (used / IDLE_ALLOWANCE_DIVISOR).max(min_allowance);
        let quota = histogram.0.iter().skip(lowest).sum::<usize>().saturating_sub(allowance);
        Self { least: histogram.covering(quota).max(lowest), quota }
    }

    pub fn allows(&self, idle: usize, len: usize) -> bool {
        self.quota > 0 && sixteenths(idle, len) >= self.least
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEN: usize = 2 << 20;

    fn plan(pages: &[(usize, usize)], used: usize) -> SplitPlan {
        let mut histogram = Histogram::default();
        pages
            .iter()
            .for_each(|&(count, percent)| (0..count).for_each(|_| histogram.add(LEN * percent / 100, LEN)));
        let holes = (pages.iter().map(|(count, _)| count).sum::<usize>() * LEN).saturating_sub(used);
        SplitPlan::new(&histogram, used, holes, 1 << 20)
    }

    #[test]
    fn small_holes_and_a_few_empty_hugepages_split_nothing() {
        assert_eq!(plan(&[(500, 20)], 400 * LEN).quota, 0);
        assert_eq!(plan(&[(10, 90)], 400 * LEN).quota, 0);
    }

    #[test]
    fn a_heap_that_is_mostly_holes_splits_for_less() {
        assert!(plan(&[(500, 15)], 100 * LEN).allows(LEN * 15 / 100, LEN));
        assert_eq!(plan(&[(500, 10)], 100 * LEN).quota, 0);
    }

    #[test]
    fn the_emptiest_go_first() {
        let plan = plan(&[(100, 90), (10, 30)], 160 * LEN);
        assert!(plan.allows(LEN * 9 / 10, LEN) && !plan.allows(LEN * 3 / 10, LEN), "{plan:?}");
    }
}
