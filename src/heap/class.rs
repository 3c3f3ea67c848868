//! Size classes: steps of 8 bytes up to 128, of 16 up to 256, then eight for each doubling.
//!
//! A size is first rounded up to its alignment. Its class is then a multiple of that alignment, and
//! spans start on a block, so every object is aligned with no padding.
#![allow(unsafe_code, reason = "tells the optimiser that a class is in range")]

use core::alloc::Layout;

use super::blocks::{BLOCK, Blocks};
use crate::heap::tuning::{SPAN_BYTES, SPAN_LISTS};
use crate::sys::assume;

/// The largest object that has a class.
pub(super) const MAX_SMALL: usize = 32 << 10;
/// The most objects that a span has bits for.
pub(super) const MAX_OBJECTS: usize = 512;
/// Sizes up to this take C's shortest paths.
pub(super) const MAX_TINY: usize = 1024;
/// Layouts up to this find their class inline. Their alignment cannot be too strict for a span.
const MAX_INLINE: usize = BLOCK;
/// What `malloc` aligns every object to.
pub(crate) const C_ALIGN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Class(u8);

/// The class of the size `last + 1`.
const fn index_of(last: usize) -> usize {
    match last {
        0..128 => last / 8,
        128..256 => 8 + last / 16,
        _ => {
            let log = last.ilog2() as usize;
            24 + (log - 8) * 8 + (last >> (log - 3) & 7)
        }
    }
}

// The tables are references, since a debug build would copy an array for each look-up.
const INLINE: &[Class; MAX_INLINE / 8] = &Class::table(8);
/// For C, by a size in units of its alignment, rounded up. Zero has a class too.
const TINY_FOR_C: &[Class; MAX_TINY / C_ALIGN + 1] = &{
    let (mut table, mut units) = ([INLINE[C_ALIGN / 8 - 1]; _], 1);
    while units < table.len() {
        table[units] = INLINE[units * C_ALIGN / 8 - 1];
        units += 1;
    }
    table
};
const MEDIUM: &[Class; MAX_SMALL / 128] = &Class::table(128);

/// How a class's spans are laid out.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub size: u32,
    /// An object's offset times this, shifted down by 32 bits, is its index.
    pub reciprocal: u32,
    /// A span's free objects times this, over 65536, is its free share in units of `1 / SPAN_LISTS`.
    list_scale: u32,
    pub objects: u16,
    pub blocks: u16,
}

impl Shape {
    const fn of_size(size: usize) -> Self {
        let bytes = if size * MAX_OBJECTS < SPAN_BYTES { size * MAX_OBJECTS } else { SPAN_BYTES };
        // The first length from there that objects fill exactly.
        let mut blocks = bytes / BLOCK;
        while !(blocks * BLOCK).is_multiple_of(size) {
            blocks += 1;
        }
        Self {
            size: size as u32,
            reciprocal: (1u64 << 32).div_ceil(size as u64) as u32,
            list_scale: ((SPAN_LISTS << 16) / (blocks * BLOCK / size)) as u32,
            objects: (blocks * BLOCK / size) as u16,
            blocks: blocks as u16,
        }
    }

    /// The list for a span with this many free objects, counted from one. A full span has zero.
    #[inline(always)]
    pub fn list_for(&self, free: usize) -> usize {
        (free * self.list_scale as usize).div_ceil(1 << 16)
    }

    /// The most free objects that a span on this list can have.
    #[inline(always)]
    pub fn most_free_on(&self, list: usize) -> usize {
        (list * self.objects as usize / SPAN_LISTS).min(self.objects as usize - 1)
    }

    /// The object that holds the byte at `offset` of a span.
    #[inline(always)]
    pub fn index_at(&self, offset: usize) -> usize {
        (offset * self.reciprocal as usize) >> 32
    }

    /// Whether an object starts at `offset` of a span. The low half of the product is the remainder's share of the size.
    #[inline(always)]
    pub fn starts_object(&self, offset: usize) -> bool {
        (offset as u32).wrapping_mul(self.reciprocal) < self.reciprocal
    }
}

/// The offset of the last byte of a layout that is padded to its alignment.
#[inline(always)]
fn last_byte(layout: Layout) -> usize {
    layout.size().wrapping_sub(1) | (layout.align() - 1)
}

impl Class {
    pub const COUNT: usize = index_of(MAX_SMALL - 1) + 1;

