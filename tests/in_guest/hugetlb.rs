//! The heap on hugetlb pages, with smaps and the pools' counters as witnesses.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;

use megablock::{Backing, FallbackCause};

use crate::guest::{assortment, page_counter, pages_taken, set_pools};
use crate::support::child::{Isolated, forked, isolated};
use crate::support::kernel::{mappings, page_size_at, status};
use crate::support::limits::run_on_cpu;
use crate::support::{GIB, MIB, addr, eventually, objects};

const SIZES: [(&str, usize); 2] = [("2m", 2 * MIB), ("1g", GIB)];

fn on_node_0(pages: &str) -> Isolated {
    isolated().env("MEGABLOCK_PAGES", pages).before_start(|| run_on_cpu(0))
}

fn assert_fell_back(from: Backing, to: Backing, cause: FallbackCause) {
    let stats = megablock::stats();
    assert!(
        stats.fallbacks.iter().any(|step| (step.from, step.to, step.cause) == (from, to, cause)),
        "{stats}"
    );
}

guest_tests! {
    fn small_and_large_objects_lie_on_pages_of_the_chosen_size() {
        for (name, page) in SIZES {
            on_node_0(name).run(|| {
                let held = assortment();
                let huge: Vec<_> = mappings().into_iter().filter(|mapping| mapping.page_size == page).collect();
                assert!(held.iter().all(|object| huge.iter().any(|mapping| mapping.range.contains(&addr(&**object)))));
                let stats = megablock::stats();
                assert_eq!((stats.kernel.unwrap().hugetlb, stats.fallbacks.len()), (status("HugetlbPages:"), 0));
                let counters = megablock::counters();
                assert_eq!([counters.on(stats.preferred.unwrap()), counters.resident], [status("HugetlbPages:"); 2]);
            });
        }
    }

    fn one_mblock_takes_one_hugepage_and_the_next_come_from_its_excess() {
        for (name, page) in SIZES {
            // Otherwise a free page might go back before the trim.
            on_node_0(name).env("MEGABLOCK_RELEASE_DELAY", "never").run(|| {
                let mblock = || black_box(Vec::<u8>::with_capacity(MIB));
                let pages = || status("HugetlbPages:") / page;
                // From here on a small object could take the very MBlock that is being counted.
                let (mut held, mut on_last_page) = (Vec::with_capacity(3000), Vec::with_capacity(1024));
                let taken = page_counter(page);
                megablock::trim();
                // The test harness has started the first page. Fill it, and open another.
                let first = pages();
                while pages() == first {
                    held.push(mblock());
                }
                assert_eq!(taken().iter().sum::<usize>(), first + 1);
                on_last_page.extend(held.pop().into_iter().chain((1..page / MIB).map(|_| mblock())));
                assert_eq!(pages(), first + 1);

                let survivor = on_last_page.swap_remove(1);
                on_last_page.clear();
                assert_eq!((megablock::trim(), pages()), (0, first + 1));
                megablock::trim_splitting_hugepages();
                assert_eq!((page_size_at(survivor.as_ptr().addr()), pages()), (page, first + 1));
                drop(survivor);
                assert_eq!((megablock::trim(), taken().iter().sum::<usize>()), (page, first));
            });
        }
    }

    fn free_pages_return_to_the_pool_unasked() {
        on_node_0("2m").run(|| {
            let held = objects(1000, 100 * MIB);
            assert!(pages_taken(2 * MIB)[0] >= 50);
            drop(held);
            eventually("the pages are back", || pages_taken(2 * MIB)[0] <= 5);
        });
    }

    fn a_reserve_is_faulted_in_on_both_nodes_and_kept() {
        for (name, page, reserve, each) in [("2m", 2 * MIB, "64M", 16), ("1g", GIB, "2G", 1)] {
            on_node_0(name).env("MEGABLOCK_RESERVE", reserve).run(|| {
                assert_eq!((pages_taken(page), status("HugetlbPages:")), ([each; 2], 2 * each * page));
                drop(objects(MIB, 100 * MIB));
                megablock::trim();
                assert_eq!(pages_taken(page), [each; 2]);
            });
        }
    }

    fn an_empty_pool_means_the_next_backing_down() {
        // A page of 1 GiB that is freed may not come back, so another process holds both.
        on_node_0("1g").env("MEGABLOCK_RESERVE", "2G").run(|| {
            assert_eq!(pages_taken(GIB), [1, 1]);
            let output = std::process::Command::new(std::env::current_exe().unwrap())
                .arg("--list")
                .envs([("MEGABLOCK_RESERVE", "0"), ("MEGABLOCK_STATS", "1")])
                .output();
            let stats = String::from_utf8(output.unwrap().stderr).unwrap();
            assert!(stats.contains("from 1 GiB hugetlb to 2 MiB hugetlb") && stats.contains("nr_hugepages"), "{stats}");
            // The harness needs a page or two, by the number of tests.
            let has_pages = |pages: usize| stats.contains(&format!("hugetlb {} MiB,", 2 * pages));
            assert!((1..=4).any(has_pages), "rounded to 1 GiB: {stats}");
        });
        let _empty = set_pools(2 * MIB, 0);
        on_node_0("2m").run(|| {
            let _held = assortment();
            assert_fell_back(Backing::Huge2M, Backing::Thp, FallbackCause::PoolEmpty);
            assert!(megablock::stats().kernel.is_some_and(|kernel| kernel.hugetlb == 0 && kernel.thp >= 40 * MIB));
        });
    }

    fn a_pool_that_runs_dry_is_used_up_on_both_nodes_first() {
        let _short = set_pools(2 * MIB, 8);
        on_node_0("2m").run(|| {
            let held = objects(1000, 64 * MIB);
            assert_eq!(pages_taken(2 * MIB), [8, 8]);
            assert_fell_back(Backing::Huge2M, Backing::Thp, FallbackCause::PoolEmpty);
            assert!(megablock::stats().fallbacks[0].bytes >= 32 * MIB && held.iter().flatten().all(|&byte| byte == 1));
        });
    }

    fn a_cgroup_limit_below_the_pool_means_fallback_and_no_sigbus() {
        for file in ["hugetlb.2MB.max", "hugetlb.2MB.rsvd.max"] {
            on_node_0("2m").in_cgroup(file, "16M").run(|| {
                let _held = assortment();
                assert_eq!((status("HugetlbPages:"), pages_taken(2 * MIB)), (16 * MIB, [8, 0]));
                assert_fell_back(Backing::Huge2M, Backing::Thp, FallbackCause::LimitReached);
            });
        }
        on_node_0("1g").in_cgroup("hugetlb.1GB.max", "0").run(|| {
            assert_eq!(page_size_at(addr(&*assortment()[0])), 2 * MIB);
            assert_fell_back(Backing::Huge1G, Backing::Huge2M, FallbackCause::LimitReached);
        });
    }

    fn after_fork_copy_on_write_needs_free_pages_or_the_child_gets_sigbus() {
        for (pages_per_node, signal) in [(128, None), (8, Some(libc::SIGBUS))] {
            let _pools = set_pools(2 * MIB, pages_per_node);
            on_node_0("2m").run(|| {
                let mut held = objects(MIB, 40 * MIB);
                let mut overwrite = || held.iter_mut().for_each(|object| black_box(object).fill(2));
                assert_eq!(forked(&mut overwrite).signal(), signal);
                // The parent owns the pages, so it can write even while a child shares them.
                // SAFETY: the child only waits, until it is killed by its id.
                unsafe {
                    let child = libc::fork();
                    if child == 0 {
                        loop {
                            libc::pause();
                        }
                    }
                    overwrite();
                    libc::kill(child, libc::SIGKILL);
                    libc::waitpid(child, std::ptr::null_mut(), 0);
                }
                assert!(std::process::Command::new("true").status().unwrap().success());
            });
        }
    }
}
