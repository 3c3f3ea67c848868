//! An open GPU, and the ways to get its memory.
#![allow(unsafe_code, reason = "takes another library's memory on trust")]

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::bounce::BouncePool;
use super::buffer::DeviceBuf;
use super::error::{Error, ErrorKind};
use super::pin::PinnedPool;
use super::pipeline::PipelinePool;
use super::runtime::{Context, DeviceInfo, Runtime};
use super::settings::{CompatMode, GpuBuilder, LARGEST_BLOCK};
use crate::dma::DmaPool;
use crate::storage::Vendor;

pub(super) struct Shared {
    pub context: Arc<Context>,
    pub compat: CompatMode,
    pub pipelines: PipelinePool,
    pub bounces: BouncePool,
    scratch: OnceLock<DeviceBuf>,
}

/// An open GPU. Clones share it, and any thread may use it.
///
/// It works in the GPU's primary context, as CUDA's runtime, `cudarc` and PyTorch do, and leaves
/// each thread's current device as it found it. In a forked child every call fails.
#[derive(Clone)]
pub struct Gpu(pub(super) Arc<Shared>);

impl GpuBuilder {
    /// Opens the GPU of this number, counted from 0.
    ///
    /// # Errors
    ///
    /// If there is no such GPU, or a setting or a vendor's variable is invalid.
    pub fn open(&self, index: usize) -> Result<Gpu, Error> {
        let refuse = |kind, problem: &str| Err(Error::new(kind, format_args!("open GPU {index}"), problem));
        let settings = match self.checked() {
            Ok(settings) => settings,
            Err(limits) => return refuse(ErrorKind::InvalidInput, limits),
        };
        let mut problems = Vec::new();
        for &vendor in Vendor::ALL.iter().filter(|&&vendor| self.vendor.is_none_or(|chosen| chosen == vendor))
        {
            match Runtime::of(vendor).map(|runtime| (runtime, runtime.devices.get(index))) {
                Ok((runtime, Some(info))) => return Gpu::new(runtime, info, settings),
                Ok((runtime, None)) => {
                    let last = runtime.devices.len() - 1;
                    return refuse(
                        ErrorKind::NoGpu,
                        &format!("{vendor}'s GPUs are numbered from 0 to {last}"),
                    );
                }
                Err(problem) => problems.push(format!("{vendor}: {problem}")),
            }
        }
        refuse(ErrorKind::NoGpu, &problems.join(". "))
    }
}

impl Gpu {
    /// Opens the GPU of this number with the default settings.
    ///
    /// # Errors
    ///
    /// As for [`GpuBuilder::open`].
    pub fn open(index: usize) -> Result<Self, Error> {
        Self::builder().open(index)
    }

    /// The default settings: any vendor, and up to four staging pipelines of 32 MiB.
    pub fn builder() -> GpuBuilder {
        GpuBuilder::default()
    }

    fn new(
        runtime: &'static Runtime,
        info: &'static DeviceInfo,
        settings: GpuBuilder,
    ) -> Result<Self, Error> {
        let (compat, context) = (CompatMode::read(runtime.vendor)?, Arc::new(Context::new(runtime, info)?));
        Ok(Self(Arc::new(Shared {
            bounces: BouncePool::new(&context, &settings),
            pipelines: PipelinePool::new(&context, settings),
            context,
            compat,
            scratch: OnceLock::new(),
        })))
    }

    /// Which GPU it is.
    #[must_use]
    pub fn info(&self) -> &DeviceInfo {
        self.0.context.info
    }

    /// Allocates GPU memory. Its contents are unspecified.
    ///
    /// # Errors
    ///
    /// If the GPU has no such room.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuf, Error> {
        DeviceBuf::alloc(&self.0.context, len)
    }

    /// Pins a pool's regions, each once.
    ///
    /// # Errors
    ///
    /// If the runtime refuses a region. Those before it are then unpinned.
    pub fn pin(&self, pool: &DmaPool) -> Result<PinnedPool, Error> {
        PinnedPool::new(&self.0.context, pool)
    }

    /// Returns one aligned block of GPU memory for a trial read. The block is kept, because freeing GPU
    /// memory waits for every kernel.
    pub(super) fn scratch(&self, block: usize) -> Result<DeviceBuf, Error> {
        let made = || DeviceBuf::alloc_aligned(&self.0.context, LARGEST_BLOCK, LARGEST_BLOCK);
        let whole = self.0.scratch.get().cloned().map_or_else(made, Ok)?;
        self.0.scratch.get_or_init(|| whole).slice(..block)
    }

    /// Checks that a file or buffer that belongs to `owner` may be used with this GPU.
    pub(super) fn check_owns(&self, owner: &DeviceInfo, what: &str) -> Result<(), Error> {
        if std::ptr::eq(self.info(), owner) {
            return self.0.context.runtime.check_process();
        }
        let problem = format_args!("it belongs to {owner}; make one for each GPU");
        Err(Error::new(ErrorKind::InvalidInput, format_args!("use {what} on {}", self.info()), problem))
    }
}

impl DeviceBuf {
    /// Opens the memory's GPU again, with the default settings.
    #[cfg(feature = "rdma")]
    pub(crate) fn open_gpu(&self) -> Result<Gpu, Error> {
        Gpu::new(self.context().runtime, self.context().info, GpuBuilder::default())
    }

    /// Wraps another library's memory. `owner`, such as an `Arc` of a `cudarc` slice, is dropped
    /// after the last clone and the last operation.
    ///
    /// # Safety
    ///
    /// The range is device memory in this GPU's primary context, and stays so until `owner` is
    /// dropped. No reference of the host points into it.
    #[must_use]
    pub unsafe fn from_raw(gpu: &Gpu, address: u64, len: usize, owner: impl Send + Sync + 'static) -> Self {
        // SAFETY: the caller passes memory of this GPU's primary context, which `owner` keeps alive.
        unsafe { Self::new(&gpu.0.context, address, len, Some(Box::new(owner))) }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(self.info()).finish()
    }
}
