//! Remembers why a pool could not grow, so that `get` can fail for that reason without trying again.
//!
//! An attempt maps and faults in a region, and so costs as much as thousands of gets.

use std::time::{Duration, Instant};

use super::error::Error;
use super::memory::Conditions;

/// After this many failures in a row, attempts are a pause apart. A passing fault delays nothing.
const FAILURES_BEFORE_PAUSE: u32 = 3;
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct GrowthFailure {
    pub text: String,
    /// `None` if the error cannot be copied, so that only another attempt can give it again.
    error: Option<Error>,
    in_a_row: u32,
    at: Instant,
    conditions: Conditions,
}

impl GrowthFailure {
    pub fn new(error: &Error, earlier: Option<&Self>, at: Instant, conditions: Conditions) -> Self {
        let in_a_row = earlier.map_or(0, |earlier| earlier.in_a_row).saturating_add(1);
        Self { text: error.to_string(), error: error.exact_copy(), in_a_row, at, conditions }
    }

    /// The error again, if it is too soon for another attempt.
    pub fn repeat(&self, now: Instant, conditions: Conditions) -> Option<Error> {
        let stands =
            self.in_a_row >= FAILURES_BEFORE_PAUSE && now < self.at + PAUSE && conditions == self.conditions;
        self.error.as_ref().filter(|_| stands)?.exact_copy()
    }
}