    pub(super) const SHAPES: &'static [Shape; Class::COUNT] = &{
        let mut shapes = [Shape::of_size(MAX_SMALL); Class::COUNT];
        let mut size = 8;
        while size < MAX_SMALL {
            if index_of(size - 1) != index_of(size) {
                shapes[index_of(size - 1)] = Shape::of_size(size);
            }
            size += 8;
        }
        shapes
    };

    /// The classes of the first multiples of `step`.
    pub(super) const fn table<const LEN: usize>(step: usize) -> [Class; LEN] {
        let mut table = [Class(0); LEN];
        let mut index = 0;
        while index < table.len() {
            table[index] = Class(index_of(index * step) as u8);
            index += 1;
        }
        table
    }

    /// Each class's `Shape::reciprocal`, side by side.
    pub(super) const RECIPROCALS: [u32; Self::COUNT] = {
        let (mut all, mut index) = ([0; _], 0);
        while index < Self::COUNT {
            all[index] = Self::SHAPES[index].reciprocal;
            index += 1;
        }
        all
    };

    /// The class of the commonest layouts. For a constant layout it is a constant.
    #[inline(always)]
    pub fn of_common(layout: Layout) -> Option<Self> {
        let last = last_byte(layout);
        if last < MAX_INLINE { Some(INLINE[last / 8]) } else { None }
    }

    #[inline(always)]
    pub fn of_tiny_for_c(size: usize) -> Option<Self> {
        if size <= MAX_TINY { Some(TINY_FOR_C[(size + C_ALIGN - 1) >> C_ALIGN.ilog2()]) } else { None }
    }

    #[inline]
    pub fn of(layout: Layout) -> Option<Self> {
        let last = last_byte(layout);
        if last < MAX_INLINE {
            Some(INLINE[last / 8])
        } else if last < MAX_SMALL && layout.align() <= BLOCK {
            Some(MEDIUM[last / 128])
        } else {
            None
        }
    }

    pub fn of_size(size: usize) -> Option<Self> {
        Self::of(Layout::from_size_align(size, 1).ok()?)
    }

    #[inline(always)]
    pub fn from_index(index: usize) -> Option<Self> {
        if index < Self::COUNT { Some(Self(index as u8)) } else { None }
    }

    /// # Safety
    ///
    /// The index is that of a class.
    #[inline(always)]
    pub(super) unsafe fn from_index_unchecked(index: u8) -> Self {
        Self(index)
    }

    /// Whether `of_tiny_for_c` can give this class.
    #[inline(always)]
    pub(super) fn is_tiny(self) -> bool {
        self.index() <= const { index_of(MAX_TINY - 1) }
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        // SAFETY: each constructor checks the index, is promised a valid one, or computes it from a size up to `MAX_SMALL`.
        unsafe { assume!((self.0 as usize) < Self::COUNT) };
        self.0 as usize
    }

    #[inline(always)]
    pub(super) fn shape(self) -> &'static Shape {
        &Self::SHAPES[self.index()]
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        self.shape().size as usize
    }

    #[inline(always)]
    pub(super) fn span_len(self) -> Blocks {
        Blocks(self.shape().blocks.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_layout_gets_an_aligned_class_that_wastes_little() {
        for align in (0..=BLOCK.ilog2()).map(|shift| 1 << shift) {
            for size in 1..=MAX_SMALL {
                let layout = Layout::from_size_align(size, align).unwrap();
                let (padded, class) = (layout.pad_to_align().size(), Class::of(layout).unwrap());
                assert!(class.size().is_multiple_of(align), "{layout:?}");
                assert!((padded..padded + 8.max(padded / 8)).contains(&class.size()), "{layout:?}");
            }
        }
        for size in 0..=MAX_TINY {
            assert_eq!(
                Class::of_tiny_for_c(size),
                Class::of(Layout::from_size_align(size.max(1), 16).unwrap())
            );
        }
        assert_eq!(Class::of(Layout::from_size_align(MAX_SMALL + 1, 1).unwrap()), None);
        assert_eq!(Class::of(Layout::from_size_align(1, 2 * BLOCK).unwrap()), None);
    }

    #[test]
    fn objects_fill_their_span_and_the_reciprocal_finds_each() {
        for shape in Class::SHAPES {
            let (size, objects) = (shape.size as usize, shape.objects as usize);
            assert_eq!(size * objects, shape.blocks as usize * BLOCK);
            assert!((1..=MAX_OBJECTS).contains(&objects));
            assert!((0..size * objects).all(|offset| shape.index_at(offset) == offset / size));
            assert!((0..size * objects).all(|offset| shape.starts_object(offset) == (offset % size == 0)));
            for free in 0..objects {
                let list = shape.list_for(free);
                let most = shape.most_free_on(list);
                assert!(free <= most && shape.list_for(most) == list, "{size}");
                assert!(most + 1 == objects || shape.list_for(most + 1) > list, "{size}");
                assert_eq!(list == 0, free == 0);
            }
            assert_eq!(shape.list_for(objects), SPAN_LISTS);
        }
    }
}
