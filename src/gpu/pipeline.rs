//! Staging pipelines: pinned memory, and the two places where the steps of a run can be taken.
#![allow(unsafe_code, reason = "starts copies")]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::error::{Error, ErrorKind};
use super::gate::Gate;
use super::order::{Event, RawStream};
use super::pin::PinnedPool;
use super::runtime::Context;
use super::settings::{GpuBuilder, MAX_DEPTH};
use super::staged::{Run, Slots};
use crate::dma::{ALIGNMENT, DmaPool};
use crate::failure::catch_panic;
use crate::storage::{Queue, QueueBuilder};
use crate::sync::blocking::{Condvar, Mutex};

/// A pipeline whose steps are taken by the thread of a blocking call.
struct BlockingPipeline {
    slots: Slots,
    events: [Event; 2],
    stream: RawStream,
    pinned: PinnedPool,
}

/// A pipeline whose steps and copies are all on the user's stream, so the runtime knows of every dependency.
pub(super) struct StreamPipeline {
    gate: Option<Gate>,
    /// Only the steps use the slots, and they run one at a time.
    slots: Arc<Mutex<Slots>>,
    addresses: Vec<usize>,
    _pinned: PinnedPool,
}

/// Why a blocking run ended early.
pub(super) struct Failure {
    pub error: Error,
    /// Whether a copy may still be queued, so that the run's GPU memory must be abandoned.
    pub is_pending: bool,
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { error: error.into(), is_pending: false }
    }
}

impl BlockingPipeline {
    /// # Safety
    ///
    /// As for [`PipelinePool::run`]. After an error or a panic, the pipeline is leaked unless its stream
    /// can be waited for.
    unsafe fn run(&mut self, run: &Run, capacity: usize) -> Result<(), Error> {
        // Short chunks get short slots, and so more of them.
        let len = run.slot_len().next_multiple_of(ALIGNMENT);
        let addresses =
            self.slots.fill(self.pinned.pool(), len, (capacity / len).min(MAX_DEPTH).min(run.len()))?;
        // The GPU has up to two groups of copies, so it has work while the host waits for the older one.
        let group = (addresses.len() / 8).max(1);
        let (most_queued, mut groups, mut copied) =
            ((2 * group).min(addresses.len()), VecDeque::<&Event>::new(), 0);
        for number in 0..run.len() {
            if let Some(oldest) = groups.pop_front_if(|_| number - copied == most_queued) {
                oldest.wait()?;
                copied += group;
            }
            let valid = run.step(&mut self.slots, number, copied)?;
            if valid > 0 {
                // SAFETY: the step has left the slot to this copy, until a step is told that it is done.
                unsafe { self.stream.copy(run.copy(number, &addresses, valid)) }?;
            }
            if (number + 1).is_multiple_of(group) {
                let event = &self.events[number / group % self.events.len()];
                event.record(&self.stream)?;
                groups.push_back(event);
            }
        }
        self.stream.wait()?;
        run.step(&mut self.slots, run.len(), run.len()).map(drop)
    }
}

impl StreamPipeline {
    /// Adds a run's step, from 0 to its length, and the copy that follows it.
    ///
    /// # Safety
    ///
    /// The pipeline and the run's GPU memory stay alive until the stream has passed all that was added. Steps are added
    /// in order and run in order, and a run's last comes before the next run's first. After an error none is added.
    pub unsafe fn enqueue(&mut self, stream: &RawStream, run: &Arc<Run>, number: usize) -> Result<(), Error> {
        let (shared, slots) = (Arc::clone(run), Arc::clone(&self.slots));
        let step = move || step_on_stream(&shared, &mut slots.lock(), number);
        match &mut self.gate {
            Some(gate) => gate.call_on_host(stream, Box::new(step)),
            None => stream.call_on_host(step),
        }?;
        if number < run.len() {
            // SAFETY: the step before leaves the slot to this copy, and only the step after touches it.
            unsafe { stream.copy(run.copy(number, &self.addresses, usize::MAX)) }?;
        }
        Ok(())
    }
}

/// Unwinding would drop slots that a queued copy names.
fn without_unwinding(work: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    catch_panic(work).unwrap_or_else(|| {
        Err(Error::new(ErrorKind::Driver, "stage a transfer", "a step panicked; use a new stream"))
    })
}

/// The next copy is already queued, at its full length. So whatever happens here, its slot must end up
/// idle, and hold no bytes of an earlier chunk.
fn step_on_stream(run: &Run, slots: &mut Slots, number: usize) {
    if let Err(error) = without_unwinding(|| run.step(slots, number, number).map(|_| run.pad(slots, number)))
    {
        run.fail(&error);
        slots.reclaim();
        slots.wipe();
    }
}

#[derive(Default)]
struct PoolState {
    idle: Vec<BlockingPipeline>,
    busy: usize,
}

pub(super) struct PipelinePool {
    context: Arc<Context>,
    settings: GpuBuilder,
    state: Mutex<PoolState>,
    freed: Condvar,
}

