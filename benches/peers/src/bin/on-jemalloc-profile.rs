//! The workloads on jemalloc with its profiler built in.

#[global_allocator]
static ALLOC: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() {
    megablock_peers::run_named_workload();
}
