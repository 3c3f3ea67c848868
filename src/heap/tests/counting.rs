//! The counters' estimates against the exact count, and against the simulated kernel.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread::JoinHandle;

use super::*;
use crate::heap::tuning::PROBES;
use crate::sync::observer::{Event, observing};

fn exact(heap: &Heap) -> usize {
    let in_use = |node| Backing::ALL.map(|backing| heap.usage(node, backing).in_use);
    heap.mblocks.nodes().iter().flat_map(in_use).sum()
}

/// Keeps about `kept` bytes, and leaves the thread's bins and its cache of large objects well filled.
fn work(thread: Thread, kept: usize, random: &mut fastrand::Rng) {
    for size in [24, 200, 1000, 3000, 9000, 30_000] {
        take(thread, size, kept / 6 / size);
        free(thread, size, take(thread, size, random.usize(..400_000) / size));
    }
    (0..2 * REQUESTS_TO_KEEP).for_each(|_| free(thread, MBLOCK, take(thread, MBLOCK, 1)));
}

#[test]
fn in_use_is_exact_for_a_few_threads_however_small_the_heap() {
    with_heap(&[0, 1], true, |kernel, heap| {
        let mut random = fastrand::Rng::with_seed(1);
        for index in 0..PROBES {
            kernel.machine().current_node = index as u32 % 2;
            work(Thread::new(heap).unwrap(), 10_000, &mut random);
            assert_eq!(heap.counts(None).in_use, exact(heap));
        }
    });
}

/// The estimate and the exact count, after 300 threads have worked on so many CPUs.
fn count_many_threads(cpus: usize) -> (Counts, usize) {
    let mut result = Default::default();
    with_cpus(cpus, |kernel, heap| {
        let threads = [(); 300].map(|()| Thread::new(heap).unwrap());
        let mut random = fastrand::Rng::with_seed(2);
        for (number, &thread) in threads.iter().enumerate().cycle().take(2 * threads.len()) {
            kernel.machine().current_cpu = number % cpus;
            work(thread, 250_000, &mut random);
        }
        result = (heap.counts(Some(threads[0].cache)), exact(heap));
    });
    result
}

#[test]
fn in_use_is_close_for_many_threads_whose_caches_hold_more_than_they_do() {
    let (counts, exact) = count_many_threads(300);
    assert!(counts.cached > exact && counts.in_use.abs_diff(exact) < exact / 10, "{counts:?} for {exact}");
}

#[test]
fn in_use_is_close_for_many_threads_whose_caches_are_at_their_limit() {
    let (counts, exact) = count_many_threads(4);
    assert!(counts.in_use.abs_diff(exact) < exact / 10, "{counts:?} for {exact}");
}

#[test]
fn the_totals_follow_splits_and_collapses() {
    with_thread(|kernel, heap, thread| {
        let agrees = || {
            let (counts, (all, huge)) = (heap.counts(None), charged(kernel));
            let [resident, on_thp] =
                [counts.resident, counts.on[Backing::Thp as usize]].map(|bytes| bytes / MBLOCK);
            assert!(
                resident.abs_diff(all) <= 2 && on_thp.abs_diff(huge) <= 2,
                "{counts:?} for {all}, {huge}"
            );
            assert_eq!(counts.in_use + counts.cached, counts.resident);
            let machine = kernel.machine();
            assert_eq!(heap.mblocks.splits_and_collapses(), (machine.splits, machine.collapses));
        };
        let objects = filled(thread, 512, 256 << 10);
        agrees();
        thin_out(kernel, thread, 512, objects, sparse_stride(kernel));
        wait(kernel, heap, 4000);
        agrees();
        assert!(heap.counts(None).returned > 100 * MBLOCK && heap.scavenger.peak(0) >= 128 * MBLOCK);
        filled(thread, 512, 256 << 10);
        wait(kernel, heap, 8000);
        agrees();
    });
}

/// Runs `count` on a real thread, and returns once that has ended or waits for a lock.
fn start_counting(count: impl FnOnce() -> usize + Send + 'static) -> JoinHandle<usize> {
    let (sender, receiver) = mpsc::channel();
    let tell_of_sleep = move |event| {
        if matches!(event, Event::Sleeps { .. }) {
            _ = sender.send(());
        }
    };
    let counter = std::thread::spawn(move || observing(tell_of_sleep, count));
    // The thread's end drops the sender.
    _ = receiver.recv();
    counter
}

#[test]
fn memory_that_is_on_its_way_to_the_kernel_never_counts_as_in_use() {
    fn hugepages_in_use(heap: &Heap) -> usize {
        let mut occupancy = Box::<Occupancy>::default();
        heap.measure(&mut occupancy);
        occupancy.hugepages.iter().flatten().flat_map(|by_fullness| &by_fullness[1..]).sum()
    }
    with_thread(|_, heap, thread| {
        // After the first round the heap keeps what is freed.
        for _ in 0..3 {
            free(thread, 512, filled(thread, 512, 64 << 10));
        }
        thread.exit();
        let counters = Rc::new(RefCell::new(Vec::new()));
        let started = Rc::clone(&counters);
        let count_meanwhile = move |event| {
            if event == Event::SystemCall {
                let both = [exact, hugepages_in_use].map(|count| start_counting(move || count(heap)));
                started.borrow_mut().extend(both);
            }
        };
        let returned = heap.counts(None).returned;
        observing(count_meanwhile, || heap.scavenger.trim());
        assert!(heap.counts(None).returned >= returned + 16 * MBLOCK);
        let counts: Vec<_> = counters.take().into_iter().map(|counter| counter.join().unwrap()).collect();
        assert!(!counts.is_empty() && counts.iter().all(|&count| count == 0), "{counts:?}");
    });
}
