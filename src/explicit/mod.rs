//! The public faces of explicit heaps: [`Heap`] for objects, and [`MBlockAllocator`] for MBlocks.

#[cfg(feature = "allocator-api2")]
mod allocator_api;
mod builder;
mod error;
mod heap;
mod mblocks;

pub use builder::HeapBuilder;
pub use error::{HeapError, HeapErrorKind};
pub use heap::Heap;
pub use mblocks::{MBLOCK_SIZE, MBlockAllocator, MBlockRun};
