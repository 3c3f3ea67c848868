//! Decides when the walker runs, and for how long. This is policy: it is handed the time, and calls nothing.

use crate::heap::tuning::{MAX_WATCH_PAUSE, REST_FACTOR, WORK_SHARE_DIVISOR};
use crate::meta::{TICK_MS, Tick, Ticks};

/// What a finished walk leaves to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outlook {
    #[default]
    Done,
    /// The program could fill split hugepages, or a fork's other process could end, with no call of the heap.
    Watch,
    /// Free pages have yet to stay idle for long enough.
    Wait,
    /// The walk has changed something, and the next may do more.
    GoOn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Off,
    Due(Tick),
    Walking,
}

pub(super) struct Timer {
    phase: Phase,
    /// Whether something has changed since the present walk began.
    has_news: bool,
    /// The pause before the last walk, if that only watched.
    pause: Ticks,
    /// No walk starts before this tick, so that walks that do nothing take little of the time.
    rest_until: Tick,
    /// What the present walk has taken so far.
    cost_ms: u64,
    /// The time by which the work so far will have kept to its share.
    paid_at_ms: u64,
}

impl Timer {
    pub const OFF: Self = Self {
        phase: Phase::Off,
        has_news: false,
        pause: Ticks::ZERO,
        rest_until: Tick::LONG_AGO,
        cost_ms: 0,
        paid_at_ms: 0,
    };

    pub fn is_off(&self) -> bool {
        self.phase == Phase::Off
    }

    pub fn is_walking(&self) -> bool {
        self.phase == Phase::Walking
    }

    /// Something has been freed, or put on small pages.
    pub fn notice(&mut self, now: Tick) {
        let soonest = now.max(self.rest_until);
        match self.phase {
            Phase::Off => self.phase = Phase::Due(soonest),
            Phase::Due(due) => self.phase = Phase::Due(due.min(soonest)),
            Phase::Walking => self.has_news = true,
        }
    }

    /// Starts a walk if one is due, and says whether it has.
    pub fn try_start(&mut self, now: Tick) -> bool {
        let is_due = matches!(self.phase, Phase::Due(due) if due <= now);
        if is_due {
            self.phase = Phase::Walking;
            self.has_news = false;
            self.cost_ms = 0;
        }
        is_due
    }

    /// Charges a stretch of work that has just ended. Up to one tick's share may be saved up.
    pub fn charge(&mut self, cost_ms: u64, now_ms: u64) {
        self.cost_ms += cost_ms;
        let started_ms = now_ms - cost_ms;
        self.paid_at_ms =
            self.paid_at_ms.max(started_ms.saturating_sub(TICK_MS)) + cost_ms * WORK_SHARE_DIVISOR;
    }

    /// When the program's own calls should next do the scavenger's work.
    pub fn next_call_ms(&self, now_ms: u64) -> u64 {
        if self.is_walking() { self.paid_at_ms } else { now_ms - now_ms % TICK_MS + TICK_MS }
    }

    /// `period` is how long to leave pages that must stay idle before looking again.
    pub fn end_walk(&mut self, outlook: Outlook, period: Ticks, now: Tick) {
        let rest = |factor: u64| Ticks((self.cost_ms * factor / TICK_MS) as u32);
        self.pause = match outlook {
            Outlook::Watch => Ticks(2 * self.pause.0).clamp(Ticks(1), MAX_WATCH_PAUSE),
            Outlook::Done | Outlook::Wait | Outlook::GoOn => Ticks::ZERO,
        };
        self.rest_until =
            now + if outlook == Outlook::GoOn { Ticks(1) } else { rest(REST_FACTOR / 10).max(Ticks(1)) };
        self.phase = match outlook {
            Outlook::Done => Phase::Off,
            Outlook::Watch => Phase::Due(now + self.pause.max(rest(REST_FACTOR))),
            Outlook::Wait => Phase::Due(self.rest_until.max(now + period)),
            Outlook::GoOn => Phase::Due(self.rest_until),
        };
        if self.has_news {
            self.notice(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The walks that start in an hour, if each costs so much and ends so.
    fn walks(cost_ms: u64, outlook: Outlook, is_busy: bool) -> u64 {
        let (mut timer, mut walks) = (Timer::OFF, 0);
        timer.notice(Tick::at_ms(0));
        for now_ms in (1000..3_600_000).step_by(TICK_MS as usize) {
            let now = Tick::at_ms(now_ms);
            if is_busy {
                timer.notice(now);
            }
            if timer.try_start(now) {
                timer.charge(cost_ms, now_ms);
                timer.end_walk(outlook, Ticks(1), now);
                walks += 1;
            }
        }
        walks
    }

    #[test]
    fn walks_that_change_nothing_take_a_bounded_share_of_the_time() {
        assert_eq!(walks(1, Outlook::Done, false), 1);
        assert!((890..910).contains(&walks(0, Outlook::Watch, false)));
        assert!(walks(500, Outlook::Watch, false) * 500 <= 3_600_000 / REST_FACTOR + 500);
        assert!(walks(500, Outlook::Done, true) * 500 <= 3_600_000 / (REST_FACTOR / 10) + 500);
    }

    #[test]
    fn a_programs_own_calls_work_for_no_more_than_their_share() {
        let (mut timer, mut worked_ms, mut now_ms) = (Timer::OFF, 0, 1000);
        timer.notice(Tick::at_ms(now_ms));
        assert!(timer.try_start(Tick::at_ms(now_ms)));
        while now_ms < 61_000 {
            now_ms = now_ms.max(timer.next_call_ms(now_ms)) + 5;
            timer.charge(5, now_ms);
            worked_ms += 5;
        }
        assert!((10_000..10_100).contains(&worked_ms), "{worked_ms}");
    }
}
