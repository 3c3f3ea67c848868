//! The page map's record of one MBlock.
//!
//! An MBlock that is shared out in blocks is a *chunk*. It holds either spans or large objects, and
//! belongs to an arena, whose lock guards the record. Whoever holds an object may read the arena, the
//! node and that object's entry with no lock. An MBlock that one object covers fully is no chunk, and
//! uses only the entry of an object that starts in it.
#![allow(unsafe_code, reason = "declares the record zeroable")]

use core::ops::Range;

use super::bitmap::Bitmap;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use super::span::{Span, SpanTable};
use super::wrong_free;
use crate::mblock::{Placement, round_up};
use crate::meta::{Flag, Link, Linked, Links, Placed, TickField, U8, U16, U32, U64, Zeroable};
use crate::sys::{OrAbort, invariant};

/// A set of one MBlock's blocks, or of the entries of its span table.
pub(super) type BlockSet = Bitmap<{ BLOCKS_PER_MBLOCK / 64 }>;

/// The entry of a large object whose length is in `long_lens`.
const LONG: u8 = u8::MAX;

#[repr(C, align(64))]
pub(super) struct Chunk {
    /// Made when the MBlock first holds a span, and kept for good.
    pub spans: Link<SpanTable>,
    /// The id of the chunk's arena, or zero if the MBlock is no chunk.
    pub arena: U16,
    pub node: U16,
    pub mblock: U32,
    pub backing: U8,
    pub placement: U8,
    /// Whether anything was freed here since `idle` was last worked out.
    pub has_changed: Flag,
    /// False only if `idle` is empty, so that allocation need not look at it.
    pub has_idle: Flag,
    /// The length of the longest run of free blocks.
    pub longest: U16,
    /// Blocks from this one up were never handed out since the kernel zeroed them.
    pub fresh_from: U16,
    /// The scavenger's tick at which `idle` was last worked out.
    pub marked_at: TickField,
    links: Links<Self>,
    /// Two objects of `LONG` blocks or more can start in one MBlock only at its two ends.
    long_lens: [U64; 2],
    pub free_blocks: BlockSet,
    used_entries: BlockSet,
    /// Blocks, free or inside spans, that no object has used since `marked_at`.
    pub idle: BlockSet,
    /// The idle blocks that have gone back to the kernel. They hold only zeroes.
    pub released: BlockSet,
    /// For each block of a span, its entry in the span table. For the first block of a large object,
    /// its length. Otherwise zero, unless the chunk holds spans.
    pub entries: [U8; BLOCKS_PER_MBLOCK],
}

// SAFETY: a chunk has no constructor, and exists only in the page map.
unsafe impl Placed for Chunk {}

// SAFETY: every field is.
unsafe impl Zeroable for Chunk {}

impl Linked for Chunk {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Chunk {
    #[inline(always)]
    pub fn placement(&self) -> Placement {
        Placement::from_index(self.placement.get())
    }

    /// Whether the MBlock is a chunk of spans.
    #[inline(always)]
    pub fn holds_spans(&self) -> bool {
        self.arena.get() != 0 && self.placement().holds_spans()
    }

    pub fn blocks(&self, within: Range<usize>) -> BlockRange {
        BlockRange::new(self.mblock.get() as usize * BLOCKS_PER_MBLOCK + within.start, Blocks(within.len()))
    }

    /// Marks the lowest `len` free blocks at a multiple of `align` as used. Returns them, and the
    /// length of the longest free run after that. One pass over the runs finds both.
    #[inline]
    pub fn take_first_fit(&self, Blocks(len): Blocks, Blocks(align): Blocks) -> Option<(BlockRange, usize)> {
        let longest = self.longest.get().into();
        let mut runs = self.free_blocks.runs();
        let mut longest_before = 0;
        if longest < len {
            return None;
        }
        let (run, start) = runs.find_map(|run| {
            let start = round_up(run.start, align);
            let fits = start + len <= run.end;
            longest_before = longest_before.max(if fits { start - run.start } else { run.len() });
            fits.then_some((run, start))
        })?;
        let longest = if run.len() == longest {
            runs.fold(longest_before.max(run.end - start - len), |most, run| most.max(run.len()))
        } else {
            longest
        };
        self.free_blocks.flip(start..start + len);
        Some((self.blocks(start..start + len), longest))
    }

