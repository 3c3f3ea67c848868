//! From an address to its size class in one load, for a free that is given no size.
//!
//! The span's record has the class too, but lies four loads away and is 12 times as large.
#![allow(unsafe_code, reason = "reads entries through a pointer")]

use core::cell::Cell;

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use super::class::Class;
use crate::mblock::Run;
use crate::meta::{AddressMap, MBLOCK_SHIFT, MetadataAllocator, Root, U8, Word};
use crate::sys::OrAbort;

/// For each block, one more than the index of its span's class, or zero if it lies in no span.
type Entries = [U8; BLOCKS_PER_MBLOCK];

pub(super) const BYTES_PER_MBLOCK: usize = size_of::<Entries>();

/// The lock of a span's arena guards the span's entries. Whoever holds one of its objects may read them.
pub(super) struct ClassMap(AddressMap<Entries>);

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

    /// The class of the span in which an address lies. It may be any address.
    #[inline(always)]
    pub fn at(&self, addr: usize) -> Option<Class> {
        decode(&self.0.get(addr >> MBLOCK_SHIFT)?[addr / BLOCK % BLOCKS_PER_MBLOCK])
    }
}

#[inline(always)]
fn decode(entry: &U8) -> Option<Class> {
    Class::from_index(usize::from(entry.get()).wrapping_sub(1))
}

/// One thread's view of a part of the map, in which an entry is one load away. It follows the thread's frees.
#[repr(C)]
pub(super) struct Window {
    start: Cell<usize>,
    len: Word,
    /// Where the entry of address zero would be.
    entries: Cell<*const U8>,
    map: Option<Root<Entries>>,
}

impl Window {
    pub const fn unused() -> Self {
        Self { start: Cell::new(0), len: Word::new(0), entries: Cell::new(core::ptr::null()), map: None }
    }

    pub fn on(map: &ClassMap) -> Self {
        Self { map: Some(map.0.root()), ..Self::unused() }
    }

    /// Any thread may call this. If the owner moves the window meanwhile, it may stay open.
    pub fn shut(&self) {
        self.len.set_if_changed(0);
    }

    /// Shows as many of `addresses` as lie in one leaf with `addr`, which is one of them. Only the owner calls this.
    #[inline(always)]
    pub fn move_to(&self, addr: usize, addresses: core::ops::Range<usize>) {
        let Some((first, leaf)) = self.map.as_ref().and_then(|map| map.leaf(addr >> MBLOCK_SHIFT)) else {
            return;
        };
        let (start, end) = (
            addresses.start.max(first << MBLOCK_SHIFT),
            addresses.end.min((first + leaf.len()) << MBLOCK_SHIFT),
        );
        self.start.set(start);
        self.len.set(end.saturating_sub(start));
        self.entries.set(leaf.as_flattened().as_ptr().wrapping_sub(first * BLOCKS_PER_MBLOCK));
    }

    #[inline(always)]
    pub fn class_at(&self, addr: usize) -> Option<Class> {
        if addr.wrapping_sub(self.start.get()) >= self.len.get() {
            return None;
        }
        // SAFETY: `move_to` keeps the window within one leaf, and other threads only shut it.
        decode(unsafe { &*self.entries.get().wrapping_add(addr / BLOCK) })
    }
}
