//! The workloads on megablock with its profiler built in.

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

fn main() {
    // `MEGABLOCK_PROFILE` would also write a file at exit, which jemalloc is not asked to do.
    if std::env::var_os(megablock_peers::launch::SAMPLE).is_some() {
        megablock::profile::start().expect("megablock is the global allocator");
    }
    megablock_peers::run_named_workload();
}
