//! A fixed set of bits that is searched by runs.
#![allow(unsafe_code, reason = "declares the bitmap zeroable")]

use core::iter;
use core::ops::Range;

use crate::meta::{U64, Zeroable};

pub(super) struct Bitmap<const WORDS: usize>(pub [U64; WORDS]);

// SAFETY: its field is.
unsafe impl<const WORDS: usize> Zeroable for Bitmap<WORDS> {}

/// The bits of the `word`th word that lie below the bit `end`.
#[inline]
fn below(end: usize, word: usize) -> u64 {
    match end.saturating_sub(word * 64) {
        bits @ 0..64 => (1 << bits) - 1,
        _ => u64::MAX,
    }
}

impl<const WORDS: usize> Bitmap<WORDS> {
    pub fn from_fn(mut word: impl FnMut(usize) -> u64) -> Self {
        let bitmap = Self(core::array::from_fn(|_| U64::default()));
        for (index, target) in bitmap.0.iter().enumerate() {
            target.set(word(index));
        }
        bitmap
    }

    pub fn empty() -> Self {
        Self::from_fn(|_| 0)
    }

    /// Replaces each word with what `combine` makes of it and of the same word of `other`.
    pub fn update(&self, other: &Self, combine: impl Fn(u64, u64) -> u64) {
        for (word, other) in self.0.iter().zip(&other.0) {
            word.set(combine(word.get(), other.get()));
        }
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.get().count_ones() as usize).sum()
    }

    /// The words that `range` reaches into, each with the bits of it that lie in the range.
    #[inline]
    fn masks(&self, range: Range<usize>) -> impl Iterator<Item = (&U64, u64)> {
        let mut next = range.start / 64;
        iter::from_fn(move || {
            let index = next;
            next += 1;
            let is_reached = index < WORDS && index * 64 < range.end;
            if is_reached {
                Some((&self.0[index], below(range.end, index) & !below(range.start, index)))
            } else {
                None
            }
        })
    }

    pub fn insert(&self, range: Range<usize>) {
        for (word, mask) in self.masks(range) {
            word.set(word.get() | mask);
        }
    }

    /// Clears the bits in `range`, and returns how many of them were set.
    pub fn remove(&self, range: Range<usize>) -> usize {
        let remove = |(word, mask): (&U64, u64)| {
            let removed = word.get() & mask;
            word.set(word.get() ^ removed);
            removed.count_ones() as usize
        };
        self.masks(range).map(remove).sum()
    }

    /// Whether all bits in `range` are set.
    #[inline]
    pub fn contains(&self, range: Range<usize>) -> bool {
        self.masks(range).all(|(word, mask)| word.get() & mask == mask)
    }

    /// Sets the bits in `range` and clears the others.
    #[inline]
    pub fn reset_to(&self, range: Range<usize>) {
        for (index, word) in self.0.iter().enumerate() {
            word.set(below(range.end, index) & !below(range.start, index));
        }
    }

    #[inline]
    pub fn flip(&self, range: Range<usize>) {
        for (word, mask) in self.masks(range) {
            word.set(word.get() ^ mask);
        }
    }

    /// The first bit at or after `from` that equals `value`, or the number of bits.
    #[inline]
    pub fn next(&self, value: bool, from: usize) -> usize {
        let invert = if value { 0 } else { u64::MAX };
        let mut wanted = u64::MAX << (from % 64);
        let mut index = from / 64;
        while index < WORDS {
            let found = (self.0[index].get() ^ invert) & wanted;
            if found != 0 {
                return index * 64 + found.trailing_zeros() as usize;
            }
            wanted = u64::MAX;
            index += 1;
        }
        WORDS * 64
    }

    /// The length of the run of set bits that holds `range`.
    #[inline]
    pub fn run_around(&self, range: Range<usize>) -> usize {
        let words = self.0.iter().enumerate().take(range.start / 64 + 1).rev();
        let last_clear = |(index, word): (usize, &U64)| {
            Some(index * 64 + (!word.get() & below(range.start, index)).checked_ilog2()? as usize)
        };
        self.next(false, range.end) - words.filter_map(last_clear).next().map_or(0, |clear| clear + 1)
    }

    /// The runs of set bits, lowest first.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        iter::from_fn(move || {
            let start = self.next(true, end);
            end = self.next(false, start);
            (start < end).then_some(start..end)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cross_words_and_reach_both_ends() {
        let bitmap = Bitmap::<4>(Default::default());
        assert_eq!(bitmap.runs().count(), 0);
        bitmap.reset_to(0..256);
        bitmap.flip(1..63);
        bitmap.flip(192..200);
        assert_eq!(bitmap.runs().collect::<Vec<_>>(), [0..1, 63..192, 200..256]);
        assert_eq!((bitmap.next(false, 64), bitmap.next(false, 200)), (192, 256));
        assert_eq!([0..1, 63..64, 130..140, 200..256].map(|part| bitmap.run_around(part)), [1, 129, 129, 56]);
        assert!(bitmap.contains(63..192) && !bitmap.contains(62..64) && !bitmap.contains(100..193));
        assert_eq!((bitmap.remove(60..202), bitmap.count()), (131, 55));
        bitmap.insert(0..70);
        assert_eq!(bitmap.runs().collect::<Vec<_>>(), [0..70, 202..256]);
    }
}
