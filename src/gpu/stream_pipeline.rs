//! The staged route on a stream.
//!
//! Each chunk is a copy and a callback, both on the user's stream, so the runtime knows of every
//! dependency. A callback runs when the copies before it are done. It gives their buffers to the
//! disk, and waits until the disk is done with the buffer of the next copy. It never waits for the GPU.
#![allow(unsafe_code, reason = "enqueues copies")]

use std::sync::Arc;

use parking_lot::Mutex;

use super::batch::merge;
use super::order::{Memcpy, RawStream};
use super::pipeline::PipelinePool;
use super::plan::Chunk;
use super::request::StagedRange;
use super::{Error, PinnedPool, Transfer};
use crate::dma::DmaBuf;
use crate::storage::Queue;

pub(super) type SharedOutcome = Arc<Mutex<Result<Transfer, Error>>>;

/// The pipeline's slots and its disk queue. Only the callbacks use them, and they run one at a time.
struct Slots {
    queue: Queue,
    /// Each slot's buffer, or `None` while the disk queue owns it.
    buffers: Vec<Option<DmaBuf>>,
    on_disk: Vec<Option<Chunk>>,
}

/// A staged range that is being transferred. Chunk `n` uses the slot `n % depth`.
struct Run {
    slots: Arc<Mutex<Slots>>,
    range: StagedRange,
    chunks: Vec<Chunk>,
    outcome: SharedOutcome,
}

pub(super) struct StreamPipeline {
    slots: Arc<Mutex<Slots>>,
    /// Where each slot's buffer lies.
    addresses: Vec<usize>,
    _pinned: PinnedPool,
}

impl StreamPipeline {
    pub fn new(pipelines: &PipelinePool) -> Result<Self, Error> {
        let (pinned, queue) = pipelines.new_staging()?;
        let mut bufs = (0..pipelines.depth())
            .map(|_| pinned.pool().get(pipelines.chunk_size()))
            .collect::<Result<Vec<_>, _>>()?;
        let addresses = bufs.iter_mut().map(|buf| buf.as_mut_ptr().expose_provenance()).collect();
        let slots =
            Slots { queue, on_disk: vec![None; bufs.len()], buffers: bufs.into_iter().map(Some).collect() };
        Ok(Self { slots: Arc::new(Mutex::new(slots)), addresses, _pinned: pinned })
    }

    /// # Safety
    ///
    /// The pipeline and the range's GPU memory stay alive until the stream has passed all that was
    /// added, even after an error. The pipeline is used on no other stream.
    pub unsafe fn enqueue(
        &self,
        stream: &RawStream,
        range: StagedRange,
        outcome: &SharedOutcome,
    ) -> Result<(), Error> {
        let chunks = range.chunks.clone().collect();
        let run =
            Arc::new(Run { slots: Arc::clone(&self.slots), range, chunks, outcome: Arc::clone(outcome) });
        let step = |number| {
            let run = Arc::clone(&run);
            stream.call_on_host(move || run.step(number))
        };
        for (number, chunk) in run.chunks.iter().enumerate() {
            let host = std::ptr::with_exposed_provenance_mut(
                self.addresses[number % self.addresses.len()] + chunk.skip(),
            );
            let (address, len) = (run.range.address_of(chunk), chunk.len());
            let copy = if run.range.is_read() {
                Memcpy::ToGpu { from: host, to: address, len }
            } else {
                Memcpy::FromGpu { from: address, to: host, len }
            };
            step(number)?;
            // SAFETY: the step before leaves the slot to this copy, and only the step after touches it.
            unsafe { stream.copy(copy) }?;
        }
        step(run.chunks.len())
    }

    /// Takes back the buffers that the disk queue still owns. Call it after a failed `enqueue`, once
    /// the stream is idle.
    pub fn reclaim_buffers(&self) {
        let mut slots = self.slots.lock();
        while let Ok(Some(completion)) = slots.queue.wait() {
            slots.buffers[completion.tag as usize] = completion.buffers.into_one();
        }
    }
}

impl Run {
    /// Runs after the copy of chunk `number - 1`, and before that of chunk `number`.
    fn step(&self, number: usize) {
        let slots = &mut *self.slots.lock();
        let depth = slots.buffers.len();
        let due = match (self.range.is_read(), number) {
            (true, 0) => 0..depth,
            (true, _) => number + depth - 1..number + depth,
            (false, _) => number.saturating_sub(1)..number,
        };
        due.for_each(|due| self.start_disk(slots, due));
        let awaited = if number < self.chunks.len() { number % depth..number % depth + 1 } else { 0..depth };
        // An error must not be ignored here: the next copy would use a buffer that the disk still has.
        self.await_slots(slots, awaited).expect("a queue that has started work can finish it");
    }

    fn start_disk(&self, slots: &mut Slots, number: usize) {
        let slot = number % slots.buffers.len();
        let Some((chunk, mut buf)) =
            self.chunks.get(number).and_then(|chunk| Some((chunk, slots.buffers[slot].take()?)))
        else {
            return;
        };
        buf.set_len(chunk.disk_len()).expect("a slot holds a chunk");
        slots.on_disk[slot] = Some(chunk.clone());
        slots.queue.push(self.range.disk_request(chunk, buf).tag(slot as u64));
    }

    fn await_slots(&self, slots: &mut Slots, awaited: std::ops::Range<usize>) -> Result<(), Error> {
        slots.queue.submit()?;
        while slots.buffers[awaited.clone()].iter().any(Option::is_none)
            && let Some(completion) = slots.queue.wait()?
        {
            let slot = completion.tag as usize;
            let (chunk, mut buf) = slots.on_disk[slot]
                .take()
                .zip(completion.buffers.into_one())
                .expect("the slot was with the disk");
            if self.range.is_read() {
                // The copy was enqueued with its full length. After a short read, zero the rest so that
                // an earlier file's bytes do not reach the GPU.
                buf[completion.result.as_ref().map_or(0, |disk| disk.bytes)..].fill(0);
            }
            slots.buffers[slot] = Some(buf);
            merge(
                &mut self.outcome.lock(),
                completion.result.map(|disk| self.range.account(&chunk, disk)).map_err(Into::into),
            );
        }
        Ok(())
    }
}
