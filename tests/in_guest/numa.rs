//! Two nodes, each with one CPU. `get_mempolicy` is the witness.

use std::thread;

use crate::guest::{assortment, strays};
use crate::support::child::isolated;
use crate::support::limits::{refuse, run_on_cpu};
use crate::support::{MIB, eventually, objects};

fn on_cpu<R: Send>(cpu: usize, run: impl FnOnce() -> R + Send) -> R {
    let pinned = || {
        run_on_cpu(cpu);
        // The thread may have started elsewhere. A large object makes it look where it is.
        drop(objects(MIB, MIB));
        run()
    };
    thread::scope(|scope| scope.spawn(pinned).join().unwrap())
}

guest_tests! {
    fn a_thread_gets_its_nodes_memory_whoever_freed_what() {
        for pages in ["thp", "2m", "1g", "small"] {
            isolated().env("MEGABLOCK_PAGES", pages).run(|| {
                let from_node_0 = on_cpu(0, assortment);
                assert_eq!(strays(&from_node_0, 0), 0);
                let from_node_1 = on_cpu(1, || {
                    drop(from_node_0);
                    assortment()
                });
                assert_eq!(strays(&from_node_1, 1), 0);
                let stats = megablock::stats();
                assert!(stats.node(1).in_use >= 48 * MIB && stats.node(0).in_use < MIB, "{stats}");
                assert!(megablock::counters().in_use.abs_diff(stats.total.in_use) < MIB);
                assert_eq!(strays(&on_cpu(0, assortment), 0), 0);
            });
        }
    }

    fn memory_follows_a_thread_that_migrates() {
        isolated().run(|| {
            for cpu in [0, 1, 0, 1] {
                run_on_cpu(cpu);
                // Only what was in the thread's cache may be from the old node.
                assert!(strays(&assortment(), cpu as u32) <= 256);
                assert_eq!(strays(&assortment(), cpu as u32), 0);
            }
        });
    }

    fn a_cpuset_is_obeyed() {
        for pages in ["thp", "2m"] {
            isolated().env("MEGABLOCK_PAGES", pages).in_cgroup("cpuset.mems", "1").run(|| {
                let held = on_cpu(0, assortment);
                let stats = megablock::stats();
                assert!(strays(&held, 1) == 0 && stats.node(1) == stats.total && stats.fallbacks.is_empty(), "{stats}");
            });
        }
    }

    fn a_cpuset_that_narrows_later_is_obeyed() {
        isolated().run(|| {
            std::fs::write(crate::guest::cgroup("cpuset.mems", "1") + "/cgroup.procs", "0").unwrap();
            assert_eq!(strays(&on_cpu(0, || objects(4 * MIB, 64 * MIB))[1..], 1), 0);
        });
    }

    fn a_policy_from_numactl_wins() {
        let bind_to_node_1 = || {
            // SAFETY: the mask is live, and has more bits than are stated.
            assert_eq!(unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, &0b10u64, 8usize) }, 0);
        };
        isolated().before_start(bind_to_node_1).run(|| assert_eq!(strays(&on_cpu(0, assortment), 1), 0));
    }

    fn where_mbind_is_refused_the_heap_works_as_one_node() {
        for pages in ["thp", "2m"] {
            isolated().env("MEGABLOCK_PAGES", pages).before_start(|| refuse(libc::SYS_mbind, libc::EPERM)).run(|| {
                let _held = [0, 1].map(|cpu| on_cpu(cpu, assortment));
                let stats = megablock::stats();
                assert!(stats.parts.len() == 1 && stats.fallbacks.is_empty(), "{stats}");
                eventually("it is on hugepages", || megablock::stats().kernel.unwrap().hugepage_share() > 0.9);
            });
        }
    }
}
