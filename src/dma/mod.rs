//! A pool of locked, 4096-aligned buffers on hugepages, registered with each device once.
//!
//! ```
//! use megablock::dma::DmaPool;
//!
//! let pool = DmaPool::builder().capacity(2 << 20).build()?;
//! let mut buf = pool.get(8192)?;
//! buf.fill(7);
//! assert_eq!(buf.as_ptr().addr() % 4096, 0);
//! drop(buf); // Back to the pool.
//! println!("{}", pool.stats());
//! # Ok::<(), megablock::dma::Error>(())
//! ```
//!
//! The pool works whatever the global allocator is. Its memory comes in *regions*, each a run of
//! whole hugepages, and a buffer lies within one region. A [`Registrar`] tells a device of each.

// Each file uses only those before it:
//
//   switch, threads, fork, bounds, piece, table, ranges, plan   what the rest is built from
//   error, stats, sysfs, device, memory, region, registrar      regions, and where they come from
//   bin, cache, depot, packing, free_list, backoff, central     where free pieces lie
//   shared, growth                                              a pool's state, and how it changes size
//   buf, frozen, traits, buffers                                buffers
//   pool, batch, grower, wait, registration, builder, weak      the handle, and the ways to use it

mod backoff;
mod batch;
mod bin;
pub(crate) mod bounds;
mod buf;
mod buffers;
mod builder;
mod cache;
mod central;
mod depot;
mod device;
mod error;
mod fork;
mod free_list;
mod frozen;
mod grower;
mod growth;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod packing;
mod piece;
mod plan;
mod pool;
mod ranges;
mod region;
mod registrar;
mod registration;
mod shared;
mod stats;
mod switch;
pub(crate) mod sysfs;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;
mod threads;
mod traits;
mod wait;
#[cfg(all(feature = "metrics", not(loom)))]
mod weak;

pub use batch::{Batch, IntoIter};
pub use buf::{Buffer, DmaBuf};
pub use buffers::Buffers;
pub use builder::PoolBuilder;
#[cfg(feature = "rdma")]
pub(crate) use device::node_of;
#[cfg(all(any(feature = "gpu", feature = "rdma"), not(loom)))]
pub(crate) use error::clone_error;
pub use error::{Error, ErrorCopier, ErrorKind, RegistrarError};
#[cfg(all(any(feature = "storage", feature = "rdma"), not(loom)))]
pub(crate) use fork::Generation;
pub use frozen::FrozenBuf;
#[cfg(all(any(feature = "storage", feature = "rdma"), not(loom)))]
pub(crate) use memory::lock_limit;
pub use piece::ALIGNMENT;
pub use pool::DmaPool;
pub use region::Region;
pub use registrar::Registrar;
pub use registration::Registration;
pub use stats::{PoolFallback, PoolStats, RegionStats};
pub use wait::GetFuture;
#[cfg(all(feature = "metrics", not(loom)))]
pub(crate) use weak::WeakPool;
#[cfg(any(test, fuzzing))]
pub(crate) use {memory::Memory, memory::Supplier, plan::Plan};
