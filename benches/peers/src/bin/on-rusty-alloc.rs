//! The workloads on rusty_alloc.

#[global_allocator]
static ALLOC: rusty_alloc_api::RustyAlloc = rusty_alloc_api::RustyAlloc;

fn main() {
    megablock_peers::run_named_workload();
}
