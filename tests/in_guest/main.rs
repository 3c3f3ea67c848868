//! Tests that need hugetlb pools, several NUMA nodes, NVMe disks or root. They change system
//! settings, so they run only in the throwaway guest: `tests/guest/test`.

/// Declares tests that a plain `cargo test` shows as ignored, and that fail outside the guest.
macro_rules! guest_tests {
    ($($(#[$condition:meta])? fn $name:ident() $body:block)*) => {$(
        $(#[$condition])?
        #[test]
        #[ignore = "needs the guest: run tests/guest/test"]
        fn $name() {
            assert!(std::env::var_os("IN_TEST_GUEST").is_some(), "run this through tests/guest/test");
            $body
        }
    )*};
}

#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "storage")]
mod disks;
#[cfg(feature = "allocator-api2")]
mod explicit;
#[cfg(feature = "storage")]
mod failed_syncs;
#[cfg(feature = "storage")]
mod flaky;
mod fragmented;
#[cfg(feature = "cli")]
mod gpu_routes;
mod guest;
mod hugetlb;
mod limits;
mod memory_cgroup;
mod numa;
mod odd_nodes;
#[cfg(feature = "cli")]
#[path = "../../src/bin/megablock/pattern.rs"]
mod pattern;
#[cfg(feature = "cli")]
mod pmem;
#[cfg(feature = "dma")]
mod pools;
#[cfg(all(feature = "rdma", feature = "storage"))]
mod rdma;
#[cfg(feature = "cli")]
mod run;
#[cfg(feature = "cli")]
mod stacks;
#[cfg(feature = "tokio")]
mod stalled_disk;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "cli")]
#[path = "../inspect/target.rs"]
mod target;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();
