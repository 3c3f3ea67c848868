//! A thread that allocates now and then, as a service's logger or metrics exporter does.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

/// The time between its bursts.
const PERIOD: Duration = Duration::from_millis(50);

/// The thread runs until the process exits, and keeps about 10 KiB live.
pub fn start() {
    thread::spawn(|| {
        let mut random = fastrand::Rng::with_seed(14);
        let mut recent = vec![Vec::new(); 32];
        loop {
            for _ in 0..8 {
                let index = random.usize(..recent.len());
                recent[index] = black_box(vec![1_u8; random.usize(16..600)]);
            }
            thread::sleep(PERIOD);
        }
    });
}
