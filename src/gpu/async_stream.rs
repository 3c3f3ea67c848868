//! A stream for tokio tasks.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd};

use super::buffer::DeviceBuf;
use super::device::Gpu;
use super::error::Error;
use super::pin::PinnedPool;
use super::request::Request;
use super::stream::{Completion, Stream};
use crate::event_loop::driver::readable;
use crate::pending::exit::dispose;
use crate::storage;

/// A [`Stream`] whose waits are futures, and whose drop never blocks: a thread then waits for its work, and gives
/// its memory back. The process does not exit before that. Push through `DerefMut`. The runtime must have I/O enabled.
///
/// ```no_run
/// # use megablock::gpu::{DeviceBuf, Gpu, GpuFile, Request};
/// # async fn load(gpu: Gpu, file: GpuFile, layer: DeviceBuf) -> Result<(), Box<dyn std::error::Error>> {
/// let mut stream = gpu.async_stream()?;
/// stream.push(Request::read(&file, &layer, 0));
/// let wait = async move { stream.wait().await };
/// let done = tokio::time::timeout(std::time::Duration::from_millis(10), wait).await?;
/// # Ok(()) }
/// ```
///
/// A push of any size returns at once, and a thread launches what the driver has no room for yet. That holds until you
/// have the raw stream, from [`as_raw`](Stream::as_raw) or [`from_raw`](Stream::from_raw). Your kernels must then come
/// after all of each push, so `push` waits for room as they do, and [`push_async`](Self::push_async) is its future.
///
/// Two things still block. The first push of a file or of staged bytes sets its route up. And freeing GPU memory
/// waits for every kernel, so drop the last clone of an idle [`DeviceBuf`] in `spawn_blocking`.
#[derive(Debug)]
pub struct AsyncStream(Option<Stream>);

impl Gpu {
    /// Like [`stream`](Self::stream), for tokio.
    ///
    /// # Errors
    ///
    /// If the runtime fails, or no descriptor or thread can be had.
    pub fn async_stream(&self) -> Result<AsyncStream, Error> {
        AsyncStream::new(self.stream()?)
    }
}

impl AsyncStream {
    /// Takes a stream over. If that came from [`Stream::from_raw`], yours need not outlive the drop of this.
    ///
    /// # Errors
    ///
    /// If no descriptor or thread can be had.
    pub fn new(stream: Stream) -> Result<Self, Error> {
        let mut this = Self(Some(stream));
        this.pace_launches()?;
        Ok(this)
    }

    /// Pushes a request now, and waits until all of it is on the stream, so that kernels that you launch next come
    /// after it. If the future is dropped the request goes on, but your kernels may overtake it.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait).
    pub fn push_async(&mut self, request: Request) -> impl Future<Output = Result<(), Error>> + Send {
        self.add_transfer(request);
        self.try_launch();
        self.launched()
    }

    async fn launched(&mut self) -> Result<(), Error> {
        while !self.try_launch() {
            signalled(self.completion_fd()?).await?;
        }
        Ok(())
    }

    /// The stream, whose drop blocks again.
    #[must_use]
    pub fn into_inner(mut self) -> Stream {
        self.0.take().expect("only this and the drop take the stream")
    }

    /// Waits for the oldest completion. It gives `None` only when nothing is pending. Dropping the future loses
    /// nothing.
    ///
    /// # Errors
    ///
    /// If the descriptor cannot be watched. An operation's own error is in its completion.
    pub async fn wait(&mut self) -> Result<Option<Completion>, Error> {
        while self.pending() > 0 {
            // The operation may hold the last clone of its GPU memory or its pin, and undoing those waits for the GPU.
            let ((memory, pin), completion) = (self.held_by_oldest(), self.poll());
            memory.and_then(DeviceBuf::into_last).into_iter().for_each(dispose);
            pin.and_then(PinnedPool::into_last).into_iter().for_each(dispose);
            if completion.is_some() {
                return Ok(completion);
            }
            signalled(self.completion_fd()?).await?;
        }
        Ok(None)
    }

    /// Waits for all that is on the stream now, your own kernels too, and returns the pending completions.
    /// Dropping the future loses none of them.
    ///
    /// # Errors
    ///
    /// If the GPU has failed, or as for [`wait`](Self::wait).
    #[doc(alias = "cuStreamSynchronize")]
    pub async fn synchronize(&mut self) -> Result<Vec<Completion>, Error> {
        self.launched().await?;
        let end = self.mark_end()?;
        loop {
            self.clear_signal();
            if end.is_done() {
                break;
            }
            signalled(self.completion_fd()?).await?;
        }
        end.wait()?;
        // All of them are done, so none of these waits can be cut short.
        let mut completions = Vec::new();
        while let Some(completion) = self.wait().await? {
            completions.push(completion);
        }
        Ok(completions)
    }

    /// Waits as [`synchronize`](Self::synchronize) does, and ends the stream. It is no sync.
    ///
    /// # Errors
    ///
    /// As for [`Stream::close`] and `synchronize`.
    #[doc(alias = "flush", alias = "finish")]
    pub async fn close(mut self) -> Result<(), Error> {
        let untaken = self.begin_closing()?;
        self.synchronize().await?;
        untaken.take()
    }
}

async fn signalled(fd: BorrowedFd<'_>) -> Result<(), storage::Error> {
    readable(fd).await.map_err(|error| storage::Error::os("wait for a stream", error))
}

impl Deref for AsyncStream {
    type Target = Stream;

    fn deref(&self) -> &Stream {
        self.0.as_ref().expect("only the drop and `into_inner` take the stream")
    }
}

impl DerefMut for AsyncStream {
    fn deref_mut(&mut self) -> &mut Stream {
        self.0.as_mut().expect("only the drop and `into_inner` take the stream")
    }
}

impl AsFd for AsyncStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl Drop for AsyncStream {
    fn drop(&mut self) {
        self.0.take().and_then(Stream::let_go_of_users_stream).into_iter().for_each(dispose);
    }
}
