//! Says when a small heap's next hugepage should start on small pages. This is policy: it is handed the time.
//!
//! At a heap's peak, the last hugepage of each placement is partly used, and one touch has made all of it resident. That
//! is a tenth of a heap of 40 MiB. A heap that *creeps*, by growing after a pause, is probably near its peak. If it goes on
//! to fill the hugepage, the guess has cost 512 faults and a collapse, so guesses are rationed.

use super::descriptor::Placement;
use crate::mblock::tuning::{CREEP_PAUSE_MS, MS_PER_CREEP, SLIGHT_HEAP};

pub(super) struct Creep {
    /// When a hugepage of each placement was last opened.
    opened_ms: [u64; Placement::COUNT],
    /// The time by which the guesses so far will have kept to their ration.
    paid_at_ms: u64,
}

impl Creep {
    pub fn new(now_ms: u64) -> Self {
        Self { opened_ms: [now_ms; _], paid_at_ms: now_ms }
    }

    /// Notes that a heap of `open` bytes opens `count` hugepages, and says whether they should start on small pages.
    pub fn note_opening(&mut self, placement: Placement, count: usize, open: usize, now_ms: u64) -> bool {
        let pause_ms =
            now_ms.saturating_sub(core::mem::replace(&mut self.opened_ms[placement as usize], now_ms));
        let creeps =
            count == 1 && open < SLIGHT_HEAP && pause_ms >= CREEP_PAUSE_MS && now_ms >= self.paid_at_ms;
        if creeps {
            self.paid_at_ms += MS_PER_CREEP;
        }
        creeps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 30 hugepages start on small pages, if one is opened every so often on a heap of `open` bytes.
    fn small(every_ms: u64, open: usize) -> usize {
        let mut creep = Creep::new(1000);
        (1..=30).filter(|step| creep.note_opening(Placement::Spans, 1, open, 1000 + step * every_ms)).count()
    }

    #[test]
    fn only_a_small_heap_that_grows_slowly_gets_small_pages_and_only_its_ration() {
        assert_eq!(small(CREEP_PAUSE_MS - 1, 0), 0);
        assert_eq!(small(MS_PER_CREEP, SLIGHT_HEAP), 0);
        assert_eq!(small(MS_PER_CREEP, 0), 30);
        assert_eq!(small(CREEP_PAUSE_MS, 0) as u64, 1 + 30 * CREEP_PAUSE_MS / MS_PER_CREEP);
    }
}
