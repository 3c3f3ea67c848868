//! Bounce buffers on the GPU, for direct reads whose targets are not aligned.
//!
//! They are kept between calls, because freeing GPU memory waits for every kernel, and because the file library
//! registers only memory that is reused.
#![allow(unsafe_code, reason = "starts copies on the GPU")]

use std::sync::Arc;

use super::buffer::DeviceBuf;
use super::error::Error;
use super::order::{Memcpy, RawStream};
use super::runtime::Context;
use super::settings::{GpuBuilder, LARGEST_BLOCK};
use crate::sync::blocking::Mutex;

pub(super) struct Bounce {
    pub buf: DeviceBuf,
    stream: RawStream,
}

impl Bounce {
    /// Makes the copies, and waits for them. If that cannot be done, all of their memory is abandoned.
    ///
    /// # Safety
    ///
    /// Each copy goes from this buffer to one of `targets`.
    pub unsafe fn copy_out(&self, copies: &[Memcpy], targets: &[&DeviceBuf]) -> Result<(), Error> {
        // SAFETY: both sides are borrowed until the stream has been waited for, and are leaked otherwise.
        let started = copies.iter().try_for_each(|&copy| unsafe { self.stream.copy(copy) });
        let waited = self.stream.wait();
        if waited.is_err() && self.stream.wait().is_err() {
            targets.iter().copied().chain([&self.buf]).for_each(DeviceBuf::abandon);
        }
        started.and(waited)
    }
}

pub(super) struct BouncePool {
    context: Arc<Context>,
    len: usize,
    most_kept: usize,
    idle: Mutex<Vec<Bounce>>,
}

impl BouncePool {
    pub fn new(context: &Arc<Context>, settings: &GpuBuilder) -> Self {
        let (len, most_kept) = (settings.chunk_size * settings.depth, settings.staging_pipelines);
        Self { context: Arc::clone(context), len, most_kept, idle: Mutex::new(Vec::new()) }
    }

    pub fn take(&self) -> Result<Bounce, Error> {
        if let Some(bounce) = self.idle.lock().pop() {
            return Ok(bounce);
        }
        let buf = DeviceBuf::alloc_aligned(&self.context, self.len, LARGEST_BLOCK).map_err(|error| {
            error.advising("it is a scatter read's bounce buffer, so lower chunk_size or depth")
        })?;
        Ok(Bounce { buf, stream: RawStream::new(&self.context)? })
    }

    pub fn keep(&self, bounce: Bounce) {
        let mut idle = self.idle.lock();
        if idle.len() < self.most_kept {
            idle.push(bounce);
        }
    }
}
