//! From an address to its size class in two loads, for a free that is given no size.
//!
//! The span's record has the class too, but lies three loads further on and is 12 times as large.
#![allow(unsafe_code, reason = "tells the optimiser that a class is in range")]

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use super::class::Class;
use crate::mblock::Run;
use crate::meta::{AddressMap, MBLOCK_SHIFT, MetadataAllocator, Root, U8};
use crate::sys::OrAbort;

/// For each block, one more than the index of its span's class, or zero if it lies in no span.
type Entries = [U8; BLOCKS_PER_MBLOCK];

pub(super) const BYTES_PER_MBLOCK: usize = size_of::<Entries>();

/// The lock of a span's arena guards the span's entries. Whoever holds one of its objects may read them.
pub(super) struct ClassMap(AddressMap<Entries>);

/// What each thread cache keeps of the map, so that a free need not find the heap.
pub(super) struct Classes(Root<Entries>);

impl ClassMap {
    pub fn new(metadata: &MetadataAllocator) -> Option<Self> {
        AddressMap::new(metadata).map(Self)
    }

    /// It may call the kernel.
    pub fn prepare(&self, run: Run, metadata: &MetadataAllocator) -> Option<()> {
        self.0.cover(run.start, run.end() - 1, metadata)
    }

    pub fn covers(&self, mblock: usize) -> bool {
        self.0.get(mblock).is_some()
    }

    #[inline]
    pub fn set(&self, span: Blocks, class: Option<Class>) {
        let entries = self.0.get(span.mblock()).and_then(|entries| entries.get(span.within_mblock()));
        let value = class.map_or(0, |class| class.index() as u8 + 1);
        entries.or_abort("a span's MBlock is in the class map").iter().for_each(|entry| entry.set(value));
    }

    pub fn reader(&self) -> Classes {
        Classes(self.0.root())
    }
}

impl Classes {
    /// The class of the span in which an address lies. It may be any address.
    #[cfg_attr(not(any(feature = "malloc", test, fuzzing)), expect(dead_code, reason = "only C's frees ask"))]
    #[inline(always)]
    pub fn at(&self, addr: usize) -> Option<Class> {
        let entry = self.0.get(addr >> MBLOCK_SHIFT)?[addr / BLOCK % BLOCKS_PER_MBLOCK].get();
        let index = usize::from(entry).checked_sub(1)?;
        // SAFETY: `set` writes nothing else.
        Some(unsafe { Class::from_index(index).unwrap_unchecked() })
    }
}
