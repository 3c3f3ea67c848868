//! Limits and refused system calls that a process can bring on itself.

use std::hint::black_box;

use crate::support::child::{forked, isolated};
use crate::support::kernel::{has_helper_thread, resident, status};
use crate::support::limits::{fill_and_free, leave_stale_pages, refuse, set_limit};
use crate::support::{GIB, KIB, MIB, barely_used, eventually, objects};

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

fn can_map(len: usize) -> bool {
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and nothing uses it.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, len) == 0
    }
}

#[test]
fn under_ulimit_v_or_d_the_program_can_map_what_it_has_just_freed() {
    for (resource, background) in [(libc::RLIMIT_AS, "1"), (libc::RLIMIT_DATA, "1"), (libc::RLIMIT_AS, "0")] {
        let case = isolated().env("MALLOC_ARENA_MAX", "1").env("MEGABLOCK_BACKGROUND", background);
        case.before_start(move || set_limit(resource, GIB)).run(|| {
            for size in [700 * MIB, 3 * MIB, 100 * KIB, 2000] {
                drop(objects(size, 700 * MIB));
                assert!(
                    can_map(800 * MIB),
                    "after objects of {size}, {} MiB are mapped",
                    status("VmSize:") / MIB
                );
            }
        });
    }
}

#[test]
fn under_ulimit_v_one_growing_buffer_gets_nearly_all_of_the_limit() {
    for is_filled in [true, false] {
        isolated().env("MALLOC_ARENA_MAX", "1").before_start(|| set_limit(libc::RLIMIT_AS, GIB)).run(|| {
            let (mut buffer, mut neighbours) = (Vec::<u8>::new(), Vec::new());
            while buffer.try_reserve_exact(buffer.capacity() + 10 * MIB - buffer.len()).is_ok() {
                buffer.resize(if is_filled { buffer.capacity() } else { 100 }, 1);
                // These keep the buffer from growing in place.
                if buffer.capacity() % (100 * MIB) == 0 {
                    neighbours.push(black_box(Vec::<u8>::with_capacity(3 * MIB)));
                }
            }
            assert!(buffer.capacity() > 920 * MIB, "{} MiB", buffer.capacity() / MIB);
            assert!(buffer.iter().step_by(61).all(|&byte| byte == 1));
        });
    }
}

/// Makes `/proc/self/pagemap` unreadable, as a change of user does.
fn become_blind() {
    // SAFETY: none of these calls takes a pointer.
    unsafe {
        assert!(libc::getuid() != 0 || libc::setuid(60_000) == 0);
        libc::prctl(libc::PR_SET_DUMPABLE, 0usize, 0usize, 0usize, 0usize);
    }
    assert!(std::fs::File::open("/proc/self/pagemap").is_err());
}

#[test]
fn memory_that_cannot_be_measured_does_not_count_as_full() {
    // Under any filter the heap does without `mincore`.
    isolated().before_start(|| refuse(libc::SYS_acct, libc::EPERM)).run(|| {
        let before: Vec<_> = (0..300).map(|_| barely_used(MIB)).collect();
        become_blind();
        let after: Vec<_> = (0..300).map(|_| barely_used(3 * MIB)).collect();
        drop(objects(200, 8 * MIB));
        eventually("the helper has looked at all of it", || megablock::counters().untouched > 1100 * MIB);
        assert!(status("VmHWM:") < 64 * MIB, "{} MiB", status("VmHWM:") / MIB);
        drop((before, after));
    });
}

#[test]
fn zeroes_that_were_only_read_stay_without_pages_where_that_cannot_be_told() {
    isolated().run(|| {
        become_blind();
        let tables: Vec<_> = (0..300)
            .map(|_| black_box(vec![0u8; MIB]))
            .inspect(|table| assert!(table.iter().step_by(4096).all(|&byte| byte == 0)))
            .collect();
        drop(objects(200, 8 * MIB));
        eventually("the freed memory is back", || megablock::counters().released >= 4 * MIB);
        assert!(status("VmHWM:") < 64 * MIB, "{} MiB", status("VmHWM:") / MIB);
        drop(tables);
    });
}

#[test]
fn what_a_program_has_done_to_a_very_large_buffer_ends_with_its_free() {
    const MADV_GUARD_INSTALL: i32 = 102;
    const LEN: usize = 40 * MIB;
    for advice in [None, Some(libc::MADV_DONTFORK), Some(libc::MADV_WIPEONFORK), Some(MADV_GUARD_INSTALL)] {
        for shrinks in [false, true] {
            isolated().run(|| {
                let mut buffer = black_box(vec![1u8; LEN]);
                let guard: *mut libc::c_void = buffer[LEN * 5 / 8..].as_mut_ptr().cast();
                // SAFETY: the buffer's owner does not touch these pages again. Older kernels refuse the last advice.
                unsafe {
                    match advice {
                        None => libc::mprotect(guard, 64 * KIB, libc::PROT_NONE),
                        Some(advice) => libc::madvise(guard, 64 * KIB, advice),
                    };
                }
                if shrinks {
                    buffer.truncate(LEN / 2);
                    buffer.shrink_to_fit();
                }
                drop(buffer);
                let next = objects(LEN / 4, 4 * LEN);
                assert!(next.iter().any(|object| object.as_ptr_range().contains(&guard.cast_const().cast())));
                assert!(
                    forked(|| assert!(next.iter().flatten().step_by(4096).all(|&byte| byte == 1))).success()
                );
            });
        }
    }
}

#[test]
fn a_file_or_a_hole_in_a_very_large_buffer_ends_with_its_free() {
    const LEN: usize = 40 * MIB;
    for has_file in [true, false] {
        isolated().run(|| {
            let mut buffer = black_box(vec![1u8; LEN]);
            let start: *mut libc::c_void = buffer[LEN * 5 / 8..].as_mut_ptr().cast();
            // SAFETY: the buffer's owner does not touch these pages again, and the descriptor is new.
            let file = unsafe {
                let descriptor = libc::memfd_create(c"precious".as_ptr(), 0);
                let file = <std::fs::File as std::os::fd::FromRawFd>::from_raw_fd(descriptor);
                file.set_len(64 * KIB as u64).unwrap();
                let (protection, flags) =
                    (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
                if has_file {
                    assert_eq!(libc::mmap(start, 64 * KIB, protection, flags, descriptor, 0), start);
                } else {
                    assert_eq!(libc::munmap(start, 64 * KIB), 0);
                }
                file
            };
            drop(buffer);
            let next = objects(LEN / 4, 4 * LEN);
            assert!(next.iter().any(|object| object.as_ptr_range().contains(&start.cast_const().cast())));
            assert!(std::io::read_to_string(file).unwrap().bytes().all(|byte| byte == 0));
        });
    }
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
        libc::SYS_close_range,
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
    let without_threads = || {
        [libc::SYS_clone, libc::SYS_clone3].into_iter().for_each(|call| refuse(call, libc::EAGAIN));
        // The building of a heap tries for the helper.
        let _heap = megablock::Heap::builder().build().unwrap();
        drop(objects(200, 128 * MIB));
        eventually("the memory is back", || {
            drop(objects(64 * KIB, 64 * KIB));
            assert!(!has_helper_thread());
            resident() < 32 * MIB
        });
    };
    // The child has a second thread that the heap has not seen start, and no helper.
    let with_a_quiet_thread = || {
        crate::support::spawn_quiet_thread();
        without_threads();
    };
    isolated().run(|| assert!(forked(with_a_quiet_thread).success()));
}
