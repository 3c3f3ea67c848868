//! Transfers and copies in the order of a stream.
//!
//! Each file uses only those before it: `operation`, `pace`, `state`, this one, `events`.
#![allow(unsafe_code, reason = "takes the program's stream on trust")]

mod events;
mod operation;
mod pace;
mod state;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{fmt, mem, ptr};

pub use operation::Completion;
use operation::{CopyBuffers, Operation};
use state::State;

use super::buffer::DeviceBuf;
use super::device::Gpu;
use super::error::Error;
use super::file::GpuFile;
use super::order::{Memcpy, RawStream};
use super::pin::PinnedPool;
use super::request::Request;
use super::runtime::Raw;
use super::transfer::StagedCause;
use super::watcher::Signal;
use crate::dma::{Buffer, Buffers, DmaBuf};
use crate::pending::{Guard, Guarded, Untaken};

/// Runs transfers in order with each other and with the kernels on one CUDA or HIP stream.
///
/// A transfer starts when all before it on the stream is done, and holds up all after it. Pushing
/// waits for neither, unless the driver's queue of about 1,000 entries is full. Each push gives one completion, in the
/// same order. Dropping the stream waits for them all, and the process does not exit before its writes are done.
/// [`close`](Self::close) also reports their errors. A stream that is being captured into a graph must not be used.
///
/// ```no_run
/// # use megablock::gpu::{Gpu, Request};
/// # let gpu = Gpu::open(0)?;
/// # let (file, layer) = (gpu.register(&megablock::storage::DirectFile::open("weights")?)?, gpu.alloc(4096)?);
/// let mut stream = gpu.stream()?;
/// stream.push(Request::read(&file, &layer, 0));
/// // Kernels that are launched on `stream.as_raw()` now will see the data.
/// while let Some(completion) = stream.wait() {
///     println!("{}", completion.result?);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Stream {
    state: Arc<Guarded<State>>,
    pending: usize,
    raw: Raw,
    /// Whether the program has the raw stream. Its kernels must then find each push on the stream already.
    is_exposed: AtomicBool,
    signal: OnceLock<Arc<Signal>>,
    gpu: Gpu,
}

impl Gpu {
    /// Creates a stream that does not wait for the default stream.
    ///
    /// # Errors
    ///
    /// If the runtime fails.
    pub fn stream(&self) -> Result<Stream, Error> {
        Ok(Stream::new(self, RawStream::new(&self.0.context)?))
    }
}

impl Stream {
    fn new(gpu: &Gpu, raw: RawStream) -> Self {
        Self {
            pending: 0,
            raw: raw.raw,
            is_exposed: AtomicBool::new(!raw.is_owned),
            signal: OnceLock::new(),
            state: Guarded::new(State::new(gpu, raw)),
            gpu: gpu.clone(),
        }
    }

    fn check_process(&self) -> Result<(), Error> {
        self.gpu.0.context.runtime.check_process()
    }

