//! A run of blocks that holds objects of one class.
//!
//! A bitmap says which objects are free, so the allocator never touches an object's memory, and
//! objects come out in address order however they went in. The arena's lock guards a span.
#![allow(unsafe_code, reason = "declares the span zeroable")]

use core::ops::Range;

use super::bitmap::Bitmap;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange};
use super::class::{Class, MAX_OBJECTS, Shape};
use super::wrong_free;
use crate::meta::{Linked, Links, Placed, U8, U16, Word, Zeroable};
use crate::sync::{AtomicUsize, Ordering::Relaxed};
use crate::sys::{OrAbort, invariant};

const WORDS: usize = MAX_OBJECTS / 64;

/// A set of one span's objects.
pub(super) type Objects = Bitmap<WORDS>;

/// Room for all the spans of one MBlock. The lowest free entry is used, so few pages are touched.
pub(super) type SpanTable = [Span; BLOCKS_PER_MBLOCK];

#[repr(C, align(32))]
pub(super) struct Span {
    links: Links<Self>,
    addr: Word,
    /// With more free objects than this, the span belongs on another list, or is empty.
    relist_above: U16,
    free_count: U16,
    class: U8,
    /// Which words of `free` are not zero.
    free_words: U8,
    /// The result of `Guidance::generation` when the span was made.
    pub generation: U8,
    free: Objects,
}

// SAFETY: a span has no constructor, and exists only in a span table.
unsafe impl Placed for Span {}

// SAFETY: every field is.
unsafe impl Zeroable for Span {}

impl Linked for Span {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Span {
    /// Starts a span with every object free.
    pub fn begin(&self, addr: usize, class: Class) {
        let shape = class.shape();
        self.addr.set(addr);
        self.relist_above.set(shape.objects - 1);
        self.class.set(class.index() as u8);
        self.free_count.set(shape.objects);
        self.free_words.set(((1u32 << shape.objects.div_ceil(64)) - 1) as u8);
        self.free.reset_to(0..shape.objects.into());
    }

    #[inline(always)]
    pub fn class(&self) -> Class {
        Class::from_index(self.class.get().into()).or_abort("a span has a class")
    }

    pub fn blocks(&self) -> BlockRange {
        BlockRange::at(self.addr.get(), self.class().span_len())
    }

    #[inline(always)]
    pub fn free_count(&self) -> usize {
        self.free_count.get().into()
    }

    #[inline(always)]
    fn index_of(&self, object: usize) -> usize {
        object.wrapping_sub(self.addr.get()).wrapping_mul(self.class().shape().reciprocal as usize) >> 32
    }

    #[inline(always)]
    pub fn relist_above(&self) -> usize {
        self.relist_above.get().into()
    }

    /// Call this when the span has changed its list.
    #[inline]
    pub fn update_limit(&self, shape: Shape) {
        self.relist_above.set(shape.most_free_on(shape.list_for(self.free_count())) as u16);
    }

    /// The address of the first of the 64 objects whose bits share a word with `index`.
    #[inline(always)]
    pub fn word_addr(&self, index: usize, size: usize) -> usize {
        self.addr.get() + (index & !63) * size
    }

    /// Moves the lowest free objects to `slots`, filling it from the back. Returns how many.
    #[inline]
    pub fn take(&self, size: usize, slots: &[AtomicUsize]) -> usize {
        let count = slots.len().min(self.free_count());
        let mut slots = slots;
        let mut words = self.free_words.get();
        while words != 0 && !slots.is_empty() {
            let word = words.trailing_zeros() as usize;
            let first = self.word_addr(word * 64, size);
            let mut bits = self.free.0[word].get();
            if bits == u64::MAX
                && let Some((rest, all)) = slots.split_last_chunk::<64>()
            {
                // The length is a constant, so this unrolls.
                all.iter()
                    .rev()
                    .enumerate()
                    .for_each(|(index, slot)| slot.store(first + index * size, Relaxed));
                slots = rest;
                bits = 0;
            }
            while bits != 0
                && let Some((slot, rest)) = slots.split_last()
            {
                slot.store(first + bits.trailing_zeros() as usize * size, Relaxed);
                slots = rest;
                bits = bits & (bits - 1);
            }
            if bits == 0 {
                words &= words - 1;
            }
            self.free.0[word].set(bits);
        }
        self.free_words.set(words);
        self.free_count.set((self.free_count() - count) as u16);
        count
    }

