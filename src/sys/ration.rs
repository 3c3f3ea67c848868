//! Keeps a measurement that may be slow from taking over the program's time.
//!
//! Reading `pagemap` may take a thread. A debugger or a tracer makes each new thread a hundred times as costly.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Measurements take at most this fraction of the time, in the long run.
const SHARE_DIVISOR: u64 = 4;
/// They may run ahead of that share by this many microseconds, which is enough for any one scan of the helper's.
const BURST_US: u64 = 500_000;
/// A measurement that takes more microseconds than this was probably preempted, so the rest is not charged.
const MOST_CHARGED_US: u64 = 5000;

#[derive(Default)]
pub(super) struct Ration {
    /// The time by which the measurements so far will have kept to their share. Threads that race may lose a charge.
    paid_at_us: AtomicU64,
}

impl Ration {
    /// Runs `measure`, unless earlier ones have used the share up.
    pub fn spend<R>(&self, now_us: impl Fn() -> u64, measure: impl FnOnce() -> Option<R>) -> Option<R> {
        let (started_us, paid_at_us) = (now_us(), self.paid_at_us.load(Relaxed));
        if paid_at_us > started_us + BURST_US {
            return None;
        }
        let result = measure();
        let cost_us = now_us().saturating_sub(started_us).min(MOST_CHARGED_US);
        self.paid_at_us.store(paid_at_us.max(started_us) + SHARE_DIVISOR * cost_us, Relaxed);
        result
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use core::cell::Cell;

    use super::*;

    /// Of 10 s in which a program asks after every 100 µs of work, the microseconds that go to measuring, and the refusals.
    fn run(cost_us: u64) -> (u64, u64) {
        let (ration, clock, mut spent_us, mut refusals) = (Ration::default(), Cell::new(0), 0, 0);
        while clock.get() < 10_000_000 {
            match ration.spend(|| clock.get(), || Some(clock.replace(clock.get() + cost_us))) {
                Some(_) => spent_us += cost_us,
                None => refusals += 1,
            }
            clock.set(clock.get() + 100);
        }
        (spent_us, refusals)
    }

    #[test]
    fn slow_measurements_get_a_quarter_of_the_time_and_quick_ones_are_never_refused() {
        assert!((2_500_000..2_700_000).contains(&run(2000).0));
        assert_eq!(run(30).1, 0);
    }
}
