//! A forked child can use the heap, whatever the other threads were doing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::support::child::{forked, isolated};
use crate::support::kernel::{has_helper_thread, resident};
use crate::support::{MIB, eventually, objects};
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
