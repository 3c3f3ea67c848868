//! Pins a pool for the GPUs, and copies between its buffers and theirs.
#![allow(unsafe_code, reason = "hands host memory to the runtime")]

use std::mem;
use std::sync::Arc;

use super::abi::{self, Code, Driver};
use super::buffer::DeviceBuf;
use super::error::{Error, ErrorKind};
use super::order::{Memcpy, RawStream};
use super::runtime::Context;
use crate::dma::{
    Buffer, DmaBuf, DmaPool, ErrorCopier, Region, Registrar, RegistrarError, Registration, clone_error,
};
use crate::failure::catch_panic;
use crate::stats::Size;
use crate::sync::blocking::Mutex;

struct Pinner {
    context: Arc<Context>,
    /// The streams of blocking copies, of any of the vendor's GPUs. Each thread's own default stream would need no
    /// list, but that waits for the kernels on the legacy default stream.
    idle_streams: Mutex<Vec<RawStream>>,
}

impl Registrar for Pinner {
    type Key = ();

    fn name(&self) -> &str {
        self.context.runtime.library.name
    }

    fn register(&self, region: &Region) -> Result<(), RegistrarError> {
        let mut code: Code = 0;
        let pin = |calls: &Driver| {
            // SAFETY: the pool deregisters the region before it unmaps it.
            code = unsafe { (calls.pin)(region.as_ptr(), region.size(), abi::PIN_PORTABLE) };
            code
        };
        let pinned = self.context.call(format_args!("pin {}", Size(region.size())), pin);
        if code == abi::ALREADY_PINNED {
            let problem =
                "it is pinned already, and one pin serves all of a vendor's GPUs; clone that PinnedPool";
            return Err(Error::new(ErrorKind::InvalidInput, "pin it again", problem).into());
        }
        Ok(pinned?)
    }

    fn error_copier(&self) -> Option<ErrorCopier> {
        Some(clone_error::<Error>)
    }

    fn deregister(&self, region: &Region, (): ()) -> Result<(), RegistrarError> {
        // SAFETY: every copy kept the registration alive.
        Ok(self.context.call("unpin a pool", |calls| unsafe { (calls.unpin)(region.as_ptr()) })?)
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

impl PinnedPool {
    pub(super) fn new(context: &Arc<Context>, pool: &DmaPool) -> Result<Self, Error> {
        Ok(Self(Arc::new(
            pool.attach(Pinner { context: Arc::clone(context), idle_streams: Mutex::default() })?,
        )))
    }

    /// The pool.
    #[must_use]
    pub fn pool(&self) -> &DmaPool {
        self.0.pool()
    }

    /// Copies all of `from` to the start of `to`, and waits for that. It does not wait for your kernels.
    ///
    /// # Errors
    ///
    /// If `from` is of another pool or longer than `to`, or the GPU fails. The call returns only once
    /// the copy has ended or the GPU's context is dead.
    pub fn upload(&self, from: &impl Buffer, to: &DeviceBuf) -> Result<(), Error> {
        let (copy, stream) = (self.plan_upload(from, to)?, self.take_stream(to)?);
        // SAFETY: both are borrowed until the stream has stopped.
        unsafe { stream.copy(copy) }?;
        stream.wait().inspect_err(|_| self.outlast(&stream, to))?;
        self.keep_stream(stream);
        Ok(())
    }

    /// Fills `to` from the start of `from`, and waits for that. It does not wait for your kernels.
    ///
    /// # Errors
    ///
    /// If `to` is of another pool or longer than `from`, or the GPU fails. If the copy may then still be
    /// queued, its target is leaked, and `to` becomes a zeroed buffer of the same length from the pool.
    /// If the pool has none, the call returns only once the copy has ended or the GPU's context is dead.
    pub fn download(&self, from: &DeviceBuf, to: &mut DmaBuf) -> Result<(), Error> {
        let (copy, stream) = (self.plan_download(from, to)?, self.take_stream(from)?);
        // SAFETY: both are borrowed until the stream has stopped, or else are leaked.
        unsafe { stream.copy(copy) }?;
        stream.wait().inspect_err(|_| {
            // Growing the pool runs the program's registrars, which may panic.
            match catch_panic(|| self.spare_like(to)).flatten() {
                Some(spare) => mem::forget((mem::replace(to, spare), from.clone(), self.clone())),
                None => self.outlast(&stream, from),
            }
        })?;
        self.keep_stream(stream);
        Ok(())
    }

    fn take_stream(&self, device: &DeviceBuf) -> Result<RawStream, Error> {
        let context = device.context();
        context.runtime.check_process()?;
        let mut idle = self.0.registrar().idle_streams.lock();
        let found = idle.iter().position(|stream| std::ptr::eq(stream.context.info, context.info));
        let stream = found.map(|index| idle.swap_remove(index));
        drop(idle);
        stream.map_or_else(|| RawStream::new(context), Ok)
    }

    fn keep_stream(&self, stream: RawStream) {
        self.0.registrar().idle_streams.lock().push(stream);
    }

    /// Drops this clone, and returns the pin if it was the last.
    #[cfg(feature = "tokio")]
    pub(crate) fn into_last(self) -> Option<impl Send> {
        Arc::into_inner(self.0)
    }

    fn spare_like(&self, buf: &DmaBuf) -> Option<DmaBuf> {
        let mut spare = self.pool().get_zeroed(buf.capacity()).ok()?;
        spare.set_len(buf.len()).ok().map(|()| spare)
    }

    /// Keeps a borrowed host buffer from its owner until the stream can no longer touch it.
    fn outlast(&self, stream: &RawStream, device: &DeviceBuf) {
        if !stream.wait_until_stopped() {
            device.abandon();
            mem::forget(self.clone());
        }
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
        if self.0.key(host).is_none()
            || self.0.registrar().context.info.vendor != device.context().info.vendor
        {
            let problem = "it is not pinned for this GPU; take it from the pool that was pinned";
            return Err(Error::new(ErrorKind::InvalidInput, "copy a host buffer", problem));
        }
        device.check_usable()?;
        device.slice(..host.len()).map(drop)
    }
}
