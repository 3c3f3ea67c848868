//! Copies of a page heap's figures, for readers that will not wait for its locks.

use crate::meta::{Flag, Gauge, MBlocks, Word};

/// Only the page heap writes these, except for `check_above`. Each count is of MBlocks.
#[derive(Default)]
pub(crate) struct Hints {
    pub(super) open: Word,
    /// On a free list, whether dirty or released.
    pub(super) listed: Word,
    pub(super) deferred: Gauge,
    pub(super) releasing: Word,
    pub(super) dirty: Word,
    pub(super) surplus: Word,
    pub(super) unoffered: Word,
    pub(super) free_in_reserve: Word,
    pub(super) split: Word,
    pub(super) forked: Word,
    pub(super) opened: Word,
    check_above: Word,
    /// Whether all of the memory still lies in the initial region.
    pub is_in_initial_region: Flag,
}

macro_rules! readers {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(&self) -> MBlocks {
            MBlocks(self.$name.get())
        }
    )*};
}

impl Hints {
    readers! {
        /// What is mapped and not retained.
        open,
        /// What was freed while the lists' lock was taken, and is not listed yet.
        deferred,
        /// What is on its way back to the kernel, and so on no list.
        releasing,
        /// What is free and may be resident, outside the reserve.
        dirty,
        /// The dirty MBlocks that make up whole hugepages.
        surplus,
        /// The part of the surplus that has not been offered to the kernel.
        unoffered,
        /// What is free in the reserve.
        free_in_reserve,
        /// What lies on hugepages that are split.
        split,
        /// What lies on the other hugepages that were THPs at a fork, and may no longer be.
        forked,
        /// What was taken from retained runs or from the kernel since the start.
        opened,
        /// With more unoffered MBlocks than this, the layer above wants to decide what to keep.
        check_above,
    }

    #[inline]
    pub fn in_use(&self) -> MBlocks {
        self.open().saturating_sub(MBlocks(self.listed.get()))
    }

    pub fn set_check_above(&self, unoffered: MBlocks) {
        self.check_above.set_if_changed(unoffered.0);
    }
}

#[cfg(all(test, not(loom)))]
impl Hints {
    /// Plays a thread that has counted `len` deferred MBlocks, and vanishes in a fork before it pushes them.
    pub fn count_unpushed(&self, len: isize) {
        self.deferred.add(len);
    }
}
