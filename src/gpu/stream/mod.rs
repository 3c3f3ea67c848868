//! Transfers and copies in the order of a stream.
#![allow(unsafe_code, reason = "lends an operation's memory to the runtime")]

mod events;

use std::collections::VecDeque;
use std::ffi::c_void;
use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, OnceLock};

use super::buffer::DeviceBuf;
use super::device::Gpu;
use super::direct::{Call, MAX_CALL};
use super::error::{Error, ErrorKind};
use super::file::GpuFile;
use super::library::{DirectError, FileLibrary};
use super::order::{Event, Memcpy, RawStream};
use super::pin::PinnedPool;
use super::pipeline::StreamPipeline;
use super::plan::Direction;
use super::request::Request;
use super::staged::Run;
use super::transfer::{Outcome, StagedCause, Transfer};
use super::watcher::Watcher;
use crate::dma::{Buffer, Buffers, DmaBuf};

/// An operation of a [`Stream`] that is done.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the operation may have failed"]
pub struct Completion {
    /// The request's tag. It is 0 for an upload or a download.
    pub tag: u64,
    /// What happened. All of a copy's bytes count as staged.
    pub result: Result<Transfer, Error>,
    /// The host buffer of an upload or a download, whether or not that succeeded. If the stream
    /// cannot be waited for, the copy may still be queued, so the buffer is leaked and none is here.
    pub buffers: Buffers,
}

/// The memory of an upload or a download, and the pin of its host side.
struct CopyBuffers {
    host: Buffers,
    len: usize,
    device: DeviceBuf,
    #[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "keeps the pool pinned"))]
    pinned: PinnedPool,
}

/// All that the stream may touch until `done` fires.
struct Operation {
    outcome: Outcome,
    /// The event that marks the operation's end. It is `None` if no part of it is on the stream.
    done: Option<Arc<Event>>,
    tag: u64,
    request: Option<Request>,
    calls: Vec<Call>,
    copy: Option<CopyBuffers>,
}

impl Operation {
    /// Leaks all that the stream may still touch, and cancels the staged chunks that the disk has not got.
    fn abandon(&mut self, error: Error) {
        let (request, copy) = (self.request.take(), self.copy.take());
        request.iter().for_each(|request| request.buf.abandon());
        copy.iter().for_each(|copy| copy.device.abandon());
        mem::forget((request, copy, mem::take(&mut self.calls)));
        // In a forked child, a thread that is gone may hold the outcome's lock.
        if error.kind() != ErrorKind::Forked {
            self.outcome.add(Err(error));
        }
    }
}

