//! How much of a free list recent demand has left untouched.

use crate::tuning::MAX_IDLE_TICKS;

/// The lowest level of the list in each of the last ticks, newest first.
pub(super) struct Demand {
    past: [usize; MAX_IDLE_TICKS],
    current: usize,
}

impl Demand {
    pub const NEW: Self = Self { past: [0; MAX_IDLE_TICKS], current: 0 };

    /// Notes that the list has fallen to `level`.
    pub fn observe(&mut self, level: usize) {
        self.current = self.current.min(level);
    }

    /// Ends a period of `ticks` ticks, and returns how much was spare during all of the last `window`.
    pub fn advance(&mut self, ticks: usize, window: usize, level: usize) -> usize {
        self.observe(level);
        for _ in 0..ticks.min(MAX_IDLE_TICKS) {
            self.past.rotate_right(1);
            self.past[0] = self.current;
        }
        self.current = level;
        self.past.into_iter().take(window).min().unwrap_or(level)
    }

    /// Notes that `amount` was released, which is no sign of demand.
    pub fn forget(&mut self, amount: usize) {
        for level in self.past.iter_mut().chain([&mut self.current]) {
            *level = level.saturating_sub(amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tuning::IDLE_TICKS;

    #[test]
    fn memory_is_idle_only_after_a_full_window() {
        let mut demand = Demand::NEW;
        let idle: Vec<_> = (0..=IDLE_TICKS).map(|_| demand.advance(1, IDLE_TICKS, 100)).collect();
        assert_eq!(idle[..IDLE_TICKS], [0; IDLE_TICKS]);
        assert_eq!(idle[IDLE_TICKS], 100);
        demand.forget(60);
        assert_eq!(demand.advance(1, IDLE_TICKS, 40), 40);
    }

    #[test]
    fn what_a_program_uses_in_each_round_is_kept() {
        let mut demand = Demand::NEW;
        for tick in 0..5 * IDLE_TICKS {
            if tick % IDLE_TICKS == 0 {
                demand.observe(30);
            }
            assert!(demand.advance(1, IDLE_TICKS, 100) <= 30);
        }
        assert_eq!(demand.advance(IDLE_TICKS, IDLE_TICKS, 100), 100);
    }
}
