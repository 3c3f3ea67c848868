//! The release delay that the program has chosen in place of the adaptive one. This is policy alone.

use core::time::Duration;

use crate::meta::U32;
use crate::tuning::{MAX_DELAY_TICKS, MAX_IDLE_TICKS, TICK_MS};

/// So many ticks never pass.
pub(super) const NEVER: u32 = u32::MAX - 1;

/// One more than the chosen number of ticks, or zero.
#[derive(Default)]
pub(super) struct Delay(U32);

/// The free lists remember their demand for a fixed number of periods, so a long delay has long periods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct History {
    /// How many periods have just ended, and how many make up the delay.
    pub ended: usize,
    pub window: usize,
}

impl Delay {
    pub fn choose(&self, delay: Option<Duration>) {
        let ticks = |delay: Duration| {
            let ticks = u32::try_from(delay.as_millis().div_ceil(TICK_MS.into())).ok();
            ticks.filter(|&ticks| ticks <= MAX_DELAY_TICKS).unwrap_or(NEVER)
        };
        self.0.set(delay.map_or(0, |delay| ticks(delay) + 1));
    }

    /// The chosen delay, or else the adaptive one.
    pub fn ticks(&self, adaptive: usize) -> u32 {
        self.0.get().checked_sub(1).unwrap_or(adaptive as u32)
    }

    /// For the step from the tick `before` to `now`. It is `None` if nothing goes back for its age.
    pub fn history(&self, adaptive: usize, before: u32, now: u32) -> Option<History> {
        let ticks = Some(self.ticks(adaptive)).filter(|&ticks| ticks != NEVER)?;
        let period = ticks.div_ceil(MAX_IDLE_TICKS as u32).max(1);
        let ended = (before % period + now.wrapping_sub(before)) / period;
        Some(History { ended: ended as usize, window: ticks.div_ceil(period) as usize })
    }
}
