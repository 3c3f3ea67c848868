//! A stream's side of an event loop: its descriptor, and what `AsyncStream` needs of it.

use std::os::fd::{AsFd, BorrowedFd};

use super::Stream;
use crate::gpu::Error;
use crate::gpu::watcher::Watcher;
use crate::storage;
#[cfg(feature = "tokio")]
use {
    super::Operation,
    crate::gpu::order::Event,
    crate::gpu::{DeviceBuf, PinnedPool},
    std::sync::Arc,
};

impl Stream {
    /// A descriptor for an event loop. When it is readable, call [`poll`](Self::poll) until that gives `None`.
    /// It may be readable for nothing. A thread waits for the GPU on its behalf.
    ///
    /// # Errors
    ///
    /// If no descriptor or thread can be had.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        if let Some(watcher) = self.live_watcher() {
            return Ok(watcher.as_fd());
        }
        self.raw.context.runtime.check_process()?;
        let watcher = Watcher::new().map_err(|error| storage::Error::os("watch a stream", error))?;
        self.operations.iter().for_each(|operation| watcher.watch(operation.done.as_ref()));
        Ok(self.watcher.get_or_init(|| watcher).as_fd())
    }

    /// A forked child has no watcher's thread, and shares its descriptor with the parent.
    pub(super) fn live_watcher(&self) -> Option<&Watcher> {
        self.watcher.get().filter(|_| self.raw.context.runtime.check_process().is_ok())
    }

    /// Returns whether there is a descriptor.
    pub(in crate::gpu) fn clear_signal(&self) -> bool {
        self.live_watcher().inspect(|watcher| watcher.clear()).is_some()
    }
}

#[cfg(feature = "tokio")]
impl Stream {
    /// Clones of the oldest operation's GPU memory and pin.
    pub(in crate::gpu) fn held_by_oldest(&self) -> (Option<DeviceBuf>, Option<PinnedPool>) {
        match self.operations.front() {
            Some(Operation { request: Some(request), .. }) => (Some(request.buf.clone()), None),
            Some(Operation { copy: Some(copy), .. }) => {
                (Some(copy.device.clone()), Some(copy.pinned.clone()))
            }
            _ => (None, None),
        }
    }

    /// An event after all that is on the stream, which also signals the descriptor.
    pub(in crate::gpu) fn mark_end(&self) -> Result<Arc<Event>, Error> {
        self.completion_fd()?;
        let end = Arc::new(Event::sleeping(&self.raw.context)?);
        end.record(&self.raw)?;
        self.live_watcher().inspect(|watcher| watcher.watch(Some(&end)));
        Ok(end)
    }

    /// Readies the stream for a drop at any later time. A forked child's waits for nothing, so it happens here.
    pub(in crate::gpu) fn let_go_of_users_stream(mut self) -> Option<Self> {
        self.is_raw_gone = !self.raw.is_owned;
        self.raw.context.runtime.check_process().is_ok().then_some(self)
    }
}

/// The descriptor of [`Stream::completion_fd`]. It panics where that would fail, so call that first to be safe.
impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher
            .get()
            .map_or_else(|| self.completion_fd().unwrap_or_else(|error| panic!("{error}")), AsFd::as_fd)
    }
}
