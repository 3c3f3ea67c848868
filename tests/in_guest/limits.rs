//! System settings that only root can change.

use megablock::{Backing, FallbackCause};

use crate::guest::{THP_ENABLED, assortment, figure, hide, set, strays};
use crate::support::child::{forked, isolated};
use crate::support::kernel::{helper_thread, on_thp, resident};
use crate::support::limits::{
    disable_thp, fill_and_free, leave_stale_pages, let_other_threads_seem_idle, run_on_cpu, set_policy,
};
use crate::support::{KIB, MIB, eventually, objects, outgrow_a_slight_heap};

fn meminfo(key: &str) -> usize {
    figure("/proc/meminfo", key) * KIB
}

fn assert_no_thp_because(cause: FallbackCause) {
    let _held = assortment();
    let stats = megablock::stats();
    assert_eq!(
        (on_thp(), stats.kernel.unwrap().thp, stats.backing(Backing::Small)),
        (0, 0, stats.total),
        "{stats}"
    );
    assert!(
        matches!(stats.fallbacks[..], [step] if step.cause == cause && step.bytes >= 48 * MIB),
        "{stats}"
    );
}

fn is_on_hugepages() -> bool {
    megablock::stats().kernel.unwrap().hugepage_share() > 0.95
}

guest_tests! {
    fn a_locked_heap_lies_on_hugepages_of_its_own_node() {
        // A process that starts on the other node maps this one's records only later, and they are then locked too.
        isolated().before_start(|| run_on_cpu(1)).run(|| {
            let _reserved = outgrow_a_slight_heap();
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
            let (before, held) = (resident(), objects(4000, 128 * MIB));
            let (added, huge) = (resident() - before, on_thp());
            assert!(huge >= 120 * MIB && added < 140 * MIB, "{} of {} MiB", huge / MIB, added / MIB);
            assert_eq!(strays(&held[2000..], 1), 0);
        });
    }

    fn the_helper_runs_beside_a_pinned_real_time_poller() {
        isolated().run(|| {
            let poller = || {
                run_on_cpu(1);
                set_policy(libc::SCHED_FIFO, 10);
                drop(objects(MIB, 64 * MIB));
                let (helper, start) = (helper_thread, std::time::Instant::now());
                while resident() > 24 * MIB {
                    assert!(start.elapsed().as_secs() < 60, "the memory stayed");
                    // SAFETY: the call takes no pointer.
                    assert!(helper().is_none_or(|id| unsafe { libc::sched_getscheduler(id) } != libc::SCHED_FIFO));
                }
            };
            std::thread::spawn(poller).join().unwrap();
        });
    }

    fn under_strict_overcommit_fork_does_not_pay_for_freed_addresses() {
        let _strict = (set("/proc/sys/vm/overcommit_ratio", 60), set("/proc/sys/vm/overcommit_memory", 2));
        isolated().run(|| {
            drop(std::hint::black_box([(); 500].map(|()| Vec::<u8>::with_capacity(4 * MIB))));
            assert!(forked(|| ()).success());
        });
    }

    fn thp_always_and_madvise_give_hugepages_to_a_heap_that_asks() {
        for mode in ["always", "madvise"] {
            let _mode = set(THP_ENABLED, mode);
            isolated().run(|| {
                assert!(resident() < 4 * MIB && megablock::stats().kernel.unwrap().thp == 0, "a tiny heap stays tiny");
                let_other_threads_seem_idle();
                let _reserved = outgrow_a_slight_heap();
                let _held = assortment();
                let kernel = megablock::stats().kernel.unwrap();
                // Samples lie on small pages at first.
                assert!(kernel.small < 16 * MIB && (40 * MIB..=on_thp()).contains(&kernel.thp), "{kernel:?}");
                // The few hugepages that are half empty stay on small pages, which is 5% of a heap of 80 MiB.
                let _more = assortment();
                eventually("95% lies on hugepages", is_on_hugepages);
            });
            isolated().env("MEGABLOCK_PAGES", "small").run(|| {
                let _held = assortment();
                assert!(megablock::stats().kernel.unwrap().thp == 0 && on_thp() <= 4 * MIB);
            });
            isolated().before_start(disable_thp).run(|| assert_no_thp_because(FallbackCause::ThpDisabledForProcess));
        }
    }

    fn beside_a_busy_thread_the_helper_gets_the_remaining_hugepages() {
        isolated().run(|| {
            std::thread::spawn(|| loop {
                std::hint::black_box(());
            });
            let _held = [assortment(), assortment()];
            eventually("95% lies on hugepages", is_on_hugepages);
        });
    }

    fn zeroed_memory_that_is_read_first_needs_the_huge_zero_page_turned_off() {
        for (use_zero_page, is_huge) in [(1, false), (0, true)] {
            let _setting = set("/sys/kernel/mm/transparent_hugepage/use_zero_page", use_zero_page);
            isolated().run(|| {
                // Only a size that has been seen to be dense gets hugepages.
                std::hint::black_box(&mut vec![0u8; 64 * MIB]).fill(1);
                let mut counts = std::hint::black_box(vec![0u8; 64 * MIB]);
                assert!(counts.iter().step_by(MIB).all(|&count| count == 0));
                std::hint::black_box(&mut counts).fill(1);
                // From Linux 6.13 the first write gets a hugepage either way.
                assert_eq!(megablock::stats().kernel.unwrap().hugepage_share() > 0.9, is_huge);
            });
        }
    }

    fn thp_never_is_a_counted_fallback() {
        for path in [THP_ENABLED, "/sys/kernel/mm/transparent_hugepage/hugepages-2048kB/enabled"] {
            let _mode = set(path, "never");
            isolated().run(|| assert_no_thp_because(FallbackCause::ThpDisabled));
        }
    }

    fn under_strict_overcommit_most_of_the_limit_is_usable_again_and_again() {
        let _ratio = set("/proc/sys/vm/overcommit_ratio", 10);
        let _strict = set("/proc/sys/vm/overcommit_memory", 2);
        isolated().run(|| {
            let room = meminfo("CommitLimit:") - meminfo("Committed_AS:");
            for size in [4 * KIB, 10 * MIB, 100 * KIB, room / 100 * 90] {
                leave_stale_pages(100 * KIB);
                let got = fill_and_free(size);
                let is_most = (room / 100 * 85..room + 4 * MIB).contains(&got);
                assert!(is_most, "{} of {} MiB in objects of {size} bytes", got / MIB, room / MIB);
            }
        });
    }

    fn the_heap_needs_neither_sys_nor_proc() {
        for pages in ["thp", "2m"] {
            let without_them = || {
                [c"/sys", c"/proc"].into_iter().for_each(hide);
                run_on_cpu(1);
            };
            isolated().env("MEGABLOCK_PAGES", pages).before_start(without_them).run(|| {
                assert_eq!(strays(&assortment(), 1), 0);
                let stats = megablock::stats();
                assert!(stats.kernel.is_none() && stats.fallbacks.is_empty() && stats.to_string().contains("unknown"));
                assert!(megablock::trim() > 0);
            });
        }
    }
}
