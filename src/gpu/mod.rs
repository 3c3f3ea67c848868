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

mod abi;
mod batch;
mod buffer;
#[cfg(test)]
mod conformance;
mod device;
mod direct;
mod error;
mod file;
mod order;
mod pin;
mod pipeline;
mod plan;
mod request;
mod runtime;
mod settings;
mod staged;
mod stream;
mod stream_pipeline;
pub(crate) mod survey;
mod transfer;

pub use buffer::DeviceBuf;
pub use device::Gpu;
pub use error::{Error, ErrorKind};
pub use file::{FileOptions, GpuFile};
pub use pin::PinnedPool;
pub use request::Request;
pub use settings::{GpuBuilder, Policy};
pub use stream::{Completion, Stream};
pub use survey::{DeviceInfo, devices};
pub use transfer::{StagedCause, Transfer};

pub use crate::storage::Vendor;
