//! Memory on a GPU.
#![allow(unsafe_code, reason = "allocates, exports and frees GPU memory")]

use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use super::abi::HANDLE_DMA_BUF;
use super::direct::VendorFiles;
use super::runtime::Context;
use super::{Error, ErrorKind, Gpu};
use crate::dma::bounds::resolve;
use crate::stats::Size;
use crate::sys::memory::page_size;

struct Allocation {
    context: Arc<Context>,
    start: u64,
    len: usize,
    /// The owner of another library's memory. It is `None` if this crate must free the memory.
    foreign_owner: Option<Box<dyn Send + Sync>>,
    known_to: OnceLock<Option<&'static VendorFiles>>,
}

/// A range of GPU memory. Clones and slices share it, and it is freed with the last of them.
///
/// A queued operation holds a clone, so the memory cannot go away under it. Operations that overlap
/// in time and place leave some mixture of their bytes.
#[derive(Clone)]
pub struct DeviceBuf {
    allocation: Arc<Allocation>,
    skip: usize,
    len: usize,
}

impl Gpu {
    /// Allocates GPU memory. Its contents are unspecified.
    ///
    /// # Errors
    ///
    /// If the GPU has no such room.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuf, Error> {
        let (mut start, action) = (0, format_args!("allocate {} on {}", Size(len), self.info()));
        // SAFETY: the output is live.
        self.0.context.call(action, |calls| unsafe { (calls.alloc)(&raw mut start, len.max(1)) })?;
        Ok(DeviceBuf::new(self, start, len, None))
    }
}

impl DeviceBuf {
    fn new(gpu: &Gpu, start: u64, len: usize, foreign_owner: Option<Box<dyn Send + Sync>>) -> Self {
        let allocation = Allocation {
            context: Arc::clone(&gpu.0.context),
            start,
            len,
            foreign_owner,
            known_to: OnceLock::new(),
        };
        Self { allocation: Arc::new(allocation), skip: 0, len }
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
        Self::new(gpu, address, len, Some(Box::new(owner)))
    }

    /// The address on the GPU, for kernels.
    #[must_use]
    pub fn address(&self) -> u64 {
        self.allocation.start + self.skip as u64
    }

    /// The length in bytes.
    #[must_use]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of this memory, at any offset.
    ///
    /// # Errors
    ///
    /// If the range is backwards or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let part = resolve(range, self.len).map_err(|asked| {
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("take {asked:?} of a GPU buffer"),
                format_args!("it has {} bytes", self.len),
            )
        })?;
        Ok(Self { allocation: Arc::clone(&self.allocation), skip: self.skip + part.start, len: part.len() })
    }

    /// Exports the memory as a dma-buf, for another device such as an RDMA card. Keep this buffer
    /// for as long as that uses it.
    ///
    /// # Errors
    ///
    /// Unless the address and the length are whole pages, and the GPU and its driver can export.
    pub fn export_dma_buf(&self) -> Result<OwnedFd, Error> {
        const ACTION: &str = "export GPU memory as a dma-buf";
        let (context, page, mut fd) = (self.context(), page_size(), -1);
        if self.is_empty() || !(self.address() as usize | self.len).is_multiple_of(page) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                ACTION,
                format_args!("align its address and length to {page}"),
            ));
        }
        let export = context
            .runtime
            .export
            .as_ref()
            .map_err(|problem| Error::new(ErrorKind::Driver, ACTION, problem))?;
        let action = format_args!("{ACTION}, which needs a data-centre GPU and the open kernel driver");
        // SAFETY: the range is live GPU memory, and the output is live.
        context.call(action, |_| unsafe {
            (export.handle)(&raw mut fd, self.address(), self.len, HANDLE_DMA_BUF, 0)
        })?;
        // SAFETY: the call has made the descriptor for us.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.allocation.context
    }

    /// The allocation's start, as the vendor's library wants it, and this part's offset from that.
    /// Memory of our own is registered with the library on its first use.
    pub(super) fn base_for(&self, files: &'static VendorFiles) -> (u64, usize) {
        let Allocation { context, start, len, foreign_owner, known_to } = &*self.allocation;
        // SAFETY: the drop removes the buffer before it frees it.
        let add = |_current| unsafe { files.add_buffer(*start, *len) };
        known_to.get_or_init(|| (foreign_owner.is_none() && context.enter().is_ok_and(add)).then_some(files));
        (*start, self.skip)
    }
}

impl fmt::Debug for DeviceBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuf({} bytes at {:#x} on {})", self.len, self.address(), self.context().info)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.foreign_owner.is_none() {
            // SAFETY: the memory is ours, and every operation on it held a reference.
            let _ = self.context.call("", |calls| unsafe {
                self.known_to.get().into_iter().flatten().for_each(|files| files.remove_buffer(self.start));
                (calls.free)(self.start)
            });
        }
    }
}
