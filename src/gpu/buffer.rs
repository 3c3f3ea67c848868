//! Memory on a GPU.
#![allow(unsafe_code, reason = "allocates and frees GPU memory")]

use std::any::Any;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::error::{Error, ErrorKind};
use super::library::FileLibrary;
use super::runtime::Context;
use crate::dma::bounds::resolve;
use crate::stats::Size;
use crate::sync::blocking::Mutex;

type Attachments = Vec<Box<dyn Any + Send + Sync>>;

struct Allocation {
    context: Arc<Context>,
    start: u64,
    len: usize,
    /// The owner of another library's memory. It is `None` if this crate must free the memory.
    foreign_owner: Option<Box<dyn Send + Sync>>,
    /// The bytes that the file library has been asked to move.
    direct_bytes: AtomicUsize,
    known_to: OnceLock<Option<&'static FileLibrary>>,
    is_abandoned: AtomicBool,
    /// What other devices know of the memory. It is dropped before the memory is freed.
    attachments: Mutex<Attachments>,
}

/// A range of GPU memory. Clones and slices share it, and it is freed with the last of them.
///
/// A queued operation holds a clone, so the memory cannot go away under it. Operations that overlap
/// in time and place leave some mixture of their bytes. If the end of an operation cannot be waited
/// for, the whole allocation is leaked, and further transfers refuse it.
#[derive(Clone)]
pub struct DeviceBuf {
    allocation: Arc<Allocation>,
    skip: usize,
    len: usize,
}

impl DeviceBuf {
    pub(super) fn alloc(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let (mut start, action) = (0, format_args!("allocate {} on {}", Size(len), context.info));
        // SAFETY: the output is live.
        context.call(action, |calls| unsafe { (calls.alloc)(&raw mut start, len.max(1)) })?;
        // SAFETY: the memory was just allocated.
        Ok(unsafe { Self::new(context, start, len, None) })
    }

    pub(super) fn alloc_aligned(context: &Arc<Context>, len: usize, align: usize) -> Result<Self, Error> {
        let whole = Self::alloc(context, len + align)?;
        let skip = whole.address().wrapping_neg() as usize % align;
        whole.slice(skip..skip + len)
    }

    /// # Safety
    ///
    /// The range is memory of this context. The owner keeps it so, or else it is the result's to free.
    pub(super) unsafe fn new(
        context: &Arc<Context>,
        start: u64,
        len: usize,
        foreign_owner: Option<Box<dyn Send + Sync>>,
    ) -> Self {
        let allocation = Allocation {
            context: Arc::clone(context),
            start,
            len,
            foreign_owner,
            direct_bytes: AtomicUsize::new(0),
            known_to: OnceLock::new(),
            is_abandoned: AtomicBool::new(false),
            attachments: Mutex::default(),
        };
        Self { allocation: Arc::new(allocation), skip: 0, len }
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

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.allocation.context
    }

    /// Drops this clone, and returns the allocation if it was the last.
    #[cfg(feature = "tokio")]
    pub(crate) fn into_last(self) -> Option<impl Send> {
        Arc::into_inner(self.allocation)
    }

    /// Leaks the allocation and bars it from transfers, because work on it may still be queued.
    pub(super) fn abandon(&self) {
        self.allocation.is_abandoned.store(true, Relaxed);
        std::mem::forget(self.clone());
    }

    pub(crate) fn check_usable(&self) -> Result<(), Error> {
        if !self.allocation.is_abandoned.load(Relaxed) {
            return Ok(());
        }
        let problem =
            "a wait for the GPU failed, so an earlier transfer may still touch it; allocate another";
        Err(Error::new(ErrorKind::Driver, "use a GPU buffer", problem))
    }

    /// The allocation's start, as the file library wants it for a call of `len` bytes, and this part's offset.
    ///
    /// A registration pays only for memory that is reused. So memory of our own is registered once more
    /// bytes pass through it than it holds.
    pub(super) fn base_for(&self, library: &'static FileLibrary, len: usize) -> (u64, usize) {
        let whole = &*self.allocation;
        if whole.foreign_owner.is_none() && whole.direct_bytes.fetch_add(len, Relaxed) + len > whole.len {
            // SAFETY: the drop removes the buffer before it frees it.
            let add = |_current| unsafe { library.add_buffer(whole.start, whole.len) };
            whole.known_to.get_or_init(|| whole.context.enter().is_ok_and(add).then_some(library));
        }
        (whole.start, self.skip)
    }
}

#[cfg(feature = "rdma")]
impl DeviceBuf {
    /// All of the memory that this is a part of.
    pub(crate) fn allocation(&self) -> Self {
        Self { allocation: Arc::clone(&self.allocation), skip: 0, len: self.allocation.len }
    }

    /// An attachment must not hold the buffer, or neither would ever be freed.
    pub(crate) fn attachments(&self) -> crate::sync::blocking::MutexGuard<'_, Attachments> {
        self.allocation.attachments.lock()
    }

    pub(crate) fn gpu_info(&self) -> &'static super::DeviceInfo {
        self.context().info
    }
}

impl fmt::Debug for DeviceBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuf({} bytes at {:#x} on {})", self.len, self.address(), self.context().info)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        drop(std::mem::take(&mut self.attachments));
        let Some(Ok(_current)) = self.foreign_owner.is_none().then(|| self.context.enter()) else { return };
        let library = self.known_to.get().copied().flatten();
        // SAFETY: the memory is ours, and every operation on it held a reference. It is leaked if the
        // file library still knows it.
        unsafe {
            if library.is_none_or(|library| library.remove_buffer(self.start, self.len)) {
                (self.context.runtime.calls.free)(self.start);
            }
        }
    }
}
