//! A forked child can use the heap, whatever the other threads were doing.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use megablock::counters;

use crate::support::child::{Sleeper, forked, isolated};
use crate::support::kernel::{
    has_helper_thread, is_helper_parked, on_thp, resident, thp_excess, thp_is_enabled, unshared,
};
use crate::support::{KIB, MIB, call_the_heap, eventually, objects, survivors};
use crate::threads::trade_objects;

fn slots() -> Vec<Mutex<Vec<u8>>> {
    (0..2000).map(|_| Mutex::default()).collect()
}

#[test]
fn hundreds_of_forks_under_load() {
    isolated().run(|| {
        let (shared, done) = (slots(), AtomicBool::new(false));
        let until_done = |work: &dyn Fn(u64)| (0..).take_while(|_| !done.load(Relaxed)).for_each(work);
        thread::scope(|scope| {
            scope.spawn(|| until_done(&|seed| trade_objects(&shared, seed, 1000)));
            scope.spawn(|| {
                until_done(&|seed| thread::spawn(move || trade_objects(&slots(), seed, 100)).join().unwrap())
            });
            scope.spawn(|| {
                until_done(&|_| _ = (objects(5 * MIB, 10 * MIB), megablock::trim_splitting_hugepages()))
            });
            let child = |seed| {
                trade_objects(&slots(), seed, 300);
                megablock::trim();
                assert!(megablock::stats().total.in_use > 0);
            };
            let failure = (0..300).map(|seed| forked(|| child(seed))).find(|status| !status.success());
            done.store(true, Relaxed);
            assert_eq!(failure, None);
        });
    });
}

#[test]
fn a_child_starts_a_helper_of_its_own_where_one_is_always_wanted() {
    isolated().env("MEGABLOCK_BACKGROUND", "1").run(|| {
        let held = objects(1000, 128 * MIB);
        drop(objects(1000, 32 * MIB));
        eventually("the helper runs", has_helper_thread);
        let child = || {
            drop(held);
            eventually("the child's memory is back", || resident() < 24 * MIB);
        };
        assert!(forked(child).success());
    });
}

#[test]
fn the_programs_own_fork_hooks_may_allocate() {
    extern "C" fn hook() {
        drop(objects(100_000, MIB));
    }
    isolated().run(|| {
        // SAFETY: the hook is a safe function. The alarm ends the test if it deadlocks.
        unsafe {
            libc::alarm(60);
            libc::pthread_atfork(Some(hook), Some(hook), Some(hook));
        }
        assert!(forked(|| hook()).success());
    });
}

#[test]
fn a_worker_gives_back_what_it_has_used_before_it_sleeps() {
    isolated().run(|| {
        for size in [200, 20 * KIB, MIB, 64 * MIB] {
            let worker = || {
                drop(objects(size, 64 * MIB));
                assert!(resident() < 16 * MIB + thp_excess(), "{size}: {} MiB", resident() / MIB);
            };
            assert!(forked(worker).success());
        }
    });
}

#[test]
fn a_child_does_not_copy_its_parents_pages_for_the_sake_of_their_holes() {
    isolated().run(|| {
        let (mut held, mut random) = (objects(256, 128 * MIB), fastrand::Rng::with_seed(3));
        held.retain(|_| random.usize(..10) > 0);
        let child = || {
            let before = unshared();
            // In the parent's holes, these would be spread over 30 MiB of pages.
            let _kept = objects(256, 4 * MIB);
            for _ in 0..50 {
                drop(objects(256, 256 * KIB));
            }
            let copied = unshared() - before;
            assert!(copied < 10 * MIB + thp_excess(), "{} MiB", copied / MIB);
        };
        assert!(forked(child).success());
    });
}

/// Whether both the kernel and the counters have nearly all of a heap of 128 MiB on hugepages.
fn is_huge() -> bool {
    !thp_is_enabled() || on_thp().min(counters().thp) + 2 * thp_excess() >= 120 * MIB
}

/// A write to a shared hugepage splits it, and copies one small page.
fn write_to_each_hugepage(held: &mut [Box<[u8]>]) {
    for object in held.iter_mut().step_by(512) {
        black_box(object)[0] = 2;
    }
}

#[test]
fn the_parent_gets_its_hugepages_back_when_the_child_has_gone_and_counts_none_until_then() {
    for background in ["1", "0"] {
        isolated().env("MEGABLOCK_BACKGROUND", background).run(|| {
            let wait_until = |what, condition: &dyn Fn() -> bool| {
                eventually(what, || {
                    call_the_heap();
                    condition()
                });
            };
            let mut held = objects(KIB, 128 * MIB);
            wait_until("the heap is on hugepages", &is_huge);

            let child = Sleeper::after(|| ());
            write_to_each_hugepage(&mut held);
            // Holes go back only after several walks, each of which could have collapsed the heap.
            let _sparse = survivors(32 * KIB, 64 * MIB, 32);
            wait_until("the holes are back", &|| unshared() < 16 * MIB + thp_excess());
            assert!(on_thp() < 16 * MIB + thp_excess(), "{} MiB", on_thp() / MIB);
            assert!(counters().thp <= on_thp() + 4 * MIB, "{:?}", counters());

            drop(child);
            wait_until("the heap is on hugepages again", &is_huge);
        });
    }
}

#[test]
fn a_parent_that_makes_no_call_after_a_fork_gets_its_hugepages_back() {
    isolated().run(|| {
        let mut held = objects(KIB, 128 * MIB);
        eventually("the helper has parked", is_helper_parked);
        let child = Sleeper::after(|| ());
        write_to_each_hugepage(&mut held);
        drop(child);
        // Unlike the kernel's figure, the counters are read with no allocation.
        eventually("it has them", || !thp_is_enabled() || counters().thp + 2 * thp_excess() >= 120 * MIB);
        assert!(is_huge(), "{} MiB", on_thp() / MIB);
    });
}
