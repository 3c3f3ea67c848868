//! What the heap keeps of free memory, what it offers to the kernel, and what a fork changes.

use super::*;
use crate::heap::tuning::{CACHE_PER_CPU, SPARSE_PERCENT, UNOFFERED};
use crate::sys::Extent;

const KIB: usize = 1024;

/// Fills and frees so many MiB in buffers.
fn round(thread: Thread, mib: usize) {
    free(thread, 2 * MBLOCK, filled(thread, 2 * MBLOCK, mib / 2));
}

#[test]
fn memory_goes_back_at_once_until_the_program_comes_back_for_it() {
    with_thread(|kernel, heap, thread| {
        round(thread, 100);
        assert!(charged(kernel).0 <= 8, "{:?}", charged(kernel));
        let later = [(); 5].map(|()| {
            let before = heap.counts(None).returned;
            round(thread, 100);
            ((heap.counts(None).returned - before) / MBLOCK, charged(kernel).0)
        });
        assert!(later.iter().all(|&(returned, kept)| returned == 0 && kept >= 100), "{later:?}");
    });
}

#[test]
fn what_is_kept_beyond_the_floor_is_offered_and_later_released() {
    for is_short_of_memory in [false, true] {
        with_thread(|kernel, heap, thread| {
            (0..3).for_each(|_| round(thread, 100));
            assert!(charged(kernel).0 >= 100 && kernel.machine().offer_calls > 0, "{:?}", charged(kernel));
            if is_short_of_memory {
                kernel.machine().take_all_offers();
                // The thread's cache has one buffer.
                assert!(charged(kernel).0 <= UNOFFERED / MBLOCK + 2, "{:?}", charged(kernel));
            }
            assert!(!wait(kernel, heap, 12_000), "the helper never stops");
            assert!(charged(kernel).0 <= 4 && footprint(heap) <= 4, "{:?}", charged(kernel));
        });
    }
}

#[test]
fn a_temporary_below_the_floor_costs_no_system_call() {
    with_thread(|kernel, _, thread| {
        let calls = || {
            let machine = kernel.machine();
            (machine.offer_calls, machine.discards)
        };
        (0..5).for_each(|_| round(thread, 6));
        let before = calls();
        (0..20).for_each(|_| round(thread, 6));
        assert_eq!(calls(), before);
    });
}

#[test]
fn growing_past_free_runs_that_are_too_short_releases_them() {
    Simulated::run(&[0], |kernel| {
        let policy = Policy { wake_helper: || true, ..Policy::DEFAULT };
        let heap = lasting(Heap::new(MBlockLayer::new(kernel).unwrap(), Backing::Huge2M, policy).unwrap());
        heap.scavenger.set_delay(Some(core::time::Duration::MAX));
        let thread = Thread::new(heap).unwrap();
        free(thread, 4 * MBLOCK, take(thread, 4 * MBLOCK, 100).into_iter().step_by(2));
        assert!(heap.mblocks.mapped() >= 400 * MBLOCK);
        take(thread, 200 * MBLOCK, 1);
        assert!(heap.mblocks.mapped() <= 510 * MBLOCK, "{} MiB", heap.mblocks.mapped() / MBLOCK);
    });
}

#[test]
fn the_large_caches_of_many_threads_have_a_bound_on_their_sum() {
    for is_dense in [true, false] {
        with_thread(|kernel, heap, _| {
            for cpu in 0..200 {
                kernel.machine().current_cpu = cpu;
                let thread = Thread::new(heap).unwrap();
                for size in [100 * KIB, 400 * KIB, 900 * KIB] {
                    for _ in 0..=REQUESTS_TO_KEEP {
                        let buffers = take(thread, size, 2);
                        buffers.iter().for_each(|&buffer| touch(buffer, if is_dense { size } else { 1 }));
                        free(thread, size, buffers);
                    }
                }
            }
            let in_bins = heap.caches.iter().flat_map(|cache| cache.large.kept()).map(|one| one.bytes());
            let on_stacks = heap.arenas.iter().filter_map(|arena| arena.large_stacks.get());
            let sums: [usize; 2] = [in_bins.sum(), on_stacks.map(|stacks| stacks.bytes.get()).sum()];
            let limit = kernel.machine().cpus * CACHE_PER_CPU;
            let bound = if is_dense { limit } else { limit * 100 / SPARSE_PERCENT };
            assert!(sums[0] > bound / 2 && sums.iter().all(|&sum| sum <= bound), "{sums:?} for {bound}");
            assert!(charged(kernel).0 <= limit / MBLOCK + 16, "{:?}", charged(kernel));
            assert!(!wait(kernel, heap, 12_000) && footprint(heap) < 8, "{} MiB", footprint(heap));
        });
    }
}

#[test]
fn a_forked_heap_is_collapsed_only_once_nothing_shares_it() {
    for is_child in [false, true] {
        with_thread(|kernel, heap, thread| {
            let objects = filled(thread, 4 * KIB, 16 * KIB);
            ticks_until_idle(kernel, heap);
            let (before, collapses) = (charged(kernel), kernel.machine().collapses);
            assert!(before.1 >= 62, "{before:?}");
            fork(kernel, heap);
            if is_child {
                heap.after_fork(false);
            }
            for object in objects {
                kernel.machine().copy_on_write(Extent::new(object, 1));
            }
            assert!(wait(kernel, heap, 30_000), "nobody would see the other process end");
            assert_eq!(kernel.machine().collapses, collapses);
            assert!(charged(kernel).1 <= 2, "{:?}", charged(kernel));
            kernel.machine().end_children();
            assert!(!wait(kernel, heap, 8000), "the helper never stops");
            assert_eq!(charged(kernel), before);
        });
    }
}
