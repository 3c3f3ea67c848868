//! How much free memory must go back at once, under a limit or as the heap grows. This is policy alone.
//!
//! Threads share it with no lock. A race makes one check early or late.

use core::ops::Range;

use crate::heap::shared::Footprint;
use crate::meta::{U64, Word};
use crate::tuning::{
    CGROUP_PERCENT, GROWTH_SLACK_FLOOR, LIMIT_REFRESH_MS, MIN_RECLAIM_STEP, NEAR_LIMIT_PERCENT,
    OVERSHOOT_DIVISOR, OVERSHOOT_FLOOR, PEAK_LIFE_MS, RECLAIM_STEP_DIVISOR, SEARCH_PAUSE_FACTOR, TICK_MS,
};

pub(super) const NO_LIMIT: usize = usize::MAX;

/// Bytes that must go back at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Excess {
    pub bytes: usize,
    /// Whether the limit demands it. Otherwise the heap has grown past memory that it could not use.
    pub is_for_limit: bool,
}

/// The slack that was left when a search found nothing more. Frees may empty pages without adding to
/// the slack, so it expires.
#[derive(Default)]
struct Floor {
    slack: Word,
    until_ms: U64,
}

impl Floor {
    /// The floor follows the slack down, so that what is freed later counts in full.
    fn is_exceeded(&self, slack: usize, step: usize, now_ms: u64) -> bool {
        if slack < self.slack.get() {
            self.slack.set(slack);
        }
        slack >= step + if now_ms < self.until_ms.get() { self.slack.get() } else { 0 }
    }
}

#[derive(Default)]
pub(super) struct Limit {
    /// The program's own choice, which wins over the cgroup's, or zero.
    chosen: Word,
    of_cgroup: Word,
    /// When the cgroup's limit was last read, and the footprint at that time.
    read_ms: U64,
    read_at_resident: Word,
    /// The highest recent footprint, and when that was.
    peak: Word,
    peak_ms: U64,
    most_used: Word,
    /// For searches after growth, and for the more thorough ones that the limit demands.
    floors: [Floor; 2],
}

impl Limit {
    pub fn new(chosen: Option<usize>) -> Self {
        let limit = Self::default();
        limit.of_cgroup.set(NO_LIMIT);
        limit.choose(chosen);
        limit
    }

    /// With `None`, the next check reads the cgroup's.
    pub fn choose(&self, chosen: Option<usize>) {
        self.chosen.set(chosen.unwrap_or(0));
        self.read_at_resident.set(0);
        self.floors.iter().for_each(|floor| floor.until_ms.set(0));
    }

    pub fn bytes(&self) -> usize {
        Some(self.chosen.get()).filter(|&chosen| chosen != 0).unwrap_or(self.of_cgroup.get())
    }

    /// Calls `read` if the cgroup's limit is due to be read: it may change, and the process may move.
    pub fn follow_cgroup(&self, resident: usize, now_ms: u64, read: impl FnOnce() -> Option<usize>) {
        let is_due = now_ms.saturating_sub(self.read_ms.get()) >= LIMIT_REFRESH_MS
            || resident > 4 * self.read_at_resident.get();
        if self.chosen.get() == 0 && is_due {
            self.read_ms.set(now_ms);
            self.read_at_resident.set(resident);
            if let Some(bytes) = read() {
                self.of_cgroup.set(if bytes == NO_LIMIT { bytes } else { bytes / 100 * CGROUP_PERCENT });
            }
        }
    }

    /// How far the heap may grow before it is near the limit.
    pub fn headroom(&self, footprint: Footprint) -> usize {
        (self.bytes() / 100 * NEAR_LIMIT_PERCENT).saturating_sub(footprint.used)
    }

    /// The most slack that the limit allows. The rest of the process may need as much as the heap had a
    /// moment ago, so the heap keeps only half of what that leaves.
    pub fn allowed_slack(&self) -> usize {
        self.bytes().saturating_sub(self.peak.get()) / 2
    }

