//! Many threads, and threads that come and go.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use crate::support::child::isolated;
use crate::support::kernel::{has_helper_thread, mappings, resident, status};
use crate::support::limits::{run_on_cpu, set_policy};
use crate::support::{KIB, MIB, eventually, objects, survivors};

/// Replaces and resizes objects that all threads share. Each is filled with one byte, and checked.
pub fn trade_objects(slots: &[Mutex<Vec<u8>>], seed: u64, rounds: usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..rounds {
        let limit = match random.u32(..1000) {
            0 => 3 * MIB,
            1..10 => 100 * KIB,
            10..100 => 4 * KIB,
            _ => 200,
        };
        let (len, fill) = (random.usize(1..limit), random.u8(..4) * 85);
        let burst: Vec<_> = (0..random.usize(..4)).map(|_| vec![fill; len]).collect();
        let mut old =
            std::mem::replace(&mut *slots[random.usize(..slots.len())].lock().unwrap(), vec![fill; len]);
        let old_fill = old.first().copied().unwrap_or(1);
        old.resize(random.usize(1..limit), old_fill);
        old.shrink_to_fit();
        assert!(old.iter().all(|&byte| byte == old_fill) && burst.iter().flatten().all(|&byte| byte == fill));
    }
}

#[test]
fn contents_survive_trading_while_caches_are_swept() {
    isolated().run(|| {
        let (slots, done) =
            ((0..20_000).map(|_| Mutex::default()).collect::<Vec<_>>(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                for round in (0..).take_while(|_| !done.load(Relaxed)) {
                    megablock::trim();
                    if round % 500 == 0 {
                        megablock::trim_splitting_hugepages();
                        assert!(megablock::stats().total.in_use > 0);
                    }
                }
            });
            let slots = &slots;
            let traders: Vec<_> =
                (0..8).map(|seed| scope.spawn(move || trade_objects(slots, seed, 100_000))).collect();
            let results: Vec<_> = traders.into_iter().map(|trader| trader.join()).collect();
            done.store(true, Relaxed);
            assert!(results.iter().all(Result::is_ok));
        });
        drop(slots);
        assert!(megablock::stats().total.in_use < MIB);
    });
}

#[test]
fn contents_survive_while_the_helper_splits_and_collapses_and_a_thread_is_starved() {
    isolated().run(|| {
        let (slots, done) =
            ((0..20_000).map(|_| Mutex::default()).collect::<Vec<_>>(), AtomicBool::new(false));
        let until_done = |work: &dyn Fn(u64)| (0..).take_while(|_| !done.load(Relaxed)).for_each(work);
        let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(2);
        thread::scope(|scope| {
            scope.spawn(|| until_done(&|seed| trade_objects(&slots, seed, 1000)));
            scope.spawn(|| {
                until_done(&|seed| {
                    thread::scope(|inner| _ = inner.spawn(|| trade_objects(&slots, !seed, 300)))
                })
            });
            scope.spawn(|| {
                set_policy(libc::SCHED_IDLE, 0);
                let own: Vec<_> = (0..500).map(|_| Mutex::default()).collect();
                until_done(&|seed| trade_objects(&own, seed, 100));
            });
            // Each buffer holds its own capacity.
            scope.spawn(|| {
                let sender = sender;
                let buffer = |len: usize| {
                    let mut buffer = Vec::with_capacity(len);
                    buffer.extend(len.to_ne_bytes());
                    buffer
                };
                until_done(&|round| {
                    sender
                        .send(
                            (0..64)
                                .map(|step| {
                                    buffer(33 * KIB + (round as usize * 64 + step) * 7919 % (900 * KIB))
                                })
                                .collect(),
                        )
                        .unwrap()
                });
            });
            scope.spawn(|| {
                receiver
                    .into_iter()
                    .flatten()
                    .for_each(|buffer| assert_eq!(buffer, buffer.capacity().to_ne_bytes()))
            });
            let phases = scope.spawn(|| {
                let returned = || megablock::stats().total.returned;
                // Memory may start to go back while the objects are still being freed.
                let before = returned();
                let held = survivors(KIB, 192 * MIB, 64);
                eventually("the helper has split hugepages", || {
                    has_helper_thread() && returned() > before + 64 * MIB
                });
                let again = objects(KIB, 128 * MIB);
                thread::sleep(Duration::from_secs(1));
                assert!(held.iter().chain(&again).flatten().all(|&byte| byte == 1));
            });
            let outcome = phases.join();
            done.store(true, Relaxed);
            outcome.unwrap();
        });
        drop(slots);
        let stats = megablock::stats();
        assert!(stats.total.in_use < MIB, "{stats}");
    });
}

