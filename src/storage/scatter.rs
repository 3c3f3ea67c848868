//! Reads many ranges of a file into a pool, and hands them out with no copy.

use std::ops::Range;

use super::spans::{Span, merge};
use super::{DirectFile, Error, ErrorKind, Queue, Request, Transfer};
use crate::dma::{DmaPool, FrozenBuf};

/// Neighbours merge up to this. It bounds what one small slice keeps from the pool, and the gap that is left at
/// the end of a region.
const MAX_MERGED: usize = 8 << 20;
/// The kernel cuts a long read into many commands, so few spans keep a disk busy. Short ones need the depth.
const DEPTH: usize = 32;

/// The result of [`DirectFile::read_scatter`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Scattered {
    /// The bytes of each range, in the order of the ranges. One is short if the file ends in it.
    pub bufs: Vec<FrozenBuf>,
    /// The route of each range's bytes, in the same order.
    pub transfers: Vec<Transfer>,
    /// The bytes that were read from the file, with those that widened ranges to whole blocks.
    pub disk_bytes: u64,
}

impl Scattered {
    /// The sum of `transfers`.
    #[must_use]
    pub fn total(&self) -> Transfer {
        self.transfers.iter().copied().sum()
    }
}

/// The part of a span's transfer that covers these bytes of it. A read that falls back to the page cache stays
/// there, so the buffered bytes are the last.
fn share_of(whole: Transfer, part: &Range<usize>) -> Transfer {
    let buffered = part.end.saturating_sub(part.start.max(whole.bytes - whole.buffered));
    Transfer {
        bytes: part.len(),
        buffered,
        cause: whole.cause.filter(|_| buffered > 0),
        bounced: whole.bounced.min(part.len() - buffered),
        engine: whole.engine,
    }
}

impl DirectFile {
    /// Reads many ranges, at any offsets and in any order, into `pool`. Neighbours are merged and widened to
    /// whole blocks, so every byte goes direct, and each range's buffer is a slice of what was read.
    ///
    /// A slice's address is aligned only as its offset is. It keeps its neighbours' memory, up to 8 MiB, from
    /// the pool. The pool needs room for all of the widened ranges at once.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("example");
    /// # std::fs::write(&path, "8 bytes of header, then two tensors")?;
    /// let pool = megablock::dma::DmaPool::builder().capacity(2 << 20).build()?;
    /// let read = megablock::storage::DirectFile::open(path)?.read_scatter(&pool, &[28..35, 2..7])?;
    /// assert_eq!(read.bufs, ["tensors", "bytes"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a range is backwards or longer than the pool's longest buffer, the pool has no room, or the disk
    /// fails. The pool then has all of its memory back.
    #[doc(alias = "preadv", alias = "read_ranges")]
    pub fn read_scatter(&self, pool: &DmaPool, ranges: &[Range<u64>]) -> Result<Scattered, Error> {
        let action = |range: &Range<u64>| format!("read {range:?} of {}", self.path().display());
        if let Some(range) = ranges.iter().find(|range| range.start > range.end) {
            return Err(Error::new(ErrorKind::InvalidInput, action(range), "the range is backwards"));
        }
        let size = self.size()?;
        let ranges = Vec::from_iter(ranges.iter().map(|range| range.start.min(size)..range.end.min(size)));
        let spans = merge(&ranges, self.block_size() as u64, MAX_MERGED.min(pool.max_buffer_len()) as u64);
        let get = |span: &Span| {
            pool.get(span.len()).map_err(|error| {
                let needed = crate::stats::Size(spans.iter().map(Span::len).sum());
                Error::from(error)
                    .advising(&format!("it is to {}, which needs {needed} in all", action(&span.blocks)))
            })
        };
        // Pinning the whole pool would cost more than pinning each span once.
        let mut queue = Queue::builder().depth(DEPTH).fixed_buffers(false).build(pool)?;
        for (span, tag) in spans.iter().zip(0..) {
            queue.push(Request::read(self, get(span)?, span.blocks.start).tag(tag));
        }
        let (mut bufs, mut transfers, mut disk_bytes) =
            (vec![None; ranges.len()], vec![Transfer::default(); ranges.len()], 0);
        while let Some(done) = queue.wait()? {
            let (span, whole) = (&spans[done.tag as usize], done.result?);
            let frozen = done.buffers.into_one().expect("the request had one buffer").freeze();
            disk_bytes += whole.bytes as u64;
            for &index in &span.members {
                let part = span.locate(&ranges[index], whole.bytes);
                transfers[index] = share_of(whole, &part);
                bufs[index] = Some(frozen.slice(part)?);
            }
        }
        Ok(Scattered { bufs: fill_empty(bufs, pool)?, transfers, disk_bytes })
    }
}

/// Gives each empty range an empty slice: of a block of its own, or of a span if the pool is full.
fn fill_empty(bufs: Vec<Option<FrozenBuf>>, pool: &DmaPool) -> Result<Vec<FrozenBuf>, Error> {
    if bufs.iter().all(Option::is_some) {
        return Ok(bufs.into_iter().flatten().collect());
    }
    let any =
        pool.get(1).map(FrozenBuf::from).or_else(|error| bufs.iter().flatten().next().cloned().ok_or(error));
    let empty = any?.slice(..0)?;
    Ok(bufs.into_iter().map(|buf| buf.unwrap_or_else(|| empty.clone())).collect())
}
