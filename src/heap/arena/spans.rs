//! Moves small objects between spans and arrays of addresses, a batch for each taking of the lock.
//!
//! Objects come from the fullest spans, so that the others can empty.
#![allow(unsafe_code, reason = "callers vouch for the objects that they give back")]

use super::{Arena, BlockRequest, LockedArena};
use crate::heap::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use crate::heap::chunk::Chunk;
use crate::heap::class::Class;
use crate::heap::predictor::Group;
use crate::heap::span::Span;
use crate::heap::tuning::{DENSE_PERCENT, SPAN_LISTS};
use crate::mblock::Placement;
use crate::meta::{List, MBlocks, Record};
use crate::sync::{AtomicUsize, Ordering::Relaxed};
use crate::sys::{OrAbort, Plain, invariant};

/// Copies the addresses from `from` onwards to the front.
pub(in crate::heap) fn shift_down(slots: &[AtomicUsize], from: usize) {
    let mut source = from;
    while source < slots.len() {
        slots[source - from].write(slots[source].read());
        source += 1;
    }
}

/// Whether the addresses go up from `first` in steps of `size`.
#[inline]
fn is_sequence(slots: &[AtomicUsize], first: usize, size: usize) -> bool {
    // Looking at the last address first rules most arrays out at once.
    if slots.last().is_none_or(|last| last.read() != first + (slots.len() - 1) * size) {
        return false;
    }
    let mut expected = first;
    let mut errors = 0;
    let mut index = 0;
    while index < slots.len() {
        errors |= slots[index].read() ^ expected;
        expected += size;
        index += 1;
    }
    errors == 0
}

impl BlockRequest {
    pub fn for_span(class: Class, placement: Placement) -> Self {
        Self { len: class.span_len(), align: Blocks::ONE, placement }
    }
}

impl Arena {
    /// Whether the predictor places the spans of a class. Smaller objects touch most pages with their first bytes.
    #[inline]
    pub fn predicts_for(&self, class: Class) -> bool {
        class.size() * DENSE_PERCENT > BLOCK * 100 && self.predicts_for_mblocks(MBlocks::ONE)
    }

    /// Whether it matters how dense `len` more MBlocks will be. A heap's first memory lies on small pages anyway, and
    /// the reserve is resident anyway.
    pub fn predicts_for_mblocks(&self, len: MBlocks) -> bool {
        self.shared.predicts && !self.node.has_first_memory_for(len) && !self.node.is_too_small_for_thp(len)
    }
}

