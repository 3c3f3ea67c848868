//! The scavenger's time. A moment and a duration are different types, so that they cannot be mixed up.
#![allow(unsafe_code, reason = "declares the field zeroable")]

use core::ops::Add;
use core::time::Duration;

use super::{U32, Zeroable};

/// The length of a tick in milliseconds, and so the period of the scavenger.
pub(crate) const TICK_MS: u64 = 250;

/// A duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticks(pub u32);

impl Ticks {
    pub const ZERO: Self = Self(0);
    /// So many ticks never pass.
    pub const NEVER: Self = Self(u32::MAX);
    /// The longest duration that is not `NEVER`.
    const DAY: Self = Self::from_ms(86_400_000);

    /// Rounds up.
    pub const fn from_ms(ms: u64) -> Self {
        let ticks = ms.div_ceil(TICK_MS);
        if ticks > 86_400_000 / TICK_MS { Self::NEVER } else { Self(ticks as u32) }
    }

    pub fn from_duration(duration: Duration) -> Self {
        Self::from_ms(duration.as_millis().try_into().unwrap_or(u64::MAX))
    }
}

/// A moment. The count lasts for 34 years from the machine's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u32);

impl Tick {
    /// Every duration but `Ticks::NEVER` has passed since this. A new record holds it.
    pub const LONG_AGO: Self = Self(0);

    /// The tick in which a reading of the monotonic clock lies.
    pub fn at_ms(now_ms: u64) -> Self {
        Self((now_ms / TICK_MS) as u32 + Ticks::DAY.0 + 1)
    }

    pub fn since(self, earlier: Self) -> Ticks {
        Ticks(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Ticks> for Tick {
    type Output = Self;

    fn add(self, duration: Ticks) -> Self {
        Self(self.0.saturating_add(duration.0))
    }
}

/// A `Tick` in a shared record.
#[derive(Default)]
pub(crate) struct TickField(U32);

// SAFETY: its field is.
unsafe impl Zeroable for TickField {}

impl TickField {
    #[inline]
    pub fn get(&self) -> Tick {
        Tick(self.0.get())
    }

    #[inline]
    pub fn set(&self, tick: Tick) {
        self.0.set(tick.0);
    }
}
