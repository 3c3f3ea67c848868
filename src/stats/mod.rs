//! Statistics: what the heap asked for, kept apart from what the kernel gave.

mod counters;
mod display;
mod occupancy;

pub use counters::Counters;
#[cfg(not(loom))]
pub(crate) use counters::HeapId;
pub use display::Size;
pub use occupancy::{Hugepages, SizeClass};

use crate::base::backing::{Backing, FallbackCause};

/// The heap's state, as [`stats`](crate::stats()) found it. `Display` prints it as tables,
/// with only the size classes that take the most memory. `{:#}` prints them all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stats {
    /// The backing that the heap tries first, or `None` if it has never allocated.
    pub preferred: Option<Backing>,
    /// The sum of `parts`.
    pub total: Usage,
    /// One entry for each node and backing that was ever used. These are what the heap asked for.
    pub parts: Vec<Part>,
    /// One entry for each backing that was passed over, and each cause.
    pub fallbacks: Vec<Fallback>,
    /// What the kernel says of the heap's memory, or `None` if `/proc` cannot be read.
    pub kernel: Option<Resident>,
    /// The limit that is in force, in bytes, whether it was set or comes from a cgroup.
    pub limit: Option<usize>,
    /// Whether that is an explicit heap's hard limit. Otherwise it is soft.
    pub is_limit_hard: bool,
    /// Whether an explicit heap uses no other backing than `preferred`.
    pub is_required: bool,
    /// One entry for each size class that has memory, smallest first.
    pub size_classes: Vec<SizeClass>,
    /// One entry for each kind of hugepage that the heap has now.
    pub hugepages: Vec<Hugepages>,
    /// Whether the system allocator has every call, because [`Megablock::system`](crate::Megablock::system) is
    /// in force or the platform is not 64-bit Linux. There is no heap then.
    pub uses_system: bool,
}

/// Bytes, by what they are used for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Usage {
    /// Held by the program, with each object rounded up to the size that it really takes.
    pub in_use: usize,
    /// Free, and not given back to the kernel.
    pub cached: usize,
    /// Given back to the kernel since the start. Memory that goes back twice counts twice.
    pub returned: usize,
}

/// The memory that was asked for on one node with one backing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Part {
    /// The kernel's id of the NUMA node. When that is full, the kernel uses another.
    pub node: u32,
    /// The backing. For THP, [`Resident`] says how much really is on hugepages.
    pub backing: Backing,
    /// The figures.
    pub usage: Usage,
}

/// The times that the heap stepped down from one backing to the next, for one cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Fallback {
    /// The backing that could not be had.
    pub from: Backing,
    /// The backing that was tried next.
    pub to: Backing,
    /// Why. Its `Display` form names the fix.
    pub cause: FallbackCause,
    /// How often the heap had to grow without `from`.
    pub count: usize,
    /// By how many bytes it grew on those occasions.
    pub bytes: usize,
}

/// The heap's resident bytes, by the kind of page that the kernel has them on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Resident {
    /// On small pages.
    pub small: usize,
    /// On transparent hugepages.
    pub thp: usize,
    /// On hugetlb pages of either size.
    pub hugetlb: usize,
}

impl Resident {
    /// All resident bytes.
    #[must_use]
    pub const fn total(&self) -> usize {
        self.small + self.thp + self.hugetlb
    }

    /// The share that lies on hugepages, from 0 to 1. It is 0 when nothing is resident.
    #[must_use]
    pub fn hugepage_share(&self) -> f64 {
        (self.thp + self.hugetlb) as f64 / self.total().max(1) as f64
    }
}

impl Stats {
    /// The figures of one node, over all backings.
    #[must_use]
    pub fn node(&self, node: u32) -> Usage {
        self.sum(|part| part.node == node)
    }

    /// The figures of one backing, over all nodes.
    #[must_use]
    pub fn backing(&self, backing: Backing) -> Usage {
        self.sum(|part| part.backing == backing)
    }

    pub(crate) fn sum(&self, wanted: impl Fn(&&Part) -> bool) -> Usage {
        self.parts.iter().filter(wanted).fold(Usage::default(), |sum, Part { usage, .. }| Usage {
            in_use: sum.in_use + usage.in_use,
            cached: sum.cached + usage.cached,
            returned: sum.returned.wrapping_add(usage.returned),
        })
    }
}
