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
use crate::sync::AtomicUsize;
use crate::sys::{OrAbort, Plain, invariant};

const WORDS: usize = MAX_OBJECTS / 64;

/// A set of one span's objects.
pub(super) type Objects = Bitmap<WORDS>;

/// Room for all the spans of one MBlock. The lowest free entry is used, so few pages are touched.
pub(super) type SpanTable = [Span; BLOCKS_PER_MBLOCK];

#[repr(C, align(32))]
pub(super) struct Span {
    links: Links<Self>,
    pub addr: Word,
    /// With more free objects than this, the span belongs on another list, or is empty.
    relist_above: U16,
    free_count: U16,
    pub class: U8,
    /// Which words of `free` are not zero.
    free_words: U8,
    /// The result of `Guidance::generation` when the span was made.
    pub generation: U8,
    pub free: Objects,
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
        Class::from_index(self.class.get() as usize).or_abort("a span has a class")
    }

    pub fn blocks(&self) -> BlockRange {
        BlockRange::at(self.addr.get(), self.class().span_len())
    }

    #[inline(always)]
    pub fn free_count(&self) -> usize {
        self.free_count.get() as usize
    }

    #[inline(always)]
    pub fn relist_above(&self) -> usize {
        self.relist_above.get() as usize
    }

    /// Call this when the span has changed its list.
    #[inline]
    pub fn update_limit(&self, shape: &Shape) {
        self.relist_above.set(shape.most_free_on(shape.list_for(self.free_count())) as u16);
    }

    /// Moves the lowest free objects to `slots`, filling it from the back. Returns how many.
    #[inline]
    pub fn take(&self, size: usize, slots: &[AtomicUsize]) -> usize {
        // This never exceeds the length. The comparisons with that below only spare the bounds checks.
        let mut unfilled = slots.len();
        let mut words = self.free_words.get();
        while words != 0 && unfilled != 0 {
            let word = words.trailing_zeros() as usize;
            let first = self.addr.get() + word * 64 * size;
            let mut bits = self.free.0[word].get();
            if bits == u64::MAX
                && unfilled <= slots.len()
                && let Some(all) = slots[..unfilled].last_chunk::<64>()
            {
                // The length is a constant, so this unrolls.
                let mut index = 0;
                while index < 64 {
                    all[63 - index].write(first + index * size);
                    index += 1;
                }
                unfilled -= 64;
                bits = 0;
            }
            while bits != 0 && unfilled.wrapping_sub(1) < slots.len() {
                unfilled -= 1;
                slots[unfilled].write(first + bits.trailing_zeros() as usize * size);
                bits &= bits - 1;
            }
            if bits == 0 {
                words &= words - 1;
            }
            self.free.0[word].set(bits);
        }
        let count = slots.len() - unfilled;
        self.free_words.set(words);
        self.free_count.set((self.free_count() - count) as u16);
        count
    }

    /// Frees those of `objects` that lie in the span, up to the first that does not. Returns how many, which is at least one.
    /// It ends the process if one is no object that the span has lent.
    #[inline(always)]
    pub fn give_leading(&self, shape: &Shape, objects: &[AtomicUsize]) -> usize {
        let start = self.addr.get();
        let len = shape.blocks as usize * BLOCK;
        let mut words = self.free_words.get();
        let mut count = 0;
        while count < objects.len() {
            let offset = objects[count].read().wrapping_sub(start);
            if offset >= len {
                break;
            }
            let index = shape.index_at(offset);
            let word = &self.free.0[index / 64 % WORDS];
            let bits = word.get();
            if bits >> (index % 64) & 1 != 0 || !shape.starts_object(offset) {
                wrong_free::not_lent(start + offset);
            }
            word.set(bits | 1 << (index % 64));
            words |= 1 << (index / 64 % WORDS);
            count += 1;
        }
        if count == 0 {
            wrong_free::not_lent(objects.first().map_or(0, Plain::read));
        }
        self.free_words.set(words);
        self.free_count.set((self.free_count() + count) as u16);
        count
    }

    /// How many objects the span has from this one on. It ends the process if none starts there.
    #[inline]
    pub fn objects_from(&self, shape: &Shape, object: usize) -> usize {
        let Some(index) = self.index_if_start(shape, object) else { wrong_free::not_lent(object) };
        shape.objects as usize - index
    }

    #[inline(always)]
    fn index_if_start(&self, shape: &Shape, object: usize) -> Option<usize> {
        let offset = object.wrapping_sub(self.addr.get());
        if offset < shape.blocks as usize * BLOCK && shape.starts_object(offset) {
            Some(shape.index_at(offset))
        } else {
            None
        }
    }

    /// Frees `count` neighbours, of which there is at least one. The first is one of the span's objects.
    #[inline]
    pub fn give_run(&self, shape: &Shape, first: usize, count: usize) {
        let start = shape.index_at(first - self.addr.get());
        let run = start..start + count;
        let first_free = self.free.next(true, run.start);
        if first_free < run.end {
            wrong_free::not_lent(self.addr.get() + first_free * shape.size as usize);
        }
        let words = (1u32 << run.end.div_ceil(64)) - (1 << (run.start / 64));
        self.free_words.set(self.free_words.get() | words as u8);
        self.free_count.set((self.free_count() + count) as u16);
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
        self.has_lent_as(self.class(), object)
    }

    /// `has_lent`, for an object of this class.
    #[inline(always)]
    pub fn has_lent_as(&self, class: Class, object: usize) -> bool {
        let Some(index) = self.index_if_start(class.shape(), object) else { return false };
        self.class.get() as usize == class.index()
            && self.free.0[index / 64 % WORDS].get() >> (index % 64) & 1 == 0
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