    /// The index of an object that is being freed. It ends the process if none of the span's starts there.
    #[inline(always)]
    pub fn index_of_freed(&self, object: usize) -> usize {
        self.index_if_start(object).unwrap_or_else(|| wrong_free::not_lent(object))
    }

    #[inline(always)]
    fn index_if_start(&self, object: usize) -> Option<usize> {
        let index = self.index_of(object);
        let shape = self.class().shape();
        (index < shape.objects.into() && object == self.addr.get() + index * shape.size as usize)
            .then_some(index)
    }

    #[cold]
    fn freed_twice(&self, index: usize) -> ! {
        wrong_free::not_lent(self.addr.get() + index * self.class().size())
    }

    /// Frees the `count` objects that `bits` names in the word that holds `index`.
    #[inline(always)]
    pub fn give(&self, index: usize, bits: u64, count: usize) {
        let word = index / 64 % WORDS;
        invariant!(bits.count_ones() as usize == count);
        if let twice @ 1.. = self.free.0[word].get() & bits {
            self.freed_twice(word * 64 + twice.trailing_zeros() as usize);
        }
        self.free.0[word].set(self.free.0[word].get() | bits);
        self.free_words.set(self.free_words.get() | 1 << word);
        self.free_count.set((self.free_count() + count) as u16);
    }

    /// Frees neighbouring objects, of which there is at least one.
    #[inline]
    pub fn give_run(&self, run: Range<usize>) {
        let first_free = self.free.next(true, run.start);
        if first_free < run.end {
            self.freed_twice(first_free);
        }
        let words = (1u32 << run.end.div_ceil(64)) - (1 << (run.start / 64));
        self.free_words.set(self.free_words.get() | words as u8);
        self.free_count.set((self.free_count() + run.len()) as u16);
        self.free.flip(run);
    }

    /// The objects that reach into `blocks`, which are numbered from the span's first.
    fn objects_on(&self, blocks: Range<usize>) -> Range<usize> {
        let shape = self.class().shape();
        shape.index_at(blocks.start * BLOCK)..shape.index_at(blocks.end * BLOCK - 1) + 1
    }

    /// The blocks on which every object is free, numbered from the span's first.
    pub fn free_blocks(&self) -> impl Iterator<Item = usize> {
        let shape = self.class().shape();
        let blocks = if self.free_count() * shape.size as usize >= BLOCK { shape.blocks.into() } else { 0 };
        (0..blocks).filter(|&block| self.free.contains(self.objects_on(block..block + 1)))
    }

    /// The objects that reach into those of the span's blocks that `is_chosen` accepts.
    pub fn objects_where(&self, is_chosen: impl Fn(usize) -> bool) -> Objects {
        let objects = Objects::empty();
        let blocks = (0..self.class().shape().blocks.into()).filter(|&block| is_chosen(block));
        for block in blocks {
            objects.insert(self.objects_on(block..block + 1));
        }
        objects
    }

    /// Marks objects as free, or as not free. All of them must be the opposite now.
    pub fn set_free(&self, objects: &Objects, is_free: bool) {
        self.free.update(objects, |free, chosen| {
            invariant!(free & chosen == if is_free { 0 } else { chosen });
            free ^ chosen
        });
        self.free_count.set(self.free.count() as u16);
        self.free_words
            .set(self.free.0.iter().rfold(0, |words, word| words << 1 | u8::from(word.get() != 0)));
    }

    /// Whether `object` is the address of one of the span's objects, and that is not free.
    #[inline]
    pub fn has_lent(&self, object: usize) -> bool {
        self.index_if_start(object)
            .is_some_and(|index| self.free.0[index / 64 % WORDS].get() >> (index % 64) & 1 == 0)
    }

    #[cfg(any(test, fuzzing))]
    pub fn audit(&self) {
        let shape = self.class().shape();
        assert_eq!(self.relist_above(), shape.most_free_on(shape.list_for(self.free_count())));
        assert_eq!(self.free_count(), self.free.count());
        assert!(self.free_count() < self.class().shape().objects.into(), "an empty span was kept");
        assert!(
            (0..WORDS).all(|word| (self.free_words.get() >> word & 1 == 1) == (self.free.0[word].get() != 0))
        );
    }
}
