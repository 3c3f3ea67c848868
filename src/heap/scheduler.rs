//! How the other parts call for the scavenger, without depending on it.
//!
//! A slow path *notices* that there may be something to release, or asks for a *check* of what the
//! heap keeps. Once it holds no lock it polls the scavenger, which acts on these requests.

use crate::meta::written;
use crate::sync::{AtomicU32, Ordering::Relaxed};

const NOTICED: u32 = 1;
const HELPER_TICKS: u32 = 2;
const CALLERS_TICK: u32 = 4;
const TICKERS: u32 = HELPER_TICKS | CALLERS_TICK;
const CHECK: u32 = 8;
const GREW: u32 = 16;
const NEEDS_METADATA: u32 = 32;

/// Who runs the scavenger's ticks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ticker {
    Helper = HELPER_TICKS as isize,
    /// The program's own threads, when they poll.
    Callers = CALLERS_TICK as isize,
}

/// Why the footprint should be checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Check {
    Changed = CHECK as isize,
    Grew = (CHECK | GREW) as isize,
}

impl Check {
    fn from_bits(bits: u32) -> Option<Self> {
        match bits {
            0 => None,
            CHECK => Some(Self::Changed),
            _ => Some(Self::Grew),
        }
    }
}

/// Every slow path reads this, and few write it.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Scheduler(AtomicU32);

impl Scheduler {
    #[inline]
    fn raise(&self, bits: u32) {
        if self.0.load(Relaxed) & bits != bits {
            written(&self.0).fetch_or(bits, Relaxed);
        }
    }

    /// Clears some bits, and returns those of them that were set.
    fn take(&self, bits: u32) -> u32 {
        if self.0.load(Relaxed) & bits == 0 { 0 } else { written(&self.0).fetch_and(!bits, Relaxed) & bits }
    }

    #[inline]
    pub fn notice_if(&self, is_worth_it: bool) {
        if is_worth_it {
            self.raise(NOTICED);
        }
    }

    #[inline]
    pub fn ask_for(&self, check: Check) {
        self.raise(check as u32);
    }

    /// For a caller that holds a lock, and so cannot map more room for records itself.
    pub fn ask_for_metadata(&self) {
        self.raise(NEEDS_METADATA);
    }

    pub fn take_metadata_request(&self) -> bool {
        self.take(NEEDS_METADATA) != 0
    }

    /// Whether a poll has anything to do.
    #[inline]
    pub fn wants_poll(&self) -> bool {
        let state = self.0.load(Relaxed);
        state != 0 && state & (HELPER_TICKS | CHECK | NEEDS_METADATA) != HELPER_TICKS
    }

    pub fn take_notice(&self) -> bool {
        self.take(NOTICED) != 0
    }

    pub fn take_check(&self) -> Option<Check> {
        Check::from_bits(self.take(Check::Grew as u32))
    }

    /// Like `take_check`, but leaves the request to the thread that made it.
    pub fn pending_check(&self) -> Option<Check> {
        Check::from_bits(self.0.load(Relaxed) & Check::Grew as u32)
    }

    /// Hands the ticks to a helper that the caller must start, if there is a notice and no ticker.
    pub fn try_start(&self) -> bool {
        let start = |state| (state & (NOTICED | TICKERS) == NOTICED).then_some(state | HELPER_TICKS);
        self.0.fetch_update(Relaxed, Relaxed, start).is_ok()
    }

    /// Like `try_start`, for another try at a helper while the callers have the ticks.
    pub fn try_relieve_callers(&self) -> bool {
        let relieve = |state| (state & CALLERS_TICK != 0).then_some(state ^ TICKERS);
        self.0.fetch_update(Relaxed, Relaxed, relieve).is_ok()
    }

    /// Follows `try_start` when no helper could be started.
    pub fn leave_to_callers(&self) {
        // A helper that serves many heaps may have taken the ticks and ended them meanwhile.
        let _ = self.0.fetch_update(Relaxed, Relaxed, |state| Some(state & !TICKERS | CALLERS_TICK));
    }

    pub fn is_left_to_helper(&self) -> bool {
        self.0.load(Relaxed) & HELPER_TICKS != 0
    }

    pub fn is_left_to_callers(&self) -> bool {
        self.0.load(Relaxed) & CALLERS_TICK != 0
    }

    /// Ends the turn of `ticker`, unless something was noticed since the last tick began.
    pub fn try_stop(&self, ticker: Ticker) -> bool {
        let stop = |state| (state & NOTICED == 0).then_some(state & !(ticker as u32));
        self.0.fetch_update(Relaxed, Relaxed, stop).is_ok()
    }

    /// Ends the turn of `ticker` whatever was noticed. The next poll starts another.
    pub fn stop(&self, ticker: Ticker) {
        self.take(ticker as u32);
    }

    pub fn has_work(&self) -> bool {
        self.0.load(Relaxed) & (NOTICED | TICKERS) != 0
    }

    /// For a forked child, which has no ticker. Says whether the parent had work left.
    pub fn restart(&self) -> bool {
        let had_work = self.take(NOTICED | TICKERS) != 0;
        self.notice_if(had_work);
        had_work
    }
}
