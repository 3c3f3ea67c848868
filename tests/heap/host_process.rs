//! The heap as a guest in someone's process: scheduling, sandboxes and cancellation.

use std::ffi::c_int;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use crate::support::child::{forked, isolated};
use crate::support::kernel::{has_helper_thread, helper_thread, mappings, resident};
use crate::support::limits::{allow_these, run_on_cpu, set_limit, set_policy};
use crate::support::{GIB, KIB, MIB, barely_used, objects, survivors};

fn cpus_of(thread: i32) -> String {
    let status = std::fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().into()
}

#[test]
fn the_helper_is_scheduled_like_the_process_and_not_like_the_thread_that_starts_it() {
    // A forked child has no helper until it builds a heap, beside a thread that the allocator has not seen.
    let child = || {
        crate::support::spawn_quiet_thread();
        // SAFETY: the call takes no pointer.
        let policy_of = |id| unsafe { libc::sched_getscheduler(id) };
        let expected = (policy_of(0), cpus_of(std::process::id() as i32));
        // SAFETY: the call has no preconditions.
        run_on_cpu(unsafe { libc::sched_getcpu() } as usize);
        set_policy(libc::SCHED_BATCH, 0);
        assert!(!has_helper_thread());
        let _heap = megablock::Heap::builder().build().unwrap();
        let helper = helper_thread().unwrap();
        assert_eq!((policy_of(helper), cpus_of(helper)), expected);
    };
    isolated().run(|| assert!(forked(child).success()));
}

/// Tests that wait for the helper's end rely on this.
#[test]
fn a_helper_is_seen_before_it_has_named_itself() {
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let (started, has_started) = std::sync::mpsc::channel();
        thread::spawn(move || {
            // SAFETY: a signal set may be zeroed, and the name is a C string.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&raw mut all);
                libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, std::ptr::null_mut());
                started.send(()).unwrap();
                thread::sleep(std::time::Duration::from_millis(200));
                libc::prctl(libc::PR_SET_NAME, c"megablock".as_ptr());
                libc::pause();
            }
        });
        has_started.recv().unwrap();
        assert!(has_helper_thread());
    });
}

/// The calls in the manual's table for a sandbox.
fn documented_calls() -> Vec<libc::c_long> {
    let line =
        include_str!("../../docs/heap.md").lines().find(|line| line.starts_with("| with `background` 0"));
    let number = |name| match name {
        "mmap" => libc::SYS_mmap,
        "munmap" => libc::SYS_munmap,
        "mremap" => libc::SYS_mremap,
        "madvise" => libc::SYS_madvise,
        "mprotect" => libc::SYS_mprotect,
        "membarrier" => libc::SYS_membarrier,
        "futex" => libc::SYS_futex,
        "clock_gettime" => libc::SYS_clock_gettime,
        "getcpu" => libc::SYS_getcpu,
        "mbind" => libc::SYS_mbind,
        "get_mempolicy" => libc::SYS_get_mempolicy,
        _ => panic!("{name} is no memory call"),
    };
    line.unwrap().split('`').skip(3).step_by(2).map(number).collect()
}

#[test]
fn with_the_helper_off_the_heap_makes_only_the_documented_calls() {
    for (pages, limit) in [("thp", ""), ("thp", "40M"), ("2m", ""), ("small", "")] {
        let case = isolated().env("MEGABLOCK_BACKGROUND", "0").env("MEGABLOCK_PAGES", pages);
        case.env("MEGABLOCK_LIMIT", limit).run(|| {
            let confined = || {
                allow_these(&[documented_calls(), vec![libc::SYS_exit_group]].concat());
                let start = Instant::now();
                // That is long enough for ticks, splits and anything that is read once a second.
                while start.elapsed() < Duration::from_millis(2500) {
                    let mut held = (survivors(KIB, 48 * MIB, 50), barely_used(MIB), vec![0u8; 30 * MIB]);
                    (20..26).for_each(|shift| held.1.resize(1 << shift, 1));
                    assert!(black_box(&mut held.2).try_reserve(1 << 46).is_err());
                }
                megablock::trim_splitting_hugepages();
            };
            let status = forked(confined);
            assert!(status.success(), "{status}");
        });
    }
}

#[test]
fn allocation_is_no_cancellation_point() {
    const DISABLE: c_int = 1;
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    }
    isolated().run(|| {
        let cancelled = || {
            // SAFETY: no cancellation point follows, unless the heap is one.
            unsafe { libc::pthread_cancel(libc::pthread_self()) };
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(1200) {
                drop((objects(1000, 32 * MIB), vec![0u8; 9 * MIB], objects(300 * KIB, 32 * MIB)));
                megablock::trim_splitting_hugepages();
            }
            // SAFETY: the output may be null.
            unsafe { pthread_setcancelstate(DISABLE, std::ptr::null_mut()) };
        };
        thread::spawn(cancelled).join().unwrap();
    });
}

#[test]
fn requests_that_can_never_be_met_release_and_unmap_nothing() {
    let case = isolated().env("MEGABLOCK_BACKGROUND", "0").env("MALLOC_ARENA_MAX", "1");
    case.before_start(|| set_limit(libc::RLIMIT_AS, GIB)).run(|| {
        let mut buffers = objects(4 * MIB, 200 * MIB);
        buffers.iter_mut().step_by(2).for_each(|buffer| *buffer = Box::default());
        let mut grown = vec![1u8; 20 * MIB];
        let (mapped, before) = (mappings().len(), resident());
        for size in [2 * GIB, 1 << 46] {
            assert!(
                black_box(&mut Vec::<u8>::new()).try_reserve(size).is_err()
                    && grown.try_reserve(size).is_err()
            );
        }
        assert!(resident() + MIB > before && mappings().len() <= mapped + 1);
    });
}

#[test]
fn more_reserved_addresses_than_the_machine_has_memory_do_not_make_fork_fail() {
    isolated().run(|| {
        let figure = |key| -> usize {
            let text = std::fs::read_to_string("/proc/meminfo").unwrap();
            text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        let count = (figure("MemTotal:") + figure("SwapTotal:")) * KIB / (256 * MIB) * 3 / 2;
        let reserve =
            |_| Some(Vec::<u8>::new()).and_then(|mut one| one.try_reserve(256 * MIB).ok().map(|()| one));
        // Under strict overcommit the kernel stops this early.
        drop(black_box((0..count).map_while(reserve).collect::<Vec<_>>()));
        assert!(forked(|| ()).success());
    });
}
