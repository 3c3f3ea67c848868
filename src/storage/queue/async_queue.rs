//! A queue that tasks share.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::oneshot::{Receiver, channel};

use super::blocking_queue::forked;
use super::dispatcher::{Command, Dispatcher};
use super::finished::Finished;
use super::status::Status;
use super::{Completion, Queue, QueueBuilder, Request};
use crate::dma::{Buffers, DmaPool, Generation};
use crate::event_loop::driver::Handle;
use crate::pending::Untaken;
use crate::storage::{Engine, Error, ErrorKind};

struct Shared {
    handle: Handle<Dispatcher>,
    status: Arc<Status>,
    untaken: Arc<Untaken<Error>>,
}

/// A [`Queue`] that any number of tokio tasks share. Clones are cheap.
///
/// The requests of tasks that are ready together go to the kernel in one call. Nothing here blocks in its drop:
/// not a future, the last clone, or the runtime. Writes, syncs and allocations go on, and the process does not exit
/// before they are done. [`close`](Self::close) waits for them, and reports their errors.
///
/// ```
/// use megablock::storage::{AsyncQueue, DirectFile, Request};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("example");
/// let pool = megablock::dma::DmaPool::builder().capacity(2 << 20).build()?;
/// let (queue, file) = (AsyncQueue::new(&pool)?, DirectFile::create(path)?);
/// let write = queue.run(Request::write(&file, pool.get_async(4096).await?.zeroed(), 0));
/// queue.run(Request::sync_data(&file)).await.result?; // It covers the write.
/// assert_eq!(write.await.result?.bytes, 4096);
/// queue.close().await?;
/// # Ok(()) }
/// ```
///
/// The first request spawns a task on its runtime, which must have I/O enabled and keep running while requests
/// are pending. Outside any runtime, and after that one has shut down, a thread does the task's work.
#[derive(Clone)]
pub struct AsyncQueue(Arc<Shared>);

impl QueueBuilder {
    /// Like [`build`](Self::build), which may block, for a queue that tasks share.
    ///
    /// # Errors
    ///
    /// As for `build`.
    pub fn build_async(&self, pool: &DmaPool) -> Result<AsyncQueue, Error> {
        let queue = self.build(pool)?;
        let (status, untaken) = (Arc::clone(&queue.status), Arc::clone(&queue.untaken));
        let handle = Handle::new(Dispatcher::new(queue, self.depth)?);
        Ok(AsyncQueue(Arc::new(Shared { handle, status, untaken })))
    }
}

impl AsyncQueue {
    /// A queue with the default settings. [`QueueBuilder::build_async`] takes others.
    ///
    /// # Errors
    ///
    /// As for [`QueueBuilder::build`].
    pub fn new(pool: &DmaPool) -> Result<Self, Error> {
        Queue::builder().build_async(pool)
    }

    /// As [`Queue::engine`].
    #[must_use]
    pub fn engine(&self) -> Engine {
        self.0.status.engine()
    }

    /// As [`Queue::fallback_reason`].
    #[must_use]
    pub fn fallback_reason(&self) -> Option<&str> {
        self.0.status.fallback_reason()
    }

    /// Queues a request now, whether or not the future is polled. It gives one completion, even if it is invalid.
    ///
    /// A sync waits only for the writes and allocations that were queued for its own file before it, and holds up
    /// nothing. If the future is dropped, a read that has not started is discarded, and anything else goes on.
    /// If such a write fails, so do the file's later syncs and [`close`](Self::close).
    pub fn run(&self, request: Request) -> RunFuture {
        let (tag, (sender, receiver)) = (request.given_tag(), channel());
        if let Err(Command::Run(request, sender)) = self.0.handle.send(Command::Run(request, sender)) {
            _ = sender.send(request.fail(forked()));
        }
        RunFuture { receiver, tag, generation: Generation::current() }
    }

    /// Fails the requests of all clones that have not started, with [`ErrorKind::Discarded`]. The others go on.
    #[doc(alias = "cancel")]
    pub fn discard(&self) {
        _ = self.0.handle.send(Command::Discard);
    }

    /// Waits for the writes, syncs and allocations that any clone has queued so far. It is no sync. Other clones
    /// stay usable.
    ///
    /// # Errors
    ///
    /// An error that nobody has taken, because its future was dropped or has not been awaited: that of the first write,
    /// if any has failed. Only one call gets it.
    #[doc(alias = "flush", alias = "finish")]
    pub async fn close(self) -> Result<(), Error> {
        let (sender, receiver) = channel();
        self.0.handle.send(Command::Flush(sender)).map_err(|_| forked())?;
        receiver.await.map_err(|_| driver_panicked())?;
        self.0.untaken.take()
    }
}

fn driver_panicked() -> Error {
    Error::new(ErrorKind::Other, "finish a request", "the queue's driver panicked")
}

impl fmt::Debug for AsyncQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncQueue").field("engine", &self.engine()).finish_non_exhaustive()
    }
}

/// The future of [`AsyncQueue::run`]. It borrows nothing, and holds the request's buffers once that is done.
#[derive(Debug)]
#[must_use = "the request may fail"]
pub struct RunFuture {
    receiver: Receiver<Finished>,
    tag: u64,
    generation: Generation,
}

impl Future for RunFuture {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        let error = match Pin::new(&mut self.receiver).poll(context) {
            Poll::Ready(Ok(finished)) => return Poll::Ready(finished.deliver()),
            Poll::Ready(Err(_)) => driver_panicked(),
            Poll::Pending if self.generation.is_inherited() => forked(),
            Poll::Pending => return Poll::Pending,
        };
        Poll::Ready(Completion { tag: self.tag, result: Err(error), buffers: Buffers::None })
    }
}