/// Runs transfers in order with each other and with the kernels on one CUDA or HIP stream.
///
/// A transfer starts when all before it on the stream is done, and holds up all after it. Pushing
/// does not wait for either. Each push gives one completion, in the same order. Dropping the stream
/// waits for them all, and forgetting it leaks their memory. A stream that is being captured into a
/// graph must not be used.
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
    operations: VecDeque<Operation>,
    pipeline: Option<StreamPipeline>,
    /// Set once the vendor's library has seen the stream.
    library: Option<&'static FileLibrary>,
    watcher: OnceLock<Watcher>,
    raw: RawStream,
    /// Set once a stream of the user's may be gone, so that only events may be waited for.
    is_raw_gone: bool,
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
            operations: VecDeque::new(),
            pipeline: None,
            library: None,
            watcher: OnceLock::new(),
            raw,
            is_raw_gone: false,
            gpu: gpu.clone(),
        }
    }

    /// Uses a `CUstream` or a `hipStream_t` of your own. Null is the default stream.
    ///
    /// # Safety
    ///
    /// It is a stream of this GPU's primary context, and outlives the result. It is not the
    /// per-thread stream, and is not captured into a graph while anything is pushed.
    #[must_use]
    pub unsafe fn from_raw(gpu: &Gpu, stream: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        Self::new(gpu, unsafe { RawStream::borrowed(&gpu.0.context, stream) })
    }

    /// The `CUstream` or `hipStream_t`, for launching kernels.
    #[must_use]
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.raw.0
    }

    /// The number of operations whose completions have not been taken.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.operations.len()
    }

    /// Adds a read or a write. A failure does not stop the stream: later kernels still run.
    pub fn push(&mut self, request: Request) {
        let routes = request.routes(&self.gpu, obstacle_on_streams(&request.file));
        self.add(Some(request.clone()), None, routes, |stream, operation, pipeline, mut routes| {
            // The library keeps pointers to the calls, so they must never move.
            operation.calls.reserve_exact(routes.direct.clone().step_by(MAX_CALL).count());
            while !routes.direct.is_empty() {
                let registered = request.file.0.registered();
                if stream.library.replace(registered.library).is_none() && stream.raw.is_owned {
                    registered.library.add_stream(&stream.raw);
                }
                operation.calls.push(request.call(&routes.direct));
                let call = operation.calls.as_mut_ptr().wrapping_add(operation.calls.len() - 1);
                // SAFETY: the operation holds the call, which no longer moves, and the request.
                match unsafe { registered.enqueue(call, &stream.raw) } {
                    Ok(()) => routes.direct.start += MAX_CALL as u64,
                    Err(direct_error) => {
                        operation.calls.pop();
                        request.recover(direct_error, &mut routes)?;
                    }
                }
            }
            let pipelines = &stream.gpu.0.pipelines;
            let run = Run::new(request.staged_ranges(&routes, pipelines.chunk_size(), &operation.outcome));
            if run.len() == 0 {
                return Ok(());
            }
            let ready = pipeline.take().map_or_else(|| pipelines.new_for(&stream.raw), Ok)?;
            // SAFETY: the stream holds the pipeline and the operation holds the request, until both are
            // done. After an error, `drain` disposes of the pipeline.
            unsafe { pipeline.insert(ready).enqueue(&stream.raw, run) }
        });
    }

    /// Adds what [`PinnedPool::upload`] does, from a [`DmaBuf`] or a [`FrozenBuf`](crate::dma::FrozenBuf).
    pub fn upload(&mut self, pinned: &PinnedPool, from: impl Buffer + Into<Buffers>, to: &DeviceBuf) {
        self.add_copy(
            pinned.plan_upload(&from, to),
            CopyBuffers { len: from.len(), host: from.into(), device: to.clone(), pinned: pinned.clone() },
        );
    }

    /// Adds what [`PinnedPool::download`] does.
    pub fn download(&mut self, pinned: &PinnedPool, from: &DeviceBuf, mut to: DmaBuf) {
        self.add_copy(
            pinned.plan_download(from, &mut to),
            CopyBuffers { len: to.len(), host: to.into(), device: from.clone(), pinned: pinned.clone() },
        );
    }

    fn add_copy(&mut self, copy: Result<Memcpy, Error>, held: CopyBuffers) {
        let (bytes, copy) = (held.len, self.gpu.check_owns(held.device.context().info, "a buffer").and(copy));
        self.add(None, Some(held), copy, |stream, operation, _, copy| {
            operation.outcome.add(Ok(Transfer { bytes, staged: bytes, ..Transfer::default() }));
            // SAFETY: the operation holds both buffers and the pin until it is done.
            unsafe { stream.raw.copy(copy) }
        });
    }

    fn add<Plan>(
        &mut self,
        request: Option<Request>,
        copy: Option<CopyBuffers>,
        plan: Result<Plan, Error>,
        enqueue: impl FnOnce(&mut Self, &mut Operation, &mut Option<StreamPipeline>, Plan) -> Result<(), Error>,
    ) {
        let tag = request.as_ref().map_or(0, |request| request.tag);
        let mut operation =
            Operation { outcome: Outcome::new(), done: None, tag, request, calls: Vec::new(), copy };
        let new_event = if self.watcher.get().is_some() { Event::sleeping } else { Event::new };
        match plan.and_then(|plan| Ok((plan, new_event(&self.raw.context)?))) {
            Err(error) => operation.outcome.add(Err(error)),
            Ok((plan, done)) => {
                // A panic leaks these two, since a part of the operation may be on the stream by then.
                let mut lent = ManuallyDrop::new((operation, self.pipeline.take()));
                let (lent_operation, lent_pipeline) = &mut *lent;
                let added =
                    enqueue(self, lent_operation, lent_pipeline, plan).and_then(|()| done.record(&self.raw));
                (operation, self.pipeline) = ManuallyDrop::into_inner(lent);
                match added {
                    Ok(()) => operation.done = Some(Arc::new(done)),
                    Err(error) => {
                        operation.outcome.add(Err(error));
                        self.drain().unwrap_or_else(|error| operation.abandon(error));
                    }
                }
            }
        }
        self.live_watcher().inspect(|watcher| watcher.watch(operation.done.as_ref()));
        self.operations.push_back(operation);
    }

    /// Waits for the whole stream after a failure. The pipeline, which may be halfway through a run, is
    /// then dropped, or leaked if this wait fails too.
    fn drain(&mut self) -> Result<(), Error> {
        let gone = || Error::new(ErrorKind::Driver, "wait for the GPU", "its stream has been given back");
        let (waited, pipeline) =
            (if self.is_raw_gone { Err(gone()) } else { self.raw.wait() }, self.pipeline.take());
        if waited.is_err() {
            mem::forget(pipeline);
            self.library = None;
        }
        waited
    }

    /// Takes the oldest completion if it is ready.
    #[must_use = "the operation may have failed"]
    pub fn poll(&mut self) -> Option<Completion> {
        let is_ready = |this: &Self| {
            this.operations.front().is_some_and(|oldest| oldest.done.as_deref().is_none_or(Event::is_done))
        };
        // Clear the descriptor before the last look, so that whatever finishes later signals it again.
        (is_ready(self) || (self.clear_signal() && is_ready(self))).then(|| self.wait())?
    }

    /// Waits for the oldest completion. It gives `None` only when nothing is pending.
    #[must_use = "the operation may have failed"]
    pub fn wait(&mut self) -> Option<Completion> {
        let mut operation = self.operations.pop_front()?;
        let waited = operation.done.as_deref().map_or(Ok(()), Event::wait);
        if waited.is_err() {
            self.drain().unwrap_or_else(|error| operation.abandon(error));
        }
        let Operation { outcome, tag, request, calls, copy, .. } = operation;
        if let Some(request) = request.filter(|_| waited.is_ok() && !outcome.has_failed()) {
            calls.into_iter().for_each(|call| outcome.add(account(&request.file, call)));
        }
        let result = waited.and_then(|()| outcome.get());
        Some(Completion { tag, result, buffers: copy.map_or(Buffers::None, |copy| copy.host) })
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

fn account(file: &GpuFile, call: Call) -> Result<Transfer, Error> {
    let (registered, mut transfer) = (file.0.registered(), Transfer::default());
    match registered.interpret(call, 0, file.file()) {
        Ok(count) if count < call.len && call.direction == Direction::Write => Err(Error::new(
            ErrorKind::Driver,
            format_args!("write {} bytes", call.len),
            format_args!("{} wrote only {count}; is the disk full?", registered.library.name()),
        )),
        Ok(count) => {
            transfer.add_library_bytes(count, registered.confirms(&call));
            Ok(transfer)
        }
        Err(DirectError::Refused(reason)) => {
            let problem = format_args!("{}; push it again, to have it staged", file.0.remember(reason));
            Err(Error::new(ErrorKind::NoDirectRoute, "transfer on a stream", problem))
        }
        Err(DirectError::Failed(error)) => Err(error),
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("raw", &self.as_raw()).field("pending", &self.pending()).finish()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Wait for every operation before dropping any: dropping a buffer or its owner may run the
        // program's code, which may panic.
        let last = self.operations.iter().rev().find_map(|operation| operation.done.as_deref());
        let waited = last.map_or_else(|| self.raw.context.runtime.check_process(), Event::wait);
        let (waited, watcher) = (waited.or_else(|_| self.drain()), self.watcher.take());
        match &waited {
            Ok(()) => watcher.into_iter().for_each(Watcher::join),
            Err(error) if error.kind() == ErrorKind::Forked => mem::forget(watcher),
            Err(_) => drop(watcher),
        }
        if let Err(error) = waited {
            let queued = self.operations.iter_mut().filter(|operation| operation.done.is_some());
            queued.for_each(|operation| operation.abandon(error.clone()));
        }
        self.library
            .iter()
            .filter(|_| self.raw.is_owned)
            .for_each(|library| library.forget_stream(&self.raw));
    }
}
