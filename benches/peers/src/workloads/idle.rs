//! What a heap costs while the program does nothing.

use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use super::object;

const THREADS: usize = 4000;
const WATCHED: Duration = Duration::from_secs(10);

fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is live.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Thousands of threads fall asleep, each with a nearly empty buffer that it could fill at any time.
/// Returns the microseconds of CPU time in a second, from five seconds later.
pub fn sleepers() -> u64 {
    let ready = Arc::new(Barrier::new(THREADS + 1));
    for ready in vec![Arc::clone(&ready); THREADS] {
        let sleep = move || {
            drop(black_box((3..14).map(|shift| object(1 << shift)).collect::<Vec<_>>()));
            let _buffer = black_box(object(128 << 10));
            ready.wait();
            thread::sleep(Duration::MAX);
        };
        thread::Builder::new().stack_size(64 << 10).spawn(sleep).unwrap();
    }
    ready.wait();
    thread::sleep(WATCHED / 2);
    let before = cpu_time();
    thread::sleep(WATCHED);
    (cpu_time() - before).as_micros() as u64 / WATCHED.as_secs()
}
