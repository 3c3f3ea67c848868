//! Ranges of 4 KiB blocks, and how they fall on MBlocks.

use core::ops::Range;

use crate::mblock::{Run, round_up};
pub(super) use crate::meta::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use crate::sys::Extent;

/// Blocks are numbered through the whole address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BlockRange {
    pub start: usize,
    pub end: usize,
}

impl BlockRange {
    pub const fn new(start: usize, len: Blocks) -> Self {
        Self { start, end: start + len.0 }
    }

    /// The range whose first block holds `addr`.
    pub const fn at(addr: usize, len: Blocks) -> Self {
        Self::new(addr / BLOCK, len)
    }

    pub const fn len(self) -> Blocks {
        Blocks(self.end - self.start)
    }

    pub const fn bytes(self) -> usize {
        self.len().bytes()
    }

    pub const fn addr(self) -> usize {
        self.start * BLOCK
    }

    pub const fn extent(self) -> Extent {
        Extent::new(self.addr(), self.bytes())
    }

    /// The MBlock that the range starts in.
    pub const fn mblock(self) -> usize {
        self.start / BLOCKS_PER_MBLOCK
    }

    /// The place of a range that lies in one MBlock.
    pub const fn within_mblock(self) -> Range<usize> {
        let start = self.start % BLOCKS_PER_MBLOCK;
        start..start + self.len().0
    }

    /// The MBlocks that the range covers fully.
    pub const fn whole(self) -> Run {
        Run::between(self.start.div_ceil(BLOCKS_PER_MBLOCK), self.end / BLOCKS_PER_MBLOCK)
    }

    /// The part before the first MBlock boundary, unless the range starts on one.
    pub fn head(self) -> Option<Self> {
        Self { start: self.start, end: self.end.min(round_up(self.start, BLOCKS_PER_MBLOCK)) }.non_empty()
    }

    /// The part after the last MBlock boundary, unless the range ends on one or has none.
    pub fn tail(self) -> Option<Self> {
        let start = self.end - self.end % BLOCKS_PER_MBLOCK;
        Self { start, end: self.end }.non_empty().filter(|_| start >= self.start)
    }

    fn non_empty(self) -> Option<Self> {
        (self.start < self.end).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn head_whole_and_tail_tile_the_range() {
        let edges = [256, 257, 300, 511, 512, 513, 768, 1000, 1024];
        for (start, end) in edges.into_iter().flat_map(|start| edges.map(|end| (start, end))) {
            if start <= end {
                let blocks = BlockRange { start, end };
                let whole = blocks.whole().extent();
                let parts = [
                    blocks.head().map(BlockRange::extent),
                    Some(whole),
                    blocks.tail().map(BlockRange::extent),
                ];
                let reached = parts.into_iter().flatten().filter(|part| part.len > 0).fold(
                    blocks.addr(),
                    |at, part| {
                        assert_eq!(part.addr, at, "{blocks:?}");
                        part.end()
                    },
                );
                assert_eq!(reached, blocks.extent().end(), "{blocks:?}");
            }
        }
    }
}
