//! The workloads, the cache server, and what the allocators' binaries and the drivers share.

pub mod cache;
pub mod callgrind;
pub mod launch;
mod second_thread;
pub mod status;
pub mod svg;
pub mod workloads;

use std::time::Instant;

/// Runs the workload that the first argument names, and prints its nanoseconds, peak bytes on
/// ordinary pages, final bytes and checksum.
pub fn run_named_workload() {
    let name = std::env::args().nth(1).unwrap_or_default();
    let Some(workload) = workloads::ALL.iter().find(|workload| workload.name == name) else {
        eprintln!("no workload is called {name:?}; run `compare` instead");
        std::process::exit(2);
    };
    if std::env::var_os(launch::THREADED).is_some() {
        second_thread::start();
    }
    let _survivors = (workload.measure == workloads::Measure::Aged).then(workloads::age_heap);
    let start = Instant::now();
    let checksum = (workload.run)();
    let nanos = start.elapsed().as_nanos();
    let memory = status::Memory::of("self").expect("/proc is mounted");
    println!("{nanos} {} {} {checksum}", memory.peak_without_hugetlb, memory.resident);
}
