//! The figures that are cheap enough to read at any time.

use crate::base::backing::Backing;

/// The heap's totals, as [`counters`](crate::counters()) estimates them. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Counters {
    /// Held by the program, with each object rounded up to the size that it really takes.
    #[doc(alias = "allocated")]
    pub in_use: usize,
    /// What may have pages: `in_use` and `cached` together, and also the four backings below together. Like
    /// jemalloc's figure, it includes capacity that the program has not touched.
    #[doc(alias = "rss")]
    pub resident: usize,
    /// The part of `resident` that had no pages when the heap last measured it, which may be seconds ago.
    pub untouched: usize,
    /// The most that `resident` has been.
    pub peak_resident: usize,
    /// Free, and not given back to the kernel.
    pub cached: usize,
    /// Given back to the kernel since the start. Memory that goes back twice counts twice.
    #[doc(alias = "returned")]
    pub released: usize,
    /// Resident on 1 GiB hugetlb pages.
    pub huge_1g: usize,
    /// Resident on 2 MiB hugetlb pages.
    pub huge_2m: usize,
    /// Resident where the heap has asked for transparent hugepages, and has not split them.
    pub thp: usize,
    /// Resident on small pages.
    pub small: usize,
    /// The allocator's own records, not all of which have pages. It is no part of `resident`.
    pub metadata: usize,
    /// How many transparent hugepages the heap has split.
    pub splits: usize,
    /// How many it has made of small pages.
    pub collapses: usize,
    /// How often it has passed over a backing that could not be had. [`stats`](crate::stats()) says why.
    pub fallbacks: usize,
    /// An explicit heap's hard limit, or else the soft limit that is in force.
    pub limit: Option<usize>,
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) heap: HeapId,
}

/// The serial number of the explicit heap that some counters are of, by which metrics tell heaps of one name apart.
/// It is no figure, so it makes no two `Counters` unequal.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct HeapId(#[allow(dead_code, reason = "only the feature `metrics` reads it")] pub usize);

impl HeapId {
    /// For the global heap's counters, and for deserialised ones.
    pub const UNKNOWN: Self = Self(0);
}

impl Default for HeapId {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl PartialEq for HeapId {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Counters {
    /// The resident bytes on one backing.
    #[must_use]
    pub const fn on(&self, backing: Backing) -> usize {
        match backing {
            Backing::Huge1G => self.huge_1g,
            Backing::Huge2M => self.huge_2m,
            Backing::Thp => self.thp,
            Backing::Small => self.small,
        }
    }
}
