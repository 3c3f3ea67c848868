//! Pins a pool for the GPUs, and copies between its buffers and theirs.
#![allow(unsafe_code, reason = "hands host memory to the runtime")]

use std::sync::Arc;

use super::abi::{self, Code, Driver};
use super::order::{Memcpy, RawStream};
use super::runtime::Context;
use super::{DeviceBuf, Error, ErrorKind, Gpu};
use crate::dma::{Buffer, DmaBuf, DmaPool, Region, Registrar, RegistrarError, Registration};
use crate::stats::Size;

struct Pinner(Arc<Context>);

impl Registrar for Pinner {
    type Key = ();

    fn name(&self) -> &str {
        self.0.runtime.library.name
    }

    fn register(&self, region: &Region) -> Result<(), RegistrarError> {
        let mut code: Code = 0;
        let pin = |calls: &Driver| {
            // SAFETY: the pool deregisters the region before it unmaps it.
            code = unsafe { (calls.pin)(region.as_ptr(), region.size(), abi::PIN_PORTABLE) };
            code
        };
        let pinned = self.0.call(format_args!("pin {}", Size(region.size())), pin);
        if code == abi::ALREADY_PINNED {
            let problem =
                "it is pinned already, and one pin serves all of a vendor's GPUs; clone that PinnedPool";
            return Err(Error::new(ErrorKind::InvalidInput, "pin it again", problem).into());
        }
        Ok(pinned?)
    }

    fn deregister(&self, region: &Region, (): ()) -> Result<(), RegistrarError> {
        // SAFETY: every copy kept the registration alive.
        Ok(self.0.call("unpin a pool", |calls| unsafe { (calls.unpin)(region.as_ptr()) })?)
    }
}

/// A pool whose regions are pinned for all of a vendor's GPUs, now and as it grows.
///
/// The pin keeps the memory resident, so build the pool with `lock(false)` to be free of the
/// locked-memory limit. Clones share the pin.
///
/// ```no_run
/// let gpu = megablock::gpu::Gpu::open(0)?;
/// let pinned = gpu.pin(&megablock::dma::DmaPool::builder().lock(false).build()?)?;
/// pinned.upload(&pinned.pool().get_zeroed(4096)?, &gpu.alloc(4096)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct PinnedPool(Arc<Registration<Pinner>>);

impl Gpu {
    /// Pins a pool's regions, each once.
    ///
    /// # Errors
    ///
    /// If the runtime refuses a region. Those before it are then unpinned.
    pub fn pin(&self, pool: &DmaPool) -> Result<PinnedPool, Error> {
        PinnedPool::new(&self.0.context, pool)
    }
}

impl PinnedPool {
    pub(super) fn new(context: &Arc<Context>, pool: &DmaPool) -> Result<Self, Error> {
        Ok(Self(Arc::new(pool.attach(Pinner(Arc::clone(context)))?)))
    }

    /// The pool.
    #[must_use]
    pub fn pool(&self) -> &DmaPool {
        self.0.pool()
    }

    /// Copies all of `from` to the start of `to`, and waits for that.
    ///
    /// # Errors
    ///
    /// If `from` is of another pool or longer than `to`, or the GPU fails.
    pub fn upload(&self, from: &impl Buffer, to: &DeviceBuf) -> Result<(), Error> {
        let copy = self.plan_upload(from, to)?;
        // SAFETY: both are borrowed until the copy is done.
        unsafe { copy_and_wait(to.context(), copy) }
    }

    /// Fills `to` from the start of `from`, and waits for that.
    ///
    /// # Errors
    ///
    /// If `to` is of another pool or longer than `from`, or the GPU fails.
    pub fn download(&self, from: &DeviceBuf, to: &mut DmaBuf) -> Result<(), Error> {
        let copy = self.plan_download(from, to)?;
        // SAFETY: both are borrowed until the copy is done.
        unsafe { copy_and_wait(from.context(), copy) }
    }

    pub(super) fn plan_upload(&self, from: &impl Buffer, to: &DeviceBuf) -> Result<Memcpy, Error> {
        self.check(from, to).map(|()| Memcpy::ToGpu {
            from: from.as_ptr(),
            to: to.address(),
            len: from.len(),
        })
    }

    pub(super) fn plan_download(&self, from: &DeviceBuf, to: &mut DmaBuf) -> Result<Memcpy, Error> {
        self.check(to, from).map(|()| Memcpy::FromGpu {
            from: from.address(),
            len: to.len(),
            to: to.as_mut_ptr(),
        })
    }

    fn check(&self, host: &impl Buffer, device: &DeviceBuf) -> Result<(), Error> {
        if self.0.key(host).is_none() || self.0.registrar().0.info.vendor != device.context().info.vendor {
            let problem = "it is not pinned for this GPU; take it from the pool that was pinned";
            return Err(Error::new(ErrorKind::InvalidInput, "copy a host buffer", problem));
        }
        device.slice(..host.len()).map(drop)
    }
}

/// # Safety
///
/// As for [`RawStream::copy`], for the length of this call.
unsafe fn copy_and_wait(context: &Arc<Context>, copy: Memcpy) -> Result<(), Error> {
    // SAFETY: every thread has this stream. The wait fails only if the context is dead, and then no
    // copy is still running.
    unsafe {
        let stream = RawStream::borrowed(context, std::ptr::without_provenance_mut(abi::STREAM_PER_THREAD));
        stream.copy(copy).and_then(|()| stream.wait())
    }
}
