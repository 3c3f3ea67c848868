//! Counts the bytes that a thread allocates, down to its next sample for a profile.
//!
//! Points lie at random gaps in the thread's stream of bytes, and an object that has one is a sample. To
//! start afresh is no bias, as long as it does not depend on where the next point lies.

use core::cell::Cell;

/// Each function is handed the mean gap, and gives a random number of bytes.
pub(crate) struct Gaps {
    /// From any place in the stream to the next point.
    pub first: fn(usize) -> usize,
    /// From one point to the next: at least one byte, and less than twice the mean.
    pub next: fn(usize) -> usize,
}

/// The fields are plain cells, so that counting is one instruction.
pub(crate) struct Countdown {
    /// It is negative only between a pop that has used it up and that call's slow path.
    left: Cell<isize>,
    /// The mean that `left` was drawn for, or zero if it must be drawn again.
    interval: Cell<usize>,
    is_paused: Cell<bool>,
}

impl Countdown {
    pub(super) const fn new() -> Self {
        Self { left: Cell::new(0), interval: Cell::new(0), is_paused: Cell::new(false) }
    }

    /// Says whether the bytes pass with no sample. If not, the caller must ask `is_due` next.
    #[inline(always)]
    pub(in crate::heap) fn spend(&self, bytes: usize) -> bool {
        self.left.set(self.left.get().wrapping_sub_unsigned(bytes));
        self.left.get() >= 0
    }

    #[inline]
    pub(in crate::heap) fn is_spent(&self) -> bool {
        self.left.get() < 0
    }

    /// Sends the next counted pop to the slow path, if the interval has changed.
    pub(super) fn follow(&self, interval: usize) {
        if self.interval.get() != interval {
            self.interval.set(0);
            self.left.set(0);
        }
    }

    /// Counts an allocation, unless `spend` has just refused it, and says whether it is a sample.
    #[inline]
    pub(in crate::heap) fn is_due(&self, bytes: usize, interval: usize, gaps: &Gaps) -> bool {
        if interval == 0 || self.is_paused.get() {
            self.interval.set(0);
            self.left.set(isize::MAX);
            return false;
        }
        let restart = || self.left.set((gaps.first)(interval) as isize);
        if self.interval.replace(interval) != interval {
            restart();
        }
        let is_due = self.is_spent() || !self.spend(bytes);
        // Such an object is a sample wherever the points lie, so there is no need to follow them through it.
        if bytes / 2 >= interval {
            restart();
        }
        while self.is_spent() {
            self.left.set(self.left.get() + (gaps.next)(interval) as isize);
        }
        is_due
    }

    /// Until the guard is dropped, the thread's allocations are neither counted nor sampled.
    pub fn pause(&self) -> Paused<'_> {
        let left = self.left.replace(isize::MAX);
        let was_paused = self.is_paused.replace(true);
        Paused { countdown: self, left, interval: self.interval.get(), was_paused }
    }
}

pub(crate) struct Paused<'a> {
    countdown: &'a Countdown,
    left: isize,
    interval: usize,
    was_paused: bool,
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.countdown.left.set(self.left);
        self.countdown.interval.set(self.interval);
        self.countdown.is_paused.set(self.was_paused);
    }
}
