//! Limits and refused system calls that a process can bring on itself.

use crate::support::child::isolated;
use crate::support::kernel::{has_helper_thread, resident};
use crate::support::limits::{fill_and_free, leave_stale_pages, refuse, set_limit};
use crate::support::{GIB, KIB, MIB, eventually, objects};

#[test]
fn under_ulimit_v_most_of_the_limit_is_usable_again_and_again() {
    // glibc would otherwise set 64 MiB of address space aside for each thread.
    isolated().env("MALLOC_ARENA_MAX", "1").before_start(|| set_limit(libc::RLIMIT_AS, GIB)).run(|| {
        for size in [4 * KIB, 10 * MIB, 100 * KIB, 900 * MIB, 1024, 1100 * KIB] {
            let got = fill_and_free(size);
            assert!((GIB / 100 * 85..GIB).contains(&got), "{} MiB in objects of {size}", got / MIB);
        }
        let mut growing = vec![1u8; 400 * MIB];
        growing.try_reserve_exact(400 * MIB).unwrap();
        assert!(growing.try_reserve_exact(800 * MIB).is_err());
        assert!(growing.iter().all(|&byte| byte == 1));
    });
}

#[test]
fn buffers_that_reuse_stale_pages_leave_no_gaps_under_ulimit_v_or_d() {
    for resource in [libc::RLIMIT_AS, libc::RLIMIT_DATA] {
        isolated().env("MALLOC_ARENA_MAX", "1").run(|| {
            set_limit(resource, GIB);
            leave_stale_pages(520 * KIB);
            let got = fill_and_free(520 * KIB);
            assert!((GIB / 100 * 85..GIB).contains(&got), "{} MiB", got / MIB);
        });
    }
}

#[test]
fn each_optional_system_call_may_be_refused() {
    for call in [
        libc::SYS_mbind,
        libc::SYS_get_mempolicy,
        libc::SYS_membarrier,
        libc::SYS_mremap,
        libc::SYS_madvise,
        libc::SYS_getcpu,
    ] {
        isolated().before_start(move || refuse(call, libc::EPERM)).run(|| {
            let mut held = objects(200, 128 * MIB);
            held.extend(objects(MIB, 32 * MIB));
            assert!(held.iter().flatten().all(|&byte| byte == 1));
            drop(held);
            eventually("the memory is back", || resident() < 32 * MIB);
        });
    }
}

#[test]
fn where_no_thread_can_start_the_programs_calls_give_memory_back() {
    isolated().run(|| {
        [libc::SYS_clone, libc::SYS_clone3].into_iter().for_each(|call| refuse(call, libc::EAGAIN));
        drop(objects(200, 128 * MIB));
        eventually("the memory is back", || {
            drop(objects(64 * KIB, 64 * KIB));
            assert!(!has_helper_thread());
            resident() < 32 * MIB
        });
    });
}
