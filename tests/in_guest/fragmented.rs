//! A machine whose free memory is all in small pieces, so that a THP fault has to compact it.

use std::fs;
use std::time::{Duration, Instant};

use crate::guest::{figure, pool_file, set};
use crate::support::child::isolated;
use crate::support::kernel::{on_thp, read_number};
use crate::support::limits::run_on_cpu;
use crate::support::{KIB, MIB, eventually};

const HEAP: usize = 64 * MIB;
const LEFT_FREE: usize = 400 * MIB;
const TRACE: &str = "/sys/kernel/tracing/trace";

fn stalls() -> usize {
    figure("/proc/vmstat", "compact_stall")
}

fn free_on_node_0() -> usize {
    figure("/sys/devices/system/node/node0/meminfo", "MemFree:") * KIB
}

/// Memory that the test holds outside the heap.
struct Mapping(*mut libc::c_void, usize);

impl Mapping {
    fn new(len: usize) -> Self {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping at no fixed address.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(start, len)
    }

    fn advise(&self, offset: usize, len: usize, advice: i32) {
        assert!(offset + len <= self.1);
        // SAFETY: the range lies in the mapping, whose contents nothing reads.
        assert_eq!(unsafe { libc::madvise(self.0.byte_add(offset), len, advice) }, 0);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing else uses the mapping.
        unsafe { libc::munmap(self.0, self.1) };
    }
}

/// Takes nearly all free memory of node 0, and frees 64 KiB in every 132.
///
/// A fault's compaction looks for free pages at every 128 KiB. With that period it could miss them all, and would
/// give up too quickly to stall anything.
fn cut_into_pieces() -> Mapping {
    let len = free_on_node_0() - 32 * MIB;
    let pieces = Mapping::new(len);
    pieces.advise(0, len, libc::MADV_NOHUGEPAGE);
    pieces.advise(0, len, libc::MADV_POPULATE_WRITE);
    for offset in (0..len - 64 * KIB).step_by(132 * KIB) {
        pieces.advise(offset, 64 * KIB, libc::MADV_DONTNEED);
    }
    pieces
}

/// The kernel's watermarks keep dozens of hugepages from being cut up. This takes THPs until one has to compact.
fn take_whole_hugepages() -> Mapping {
    let (whole, before) = (Mapping::new(LEFT_FREE + 2 * MIB), stalls());
    whole.advise(0, whole.1, libc::MADV_HUGEPAGE);
    let mut offsets = (whole.0.align_offset(2 * MIB)..LEFT_FREE).step_by(2 * MIB);
    while stalls() == before {
        whole.advise(offsets.next().expect("no fault compacted"), 4 * KIB, libc::MADV_POPULATE_WRITE);
    }
    whole
}

/// How often this thread enters direct compaction during `work`. `/proc/vmstat` would count the helper's collapses too.
fn compactions_in(work: impl FnOnce()) -> usize {
    // SAFETY: the call has no preconditions.
    let thread = format!("-{} ", unsafe { libc::gettid() });
    fs::write(TRACE, "").unwrap();
    work();
    // The guest boots with this tracepoint on.
    let is_counted = |line: &&str| line.contains(&thread) && line.contains("try_to_compact_pages");
    fs::read_to_string(TRACE).unwrap().lines().filter(is_counted).count()
}

/// Grows the heap, and prints how often that compacted and the time of the slowest percent of calls.
fn grow_and_report(is_bounded: bool) {
    let (mut times, mut held) = (Vec::with_capacity(HEAP / KIB), Vec::with_capacity(HEAP / KIB));
    let fragments = (cut_into_pieces(), take_whole_hugepages());
    let stalls = compactions_in(|| {
        for _ in 0..HEAP / (16 * KIB) {
            let start = Instant::now();
            held.push(vec![1u8; 16 * KIB]);
            times.push(start.elapsed());
        }
    });
    times.sort();
    let slowest: Duration = times.iter().rev().take(times.len() / 100).sum();
    eprintln!("{stalls} stalls; the slowest 1% of calls took {slowest:.0?}");
    drop(fragments);
    if is_bounded {
        // Compaction may fail for the helper too, so the pool gives the kernel some hugepages back.
        let pool = pool_file(0, 2 * MIB, "nr_hugepages");
        fs::write(&pool, (read_number(&pool) - HEAP / MIB).to_string()).unwrap();
        eventually("the helper has collapsed the heap", || on_thp() >= HEAP / 4 * 3);
    }
}

guest_tests! {
    fn few_faults_compact_memory_and_the_helper_gets_the_hugepages_instead() {
        let pool = pool_file(0, 2 * MIB, "nr_hugepages");
        let _settings = (
            set("/sys/kernel/mm/transparent_hugepage/defrag", "madvise"),
            set("/proc/sys/vm/compaction_proactiveness", 0),
            // The kernel does not compact a zone that is near its watermarks.
            set("/proc/sys/vm/watermark_boost_factor", 0),
            set("/proc/sys/vm/min_free_kbytes", 8192),
            // Each CPU's list could otherwise hide hundreds of MiB from `MemFree`.
            set("/proc/sys/vm/percpu_pagelist_high_fraction", 10_000),
            // A hugetlb pool takes the bulk of the node much faster than faults would.
            set(&pool, read_number(&pool) + free_on_node_0().saturating_sub(LEFT_FREE) / (2 * MIB)),
        );
        run_on_cpu(0);
        let mut stalls = Vec::new();
        for split in ["0", "1"] {
            isolated().env("MEGABLOCK_SPLIT", split).run_and_check(|| grow_and_report(split == "1"), |report| {
                print!("MEGABLOCK_SPLIT={split}: {report}");
                stalls.push(report.split(' ').next().unwrap().parse::<usize>().unwrap());
            });
        }
        assert!(stalls[0] >= 8 && stalls[1] <= stalls[0] / 2, "{stalls:?}");
    }
}
