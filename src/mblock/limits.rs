//! What the owner of an MBlock layer demands of it, and the count that enforces its hard limit.

use crate::meta::{MBLOCK, written};
use crate::sync::{AtomicUsize, Ordering::Relaxed};
use crate::sys::Backing;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// No request falls back below this backing.
    pub lowest: Backing,
    /// The most bytes that may have pages: all that is mapped and not retained.
    pub limit: Option<usize>,
    /// Whether the limit has room for hugepages at all.
    pub allows_hugepages: bool,
    /// Whether the first THP memory lies on small pages.
    pub has_initial_region: bool,
    /// Whether the kernel may take pages from one node only.
    pub is_bound: bool,
    /// Whether it serves an explicit heap, of which a process may have many.
    pub is_explicit: bool,
    /// The bytes of the sparse tables that the owner is sure to make, which can then share one mapping.
    pub table_bytes: usize,
}

impl Limits {
    pub const NONE: Self = Self {
        lowest: Backing::Small,
        limit: None,
        allows_hugepages: true,
        has_initial_region: true,
        is_bound: false,
        is_explicit: false,
        table_bytes: 0,
    };

    /// The backings to try, from `first` down.
    #[inline]
    pub fn backings(&self, first: Backing) -> impl Iterator<Item = Backing> + use<> {
        first.and_below().take((self.lowest as usize + 1).saturating_sub(first as usize))
    }
}

/// The MBlocks that all page heaps together may still open. It changes only as hugepages come and go.
pub(super) struct Budget(AtomicUsize);

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(AtomicUsize::new(limit / MBLOCK))
    }

    pub fn try_take(&self, len: usize) -> bool {
        written(&self.0).fetch_update(Relaxed, Relaxed, |left| left.checked_sub(len)).is_ok()
    }

    pub fn left(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn give_back(&self, len: usize) {
        written(&self.0).fetch_add(len, Relaxed);
    }
}
