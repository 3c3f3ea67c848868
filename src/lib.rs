//! A global allocator for Linux that keeps dense memory on hugepages and gives the rest back.
//!
//! ```
//! #[global_allocator]
//! static ALLOC: megablock::Megablock = megablock::Megablock::new();
//!
//! let words: Vec<String> = (0..100_000).map(|number| number.to_string()).collect();
//! println!("{}", megablock::stats());
//! # drop(words);
//! ```
//!
//! It needs no set-up and no privilege. [`Megablock`] has the settings, [`counters()`] the totals, and
//! [`stats()`] says where the memory is and what the kernel gave. [`trim`] gives memory back at once.
//!
//! A `Heap` is a heap with its own pages, nodes and hard limit, beside any global allocator. The module `mblock`
//! gives out the MBlocks themselves. The module `manual` has the manual.
//!
//! On any platform but 64-bit Linux, [`Megablock`] forwards to the system allocator. Explicit heaps and all
//! modules are then absent.
//!
//! | Feature | What it adds |
//! |---|---|
//! | `dma` (default) | the module `dma`: pools of locked, aligned buffers for devices |
//! | `allocator-api2` | lets a `Heap` serve that crate's `Vec` and `Box`, and hashbrown |
//! | `bytes` | `Bytes`, `Buf` and `BufMut` for a pool's buffers, and `Bytes` in requests |
//! | `storage` | the module `storage`: direct file I/O, blocking or through io_uring |
//! | `gpu` | the module `gpu`: files to and from GPU memory, on NVIDIA and AMD |
//! | `rdma` | the module `rdma`: reliable connections, and flow-controlled reads from many peers |
//! | `pmem` | the module `pmem`: durable remote writes to persistent memory or a file |
//! | `tokio` | `storage::AsyncQueue`, and async GPU streams and RDMA if those features are on |
//! | `profile` | the module `profile`: sampled heap profiles for pprof |
//! | `metrics` | the module `metrics`: the figures of the heap and of pools, through the `metrics` crate |
//! | `serde` | `Serialize` and `Deserialize` for [`Counters`], [`Stats`], a pool's statistics, transfers' results and RDMA's descriptors |
//! | `malloc` | nothing to call; the package `megablock-malloc`, which serves C and C++, turns it on |
//! | `cli` | the `megablock` command |

// The layers. Each uses only those above it.
//
//   base        the kinds of page; texts that are built on the stack
//   sys, sync   system calls and kernel facts; the loom switch and futex locks
//   meta        the allocator's own records and lists
//   mblock      address space, the state of each hugepage, free lists for each node, release
//   heap        size classes, spans, thread caches, large objects, scavenging
//   settings    the builder's values and the environment
//   stats       the figures, and how they print
//   process     ties heaps to the process: loading, threads, fork, helpers; off Linux, only its `forwarding`
//   profile     sampled heap profiles; the heap reaches it through hooks
//   failure     the one implementation of the error types
//   global      the global heap's public face, and its face for the package `megablock-malloc`
//   explicit    the public face of explicit heaps and of raw MBlocks
//   dma         pools, buffers, regions, registrars, devices in sysfs; uses `mblock`, not `heap`
//   metrics     exports the figures of the heap and of pools
//   pending     finishes accepted I/O at exit, and keeps the errors that nobody has taken
//   event_loop  lets tokio tasks share a queue of any layer below, and gives other event loops its descriptor
//   storage     direct file I/O; whether a path has a direct route to a GPU
//   dynamic     loads vendors' libraries
//   gpu         file to GPU and back: the vendor's direct route, else staged
//   rdma        registration, connections, flow-controlled transfers
//   pmem        durable remote writes
//   testing     the simulated kernel, and the drivers that tests and fuzzers share
//   manual      the pages of `docs/`, for rustdoc and as doctests
//
// From `base` to `settings`, nothing allocates or unwinds.
#![deny(unsafe_code)]
#![cfg_attr(loom, allow(dead_code, unused_imports, reason = "the models run the heap without a process"))]

/// Chooses between two sets of items. A macro of this name is one whose modules rustfmt follows.
macro_rules! cfg_if {
    (if #[cfg($condition:meta)] { $($then:item)* } else { $($otherwise:item)* }) => {
        $(#[cfg($condition)] $then)*
        $(#[cfg(not($condition))] $otherwise)*
    };
}

#[cfg(not(loom))]
mod global;

cfg_if! {
    if #[cfg(all(target_os = "linux", target_pointer_width = "64"))] {
        const HAS_HEAP: bool = true;

        mod base;
        #[cfg(feature = "dma")]
        pub mod dma;
        #[cfg(all(any(feature = "gpu", feature = "rdma"), not(loom)))]
        mod dynamic;
        #[cfg(all(any(feature = "storage", feature = "rdma"), not(loom)))]
        mod event_loop;
        #[cfg(not(loom))]
        mod explicit;
        mod failure;
        #[cfg(all(feature = "gpu", not(loom)))]
        pub mod gpu;
        mod heap;
        #[cfg(any(doc, doctest))]
        pub mod manual;
        pub mod mblock;
        mod meta;
        #[cfg(all(feature = "metrics", not(loom)))]
        pub mod metrics;
        #[cfg(all(any(feature = "storage", feature = "rdma"), not(loom)))]
        mod pending;
        #[cfg(all(feature = "pmem", not(loom)))]
        pub mod pmem;
        #[cfg(not(loom))]
        mod process;
        #[cfg(all(feature = "profile", not(loom)))]
        pub mod profile;
        #[cfg(all(feature = "rdma", not(loom)))]
        pub mod rdma;
        mod settings;
        mod stats;
        #[cfg(all(feature = "storage", not(loom)))]
        pub mod storage;
        mod sync;
        mod sys;
        #[cfg(any(test, fuzzing))]
        #[doc(hidden)]
        pub mod testing;

        #[cfg(not(loom))]
        pub use explicit::{Heap, HeapBuilder, HeapError, HeapErrorKind};
        #[cfg(all(feature = "malloc", not(loom)))]
        #[doc(hidden)]
        pub use global::malloc as __malloc;

        /// For the `megablock` command alone. It is no part of the API.
        #[cfg(feature = "cli")]
        #[doc(hidden)]
        pub mod __cli {
            pub use crate::pmem::ranges::{check_range, cut};
            pub use crate::settings::{parse_pages, parse_size};
            pub use crate::stats::Size;
            pub use crate::storage::preflight::{has_room, is_mistyped_device, remove_own};
            pub use crate::sys::numa::{bind_thread_memory, usable_nodes};
            pub use crate::dma::sysfs::{entries, name_of, text};
        }
    } else {
        const HAS_HEAP: bool = false;

        #[allow(dead_code, reason = "the heap uses more of it")]
        mod base;
        #[path = "process/forwarding.rs"]
        mod process;
        #[path = "settings/values.rs"]
        mod settings;
        #[allow(unused_imports, reason = "the heap uses more of it")]
        mod stats;

        #[cfg(feature = "cli")]
        compile_error!("the `megablock` command needs 64-bit Linux; leave the feature `cli` out");
    }
}

pub use base::backing::{Backing, FallbackCause};
#[cfg(not(loom))]
pub use global::{
    Megablock, counters, flush_thread_cache, reset_limit, reset_release_delay, set_limit, set_release_delay,
    stats, trim, trim_splitting_hugepages,
};
pub use stats::{Counters, Fallback, Hugepages, Part, Resident, SizeClass, Stats, Usage};