impl LockedArena<'_> {
    /// Fills the front of `slots` with objects, the first to use last. Returns how many, if any.
    pub fn take_objects(&mut self, class: Class, slots: &[AtomicUsize]) -> Option<usize> {
        let mut wanted = slots;
        while !wanted.is_empty()
            && let Some(span) = self.fullest_span(class).or_else(|| self.new_span(class))
        {
            let count = self.take_from_span(&span, class, wanted);
            wanted = wanted.get(..wanted.len() - count).or_abort("a span gives no more than is wanted");
        }
        if !wanted.is_empty() {
            shift_down(slots, wanted.len());
        }
        Some(slots.len() - wanted.len()).filter(|&count| count > 0)
    }

    /// Makes a span of blocks, and takes its first object.
    ///
    /// # Safety
    ///
    /// The caller has just taken the blocks from this arena, by `BlockRequest::for_span` of this class.
    pub unsafe fn start_span(&mut self, class: Class, blocks: BlockRange) -> usize {
        // SAFETY: the blocks are for this, as the caller says.
        let span = unsafe { self.add_span(class, blocks) };
        let slot = [AtomicUsize::new(0)];
        self.take_from_span(&span, class, &slot);
        slot[0].load(Relaxed)
    }

    #[inline]
    fn fullest_span(&mut self, class: Class) -> Option<Record<Span>> {
        if self.shared.guidance.avoids_inherited() {
            return self.span_that_copies_little(class);
        }
        let [fuller @ .., emptiest] = &self.state.partial[class.index()];
        if let Some(span) = fuller.iter().find_map(List::front) {
            return Some(span);
        }
        let span = emptiest.front()?;
        let chunk = self.shared.page_map.chunk_at(span.blocks().addr());
        if chunk.has_idle.get() { self.span_in_gap(chunk, class).or(Some(span)) } else { Some(span) }
    }

    /// While a fork's other process shares the pages, a span that was made before is used only if it is half empty.
    /// The spans that were made since lie at the front of their lists.
    #[cold]
    fn span_that_copies_little(&self, class: Class) -> Option<Record<Span>> {
        let (fuller, emptier) = self.state.partial[class.index()].split_at(SPAN_LISTS / 2);
        let own = fuller.iter().filter_map(List::front).find(|span| !self.is_inherited(span));
        own.or_else(|| emptier.iter().find_map(List::front))
    }

    #[inline]
    fn is_inherited(&self, span: &Span) -> bool {
        span.generation.get() != self.shared.guidance.generation()
    }

    /// A chunk that has released pages fills its free blocks too before the next one has its turn.
    /// Otherwise a heap that grows again would leave gaps in every hugepage, and none would be collapsed.
    #[cold]
    fn span_in_gap(&mut self, chunk: &Chunk, class: Class) -> Option<Record<Span>> {
        if chunk.released.count() == 0 {
            return None;
        }
        let (blocks, longest) = chunk.take_first_fit(class.span_len(), Blocks::ONE)?;
        self.note_taken(chunk, blocks, longest);
        // SAFETY: the blocks were just taken, for this.
        Some(unsafe { self.add_span(class, blocks) })
    }

    #[inline]
    fn take_from_span(&mut self, span: &Span, class: Class, slots: &[AtomicUsize]) -> usize {
        let shape = class.shape();
        let free = span.free_count();
        let count = span.take(class.size(), slots);
        let taken = slots.get(slots.len() - count..).and_then(|taken| taken.last().zip(taken.first()));
        let (lowest, highest) = taken.or_abort("a listed span has a free object");
        let chunk = self.shared.page_map.chunk_at(lowest.load(Relaxed));
        self.count_free(chunk, -((count * class.size()) as isize));
        if chunk.has_idle.get() {
            let block = |addr: usize| addr / BLOCK % BLOCKS_PER_MBLOCK;
            self.note_use(
                chunk,
                block(lowest.load(Relaxed))..block(highest.load(Relaxed) + class.size() - 1) + 1,
            );
        }
        let from = shape.list_for(free);
        let to = shape.list_for(free - count);
        if from != to {
            span.update_limit(shape);
            self.span_list(class, from).remove(span);
            if to > 0 && self.shared.guidance.avoids_inherited() && self.is_inherited(span) {
                self.span_list(class, to).push_back(span);
            } else if to > 0 {
                self.span_list(class, to).push_front(span);
            }
        }
        count
    }

    /// `list` is a result of `Shape::list_for`, and not zero.
    #[inline(always)]
    fn span_list(&mut self, class: Class, list: usize) -> &mut List<Span> {
        invariant!((1..=SPAN_LISTS).contains(&list));
        &mut self.state.partial[class.index()][list.wrapping_sub(1) % SPAN_LISTS]
    }

    #[inline(never)]
    fn new_span(&mut self, class: Class) -> Option<Record<Span>> {
        let is_sparse = self.arena.predicts_for(class) && !self.shared.predictor.is_dense(Group::SPANS);
        let placement = if is_sparse { Placement::SparseSpans } else { Placement::Spans };
        let blocks = self.take_blocks(BlockRequest::for_span(class, placement))?.blocks;
        // SAFETY: the blocks were just taken, for this.
        Some(unsafe { self.add_span(class, blocks) })
    }

    /// # Safety
    ///
    /// The caller has just taken the blocks from this arena, for a span of this class.
    unsafe fn add_span(&mut self, class: Class, blocks: BlockRange) -> Record<Span> {
        let chunk = self.shared.page_map.chunk_at(blocks.addr());
        let span = chunk.add_span(blocks);
        span.begin(blocks.addr(), class);
        span.generation.set(self.shared.guidance.generation());
        if let Some(classes) = self.shared.page_map.classes() {
            classes.show(span, blocks);
        }
        self.count_free(chunk, blocks.bytes() as isize);
        self.span_list(class, SPAN_LISTS).push_back(span);
        Record::of(span)
    }

    /// Frees the objects that are this arena's, and returns the others, moved to the front.
    ///
    /// # Safety
    ///
    /// The caller holds each of the small objects, and nothing uses them again.
    pub unsafe fn give_own_objects<'s>(&mut self, objects: &'s [AtomicUsize]) -> &'s [AtomicUsize] {
        let mut kept = 0;
        let mut rest = objects;
        while let [first, others @ ..] = rest {
            let object = first.read();
            let chunk = self.shared.page_map.chunk_at(object);
            if !self.owns(chunk) {
                objects.get(kept).or_abort("no more objects are kept than were read").write(object);
                kept += 1;
                rest = others;
                continue;
            }
            let span = chunk.span_at(object);
            let class = span.class();
            let shape = class.shape();
            let was_free = span.free_count();
            // A collection is mostly dropped in the order in which it was built.
            let count = if let [second, ..] = others
                && second.read() == object + class.size()
                && let run = rest.get(..span.objects_from(shape, object)).unwrap_or(rest)
                && is_sequence(run, object, class.size())
            {
                span.give_run(shape, object, run.len());
                run.len()
            } else {
                span.give_leading(shape, rest)
            };
            rest = rest.get(count..).or_abort("no more objects are freed than were given");
            // SAFETY: the span's bitmap says which objects are free, and the caller gave these up.
            unsafe { self.note_given(chunk, span, class, was_free, count) };
        }
        objects.get(..kept).or_abort("no more objects are kept than were read")
    }

    /// # Safety
    ///
    /// As for `relist_span`. The span has just got `count` objects back.
    #[inline(always)]
    unsafe fn note_given(&mut self, chunk: &Chunk, span: &Span, class: Class, was_free: usize, count: usize) {
        self.count_free(chunk, (count * class.size()) as isize);
        chunk.note_change();
        if was_free + count > span.relist_above() {
            // SAFETY: the caller's span lies in this chunk of this arena, and nothing uses its free objects.
            unsafe { self.relist_span(chunk, span, class, was_free) };
        }
    }

    /// Moves a span that had `was_free` free objects to the list that now suits it, or
    /// frees its blocks if it is empty.
    ///
    /// # Safety
    ///
    /// The span lies in this chunk of this arena, and nothing uses the objects that it calls free.
    #[inline]
    pub(super) unsafe fn relist_span(&mut self, chunk: &Chunk, span: &Span, class: Class, was_free: usize) {
        let shape = class.shape();
        if was_free > 0 {
            self.span_list(class, shape.list_for(was_free)).remove(span);
        }
        span.update_limit(shape);
        match span.free_count() {
            0 => {}
            // SAFETY: the span is on no list now, and all of its objects are free and unused.
            free if free == shape.objects.into() => unsafe { self.remove_span(chunk, span) },
            free => {
                let list = shape.list_for(free);
                if self.goes_first(span, list) {
                    self.span_list(class, list).push_front(span);
                } else {
                    self.span_list(class, list).push_back(span);
                }
            }
        }
    }

    /// Whether a span that frees have moved to `list` goes to its front.
    #[inline(always)]
    fn goes_first(&self, span: &Span, list: usize) -> bool {
        if self.shared.guidance.avoids_inherited() {
            // `span_that_copies_little` looks only at the front.
            return !self.is_inherited(span);
        }
        // What was just freed is still in the CPU's cache. From the back, a program such as aged-petgraph would go round
        // all the holes of an old heap. But a span that is nearly full should gather more free objects before its next turn.
        list > 1
    }

    /// # Safety
    ///
    /// The span lies in this chunk of this arena. It is on no list, and none of its objects is lent.
    #[inline(never)]
    unsafe fn remove_span(&mut self, chunk: &Chunk, span: &Span) {
        let blocks = span.blocks();
        #[cfg(debug_assertions)]
        // SAFETY: the span is this chunk's, and the caller says that none of its objects is lent.
        unsafe {
            crate::heap::marks::wipe_free_marks(chunk, span);
        }
        chunk.remove_span(blocks);
        if let Some(classes) = self.shared.page_map.classes() {
            classes.hide(blocks);
        }
        // SAFETY: the blocks were the span's, and the caller says that it is unused.
        unsafe { self.list_blocks(chunk, blocks.within_mblock()) };
    }
}
