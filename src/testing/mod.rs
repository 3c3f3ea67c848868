//! What the property tests, the loom models and the fuzz targets share: a simulated kernel, and
//! drivers that read operations from bytes and check each result against a simple model.
#![allow(missing_docs, reason = "exists only in test and fuzz builds")]

mod heap_driver;
mod machine;
mod mblock_driver;
mod offers;
mod parsers;
#[cfg(feature = "dma")]
mod pool_driver;
#[cfg(feature = "dma")]
pub(crate) mod pool_rig;
pub(crate) mod samples;
mod script;
mod shape;
mod simulated;

pub use heap_driver::drive_heap;
#[cfg(test)]
pub(crate) use heap_driver::{Thread, new_heap};
#[cfg(all(test, not(loom)))]
pub(crate) use heap_driver::{fork, new_heap_with};
pub use mblock_driver::drive_mblocks;
#[cfg(all(feature = "storage", not(loom)))]
pub use parsers::drive_block_stack;
pub use parsers::{drive_settings, drive_smaps, drive_thp_mode};
#[cfg(feature = "dma")]
pub use pool_driver::drive_pool;
#[cfg(test)]
pub(crate) use script::for_each_seed;
#[cfg(all(test, not(loom)))]
pub(crate) use shape::Shape;
pub(crate) use simulated::{Simulated, lasting};

#[cfg(all(feature = "pmem", not(loom)))]
pub use crate::pmem::model::drive_pmem;

/// loom's default stack is too small for the constructors of a heap or a pool.
#[cfg(all(test, loom))]
pub(crate) fn spawn<R: Send + 'static>(
    run: impl FnOnce() -> R + Send + 'static,
) -> loom::thread::JoinHandle<R> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(run).unwrap()
}
