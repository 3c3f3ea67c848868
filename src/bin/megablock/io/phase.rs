//! Keeps a queue full of reads or of writes, and measures them.

use std::time::{Duration, Instant};

use megablock::__cli::pattern;
use megablock::dma::{DmaBuf, DmaPool};
use megablock::storage::{DirectFile, Queue, Request};

use super::figures::{Direction, Figures, Tally};
use super::order;
use crate::output::Failure;

#[derive(Clone, Copy)]
pub struct Phase<'a> {
    pub file: &'a DirectFile,
    pub size: u64,
    pub block: usize,
    pub depth: usize,
    pub is_random: bool,
    pub verifies: bool,
    pub direction: Direction,
    /// How long the phase runs. With `None` it makes one pass, of at most `requests` whole blocks.
    pub time: Option<Duration>,
    pub requests: u64,
}

struct InFlight {
    pushed_at: Instant,
    offset: u64,
}

impl Phase<'_> {
    /// The number of whole blocks.
    fn blocks(&self) -> u64 {
        self.size / self.block as u64
    }

    /// The offset of a short last block. It runs alone, after the others, since an aligned write and
    /// a ragged one must not share a page.
    pub fn tail(&self) -> Option<u64> {
        Some(self.blocks() * self.block as u64).filter(|&offset| offset < self.size)
    }

    fn offset(&self, number: u64) -> u64 {
        let index = number % self.blocks();
        self.block as u64 * if self.is_random { order::shuffled(index, self.blocks()) } else { index }
    }

    pub fn len_at(&self, offset: u64) -> usize {
        (self.size - offset).min(self.block as u64) as usize
    }

    /// The most whole blocks that the phase moves.
    pub fn limit(&self) -> u64 {
        if self.time.is_some() && self.blocks() > 0 { u64::MAX } else { self.requests.min(self.blocks()) }
    }

    /// The most requests that are under way at once.
    pub fn slots(&self) -> usize {
        self.blocks().min(self.limit()).clamp(1, self.depth as u64) as usize
    }

    /// Returns a function that gives the next offset. It takes the time, and whether the queue is idle.
    pub fn offsets(&self, start: Instant) -> impl FnMut(Instant, bool) -> Option<u64> {
        let (mut started, mut tail, limit) = (0, self.tail(), self.limit());
        move |now, is_idle| {
            if started < limit && self.time.is_none_or(|time| now - start < time) {
                started += 1;
                return Some(self.offset(started - 1));
            }
            tail.take_if(|_| is_idle)
        }
    }

    fn request(&self, offset: u64, mut buf: DmaBuf) -> Result<Request, Failure> {
        buf.set_len(self.len_at(offset))?;
        if self.direction == Direction::Read {
            return Ok(Request::read(self.file, buf, offset));
        } else if self.verifies {
            pattern::fill(&mut buf, offset);
        }
        Ok(Request::write(self.file, buf, offset))
    }

    /// Checks that a transfer was whole and, if the data is given, that it is the pattern.
    pub fn check(&self, data: Option<&[u8]>, bytes: usize, offset: u64) -> Result<(), Failure> {
        let path = self.file.path().display();
        if bytes < self.len_at(offset) {
            return Err(
                format!("{path} ends at {}; something else has cut it short", offset + bytes as u64).into()
            );
        }
        match data.and_then(|data| pattern::first_mismatch(data, offset)) {
            Some(at) => {
                Err(format!("byte {at} of {path} is not what `--write --verify` writes there").into())
            }
            None => Ok(()),
        }
    }

    pub fn checks_data(&self) -> bool {
        self.verifies && self.direction == Direction::Read
    }

    pub fn run(&self, pool: &DmaPool, queue: &mut Queue) -> Result<Figures, Failure> {
        let mut bufs = (0..self.slots()).map(|_| pool.get(self.block)).collect::<Result<Vec<_>, _>>()?;
        // Use random data, because a disk that compresses would be unrealistically fast on zeroes.
        bufs.iter_mut().for_each(|buf| fastrand::fill(buf));
        let (mut tally, mut cause) = (Tally::new(self)?, None);
        let (start, mut next_offset) = (tally.start, self.offsets(tally.start));
        // A request's tag is its index in `slots`.
        let mut slots = Vec::new();
        for buf in bufs {
            if let Some(offset) = next_offset(start, slots.is_empty()) {
                queue.push(self.request(offset, buf)?.tag(slots.len() as u64));
                slots.push(InFlight { pushed_at: start, offset });
            }
        }
        while let Some(completion) = queue.wait()? {
            let (now, transfer, slot) =
                (Instant::now(), completion.result?, &mut slots[completion.tag as usize]);
            let buf = completion.buffers.into_one().ok_or("a request lost its buffer")?;
            tally.add(transfer.bytes, slot.pushed_at, now)?;
            self.check(self.checks_data().then_some(&buf), transfer.bytes, slot.offset)?;
            tally.buffered_bytes += transfer.buffered as u64;
            tally.bounced_bytes += transfer.bounced as u64;
            cause = transfer.cause.or(cause);
            if let Some(offset) = next_offset(now, queue.pending() == 0) {
                queue.push(self.request(offset, buf)?.tag(completion.tag));
                *slot = InFlight { pushed_at: if self.verifies { Instant::now() } else { now }, offset };
            }
        }
        tally.finish(cause.map(|cause| cause.to_string()))
    }
}
