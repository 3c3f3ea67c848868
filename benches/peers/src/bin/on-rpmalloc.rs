//! The workloads on rpmalloc.

#[global_allocator]
static ALLOC: rpmalloc::RpMalloc = rpmalloc::RpMalloc;

fn main() {
    megablock_peers::run_named_workload();
}
