//! Classes of large objects, by which they are cached. There are eight for each doubling of lengths.

use core::ops::Range;

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use super::class::MAX_SMALL;
use crate::heap::tuning::MAX_CACHED_LARGE;

/// The lengths that have a class.
pub(super) const CACHED: Range<Blocks> = Blocks(MAX_SMALL / BLOCK + 1)..Blocks(MAX_CACHED_LARGE / BLOCK + 1);
/// Sparse objects of these lengths are rounded up to their class. They start in a chunk, which has their true length.
pub(super) const ROUNDED: Range<Blocks> = CACHED.start..Blocks(BLOCKS_PER_MBLOCK);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LargeClass(usize);

impl LargeClass {
    pub const COUNT: usize = Self::of(Blocks(CACHED.end.0 - 1)).0 + 1;
    pub const ROUNDED_COUNT: usize = Self::of(Blocks(ROUNDED.end.0 - 1)).0 + 1;

    /// `len` is in `CACHED`.
    #[inline]
    pub const fn of(Blocks(len): Blocks) -> Self {
        let shift = (len - 1).ilog2() - 3;
        Self(shift as usize * 8 + ((len - 1) >> shift) - 8)
    }

    #[inline]
    pub const fn from_index(index: usize) -> Self {
        Self(index % Self::COUNT)
    }

    #[inline]
    pub const fn index(self) -> usize {
        self.0
    }

    /// The length of the longest object of the class.
    #[inline]
    pub const fn longest(self) -> Blocks {
        Blocks((9 + self.0 % 8) << (self.0 / 8))
    }

    /// The length that an object of the class is rounded up to.
    #[inline]
    pub fn rounded(self) -> Blocks {
        self.longest().min(Blocks(ROUNDED.end.0 - 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_length_gets_the_shortest_class_that_holds_it() {
        for len in (CACHED.start.0..CACHED.end.0).map(Blocks) {
            let class = LargeClass::of(len);
            assert!(
                (len..=len + Blocks(len.0 / 8)).contains(&class.longest())
                    && LargeClass::of(class.longest()) == class
            );
            assert!(class.index() == 0 || LargeClass::from_index(class.index() - 1).longest() < len);
            assert!(
                !ROUNDED.contains(&len)
                    || (class.rounded() >= len && LargeClass::of(class.rounded()) == class)
            );
        }
    }
}
