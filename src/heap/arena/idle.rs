//! Finds a chunk's idle pages, and lends them to the scavenger.
//!
//! A *mark* records which blocks hold no object, whether they are free or lie inside spans.
//! Allocation clears its blocks' marks, so those that remain have been idle since. To release them,
//! the scavenger *withdraws* the blocks, and the free objects on them, much as if it allocated them.
//! It then drops the lock, calls the kernel, and *restores* them.
#![allow(unsafe_code, reason = "gives withdrawn memory back")]

use super::LockedArena;
use crate::heap::blocks::{BLOCK, BlockRange, Blocks};
use crate::heap::chunk::{BlockSet, Chunk};
use crate::heap::span::{Objects, Span};
use crate::meta::{Record, Tick};
use crate::sys::invariant;

/// Pages of a chunk that nothing can allocate until they are restored. They still count as free.
pub(in crate::heap) struct Withdrawn {
    pub chunk: Record<Chunk>,
    pages: BlockSet,
    /// The pages that were free blocks. The others lie in the spans whose entries are in `spans`.
    free_blocks: BlockSet,
    spans: BlockSet,
}

impl Withdrawn {
    pub fn ranges(&self) -> impl Iterator<Item = BlockRange> {
        self.pages.runs().map(|run| self.chunk.blocks(run))
    }

    fn objects_in(&self, span: &Span) -> Objects {
        let first = span.blocks().within_mblock().start;
        span.objects_where(|block| self.pages.contains(first + block..first + block + 1))
    }
}

impl LockedArena<'_> {
    /// Marks the kernel pages of the chunk that hold no object, at the scavenger's tick `now`.
    pub fn mark_idle(&mut self, chunk: &Chunk, now: Tick) {
        invariant!(self.owns(chunk));
        let free = BlockSet::from_fn(|word| chunk.free_blocks.0[word].get());
        for (_, span) in chunk.each_span() {
            let first = span.blocks().within_mblock().start;
            for block in span.free_blocks() {
                free.insert(first + block..first + block + 1);
            }
        }
        // Where a kernel page is several blocks, only those that are all free can go back.
        let page = (self.shared.kernel.page_size() / BLOCK).max(1);
        chunk.idle.update(&chunk.released, |_, released| released);
        for run in free.runs() {
            let pages = run.start.next_multiple_of(page)..run.end / page * page;
            if !pages.is_empty() {
                chunk.idle.insert(pages);
            }
        }
        chunk.has_idle.set(chunk.idle.count() > 0);
        chunk.has_changed.set(false);
        chunk.marked_at.set(now);
    }

    /// Takes the idle pages that are still resident out of circulation, if there are any.
    pub fn withdraw_idle(&mut self, chunk: &Chunk) -> Option<Withdrawn> {
        invariant!(self.owns(chunk));
        let pages = BlockSet::empty();
        let page = (self.shared.kernel.page_size() / BLOCK).max(1);
        // A run may include released pages, since one call for all of it is cheaper than several.
        let runs = chunk.idle.runs().map(|run| run.start.next_multiple_of(page)..run.end / page * page);
        for run in runs.filter(|run| !run.is_empty() && !chunk.released.contains(run.clone())) {
            pages.insert(run);
        }
        // What is left of a kernel page that has been put to use is not idle after all.
        chunk.idle.update(&chunk.released, |_, released| released);
        chunk.idle.update(&pages, |idle, pages| idle | pages);
        if pages.count() == 0 {
            return None;
        }
        let free_blocks = BlockSet::from_fn(|word| pages.0[word].get() & chunk.free_blocks.0[word].get());
        let withdrawn = Withdrawn { chunk: Record::of(chunk), pages, free_blocks, spans: BlockSet::empty() };
        for run in withdrawn.free_blocks.runs() {
            self.relist_chunk(chunk, chunk.take(run));
        }
        for (entry, span) in chunk.each_span() {
            let objects = withdrawn.objects_in(span);
            let was_free = span.free_count();
            if objects.count() > 0 {
                withdrawn.spans.insert(entry..entry + 1);
                span.set_free(&objects, false);
                // SAFETY: this only makes objects unavailable.
                unsafe { self.relist_span(chunk, span, span.class(), was_free) };
            }
        }
        Some(withdrawn)
    }

    /// Puts pages back into circulation, and returns the bytes that now count as released.
    ///
    /// # Safety
    ///
    /// They were withdrawn from this arena. If `is_released`, all of them hold only zeroes.
    pub unsafe fn restore(&mut self, withdrawn: Withdrawn, is_released: bool) -> usize {
        let chunk = withdrawn.chunk;
        let before = withdrawn.chunk.released.count();
        if let Some(classes) = self.shared.page_map.classes().filter(|_| chunk.holds_spans()) {
            // The objects on these pages may have lost the tags by which a second free shows.
            for pages in withdrawn.ranges() {
                classes.hide(pages);
            }
        }
        if is_released {
            chunk.released.update(&withdrawn.pages, |released, pages| released | pages);
        }
        // After a failure the pages are not tried again until the chunk has changed.
        chunk.idle.update(&chunk.released, |_, released| released);
        let bytes = Blocks(chunk.released.count() - before).bytes();
        self.count_released(&chunk, bytes as isize);
        // Spans go to the back of their lists, so they fill up again in order, hugepage by hugepage.
        for span in withdrawn.spans.runs().flatten().map(|entry| chunk.span(entry)) {
            let was_free = span.free_count();
            span.set_free(&withdrawn.objects_in(span), true);
            // SAFETY: the objects were free when they were withdrawn, and nobody has had them since.
            unsafe { self.relist_span(&chunk, span, span.class(), was_free) };
        }
        for run in withdrawn.free_blocks.runs() {
            // SAFETY: the blocks were free when they were withdrawn, and nobody has had them since.
            unsafe { self.list_blocks(&chunk, run) };
        }
        bytes
    }

    /// After a collapse, which has made the chunk's released pages resident again.
    pub fn forget_released(&mut self, chunk: &Chunk) {
        invariant!(self.owns(chunk));
        self.count_released(chunk, -(Blocks(chunk.released.count()).bytes() as isize));
        chunk.released.reset_to(0..0);
    }
}
