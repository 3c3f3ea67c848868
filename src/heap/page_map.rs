//! From any address to its chunk, and so to an object's size and node, with no lock.
#![allow(unsafe_code, reason = "discards span tables")]

use super::blocks::{BLOCK, BlockRange, Blocks};
use super::chunk::Chunk;
use super::class::Class;
use super::class_map::ClassMap;
use super::large_class;
use super::span::{Span, SpanTable};
use crate::heap::class_map::CLASS_MAP;
use crate::mblock::{MBlockLayer, Reach, Run};
use crate::meta::{AddressMap, Flag, MBLOCK_SHIFT, Record};
use crate::sys::{Extent, OrAbort};

pub(super) struct PageMap {
    mblocks: Record<MBlockLayer>,
    records: AddressMap<Chunk>,
    /// Only a heap that serves C has one.
    classes: Option<ClassMap>,
    /// Set once a large object's length could not be recorded for want of memory.
    pub is_incomplete: Flag,
    /// Set once a large object may be longer than its layout says.
    pub has_rounded: Flag,
}

/// What the page map knows about an object that the program holds.
#[cfg(any(debug_assertions, test, fuzzing))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub is_small: bool,
    /// The bytes that it really takes.
    pub size: usize,
    pub node: u32,
}

impl PageMap {
    pub fn new(mblocks: Record<MBlockLayer>) -> Option<Self> {
        let serves_c = CLASS_MAP && !mblocks.limits().is_explicit;
        Some(Self {
            mblocks,
            classes: if serves_c { Some(ClassMap::new(mblocks.metadata())?) } else { None },
            records: AddressMap::new(mblocks.metadata())?,
            is_incomplete: Flag::default(),
            has_rounded: Flag::default(),
        })
    }

    /// The record of an MBlock, unless `prepare` has yet to make it.
    #[inline]
    pub fn record(&self, mblock: usize) -> Option<&Chunk> {
        self.records.get(mblock)
    }

    #[allow(dead_code, reason = "only some debug builds have `shortcuts`")]
    pub fn root_address(&self) -> usize {
        self.records.root_address()
    }

    #[inline]
    pub fn classes(&self) -> Option<&ClassMap> {
        self.classes.as_ref().filter(|_| CLASS_MAP)
    }

    /// Makes the records of a run. It may call the kernel.
    pub fn prepare(&self, run: Run) -> Option<()> {
        self.records.cover(run.start, run.end() - 1, self.mblocks.metadata())?;
        self.classes().map_or(Some(()), |classes| classes.prepare(run, self.mblocks.metadata()))
    }

    /// Sets memory aside, so that the next large object's length is recorded even if the kernel then has none.
    #[inline]
    pub fn keep_spare(&self) -> Option<()> {
        self.records.keep_spare(self.mblocks.metadata())
    }

