//! A shared library with a heap of its own, linked with no special flag.

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

/// Writes and frees this many bytes of small objects.
#[unsafe(no_mangle)]
pub extern "C" fn churn(bytes: usize) {
    std::hint::black_box(vec![vec![1u8; 1000]; bytes / 1000]);
}
