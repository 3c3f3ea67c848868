//! An open GPU.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::pipeline::PipelinePool;
use super::runtime::{Context, Runtime};
use super::settings::CompatMode;
use super::{DeviceBuf, DeviceInfo, Error, ErrorKind, GpuBuilder};

pub(super) struct Shared {
    pub context: Arc<Context>,
    pub compat: CompatMode,
    pub pipelines: PipelinePool,
    scratch: OnceLock<DeviceBuf>,
}

/// An open GPU. Clones share it, and any thread may use it.
///
/// It works in the GPU's primary context, as CUDA's runtime, `cudarc` and PyTorch do, and leaves
/// each thread's current device as it found it. In a forked child every call fails.
#[derive(Clone)]
pub struct Gpu(pub(super) Arc<Shared>);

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

    pub(super) fn new(
        runtime: &'static Runtime,
        info: &'static DeviceInfo,
        settings: GpuBuilder,
    ) -> Result<Self, Error> {
        let (compat, context) = (CompatMode::read(runtime.vendor)?, Arc::new(Context::new(runtime, info)?));
        Ok(Self(Arc::new(Shared {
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

    /// Returns one aligned block of GPU memory for a trial read. The block is kept, because freeing GPU
    /// memory waits for every kernel.
    pub(super) fn scratch(&self, block: usize) -> Result<DeviceBuf, Error> {
        const TWO_OF_THE_LARGEST_BLOCKS: usize = 128 << 10;
        let whole =
            self.0.scratch.get().cloned().map_or_else(|| self.alloc(TWO_OF_THE_LARGEST_BLOCKS), Ok)?;
        let whole = self.0.scratch.get_or_init(|| whole);
        let skip = whole.address().wrapping_neg() as usize % block;
        whole.slice(skip..skip + block)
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

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gpu").field(self.info()).finish()
    }
}
