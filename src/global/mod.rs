//! The faces of the global heap: [`Megablock`] for Rust, on every platform, and `malloc` for C.

mod allocator;
#[cfg(all(feature = "malloc", target_os = "linux", target_pointer_width = "64"))]
#[doc(hidden)]
pub mod malloc;

pub use allocator::{
    Megablock, counters, flush_thread_cache, reset_limit, reset_release_delay, set_limit, set_release_delay,
    stats, trim, trim_splitting_hugepages,
};
