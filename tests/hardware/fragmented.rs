//! A machine whose free memory is all in small pieces, so that a THP fault has to compact it.

use std::fs;
use std::time::{Duration, Instant};

use crate::guest::{pool_file, set};
use crate::support::child::{is_isolated, isolated};
use crate::support::kernel::{on_thp, read_number};
use crate::support::limits::run_on_cpu;
use crate::support::{KIB, MIB, eventually};

const HEAP: usize = 64 * MIB;
const LEFT_FREE: usize = 400 * MIB;

fn figure(path: &str, key: &str) -> usize {
    let text = fs::read_to_string(path).unwrap();
    text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

fn free_on_node_0() -> usize {
    figure("/sys/devices/system/node/node0/meminfo", "MemFree:") * KIB
}

/// Takes nearly all free memory of node 0, and frees 64 KiB in every 128.
struct Fragments(*mut libc::c_void, usize);

impl Fragments {
    fn new() -> Self {
        let (len, flags) = (free_on_node_0() - 32 * MIB, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and nothing else uses it.
        unsafe {
            let start =
                libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_eq!(libc::madvise(start, len, libc::MADV_NOHUGEPAGE), 0);
            assert_eq!(libc::madvise(start, len, libc::MADV_POPULATE_WRITE), 0);
            for offset in (0..len - 64 * KIB).step_by(128 * KIB) {
                libc::madvise(start.byte_add(offset), 64 * KIB, libc::MADV_DONTNEED);
            }
            Self(start, len)
        }
    }
}

impl Drop for Fragments {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { libc::munmap(self.0, self.1) };
    }
}

/// Grows the heap, and prints the kernel's count of stalls and the time of the slowest percent of calls.
fn grow_and_report(is_bounded: bool) {
    let stalls = || figure("/proc/vmstat", "compact_stall");
    let (before, mut times, mut held) =
        (stalls(), Vec::with_capacity(HEAP / KIB), Vec::with_capacity(HEAP / KIB));
    for _ in 0..HEAP / (16 * KIB) {
        let start = Instant::now();
        held.push(vec![1u8; 16 * KIB]);
        times.push(start.elapsed());
    }
    let stalls = stalls() - before;
    times.sort();
    let slowest: Duration = times.iter().rev().take(times.len() / 100).sum();
    eprintln!("{stalls} stalls; the slowest 1% of calls took {slowest:.0?}");
    if is_bounded {
        eventually("the helper has collapsed the heap", || on_thp() >= HEAP / 2);
    }
}

guest_tests! {
    fn few_faults_compact_memory_and_the_helper_gets_the_hugepages_instead() {
        let pool = pool_file(0, 2 * MIB, "nr_hugepages");
        // A hugetlb pool takes the bulk of the node much faster than faults would.
        let _settings = (
            set("/sys/kernel/mm/transparent_hugepage/defrag", "madvise"),
            set("/proc/sys/vm/compaction_proactiveness", 0),
            set(&pool, read_number(&pool) + free_on_node_0().saturating_sub(LEFT_FREE) / (2 * MIB)),
        );
        run_on_cpu(0);
        let mut stalls = Vec::new();
        for split in ["0", "1"] {
            let _fragments = (!is_isolated()).then(Fragments::new);
            isolated().env("MEGABLOCK_SPLIT", split).run_and_check(|| grow_and_report(split == "1"), |report| {
                print!("MEGABLOCK_SPLIT={split}: {report}");
                stalls.push(report.split(' ').next().unwrap().parse::<usize>().unwrap());
            });
        }
        assert!(stalls[0] >= 8 && stalls[1] <= stalls[0] / 2, "{stalls:?}");
    }
}