/// Counts one pipeline as busy. Dropping it lowers the count, so a panic cannot leak a place.
struct Checkout<'a> {
    pool: &'a PipelinePool,
    /// The pipeline to put back. It stays `None` unless the work succeeds.
    reusable: Option<BlockingPipeline>,
}

impl Drop for Checkout<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.idle.extend(self.reusable.take());
        state.busy -= 1;
        self.pool.freed.notify_one();
    }
}

impl PipelinePool {
    pub fn new(context: &Arc<Context>, settings: GpuBuilder) -> Self {
        Self { context: Arc::clone(context), settings, state: Mutex::default(), freed: Condvar::default() }
    }

    pub fn chunk_size(&self) -> usize {
        self.settings.chunk_size
    }

    fn capacity(&self) -> usize {
        self.chunk_size() * self.settings.depth
    }

    /// Makes a pipeline's pinned memory and disk queue. The GPU's pin keeps the memory resident, so
    /// neither `mlock` nor io_uring pins it again.
    fn new_staging(&self, queue: QueueBuilder) -> Result<(PinnedPool, Slots), Error> {
        let builder = DmaPool::builder().capacity(self.capacity()).lock(false);
        let pool = builder.prefer_node_of(&self.context.info.pci_address).build()?;
        let queue = queue.depth(MAX_DEPTH).fixed_buffers(false).build(&pool)?;
        Ok((PinnedPool::new(&self.context, &pool)?, Slots::new(queue)))
    }

    fn new_blocking(&self) -> Result<BlockingPipeline, Error> {
        let (pinned, slots) = self.new_staging(Queue::builder())?;
        let events = [Event::new(&self.context)?, Event::new(&self.context)?];
        Ok(BlockingPipeline { slots, events, stream: RawStream::new(&self.context)?, pinned })
    }

    /// The result may be dropped only after a wait has shown that the stream is past this call.
    pub fn new_for(&self, stream: &RawStream) -> Result<StreamPipeline, Error> {
        // A ring can fail with a write in flight, whose slot the queued copies would then overwrite.
        // Threads can always be waited for.
        let (pinned, mut slots) = self.new_staging(Queue::builder().io_uring(false))?;
        let addresses = slots.fill(pinned.pool(), self.chunk_size(), self.settings.depth)?;
        Ok(StreamPipeline {
            gate: Gate::new(stream)?,
            slots: Arc::new(Mutex::new(slots)),
            addresses,
            _pinned: pinned,
        })
    }

    /// Waits for a free pipeline, and takes the run, which is not empty, through it on this thread.
    ///
    /// # Safety
    ///
    /// The run's GPU memory is live during the call, and for ever if a copy is left pending.
    pub unsafe fn run(&self, run: &Run) -> Result<(), Failure> {
        let mut state = self.state.lock();
        while state.busy >= self.settings.staging_pipelines {
            state = self.freed.wait(state, Duration::MAX);
        }
        state.busy += 1;
        let idle = state.idle.pop();
        drop(state);
        let mut checkout = Checkout { pool: self, reusable: None };
        let mut pipeline = idle.map_or_else(|| self.new_blocking(), Ok)?;
        // SAFETY: the caller keeps the run's GPU memory live, and a pipeline with a pending copy is leaked below.
        let Err(error) = without_unwinding(|| unsafe { pipeline.run(run, self.capacity()) }) else {
            checkout.reusable = Some(pipeline);
            return Ok(());
        };
        let is_pending = pipeline.stream.wait().is_err();
        if is_pending {
            pipeline.slots.reclaim();
            mem::forget(pipeline);
        }
        Err(Failure { error, is_pending })
    }
}

#[cfg(test)]
mod tests {
    use super::super::plan::{Chunks, Direction};
    use super::super::staged::StagedRange;
    use super::super::transfer::{Outcome, StagedCause};
    use super::*;
    use crate::storage::DirectFile;

    #[test]
    fn a_step_that_fails_on_a_stream_fails_its_request_and_shows_the_queued_copy_no_old_bytes() {
        let pool = DmaPool::builder().capacity(2 << 20).lock(false).build().unwrap();
        let (mut slots, outcome) =
            (Slots::new(Queue::builder().io_uring(false).build(&pool).unwrap()), Outcome::new());
        // The slot is too short for the chunk.
        let slot =
            std::ptr::with_exposed_provenance_mut::<[u8; 4096]>(slots.fill(&pool, 4096, 1).unwrap()[0]);
        let run = Run::new(vec![StagedRange {
            chunks: Chunks { rest: 0..8192, direction: Direction::Read, size: 8192, block: None },
            file: DirectFile::open(std::env::current_exe().unwrap()).unwrap(),
            origin: 0,
            cause: StagedCause::Library { reason: String::new() },
            outcome: outcome.clone(),
        }]);
        // SAFETY: the slot is live and idle, and this stands for the GPU's copies.
        unsafe { slot.write([1; 4096]) };
        step_on_stream(&run, &mut slots, 0);
        // SAFETY: the slot is live, and idle now that the step has returned.
        assert!(outcome.get().is_err() && unsafe { slot.read() } == [0; 4096]);
    }
}
