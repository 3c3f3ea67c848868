//! Ranges of MBlocks. Inside this layer a bare length counts MBlocks, and at its interface a length is an [`MBlocks`].

use core::ops::Range;

use crate::meta::{MBLOCK_SHIFT, MBlocks};
use crate::sys::Extent;

/// What a request asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunShape {
    pub len: MBlocks,
    /// A power of two.
    pub align: MBlocks,
}

impl RunShape {
    pub const fn new(len: usize, align: usize) -> Self {
        Self { len: MBlocks(len), align: MBlocks(align) }
    }
}

/// MBlocks are numbered through the whole address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub start: usize,
    pub len: usize,
}

impl Run {
    pub const fn new(start: usize, len: usize) -> Self {
        Self { start, len }
    }

    pub const fn between(start: usize, end: usize) -> Self {
        Self::new(start, end.saturating_sub(start))
    }

    pub const fn end(self) -> usize {
        self.start + self.len
    }

    pub const fn indices(self) -> Range<usize> {
        self.start..self.end()
    }

    pub const fn extent(self) -> Extent {
        Extent::new(self.start << MBLOCK_SHIFT, self.len << MBLOCK_SHIFT)
    }

    /// The largest part whose ends are multiples of `granule`, a power of two. It may be empty.
    pub const fn whole_granules(self, granule: usize) -> Self {
        Self::between(round_up(self.start, granule), self.end() & !(granule - 1))
    }

    /// The smallest run around this one whose ends are multiples of `granule`, a power of two.
    pub const fn widened(self, granule: usize) -> Self {
        Self::between(self.start & !(granule - 1), round_up(self.end(), granule))
    }

    /// The first `len` MBlocks that start at a multiple of `align`, a power of two.
    pub fn first_fit(self, len: usize, align: usize) -> Option<Self> {
        Some(Self::new(round_up(self.start, align), len)).filter(|part| part.end() <= self.end())
    }
}

/// Rounds up to a power of two, without the division of `next_multiple_of`.
pub(crate) const fn round_up(value: usize, to: usize) -> usize {
    (value + to - 1) & !(to - 1)
}
