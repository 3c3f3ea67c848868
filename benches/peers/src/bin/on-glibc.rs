//! The workloads on glibc.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

#[global_allocator]
static ALLOC: std::alloc::System = std::alloc::System;

/// Its length counts the starts so far.
const STARTS: &str = "PEERS_STARTS";

fn asks_for_thp() -> bool {
    // Freeing more than 32 MiB does not move glibc's mmap threshold.
    let probe = std::hint::black_box(Vec::<u8>::with_capacity(64 << 20));
    let mappings = std::fs::read_to_string("/proc/self/smaps").expect("/proc is mounted");
    drop(probe);
    std::fs::write("/proc/self/clear_refs", "5").expect("the peak can be reset");
    let wanted = |line: &str| line.starts_with("VmFlags:") && line.contains(" hg");
    let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    // In the other modes there is nothing to ask for.
    mappings.lines().any(wanted) || !mode.contains("[madvise]")
}

fn main() {
    // glibc 2.36 ignores the setting in about half of all starts, so start until it does not.
    if env::var("GLIBC_TUNABLES").is_ok_and(|all| all.contains("hugetlb=1")) && !asks_for_thp() {
        let starts = env::var(STARTS).unwrap_or_default() + "x";
        assert!(starts.len() < 100, "this glibc ignores glibc.malloc.hugetlb=1");
        let mut again = Command::new("/proc/self/exe");
        panic!("cannot start again: {}", again.args(env::args().skip(1)).env(STARTS, starts).exec());
    }
    megablock_peers::run_named_workload();
}
