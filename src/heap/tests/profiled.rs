//! Which allocations are samples, and that each of their frees is seen. The gaps are fixed here.

use super::*;
use crate::testing::samples::{self, HOOKS};

#[test]
fn objects_that_never_leave_their_bin_are_counted_from_the_start_until_the_stop() {
    for size in [100, 10_000, 100_000] {
        with_thread(|_, heap, thread| {
            let churn = || (0..10_100).for_each(|_| free(thread, size, take(thread, size, 1)));
            churn();
            for (interval, expected) in [(100 * size, 100), (0, 0), (1 << 40, 0), (1009 * size, 10)] {
                heap.profiled.set_interval(&HOOKS, interval).unwrap();
                churn();
                assert_eq!((samples::live(), samples::clear()), (0, expected), "{size} every {interval}");
            }
        });
    }
}

#[test]
fn every_thread_sees_the_frees_however_the_profile_node_grows_and_wherever_it_lies() {
    for (nodes, uses_hints) in [(&[0][..], true), (&[0], false), (&[0, 1], true), (&[0, 1], false)] {
        with_heap(nodes, true, |kernel, heap| {
            kernel.machine().uses_hints = uses_hints;
            let [sampler, other] = [(); 2].map(|()| Thread::new(heap).unwrap());
            heap.profiled.set_interval(&HOOKS, 128).unwrap();
            let mut held = Vec::new();
            for _ in 0..100 {
                held.extend(take(sampler, 64, 200));
                take(sampler, MBLOCK, 1);
                let live = samples::live();
                // One of each pair is a sample, and the other makes the thread accept addresses again.
                free(other, 64, held.drain(held.len() - 4..));
                assert_eq!(samples::live(), live - 2);
            }
            free(Thread { is_exiting: true, ..Thread::new(heap).unwrap() }, 64, held);
            assert_eq!(samples::live(), 100);
            heap.audit();
            samples::clear();
        });
    }
}

#[test]
fn a_sample_on_hugetlb_pages_takes_no_page_of_its_own() {
    Simulated::run(&[0], |kernel| {
        let policy = Policy { wake_helper: || true, ..Policy::DEFAULT };
        let heap = new_heap_with(kernel, Backing::Huge1G, policy);
        heap.profiled.set_interval(&HOOKS, 1000).unwrap();
        take(Thread::new(heap).unwrap(), 100, 1001);
        assert_eq!((samples::clear(), kernel.machine().mapped(Backing::Huge1G)), (100, 1 << 30));
    });
}

#[test]
fn a_resize_that_fails_keeps_the_sample() {
    with_thread(|_, heap, thread| {
        heap.profiled.set_interval(&HOOKS, 1).unwrap();
        let object = take(thread, MBLOCK, 1)[0];
        assert_eq!((resize(thread, object, MBLOCK, 9 << 30), samples::live()), (0, 1));
        let object = resize(thread, object, MBLOCK, 40 * MBLOCK);
        assert_eq!(samples::live(), 1);
        free(thread, 40 * MBLOCK, [object]);
        assert_eq!((samples::live(), samples::clear()), (0, 2));
    });
}
