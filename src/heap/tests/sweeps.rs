//! What the scavenger does to the caches of busy and of sleeping threads.

use std::cell::Cell;
use std::rc::Rc;

use super::*;
use crate::sync::observer::{Event, observing};

fn locks_taken(run: impl FnOnce()) -> usize {
    let counted = Rc::new(Cell::new(0));
    let count = Rc::clone(&counted);
    observing(move |event| count.set(count.get() + usize::from(matches!(event, Event::Locked { .. }))), run);
    counted.get()
}

/// Frees an object and takes another, which needs no slow path.
fn spin(thread: Thread, times: usize) {
    (0..times).for_each(|_| free(thread, 256, [thread.alloc(bytes(256)) as usize]));
}

#[test]
fn slack_that_compaction_cannot_shrink_soon_costs_busy_threads_nothing() {
    with_thread(|kernel, heap, thread| {
        let objects = filled(thread, 256, 128 << 10);
        thin_out(kernel, thread, 256, objects, 2);
        let tick = |_| {
            wait(kernel, heap, TICK_MS);
            locks_taken(|| spin(thread, 30_000))
        };
        let locks: Vec<_> = (0..40).map(tick).collect();
        assert!(locks[0] > 100 && locks[20..].iter().all(|&count| count == 0), "{locks:?}");
        assert!(!wait(kernel, heap, TICK_MS), "the helper never stops");
        assert_eq!(kernel.machine().fences, 0, "a busy thread's bins were closed");
    });
}

#[test]
fn a_busy_cache_lets_go_of_sparse_hugepages() {
    with_thread(|kernel, heap, thread| {
        let mut objects = filled(thread, 256, 256 << 10);
        fastrand::Rng::with_seed(1).shuffle(&mut objects);
        free(thread, 256, objects);
        for _ in 0..2 * IDLE_TICKS {
            spin(thread, 10);
            wait(kernel, heap, TICK_MS);
        }
        assert!(footprint(heap) < 8, "{} MiB", footprint(heap));
        assert_eq!(kernel.machine().fences, 0);
    });
}

#[test]
fn a_tick_costs_the_same_with_thousands_of_sleeping_threads() {
    let locks = [10, 3000].map(|sleepers| {
        let mut locks = 0;
        with_thread(|kernel, heap, thread| {
            (0..sleepers).for_each(|_| spin(Thread::new(heap).unwrap(), 1));
            for _ in 0..2 {
                free(thread, MBLOCK, filled(thread, MBLOCK, 16));
                locks = locks_taken(|| (0..4).for_each(|_| _ = heap.scavenger.helper_tick()));
                wait(kernel, heap, 12_000);
            }
        });
        locks
    });
    assert!(locks[1] < 2 * locks[0], "{locks:?}");
}
