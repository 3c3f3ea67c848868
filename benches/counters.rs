//! The time of `counters()` and of `stats()`, on a heap of 4 GiB whose threads have filled their caches.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

/// A helper thread would empty the caches of the waiting threads, which would then cost nothing to read.
#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new().background(false);

/// The median, with `prepare` run before each call.
fn time<R>(calls: usize, mut prepare: impl FnMut(), call: fn() -> R) -> Duration {
    let once = |_| {
        prepare();
        let start = Instant::now();
        black_box(call());
        start.elapsed()
    };
    let mut times: Vec<_> = (0..calls).map(once).collect();
    *times.select_nth_unstable(calls / 2).1
}

fn main() {
    let mut other_work = vec![0u8; 128 << 20];
    println!(
        "| Threads | `counters()` | the same, with the CPU's caches cold | `stats()` | Error of `in_use` | of `resident` |"
    );
    println!("|--:|--:|--:|--:|--:|--:|");
    for threads in [1, 16, 1024] {
        let (filled, measured) = (Barrier::new(threads + 1), Barrier::new(threads + 1));
        let work = || {
            let mut held: Vec<_> =
                (0..(1 << 20) / threads).map(|index| vec![1u8; 8 + index * 328 % 8000]).collect();
            held.truncate(held.len() / 8 * 7);
            filled.wait();
            measured.wait();
            black_box(held);
        };
        std::thread::scope(|scope| {
            (0..threads).for_each(|_| _ = scope.spawn(work));
            filled.wait();
            let warm = time(10_001, || (), megablock::counters);
            let evict =
                || black_box(&mut other_work).iter_mut().for_each(|byte| *byte = byte.wrapping_add(1));
            let (cold, exact) = (time(51, evict, megablock::counters), time(5, || (), megablock::stats));
            let (counters, stats) = (megablock::counters(), megablock::stats());
            let error = |estimate: usize, truth: usize| 100.0 * (estimate as f64 / truth as f64 - 1.0);
            let in_use = error(counters.in_use, stats.total.in_use);
            let resident = error(counters.resident, stats.kernel.expect("/proc is mounted").total());
            println!(
                "| {threads} | {warm:.1?} | {cold:.1?} | {exact:.0?} | {in_use:+.1}% | {resident:+.1}% |"
            );
            measured.wait();
        });
        megablock::trim();
    }
}