    fn state(&mut self) -> Guard<'_, State> {
        // If the watcher's thread had the lock at a fork, the child never gets it, and does without those operations.
        if self.check_process().is_err() && self.state.try_lock().is_none() {
            // SAFETY: every context has the default stream.
            let raw = unsafe { RawStream::borrowed(&self.gpu.0.context, ptr::null_mut()) };
            mem::forget(mem::replace(&mut self.state, Guarded::new(State::new(&self.gpu, raw))));
            self.pending = 0;
        }
        self.state.lock()
    }

    /// Uses a `CUstream` or a `hipStream_t` of your own. Null is the default stream.
    ///
    /// # Safety
    ///
    /// It is a stream of this GPU's primary context, and outlives the result. It is not the
    /// per-thread stream, and is not captured into a graph while anything is pushed.
    #[must_use]
    pub unsafe fn from_raw(gpu: &Gpu, stream: *mut c_void) -> Self {
        // SAFETY: the caller passes a stream of this GPU's primary context, which outlives the result.
        Self::new(gpu, unsafe { RawStream::borrowed(&gpu.0.context, stream) })
    }

    /// The `CUstream` or `hipStream_t`, for launching kernels. All that was pushed is on it by the time this returns.
    #[must_use]
    pub fn as_raw(&self) -> *mut c_void {
        self.is_exposed.store(true, Relaxed);
        if self.check_process().is_ok() {
            self.state.lock().launch_all();
        }
        self.raw.0
    }

    /// The number of operations whose completions have not been taken.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.pending
    }

    /// Adds a read or a write. A failure does not stop the stream: later kernels still run.
    pub fn push(&mut self, request: Request) {
        self.add_transfer(request);
        self.launch();
    }

    /// Adds what [`PinnedPool::upload`] does, from a [`DmaBuf`] or a [`FrozenBuf`](crate::dma::FrozenBuf).
    pub fn upload(&mut self, pinned: &PinnedPool, from: impl Buffer + Into<Buffers>, to: &DeviceBuf) {
        let (len, copy) = (from.len(), pinned.plan_upload(&from, to));
        self.push_copy(
            len,
            copy,
            CopyBuffers { host: from.into(), device: to.clone(), pinned: pinned.clone() },
        );
    }

    /// Adds what [`PinnedPool::download`] does.
    pub fn download(&mut self, pinned: &PinnedPool, from: &DeviceBuf, mut to: DmaBuf) {
        let (len, copy) = (to.len(), pinned.plan_download(from, &mut to));
        self.push_copy(
            len,
            copy,
            CopyBuffers { host: to.into(), device: from.clone(), pinned: pinned.clone() },
        );
    }

    fn push_copy(&mut self, len: usize, copy: Result<Memcpy, Error>, held: CopyBuffers) {
        let copy = self.gpu.check_owns(held.device.context().info, "a buffer").and(copy);
        self.add(Operation::copy(len, held, copy));
        self.launch();
    }

    pub(super) fn add_transfer(&mut self, request: Request) {
        let routes = request.routes(&self.gpu, obstacle_on_streams(&request.file));
        self.add(Operation::transfer(request, routes));
    }

    fn add(&mut self, operation: Operation) {
        self.state().add(operation);
        self.pending += 1;
    }

    fn launch(&mut self) {
        if self.is_exposed.load(Relaxed) || self.check_process().is_err() {
            self.state().launch_all();
        } else {
            self.state().launch_what_fits();
        }
    }

    /// Takes the oldest completion if it is ready.
    #[must_use = "the operation may have failed"]
    pub fn poll(&mut self) -> Option<Completion> {
        let is_ready = |this: &mut Self| this.state().is_oldest_done();
        // Clear the descriptor before the last look, so that whatever finishes later signals it again.
        if is_ready(self) || (self.clear_signal() && is_ready(self)) { self.wait() } else { None }
    }

    /// Waits for the oldest completion. It gives `None` only when nothing is pending.
    #[must_use = "the operation may have failed"]
    pub fn wait(&mut self) -> Option<Completion> {
        let completion = self.state().take_oldest();
        // An operation whose launch has panicked has no completion.
        self.pending = if completion.is_some() { self.pending - 1 } else { 0 };
        completion
    }

    /// Waits for all that was pushed, as a drop does. It is no sync.
    ///
    /// # Errors
    ///
    /// An error among the completions that nobody has taken: that of the first write, if any has failed. Later syncs
    /// of each such write's file fail too.
    #[doc(alias = "flush", alias = "finish")]
    pub fn close(mut self) -> Result<(), Error> {
        let untaken = self.begin_closing()?;
        while self.wait().is_some() {}
        untaken.take()
    }

    /// From now on, the errors of completions also go to the result.
    pub(super) fn begin_closing(&mut self) -> Result<Arc<Untaken<Error>>, Error> {
        self.check_process()?;
        let mut state = self.state();
        state.is_closing = true;
        Ok(Arc::clone(&state.untaken))
    }
}

/// A refusal on a stream comes too late for a retry, so a blocking read tries the route first.
fn obstacle_on_streams(file: &GpuFile) -> Option<StagedCause> {
    let (registered, shared) = (file.0.direct_route().ok()?, &*file.0);
    let because =
        |problem| Some(StagedCause::Library { reason: format!("{} {problem}", registered.library.name()) });
    if !registered.has_streams() {
        return because("has no direct route to this file on streams; use a blocking call or a batch");
    } else if shared.proven.get().is_none() {
        let _ = shared.gpu.scratch(file.file().block_size()).and_then(|scratch| file.read_at(&scratch, 0));
    }
    let is_untried = shared.proven.get().is_none() && !shared.is_direct_only;
    is_untried.then(|| because("cannot be tried on a file that is still empty"))?
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("raw", &self.raw.0).field("pending", &self.pending()).finish()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A forked child has neither the GPU nor the threads.
        if self.check_process().is_err() {
            return mem::forget(Arc::clone(&self.state));
        }
        let mut state = self.state.lock();
        let (is_idle, watcher) = (state.wind_up(), state.watcher.take());
        // The watcher's thread takes the lock after each event.
        drop(state);
        if let Some(watcher) = watcher.filter(|_| is_idle) {
            watcher.join();
        }
    }
}
