//! Moves files to and from GPU memory, on NVIDIA and AMD, and says which route ran and why.
//!
//! **This module has not run on a real GPU yet**, only against a stand-in driver.
//!
//! ```no_run
//! use megablock::gpu::Gpu;
//! use megablock::storage::DirectFile;
//!
//! let gpu = Gpu::open(0)?;
//! let file = gpu.register(&DirectFile::open("weights.bin")?)?;
//! let weights = gpu.alloc(file.file().size()? as usize)?;
//! let transfer = file.read_at(&weights, 0)?;
//! println!("{transfer}"); // The bytes on each route, and the reason for any fallback.
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The *direct* route goes from the disk to the GPU, through cuFile or hipFile. The *staged* route
//! goes through pinned hugepages, with the disk and the copies at work together.
//!
//! Blocking calls do not wait for your kernels. Finish those first, or use a [`Stream`].

// The files. Each uses only those above it.
//
//   abi, error, plan     the vendors' C interfaces; errors; the cutting of ranges
//   transfer, settings   results; the builder and the vendors' variables
//   runtime, order       CUDA or HIP: GPUs and contexts; streams and events
//   library, direct      cuFile or hipFile; its files and calls
//   software             what is installed, and what that rules out
//   buffer, export, pin  GPU memory; its dma-bufs; pinned pools and their copies
//   staged               the staging pipeline, as steps between copies
//   gate, pipeline       where those steps run: on a stream, or on the caller's thread
//   bounce, watcher      bounce buffers on the GPU; a descriptor for a stream's events
//   device, file         an open GPU; a registered file
//   request              a read or a write, cut into routes
//   batch, scatter       the blocking calls; the read of many unaligned ranges
//   stream, async_stream the calls on a stream; the same for tokio

mod abi;
#[cfg(feature = "tokio")]
mod async_stream;
mod batch;
mod bounce;
mod buffer;
#[cfg(test)]
mod conformance;
mod device;
mod direct;
mod error;
mod export;
mod file;
mod gate;
mod library;
mod order;
mod pin;
mod pipeline;
mod plan;
mod request;
mod runtime;
mod scatter;
mod settings;
mod software;
mod staged;
mod stream;
mod transfer;
mod watcher;

#[cfg(feature = "tokio")]
pub use async_stream::AsyncStream;
pub use buffer::DeviceBuf;
pub use device::Gpu;
pub use error::{Error, ErrorKind};
pub use export::DmaBufExport;
pub use file::{FileOptions, GpuFile};
pub use pin::PinnedPool;
pub use request::Request;
pub use runtime::DeviceInfo;
pub use scatter::Scattered;
pub use settings::{GpuBuilder, Policy};
pub use software::{devices, file_library, runtime_library};
pub use stream::{Completion, Stream};
pub use transfer::{StagedCause, Transfer};

pub use crate::storage::Vendor;

crate::event_loop::raw_fd::raw_fd_from_as_fd!(Stream);
#[cfg(feature = "tokio")]
crate::event_loop::raw_fd::raw_fd_from_as_fd!(AsyncStream);