#[test]
fn idle_threads_cost_little() {
    isolated().run(|| {
        let barrier = Barrier::new(257);
        thread::scope(|scope| {
            for _ in 0..256 {
                scope.spawn(|| {
                    let _held: Vec<_> =
                        (1..=20).map(|step| objects(step * step * 8, step * step * 8)).collect();
                    barrier.wait();
                    barrier.wait();
                });
            }
            barrier.wait();
            let heap = megablock::stats().kernel.unwrap().total();
            barrier.wait();
            assert!(heap < 24 * MIB, "{} MiB", heap / MIB);
        });
    });
}

#[test]
fn threads_that_each_use_a_large_buffer_in_turn_do_not_each_keep_one() {
    const THREADS: usize = 500;
    // SAFETY: the call has no preconditions.
    let on_one_cpu = || run_on_cpu(unsafe { libc::sched_getcpu() } as usize);
    // The bound on all caches grows with the number of CPUs.
    isolated().before_start(on_one_cpu).run(|| {
        let (turn, all_done) = (Mutex::new(()), Barrier::new(THREADS));
        let work = || {
            let my_turn = turn.lock().unwrap();
            for _ in 0..3 {
                drop(objects(4 * MIB, 4 * MIB));
            }
            drop(my_turn);
            all_done.wait();
        };
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(work);
            }
        });
        // Each thread also has a few pages of stack and of records.
        let most = 48 * MIB + THREADS * 8 * mappings()[0].page_size;
        assert!(status("VmHWM:") < most, "{} MiB", status("VmHWM:") / MIB);
    });
}

#[test]
fn thirty_thousand_threads_that_allocate_in_their_destructors_leave_memory_flat() {
    static KEY: AtomicU32 = AtomicU32::new(0);
    static DESTRUCTORS: AtomicUsize = AtomicUsize::new(0);
    fn work() {
        drop([24, 600, 40 * KIB].map(|size| objects(size, 2 * size)));
        DESTRUCTORS.fetch_add(1, Relaxed);
    }
    struct Local(#[expect(dead_code, reason = "only dropped")] Vec<Box<[u8]>>);
    impl Drop for Local {
        fn drop(&mut self) {
            work();
        }
    }
    thread_local!(static LOCAL: RefCell<Option<Local>> = const { RefCell::new(None) });
    fn set_key(rounds: u8) {
        // SAFETY: the key exists, and its destructor takes the box back.
        unsafe { libc::pthread_setspecific(KEY.load(Relaxed), Box::into_raw(Box::new(rounds)).cast()) };
    }
    /// Sets the key again, so that it also runs after the allocator's own destructor.
    extern "C" fn drop_key(value: *mut c_void) {
        work();
        // SAFETY: `set_key` made the box.
        if let rounds @ 2.. = *unsafe { Box::from_raw(value.cast::<u8>()) } {
            set_key(rounds - 1);
        }
    }
    // A small heap moves to hugepages in one step of several MiB, whenever enough threads happen to overlap.
    isolated().env("MEGABLOCK_PAGES", "small").run(|| {
        // SAFETY: the output is live.
        assert_eq!(unsafe { libc::pthread_key_create(KEY.as_ptr(), Some(drop_key)) }, 0);
        let body = || {
            LOCAL.set(Some(Local(objects(100, 4 * KIB))));
            set_key(3);
        };
        let run = |rounds| {
            (0..rounds).for_each(|_| {
                [(); 10].map(|()| thread::spawn(body)).into_iter().for_each(|thread| thread.join().unwrap())
            })
        };
        run(200);
        let (before, in_use) = (resident(), megablock::stats().total.in_use);
        run(2800);
        assert_eq!(DESTRUCTORS.load(Relaxed), 30_000 * 4);
        assert!(resident() < before + 4 * MIB, "from {before} to {}", resident());
        assert!(megablock::stats().total.in_use < in_use + 16 * KIB);
    });
}
