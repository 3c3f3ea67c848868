//! The workloads on megablock with its profiler built in.

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

fn main() {
    megablock_peers::run_named_workload();
}