    /// The span table of a chunk, or of an MBlock that the caller holds, made if need be.
    #[inline]
    pub fn span_table<'a>(&self, chunk: &'a Chunk, reach: Reach) -> Option<&'a SpanTable> {
        if chunk.spans.get().is_none() {
            chunk.spans.set(self.mblocks.metadata().zeroed_pages(reach));
        }
        chunk.spans.get()
    }

    /// The MBlock's record, if it is a chunk. A hint, unless the caller holds a part of it.
    #[inline]
    pub fn chunk(&self, mblock: usize) -> Option<&Chunk> {
        self.records.get(mblock).filter(|chunk| chunk.arena.get() != 0)
    }

    /// The chunk of an address that the caller holds, in a span or in an end of a large object.
    #[inline(always)]
    pub fn chunk_at(&self, addr: usize) -> &Chunk {
        self.records.get(addr >> MBLOCK_SHIFT).or_abort("an object lies in the heap")
    }

    /// The class of a small object that another thread may have freed by now, with its span.
    pub fn class_hint(&self, object: usize) -> Option<Class> {
        let has_spans = |chunk: &&Chunk| chunk.placement().holds_spans() && chunk.spans.get().is_some();
        self.chunk(object >> MBLOCK_SHIFT).filter(has_spans).map(|chunk| chunk.span_at(object).class())
    }

    /// Records a large object that the program is given, or with `len` zero that it has given it up.
    /// The caller holds no lock.
    #[inline]
    pub fn set_large(&self, object: BlockRange) {
        let first = object.mblock();
        match self.record(first).or_else(|| self.records.get_or_make(first, self.mblocks.metadata())) {
            Some(record) => record.set_large_len(object.start, object.len()),
            None => self.is_incomplete.set(true),
        }
    }

    /// The blocks that a large object really has. `asked` are those that its layout needs.
    #[inline]
    pub fn large_object(&self, asked: BlockRange) -> BlockRange {
        if self.has_rounded.get() && large_class::ROUNDED.contains(&asked.len()) {
            BlockRange::new(asked.start, self.chunk_at(asked.addr()).short_len(asked.start))
        } else {
            asked
        }
    }

    /// Whether it is certain that no large object starts at an address.
    #[inline]
    pub fn has_no_object_at(&self, addr: usize) -> bool {
        self.large_at(addr).is_none() && !self.is_incomplete.get()
    }

    /// The span of the small object that starts at an address, which may be any, unless the span has that object free.
    #[inline]
    pub fn span_that_lent(&self, addr: usize) -> Option<&Span> {
        self.span_around(addr).filter(|span| span.has_lent(addr))
    }

    /// The span in which an address lies, which may be any. For a free block this is some other span, or a stale one.
    #[inline(always)]
    pub fn span_around(&self, addr: usize) -> Option<&Span> {
        match self.records.get(addr >> MBLOCK_SHIFT) {
            Some(chunk) if chunk.holds_spans() => Some(chunk.span_at(addr)),
            _ => None,
        }
    }

    /// The large object that starts at an address, which may be any.
    #[inline]
    pub fn large_at(&self, addr: usize) -> Option<BlockRange> {
        let record = self.record(addr >> MBLOCK_SHIFT).filter(|record| !record.holds_spans())?;
        Some(BlockRange::at(addr, record.large_len(addr / BLOCK)))
            .filter(|object| object.len() > Blocks::ZERO && object.addr() == addr)
    }

    /// Whether an object that needs `asked` bytes may take `taken`.
    #[cfg(any(debug_assertions, test, fuzzing))]
    pub fn may_take(&self, asked: usize, taken: usize) -> bool {
        let may_be_rounded =
            self.has_rounded.get() && large_class::ROUNDED.contains(&(Blocks::within(asked)));
        taken == asked
            || (may_be_rounded
                && taken == large_class::LargeClass::of(Blocks::within(asked)).rounded().bytes())
    }

    /// The object that starts at an address. One that lies in a thread's bin counts as held.
    #[cfg(any(debug_assertions, test, fuzzing))]
    pub fn object_at(&self, addr: usize) -> Option<Object> {
        let record = self.records.get(addr >> MBLOCK_SHIFT)?;
        let node = self.mblocks.page_heap_of(addr >> MBLOCK_SHIFT).map_or(0, |heap| heap.context.node);
        let is_small = record.holds_spans();
        let size = if is_small {
            self.span_that_lent(addr)?.class().size()
        } else {
            Some(record.large_len(addr / BLOCK).bytes())
                .filter(|&size| size > 0 && addr.is_multiple_of(BLOCK))?
        };
        Some(Object { is_small, size, node })
    }

    /// Frees the pages of the span tables of MBlocks that hold no span, and that the caller holds.
    pub fn discard_span_tables(&self, run: Run) {
        let kernel = self.mblocks.kernel();
        let len = size_of::<SpanTable>().next_multiple_of(kernel.page_size());
        let tables = run.indices().filter_map(|mblock| self.records.get(mblock)?.spans.get());
        let mut tables = tables.map(|table| table.as_ptr() as usize).peekable();
        while let Some(addr) = tables.next() {
            let mut extent = Extent::new(addr, len);
            while tables.next_if_eq(&extent.end()).is_some() {
                extent.len += len;
            }
            // SAFETY: each table has its pages to itself, is unused, and is valid as zeroes.
            let _ = unsafe { kernel.discard(extent) };
        }
    }
}
