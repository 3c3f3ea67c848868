//! `doctor`, `inspect`, `tlb` and `io` on real pools and limits.

use std::process::Command;

use crate::guest::{THP_ENABLED, hide, pages_taken, set, set_pools};
use crate::support::child::isolated;
use crate::support::command::{Running, column, megablock, megablock_json};
use crate::support::limits::run_on_cpu;
use crate::support::{GIB, MIB};
use crate::target::{Target, bytes, map_written, pause, row};

guest_tests! {
    fn doctor_shows_each_nodes_pools_and_changes_nothing() {
        let report = megablock_json(&["doctor"]);
        assert_eq!(column(&report["hugetlb"], "node"), [0, 0, 1, 1]);
        assert_eq!(column(&report["hugetlb"], "free_pages"), [128, 1, 128, 1]);
        assert_eq!(column(&report["heap"], "got"), ["thp", "2m", "1g"]);
        assert_eq!(report["dma_pool"]["got"], "2m");
        assert_eq!(report["thp"]["mode"], "always");
        assert!(megablock(&["doctor"]).1.contains("SIGBUS"));
        assert_eq!([pages_taken(2 * MIB), pages_taken(GIB)], [[0; 2]; 2]);
    }

    fn doctors_commands_fix_what_it_finds() {
        let _settings = (set(THP_ENABLED, "never"), set_pools(2 * MIB, 0));
        let _zero_page = set("/sys/kernel/mm/transparent_hugepage/use_zero_page", 1);
        isolated().in_cgroup("hugetlb.1GB.max", "2M").run(|| {
            assert_eq!(column(&megablock_json(&["doctor"])["heap"], "got"), ["small"; 3]);
            // One shortfall may hide another.
            for _ in 0..2 {
                for fix in column(&megablock_json(&["doctor"])["shortfalls"], "fix") {
                    let as_root = fix.as_str().unwrap().replace("sudo ", "");
                    assert!(Command::new("sh").args(["-c", &as_root]).output().unwrap().status.success(), "{fix}");
                }
            }
            let report = megablock_json(&["doctor"]);
            assert_eq!(column(&report["heap"], "got"), ["thp", "2m", "1g"]);
            assert_eq!(report["shortfalls"], serde_json::json!([]));
        });
    }

    fn doctor_warns_when_thp_faults_would_compact_memory() {
        let zone = |counts| format!("Node 0, zone   Normal  {counts}\n");
        for (defrag, counts, warns) in [
            ("madvise", "90000 0 0 0 0 0 0 0 0 1 0", true),
            ("defer", "90000 0 0 0 0 0 0 0 0 1 0", false),
            ("madvise", "900 0 0 0 0 0 0 0 0 1 50", false),
        ] {
            let _defrag = set("/sys/kernel/mm/transparent_hugepage/defrag", defrag);
            isolated().before_start(|| hide(c"/mnt")).run(|| {
                std::fs::write("/mnt/buddyinfo", zone(counts)).unwrap();
                crate::guest::shell("mount --bind /mnt/buddyinfo /proc/buddyinfo");
                assert_eq!(megablock(&["doctor"]).1.contains("fragmented, so"), warns);
            });
        }
    }

    fn doctor_reports_without_sys_and_proc() {
        isolated().before_start(|| [c"/sys", c"/proc"].into_iter().for_each(hide)).run(|| {
            assert_eq!(column(&megablock_json(&["doctor"])["heap"], "got"), ["thp", "2m", "1g"]);
            assert!(megablock(&["doctor"]).1.contains("/sys cannot be read"));
        });
    }

    fn inspect_finds_each_backings_node_and_does_not_follow_a_reused_pid() {
        let target = Target::start(|| {
            let hugetlb = libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;
            run_on_cpu(0);
            map_written(4 * MIB, libc::MAP_PRIVATE | hugetlb, libc::MADV_NORMAL);
            let mixed = map_written(8 * MIB, libc::MAP_PRIVATE, libc::MADV_HUGEPAGE);
            run_on_cpu(1);
            map_written(6 * MIB, libc::MAP_PRIVATE | hugetlb, libc::MADV_NORMAL);
            map_written(2 * MIB, libc::MAP_SHARED | hugetlb, libc::MADV_NORMAL);
            // SAFETY: the page is part of a mapping that nothing else uses.
            unsafe {
                // This splits a THP, and moves one of its pages to the other node.
                libc::madvise(mixed.add(4 * MIB).cast(), 4096, libc::MADV_DONTNEED);
                mixed.add(4 * MIB).write_volatile(1);
            }
            pause();
        });
        let pid = target.pid();
        let mut watch = Running::start(&format!("inspect {pid} --json --watch 1h"));
        let report = serde_json::from_str(&watch.first_line()).unwrap();
        for (kind, on_nodes) in [("anonymous", [4 * MIB, 6 * MIB]), ("file", [0, 2 * MIB])] {
            let row = row(&report, kind, "2m");
            assert_eq!(column(&row["nodes"], "bytes"), on_nodes, "{row}");
            assert_eq!(row["apportioned_bytes"], 0);
        }
        assert!(bytes(&row(&report, "anonymous", "thp")["apportioned_bytes"]) >= 4 * MIB, "{report}");
        assert_eq!(megablock_json(&["inspect", "2"])["kernel_thread"], true);

        watch.signal(libc::SIGSTOP);
        drop(target);
        std::fs::write("/proc/sys/kernel/ns_last_pid", (pid.parse::<u32>().unwrap() - 1).to_string()).unwrap();
        let _successor = Target::start(pause);
        assert!(std::fs::exists(format!("/proc/{pid}")).unwrap());
        watch.signal(libc::SIGCONT);
        assert_eq!(watch.finish(), (0, String::new(), String::new()));
    }

    fn tlb_runs_each_backing_as_far_as_its_pool_goes() {
        let _short = set_pools(2 * MIB, 2);
        let report = megablock_json(&["tlb", "--max", "16M"]);
        assert_eq!(column(&report["results"], "pages")[4..], ["small", "thp", "2m", "1g", "small", "thp", "1g"]);
        assert_eq!(column(&report["results"], "hugepage_share")[..4], [0.0, 1.0, 1.0, 1.0]);
        assert_eq!(column(&report["unavailable"], "working_set_bytes"), [16 * MIB]);
    }

    fn io_takes_the_direct_route_on_nvme_and_overwrites_a_device_only_when_told() {
        let write = ["io", "/dev/nvme3n1", "--write", "--size", "16M", "--random", "--verify"];
        assert!(megablock(&write).2.contains("--overwrite"));
        let report = megablock_json(&[&write[..], &["--overwrite"]].concat());
        assert_eq!(column(&report["phases"], "route"), ["direct"; 2]);
        assert_eq!([&report["engine"], &report["pool_pages"]], ["io_uring_fixed", "2m"]);
    }
}