    pub fn excess(&self, footprint: Footprint, has_grown: bool, now_ms: u64) -> Option<Excess> {
        let (resident, slack) = (footprint.resident(), footprint.slack);
        if resident > self.peak.get() || now_ms.saturating_sub(self.peak_ms.get()) > PEAK_LIFE_MS {
            self.peak.set(resident);
            self.peak_ms.set(now_ms);
        }
        if footprint.used > self.most_used.get() {
            self.most_used.set(footprint.used);
        }
        let step = (resident / RECLAIM_STEP_DIVISOR).max(MIN_RECLAIM_STEP);
        let [may_search, may_press] =
            self.floors.each_ref().map(|floor| floor.is_exceeded(slack, step, now_ms));
        let allowed = self.allowed_slack();
        if may_press && slack > allowed {
            return Some(Excess { bytes: (slack - allowed).max(step), is_for_limit: true });
        }
        let highest = self.most_used.get() + self.most_used.get() / OVERSHOOT_DIVISOR + GROWTH_SLACK_FLOOR;
        (has_grown && may_search && resident > highest)
            .then(|| Excess { bytes: resident - highest, is_for_limit: false })
    }

    /// An object that doubles has capacity to spare, and a copy of it counts twice for a moment. So
    /// growth for it may hardly exceed the highest use that a check has seen.
    pub fn overshoot_after_resize(&self, footprint: Footprint) -> usize {
        footprint.resident().saturating_sub(self.most_used.get() + OVERSHOOT_FLOOR)
    }

    /// Notes that a search for `excess`, during `search_ms`, could release none of this much slack.
    /// The next one waits for more slack, or for many times as long as this one took.
    pub fn note_exhausted(&self, excess: Excess, slack: usize, search_ms: Range<u64>) {
        let pause_ms = ((search_ms.end - search_ms.start) * SEARCH_PAUSE_FACTOR).max(TICK_MS);
        for floor in self.floors.iter().take(1 + usize::from(excess.is_for_limit)) {
            floor.slack.set(slack);
            floor.until_ms.set(search_ms.end + pause_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn excess(limit: &Limit, used: usize, slack: usize, has_grown: bool) -> Option<(usize, bool)> {
        let excess = limit.excess(Footprint { used: used * MIB, slack: slack * MIB }, has_grown, 0);
        excess.map(|excess| (excess.bytes / MIB, excess.is_for_limit))
    }

    #[test]
    fn far_from_the_limit_slack_stays_and_near_it_slack_goes() {
        let limit = Limit::new(Some(300 * MIB));
        assert_eq!(excess(&limit, 0, 100, false), None);
        assert_eq!(excess(&limit, 280, 0, true), None);
        assert_eq!(excess(&limit, 0, 280, false), Some((270, true)));
        // A search after growth leaves what the limit's would release.
        limit.note_exhausted(Excess { bytes: 1, is_for_limit: false }, 50 * MIB, 0..0);
        assert_eq!(excess(&limit, 200, 51, false), Some((41, true)));
        limit.note_exhausted(Excess { bytes: 1, is_for_limit: true }, 50 * MIB, 0..10);
        assert_eq!(excess(&limit, 200, 51, false), None);
        let later =
            |now_ms| limit.excess(Footprint { used: 200 * MIB, slack: 51 * MIB }, false, now_ms).is_some();
        assert_eq!([10 * SEARCH_PAUSE_FACTOR, 20 * SEARCH_PAUSE_FACTOR].map(later), [false, true]);
    }

    #[test]
    fn only_growth_far_beyond_the_highest_use_releases_without_a_limit() {
        let limit = Limit::new(None);
        assert_eq!(excess(&limit, 400, 0, true), None);
        assert_eq!(excess(&limit, 200, 250, true), None);
        assert_eq!(excess(&limit, 300, 300, false), None);
        assert_eq!(
            excess(&limit, 300, 300, true),
            Some((200 - 400 / OVERSHOOT_DIVISOR - GROWTH_SLACK_FLOOR / MIB, false))
        );
    }

    #[test]
    fn the_cgroup_is_followed_unless_a_limit_was_chosen() {
        let (followed, chosen) = (Limit::new(None), Limit::new(Some(5)));
        for (now_ms, read, expected) in [
            (5000, Some(1000), 900),
            (5001, Some(100), 900),
            (9000, None, 900),
            (20_000, Some(NO_LIMIT), NO_LIMIT),
        ] {
            [&followed, &chosen].iter().for_each(|limit| limit.follow_cgroup(0, now_ms, || read));
            assert_eq!((followed.bytes(), chosen.bytes()), (expected, 5));
        }
    }
}