    pub fn is_free(&self, blocks: BlockRange) -> bool {
        self.free_blocks.contains(blocks.within_mblock())
    }

    /// The number of free blocks at the end of the MBlock.
    pub fn trailing_free(&self) -> Blocks {
        Blocks(self.free_blocks.run_around(BLOCKS_PER_MBLOCK..BLOCKS_PER_MBLOCK))
    }

    /// Marks free blocks as used, and returns the length of the longest free run after that.
    pub fn take(&self, within: Range<usize>) -> usize {
        invariant!(self.free_blocks.contains(within.clone()));
        let longest = self.longest.get().into();
        let was_longest = self.free_blocks.run_around(within.clone()) == longest;
        self.free_blocks.flip(within);
        if was_longest { self.free_blocks.runs().map(|run| run.len()).max().unwrap_or(0) } else { longest }
    }

    /// The reverse of `take`, with the same result.
    pub fn give(&self, within: Range<usize>) -> usize {
        if self.free_blocks.next(true, within.start) < within.end {
            wrong_free::not_lent(self.blocks(within).addr());
        }
        self.free_blocks.flip(within.clone());
        self.free_blocks.run_around(within).max(self.longest.get().into())
    }

    /// Other threads read this cache line, so it is written only when that changes it.
    #[inline(always)]
    pub fn note_change(&self) {
        if !self.has_changed.get() {
            self.has_changed.set(true);
        }
    }

    /// Gives `blocks` an entry in the span table.
    pub fn add_span(&self, blocks: BlockRange) -> &Span {
        let entry = self.used_entries.next(false, 0);
        let span = self.span(entry);
        self.used_entries.flip(entry..entry + 1);
        let slots = self.entries.get(blocks.within_mblock()).or_abort("a span lies in one MBlock");
        for slot in slots.iter() {
            slot.set(entry as u8);
        }
        span
    }

    pub fn remove_span(&self, blocks: BlockRange) {
        let entry = self.entry_at(blocks.addr());
        invariant!(self.used_entries.contains(entry..entry + 1));
        self.used_entries.flip(entry..entry + 1);
    }

    /// Readies a chunk that held spans for any other use.
    pub fn clear_entries(&self) {
        invariant!(self.used_entries.count() == 0);
        for entry in self.entries.iter() {
            entry.set(0);
        }
    }

    /// The chunk's spans, each with its entry.
    pub fn each_span(&self) -> impl Iterator<Item = (usize, &Span)> {
        self.used_entries.runs().flatten().map(|entry| (entry, self.span(entry)))
    }

    #[inline(always)]
    pub fn span(&self, entry: usize) -> &Span {
        &self.spans.get().or_abort("a small object's chunk has spans")[entry % BLOCKS_PER_MBLOCK]
    }

    /// The span of a small object.
    #[inline(always)]
    pub fn span_at(&self, object: usize) -> &Span {
        self.span(self.entry_at(object))
    }

    #[inline(always)]
    fn entry_at(&self, addr: usize) -> usize {
        self.entries[addr / BLOCK % BLOCKS_PER_MBLOCK].get() as usize
    }

    /// Records the length of the large object that starts at a block, or with zero that none does.
    #[inline]
    pub fn set_large_len(&self, start: usize, Blocks(len): Blocks) {
        let block = start % BLOCKS_PER_MBLOCK;
        if len >= LONG.into() {
            self.long_lens[block * 2 / BLOCKS_PER_MBLOCK].set_if_changed(len as u64);
        }
        self.entries[block].set_if_changed(len.min(LONG.into()) as u8);
    }

    /// The length of a large object that is shorter than an MBlock.
    #[inline]
    pub fn short_len(&self, start: usize) -> Blocks {
        Blocks(self.entries[start % BLOCKS_PER_MBLOCK].get().into())
    }

    /// The length of the large object that starts at a block, or zero.
    pub fn large_len(&self, start: usize) -> Blocks {
        let block = start % BLOCKS_PER_MBLOCK;
        match self.entries[block].get() {
            LONG => Blocks(self.long_lens[block * 2 / BLOCKS_PER_MBLOCK].get() as usize),
            len => Blocks(len.into()),
        }
    }
}
