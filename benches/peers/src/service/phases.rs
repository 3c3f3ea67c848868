//! The phases of a run, as times from its start. They are fixed, so that the curves line up.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

/// The clients fill the cache, and then get and set at full speed.
pub const LOAD: Range<Duration> = Duration::ZERO..Duration::from_secs(12);
/// Most values are evicted at its start, and the clients go on at full speed.
pub const EVICTION: Range<Duration> = LOAD.end..Duration::from_secs(16);
/// The clients send a trickle.
pub const QUIET: Range<Duration> = EVICTION.end..Duration::from_secs(36);

pub const FILL_BYTES: usize = 1 << 30;
pub const EVICTED_PERCENT: u8 = 80;

pub fn wait_until(start: Instant, time: Duration) {
    thread::sleep(time.saturating_sub(start.elapsed()));
}
