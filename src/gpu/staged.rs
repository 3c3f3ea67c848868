//! The staged route of blocking calls: the disk works on some chunks while the GPU copies others.
//!
//! A chunk that is read goes to the disk queue and is then copied to the GPU; a write is the reverse.
//! The queue owns the chunk's buffer during disk I/O, and `copies` owns it until the copy's event
//! fires.
#![allow(unsafe_code, reason = "starts copies")]

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::batch::merge;
use super::order::{Event, Memcpy};
use super::pipeline::{MAX_CHUNKS, StagingPipeline};
use super::plan::Chunk;
use super::request::StagedRange;
use super::{Error, Transfer};
use crate::dma::DmaBuf;
use crate::storage::Completion;

/// The longest wait for the disk while copies are also in flight. No single call can wait for both.
const DISK_POLL_TIMEOUT: Duration = Duration::from_micros(100);

/// A staged range of one of a batch's requests.
pub(super) struct BatchRange {
    /// The index of the request, and of its outcome.
    pub owner: usize,
    pub range: StagedRange,
}

struct Copying {
    index: usize,
    chunk: Chunk,
    buf: DmaBuf,
    event: Event,
}

struct BatchRun<'a> {
    pipeline: &'a mut StagingPipeline,
    ranges: Vec<BatchRange>,
    outcomes: &'a mut [Result<Transfer, Error>],
    next_range: usize,
    next_tag: u64,
    on_disk: HashMap<u64, (usize, Chunk)>,
    copies: VecDeque<Copying>,
}

/// Transfers the ranges. A disk error fails only its own request, and a GPU or queue error fails all of
/// them. Nothing is in flight once this has returned and the pipeline has been dropped.
pub(super) fn run(
    pipeline: &mut StagingPipeline,
    ranges: Vec<BatchRange>,
    outcomes: &mut [Result<Transfer, Error>],
) -> Result<(), Error> {
    let (on_disk, copies) = Default::default();
    let mut run = BatchRun { pipeline, ranges, outcomes, next_range: 0, next_tag: 0, on_disk, copies };
    while run.advance()? {}
    Ok(())
}

impl BatchRun<'_> {
    /// Returns whether there may be more to do.
    fn advance(&mut self) -> Result<bool, Error> {
        while self.copies.front().is_some_and(|copy| copy.event.is_done()) {
            self.finish_copy()?;
        }
        while self.start_chunk()? {}
        if self.on_disk.is_empty() {
            return self.finish_copy();
        }
        let queue = &mut self.pipeline.queue;
        let mut done =
            if self.copies.is_empty() { queue.wait() } else { queue.wait_timeout(DISK_POLL_TIMEOUT) }?;
        while let Some(completion) = done {
            self.finish_disk(completion)?;
            done = self.pipeline.queue.take_ready();
        }
        Ok(true)
    }

    fn start_chunk(&mut self) -> Result<bool, Error> {
        let under_way = self.on_disk.len() + self.copies.len();
        let Some(BatchRange { owner, range }) =
            self.ranges.get_mut(self.next_range).filter(|_| under_way < MAX_CHUNKS)
        else {
            return Ok(false);
        };
        let mut rest = range.chunks.clone();
        let Some(chunk) = rest.next().filter(|_| self.outcomes[*owner].is_ok()) else {
            self.next_range += 1;
            return Ok(true);
        };
        let buf = match self.pipeline.pinned.pool().get(chunk.disk_len()) {
            Err(_) if under_way > 0 => return Ok(false),
            buf => buf?,
        };
        range.chunks = rest;
        if range.is_read() {
            self.start_disk(self.next_range, chunk, buf);
        } else {
            self.start_copy(self.next_range, chunk.len(), chunk, buf)?;
        }
        Ok(true)
    }

    fn start_disk(&mut self, index: usize, chunk: Chunk, buf: DmaBuf) {
        self.next_tag += 1;
        self.pipeline.queue.push(self.ranges[index].range.disk_request(&chunk, buf).tag(self.next_tag));
        self.on_disk.insert(self.next_tag, (index, chunk));
    }

    fn finish_disk(&mut self, Completion { tag, result, buffers }: Completion) -> Result<(), Error> {
        let (index, chunk) = self.on_disk.remove(&tag).expect("the queue is this pipeline's alone");
        let BatchRange { owner, range } = &mut self.ranges[index];
        let part = result.map(|disk| range.account(&chunk, disk));
        let moved = part.as_ref().map_or(0, |part| part.bytes);
        merge(&mut self.outcomes[*owner], part.map_err(Into::into));
        if moved < chunk.len() {
            range.chunks.rest.end = range.chunks.rest.start;
        }
        match buffers.into_one().filter(|_| range.is_read() && moved > 0) {
            Some(buf) => self.start_copy(index, moved, chunk, buf),
            None => Ok(()),
        }
    }

    fn start_copy(&mut self, index: usize, len: usize, chunk: Chunk, mut buf: DmaBuf) -> Result<(), Error> {
        let (stream, address) = (&self.pipeline.stream, self.ranges[index].range.address_of(&chunk));
        let event = self.pipeline.spare_events.pop().map_or_else(|| Event::new(&stream.context), Ok)?;
        let host = buf[chunk.skip()..][..len].as_mut_ptr();
        let copy = if self.ranges[index].range.is_read() {
            Memcpy::ToGpu { from: host, to: address, len }
        } else {
            Memcpy::FromGpu { from: address, to: host, len }
        };
        // SAFETY: the caller's requests hold the GPU's range. The buffer stays in `copies` until the
        // event has fired, or until the drop has waited for the stream.
        let started = unsafe { stream.copy(copy) }.and_then(|()| event.record(stream));
        self.copies.push_back(Copying { index, chunk, buf, event });
        started
    }

    /// Waits for the oldest copy, and returns whether there was one.
    fn finish_copy(&mut self) -> Result<bool, Error> {
        self.copies.front().map_or(Ok(()), |copy| copy.event.wait())?;
        let Some(Copying { index, chunk, buf, event }) = self.copies.pop_front() else { return Ok(false) };
        self.pipeline.spare_events.push(event);
        if !self.ranges[index].range.is_read() && self.outcomes[self.ranges[index].owner].is_ok() {
            self.start_disk(index, chunk, buf);
        }
        Ok(true)
    }
}

impl Drop for BatchRun<'_> {
    fn drop(&mut self) {
        if !self.copies.is_empty() {
            // The wait fails only if the context is dead, and then no copy is still running.
            let _ = self.pipeline.stream.wait();
        }
    }
}
