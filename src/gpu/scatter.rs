//! Reads many ranges of a file, each to its own place in GPU memory.
//!
//! The whole blocks of a long range are read in place, if its route allows. Every other *piece* is merged with its
//! neighbours, read into a bounce buffer on the GPU, and copied from there. That goes in rounds of one buffer each.
#![allow(unsafe_code, reason = "starts copies on the GPU")]

use std::ops::Range;

use super::bounce::Bounce;
use super::buffer::DeviceBuf;
use super::error::Error;
use super::file::GpuFile;
use super::order::Memcpy;
use super::plan::aligned_middle;
use super::request::Request;
use super::transfer::{StagedCause, Transfer};
use crate::storage::spans::{Span, merge};

/// Below this, a call of its own costs a range more than a copy on the GPU does.
const MIN_IN_PLACE: u64 = 1 << 20;

/// The result of [`GpuFile::read_scatter`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scattered {
    /// The route of each range's bytes, in the order of the ranges. One is short if the file ends in it.
    pub transfers: Vec<Transfer>,
    /// The bytes that were read from the file, with those that widened ranges to whole blocks.
    pub disk_bytes: u64,
}

impl Scattered {
    /// The sum of `transfers`.
    #[must_use]
    pub fn total(&self) -> Transfer {
        self.transfers.iter().cloned().sum()
    }
}

/// The pieces that go through the bounce buffer.
#[derive(Default)]
struct Pieces {
    ranges: Vec<Range<u64>>,
    /// For each, the index of the part that it is of.
    owners: Vec<usize>,
}

impl Pieces {
    /// Cuts at multiples of `longest`, which are block boundaries, so that no two of these share a block.
    fn add(&mut self, owner: usize, mut range: Range<u64>, longest: u64) {
        while !range.is_empty() {
            let end = range.end.min((range.start + 1).next_multiple_of(longest));
            self.ranges.push(std::mem::replace(&mut range.start, end)..end);
            self.owners.push(owner);
        }
    }
}

/// The part of a span's transfer that covers these bytes of it. A read takes the vendor's library first and the
/// page cache last.
fn share_of(whole: &Transfer, part: Range<usize>) -> Transfer {
    let past = |start: usize| part.end.saturating_sub(part.start.max(start));
    let (bytes, staged) = (part.len(), past(whole.bytes - whole.staged));
    let buffered = past(whole.bytes - whole.buffered);
    // A span is aligned, so only the end of the file can make it ragged.
    let renamed = |cause| if cause == StagedCause::Unaligned { StagedCause::EndOfFile } else { cause };
    let cause = whole.cause.clone().filter(|_| staged > 0).map(renamed);
    let mut share =
        Transfer { bytes: staged, staged, buffered, cause, bounced: bytes, ..Transfer::default() };
    share.add_library_bytes(bytes - staged, whole.unconfirmed == 0);
    share
}

impl GpuFile {
    /// Fills each buffer from its offset, as far as the file reaches, and waits for all of them.
    ///
    /// Unlike a [batch](super::Gpu::batch), this takes the direct route at any offset, length and address, and
    /// reads a block that neighbours share only once. What cannot be read in place goes to a buffer on the GPU,
    /// which is kept for the next call, and is copied from there. [`Transfer::bounced`] counts those bytes.
    ///
    /// # Errors
    ///
    /// If a buffer is of another GPU, there is no room for the bounce buffer, or the disk or the GPU fails. Any
    /// part of any buffer may then have changed.
    #[doc(alias = "read_ranges")]
    pub fn read_scatter(&self, parts: &[(u64, DeviceBuf)]) -> Result<Scattered, Error> {
        let (gpu, size, block) = (&self.0.gpu, self.file().size()?, self.alignment() as u64);
        let longest = gpu.0.pipelines.chunk_size() as u64;
        let (mut in_place, mut owners, mut pieces) = (Vec::new(), Vec::new(), Pieces::default());
        for (owner, (offset, buf)) in parts.iter().enumerate() {
            gpu.check_owns(buf.context().info, "a buffer")?;
            buf.check_usable()?;
            let whole = size.min(*offset)..size.min(offset.saturating_add(buf.len() as u64));
            let mut middle = aligned_middle(&whole, block);
            let is_aligned =
                buf.address().wrapping_sub(*offset).is_multiple_of(self.memory_alignment() as u64);
            if middle.end - middle.start >= MIN_IN_PLACE && (is_aligned || self.staged_cause().is_some()) {
                let target = buf.slice((middle.start - offset) as usize..(middle.end - offset) as usize)?;
                in_place.push(Request::read(self, &target, middle.start));
                owners.push(owner);
            } else {
                middle = whole.end..whole.end;
            }
            pieces.add(owner, whole.start..middle.start, longest);
            pieces.add(owner, middle.end..whole.end, longest);
        }
        let mut result = Scattered { transfers: vec![Transfer::default(); parts.len()], disk_bytes: 0 };
        for (owner, transfer) in owners.into_iter().zip(gpu.batch(&in_place)) {
            let transfer = transfer?;
            result.disk_bytes += transfer.bytes as u64;
            result.transfers[owner] += transfer;
        }
        let spans = merge(&pieces.ranges, block, longest);
        if !spans.is_empty() {
            let (bounce, mut rest) = (gpu.0.bounces.take()?, &spans[..]);
            while !rest.is_empty() {
                rest = self.run_round(&bounce, rest, &pieces, parts, &mut result)?;
            }
            gpu.0.bounces.keep(bounce);
        }
        Ok(result)
    }

    /// Reads as many spans as the bounce buffer holds, copies their pieces out, and returns the other spans.
    fn run_round<'a>(
        &self,
        bounce: &Bounce,
        spans: &'a [Span],
        pieces: &Pieces,
        parts: &[(u64, DeviceBuf)],
        result: &mut Scattered,
    ) -> Result<&'a [Span], Error> {
        let (mut requests, mut used) = (Vec::new(), 0);
        for span in spans {
            if used > 0 && used + span.len() > bounce.buf.len() {
                break;
            }
            requests.push(Request::read(
                self,
                &bounce.buf.slice(used..used + span.len())?,
                span.blocks.start,
            ));
            used += span.len();
        }
        let (mut copies, mut targets) = (Vec::new(), Vec::new());
        for ((span, request), whole) in spans.iter().zip(&requests).zip(self.0.gpu.batch(&requests)) {
            let whole = whole?;
            result.disk_bytes += whole.bytes as u64;
            for &piece in &span.members {
                let (range, owner) = (&pieces.ranges[piece], pieces.owners[piece]);
                let Range { start, end } = span.locate(range, whole.bytes);
                let (offset, target) = &parts[owner];
                let (from, to) =
                    (request.buf.address() + start as u64, target.address() + (range.start - offset));
                copies.extend((start < end).then_some(Memcpy::Within { from, to, len: end - start }));
                targets.push(target);
                result.transfers[owner] += share_of(&whole, start..end);
            }
        }
        // SAFETY: each copy lies in the bounce buffer and in one of `targets`.
        unsafe { bounce.copy_out(&copies, &targets) }?;
        Ok(&spans[requests.len()..])
    }
}
