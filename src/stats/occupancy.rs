//! Where the heap's memory is: by size of object, and by how full the hugepages are.

use crate::base::backing::Backing;

/// The objects of one size class. Above 32 KiB, each doubling of sizes counts as a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SizeClass {
    /// The most bytes that one of its objects takes.
    pub size: usize,
    /// How many the program holds.
    pub objects: usize,
    /// The bytes that those take.
    pub in_use: usize,
    /// Free bytes that only this class can use, between its objects and in thread caches. Whole pages of
    /// them may have gone back to the kernel.
    pub free: usize,
}

/// How full the hugepages of one kind are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Hugepages {
    /// Their backing.
    pub backing: Backing,
    /// The bytes of each.
    pub size: usize,
    /// Whether they lie on small pages, so that their free parts need not be resident.
    pub is_split: bool,
    /// How many have under 10% in use, how many under 20%, and so on. Thread caches count as use.
    pub by_fullness: [usize; 10],
}
