//! A shared library with a heap of its own, linked with no special flag.

#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
mod fibers;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

/// Writes and frees this many bytes of small objects.
#[unsafe(no_mangle)]
pub extern "C" fn churn(bytes: usize) {
    std::hint::black_box(vec![vec![1u8; 1000]; bytes / 1000]);
}

/// Whether a fiber finds its new thread's cache, in the global heap and in an explicit one.
#[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
#[unsafe(no_mangle)]
pub extern "C" fn fibers_may_move() -> bool {
    let heap = megablock::Heap::builder().build().unwrap();
    fibers::uses_each_threads_own_cache(&ALLOC) && fibers::uses_each_threads_own_cache(&heap)
}
