//! The heap in a memory cgroup. `memory.current` and the OOM killer are the witnesses.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;

use crate::guest::{cgroup, figure, set};
use crate::support::child::{Sleeper, isolated};
use crate::support::kernel::{on_thp, read_number, resident};
use crate::support::limits::{let_other_threads_seem_idle, refuse, run_on_cpu};
use crate::support::{KIB, MIB, barely_used, eventually, objects, survivors};

const KHUGEPAGED: &str = "/sys/kernel/mm/transparent_hugepage/khugepaged";

guest_tests! {
    fn released_pages_leave_the_charge_and_khugepaged_does_not_fill_them_again() {
        let _eager = set(&format!("{KHUGEPAGED}/scan_sleep_millisecs"), 10);
        // The limit only gives the test a cgroup of its own.
        isolated().in_cgroup("memory.max", "3G").before_start(|| run_on_cpu(0)).run(|| {
            let_other_threads_seem_idle();
            let charged = || read_number("/sys/fs/cgroup/memory.max-3G/memory.current");
            let (before, held) = (charged(), survivors(32 * KIB, 48 * MIB, 32));
            let is_small = || charged() < before + 8 * MIB && resident() < 8 * MIB;
            eventually("the charge is gone", is_small);
            let scans = || read_number(&format!("{KHUGEPAGED}/full_scans"));
            let first = scans();
            eventually("khugepaged has been by", || scans() > first + 1);
            assert!(is_small(), "{} MiB", resident() / MIB);

            // This kernel keeps the page tables of split hugepages, and they would prevent THP faults.
            drop(held);
            megablock::trim();
            let _dense = objects(32 * KIB, 32 * MIB);
            assert!(on_thp() >= 28 * MIB, "{} MiB", on_thp() / MIB);
        });
    }

    fn a_small_container_holds_idle_connections_and_then_a_c_library() {
        isolated().in_cgroup("memory.max", "64M").before_start(|| run_on_cpu(0)).run(|| {
            let _buffers: Vec<_> = (0..500).map(|_| barely_used(MIB)).collect();
            let _held = survivors(16 * KIB, 42 * MIB, 32);
            let layout = Layout::new::<[u8; 40 * MIB]>();
            // SAFETY: the layout is not empty, and the memory is only written.
            unsafe { std::hint::black_box(System.alloc(layout)).write_bytes(1, layout.size()) };
        });
    }

    fn a_freed_scratch_buffer_leaves_room_to_fill_a_reserved_one() {
        // After several rounds the heap keeps the scratch buffer, and filling the other makes no call.
        for rounds in [1, 3] {
            isolated().in_cgroup("memory.max", "80M").before_start(|| run_on_cpu(0)).run(|| {
                let mut reserved = barely_used(56 * MIB);
                for _ in 0..rounds {
                    drop(objects(48 * MIB, 48 * MIB));
                }
                reserved.resize(56 * MIB, 1);
                std::hint::black_box(reserved);
            });
        }
    }

    fn forked_workers_that_take_turns_fit_where_only_a_few_could_keep_their_memory() {
        isolated().in_cgroup("memory.max", "112M").before_start(|| run_on_cpu(0)).run(|| {
            let work = |size| {
                for _ in 0..3 {
                    drop(objects(size, 40 * MIB));
                }
            };
            let _workers = [16 * KIB, MIB, 40 * MIB, 16 * KIB, MIB].map(|size| Sleeper::after(|| work(size)));
            assert_eq!(figure("/sys/fs/cgroup/memory.max-112M/memory.events", "oom_kill "), 0);
        });
    }

    fn the_limit_is_known_where_no_thread_can_have_its_own_descriptors() {
        let as_in_old_docker = || [libc::SYS_close_range, libc::SYS_unshare].into_iter().for_each(|call| refuse(call, libc::EPERM));
        isolated().in_cgroup("memory.max", "1000M").before_start(as_in_old_docker).run(|| {
            drop(objects(MIB, 32 * MIB));
            assert_eq!(megablock::stats().limit, Some(900 * MIB));
        });
    }

    fn the_limit_follows_the_lowest_ancestor_and_its_changes() {
        let parent = cgroup("memory.high", "1000M");
        let join_child = move || {
            fs::create_dir_all(format!("{parent}/child")).unwrap();
            fs::write(format!("{parent}/child/cgroup.procs"), "0").unwrap();
        };
        isolated().before_start(join_child).run(|| {
            assert_eq!(megablock::stats().limit, Some(900 * MIB));
            fs::write("/sys/fs/cgroup/memory.high-1000M/memory.max", "500M").unwrap();
            eventually("the heap has noticed", || {
                drop(objects(MIB, 2 * MIB));
                megablock::stats().limit == Some(450 * MIB)
            });
        });
    }
}
