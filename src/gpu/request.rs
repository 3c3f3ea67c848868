//! A read or a write, and which of its bytes take which route.
#![allow(unsafe_code, reason = "hands a request's memory to the vendor's library")]

use std::ops::Range;

use super::buffer::DeviceBuf;
use super::device::Gpu;
use super::direct::{Call, MAX_CALL};
use super::error::{Error, ErrorKind};
use super::file::GpuFile;
use super::library::DirectError;
use super::plan::{Chunks, Direction, aligned_middle};
use super::staged::StagedRange;
use super::transfer::{Outcome, StagedCause, Transfer};
use crate::storage::Vendor;

/// The end of the last block that any file can have.
const MAX_END: u64 = (1 << 63) - (1 << 20);

/// A transfer for [`Gpu::batch`] or a [`Stream`](super::Stream). It keeps its file and its memory alive.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing by itself"]
pub struct Request {
    pub(super) file: GpuFile,
    pub(super) direction: Direction,
    pub(super) buf: DeviceBuf,
    offset: u64,
    pub(super) tag: u64,
}

/// A request's ranges of the file, by route.
pub(super) struct Routes {
    pub direct: Range<u64>,
    pub staged: Vec<Range<u64>>,
    pub cause: StagedCause,
}

impl Request {
    /// As [`GpuFile::read_at`].
    pub fn read(file: &GpuFile, buf: &DeviceBuf, offset: u64) -> Self {
        Self { file: file.clone(), direction: Direction::Read, buf: buf.clone(), offset, tag: 0 }
    }

    /// As [`GpuFile::write_at`].
    pub fn write(file: &GpuFile, buf: &DeviceBuf, offset: u64) -> Self {
        Self { direction: Direction::Write, ..Self::read(file, buf, offset) }
    }

    /// A number that comes back in a stream's completion. The default is 0.
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    fn origin(&self) -> u64 {
        self.buf.address().wrapping_sub(self.offset)
    }

    /// `obstacle` is a reason, beyond the file's own, why the vendor's library cannot take the request.
    pub(super) fn routes(&self, gpu: &Gpu, obstacle: Option<StagedCause>) -> Result<Routes, Error> {
        let shared = &*self.file.0;
        gpu.check_owns(shared.gpu.info(), "a file")?;
        gpu.check_owns(self.buf.context().info, "a buffer")?;
        self.buf.check_usable()?;
        let Some(end) = self.offset.checked_add(self.buf.len() as u64).filter(|&end| end <= MAX_END) else {
            let action = format_args!("reach {} bytes at {}", self.buf.len(), self.offset);
            return Err(Error::new(ErrorKind::InvalidInput, action, "no file is that long"));
        };
        let (whole, obstacle) = (self.offset..end, shared.direct_route().err().cloned().or(obstacle));
        // AMD's kernel driver wants whole pages, and may fail a read that passes the end of the file.
        let stops_at_end =
            gpu.info().vendor == Vendor::Amd && self.direction == Direction::Read && !shared.is_direct_only;
        let reach = if stops_at_end && obstacle.is_none() {
            shared.file.size()?.clamp(whole.start, end)
        } else {
            end
        };
        let middle = aligned_middle(&(whole.start..reach), shared.file.block_size() as u64);
        let is_address_aligned =
            self.origin().wrapping_add(middle.start).is_multiple_of(shared.file.memory_alignment() as u64);
        let direct =
            if obstacle.is_none() && is_address_aligned && !middle.is_empty() { middle } else { end..end };
        let staged: Vec<_> = [whole.start..direct.start, direct.end..end]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect();
        let cause = obstacle.unwrap_or(StagedCause::Unaligned);
        staged.first().map_or(Ok(()), |_| shared.allow_staging(&cause))?;
        Ok(Routes { direct, staged, cause })
    }

    pub(super) fn staged_ranges(
        &self,
        routes: &Routes,
        chunk_size: usize,
        outcome: &Outcome,
    ) -> Vec<StagedRange> {
        let file = self.file.file();
        let block = file
            .alignment()
            .filter(|_| !self.file.0.uses_page_cache)
            .map(|_| file.block_size().min(chunk_size) as u64);
        let staged_range = |range: &Range<u64>| StagedRange {
            chunks: Chunks { rest: range.clone(), direction: self.direction, size: chunk_size as u64, block },
            file: file.clone(),
            origin: self.origin(),
            cause: routes.cause.clone(),
            outcome: outcome.clone(),
        };
        routes.staged.iter().map(staged_range).collect()
    }

    /// Builds the library call that moves the start of `range`, up to `MAX_CALL` bytes.
    pub(super) fn call(&self, range: &Range<u64>) -> Call {
        let len = MAX_CALL.min((range.end - range.start) as usize);
        let (base, skip) = self.buf.base_for(self.file.0.registered().library, len);
        let skip = skip as u64 + (range.start - self.offset);
        Call {
            direction: self.direction,
            base,
            skip: skip as i64,
            len,
            offset: range.start as i64,
            answer: -1,
        }
    }

    /// Handles a failed direct call. After a refusal, the rest of the direct range is staged instead.
    pub(super) fn recover(&self, direct_error: DirectError, routes: &mut Routes) -> Result<(), Error> {
        routes.cause = match direct_error {
            DirectError::Refused(reason) => self.file.0.remember(reason).clone(),
            DirectError::Failed(error) => return Err(error),
        };
        routes.staged.push(std::mem::take(&mut routes.direct));
        self.file.0.allow_staging(&routes.cause)
    }

    /// Moves the direct range.
    pub(super) fn run_direct(&self, routes: &mut Routes) -> Result<Transfer, Error> {
        let (shared, mut transfer) = (&*self.file.0, Transfer::default());
        while !routes.direct.is_empty() {
            let (call, registered) = (self.call(&routes.direct), shared.registered());
            // SAFETY: the range lies in the request's buffer, which is on the file's GPU.
            match unsafe { registered.run(call, &shared.file) } {
                Ok(count) => {
                    transfer.add_library_bytes(count, registered.confirms(&call));
                    routes.direct.start += count as u64;
                    if count > 0 {
                        shared.proven.get_or_init(|| ());
                    }
                    // Stop at the end of the file: another call from there would be unaligned.
                    if count == 0
                        || (count < call.len
                            && self.direction == Direction::Read
                            && routes.direct.start >= shared.file.size()?)
                    {
                        break;
                    }
                }
                Err(direct_error) => self.recover(direct_error, routes)?,
            }
        }
        Ok(transfer)
    }
}
