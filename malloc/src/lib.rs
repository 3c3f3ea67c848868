//! megablock as the `malloc` of C and C++.
//!
//! `cargo build --release -p megablock-malloc` makes `libmegablock_malloc.so` for `LD_PRELOAD`, and
//! `libmegablock_malloc.a` to link. A Rust program gives its C and C++ libraries its own heap with one more line:
//!
//! ```
//! use megablock_malloc as _;
//!
//! #[global_allocator]
//! static ALLOC: megablock::Megablock = megablock::Megablock::new();
//!
//! // SAFETY: it takes any size.
//! let of_c = std::hint::black_box(unsafe { libc::malloc(64 << 20) });
//! assert_eq!(megablock::counters().in_use >= 64 << 20, megablock_malloc::REPLACES_MALLOC);
//! ```
//!
//! The page "malloc" of megablock's manual has the rest.

// This package has the entry points and no policy.
//
//   fast_path   places the fast paths
//   linked      the process's `malloc`, which may be another's
//   start       fixes the thread-local words and redirects glibc's symbols, at the first allocation
//   fork        puts the heap's fork hooks first
//   threads     stands in for `pthread_create`, after which the helper can start
//   c           the standard's and POSIX's functions, with glibc's behaviour at the edges
//   glibc       glibc's own: statistics, trimming, internal names
//   jemalloc    `mallocx` and its kin
//   header      what `include/megablock.h` declares
//   cxx         `new` and `delete`

/// Whether this crate does anything on the target. It needs glibc on x86-64 or aarch64.
pub const REPLACES_MALLOC: bool = cfg!(all(
    target_os = "linux",
    target_env = "gnu",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64")
));

/// A macro of this name is one whose modules rustfmt follows.
macro_rules! cfg_if {
    (if #[cfg($condition:meta)] { $($item:item)* }) => { $(#[cfg($condition)] $item)* };
}

cfg_if! {
    if #[cfg(all(
        target_os = "linux",
        target_env = "gnu",
        target_pointer_width = "64",
        any(target_arch = "x86_64", target_arch = "aarch64")
    ))] {
        mod c;
        // Otherwise `bad_alloc` could not pass. The C++ library's own operators then call `malloc`.
        #[cfg(all(feature = "cxx", panic = "unwind"))]
        mod cxx;
        mod fast_path;
        #[cfg(not(target_feature = "crt-static"))]
        mod fork;
        mod glibc;
        mod header;
        mod jemalloc;
        mod linked;
        mod start;
        mod threads;
    }
}
