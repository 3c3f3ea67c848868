//! From an address to its size class in one load, for a free that is given no size.
//!
//! The span's record has the class too, but lies four loads away. The same load also tells whether an object starts
//! at the address. Where the map has no answer, the caller asks the span.
//!
//! An object that is not tiny also has a *freed bit* in its entry, which C's `free` sets and `malloc` clears. It is a
//! hint: threads change it with no atomic operation, and a set bit is only a reason to look closer.
#![allow(unsafe_code, reason = "reads entries through a pointer")]

use core::cell::Cell;

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use super::class::{C_ALIGN, Class, MAX_SMALL, MAX_TINY};
use super::span::Span;
use crate::mblock::Run;
use crate::meta::{AddressMap, MBLOCK_SHIFT, MetadataAllocator, Root, U32, Word};
use crate::sys::OrAbort;

/// Whether the global heap has a class map. Only frees with no size need it.
pub(super) const CLASS_MAP: bool = cfg!(any(feature = "malloc", all(test, not(loom)), fuzzing));

/// For each block of a span, a result of `encode`. Otherwise zero.
type Entries = [U32; BLOCKS_PER_MBLOCK];

pub(super) const BYTES_PER_MBLOCK: usize = size_of::<Entries>();
pub(super) const FIRST_BYTES: usize = AddressMap::<Entries>::FIRST_BYTES;

/// Modulo 2^32, an offset in a span times its class's reciprocal is below this just where an object starts. That
/// still holds with a class's index and freed bits added.
const START_BOUND: u32 = ((1u64 << 32) / MAX_SMALL as u64) as u32;

/// At most one object that is not tiny starts in each quarter of a block, and each quarter has one of these.
const FREED_BITS: u32 = 0xF00;

const _: () =
    assert!(START_BOUND.is_multiple_of(BLOCK as u32) && Class::COUNT <= 256 && BLOCK == 4 * MAX_TINY);

#[inline(always)]
fn freed_bit(addr: usize) -> u32 {
    0x100 << (addr % BLOCK / MAX_TINY)
}

/// With `r` the class's reciprocal, and modulo 2^32:
///
/// ```text
/// addr * r + entry = offset * r + freed bits + class - START_BOUND
/// ```
///
/// So that sum is among the highest `START_BOUND` values just where an object starts. A span starts on a block, which
/// leaves the entry's lowest 12 bits for the other two.
fn encode(span_addr: usize, class: Class) -> u32 {
    let product = (span_addr as u32).wrapping_mul(class.shape().reciprocal);
    let freed = if class.is_tiny() { 0 } else { FREED_BITS };
    product.wrapping_add(START_BOUND).wrapping_neg() | freed | class.index() as u32
}

/// The first class is too small for C. Its factor is zero, so that an entry of zero matches no address.
const FACTORS: [u32; Class::COUNT] = {
    let mut factors = Class::RECIPROCALS;
    factors[0] = 0;
    factors
};

/// The class of the object that starts at `addr`, if the entry of its block shows one.
#[inline(always)]
fn decode(entry: u32, addr: usize) -> Option<Class> {
    // SAFETY: an entry is zero, or has a class's index in its lowest byte.
    let class = unsafe { Class::from_index_unchecked(entry as u8) };
    let product = (addr as u32).wrapping_mul(FACTORS[class.index()]).wrapping_add(entry);
    (product >= START_BOUND.wrapping_neg()).then_some(class)
}

/// The entry of the block in which an object starts. Only whoever holds the object may change its freed bit.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    word: &'a U32,
    addr: usize,
}

impl Entry<'_> {
    /// The object's class, unless the entry is hidden or no object starts at the address.
    #[inline(always)]
    pub fn class(self) -> Option<Class> {
        decode(self.word.get(), self.addr)
    }

    #[inline(always)]
    pub fn may_be_freed(self) -> bool {
        self.word.get() & freed_bit(self.addr) != 0
    }

    /// For an object that is not tiny, in an entry that is not hidden.
    #[inline(always)]
    pub fn note_freed(self) {
        self.word.set(self.word.get() | freed_bit(self.addr));
    }

    /// For an object that is not tiny. A hidden entry stays so.
    #[inline(always)]
    pub fn note_taken(self) {
        if self.may_be_freed() {
            self.word.set(self.word.get() & !freed_bit(self.addr));
        }
    }
}

/// The lock of a span's arena guards the span's entries. Whoever holds an object may read and show that of its
/// first block.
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
    fn set(&self, blocks: BlockRange, value: u32) {
        let entries = self.0.get(blocks.mblock()).and_then(|entries| entries.get(blocks.within_mblock()));
        for entry in entries.or_abort("a span's MBlock is in the class map") {
            entry.set_if_changed(value);
        }
    }

    /// Lets frees in some of a span's blocks take the fast path. Their objects start with the freed bit set.
    #[inline]
    pub fn show(&self, span: &Span, blocks: BlockRange) {
        if span.class().size() >= C_ALIGN {
            self.set(blocks, encode(span.blocks().addr(), span.class()));
        }
    }

    /// The entry of one of a span's objects, which is shown first if it is hidden.
    #[inline]
    pub fn shown_entry(&self, span: &Span, addr: usize) -> Entry<'_> {
        let block = BlockRange::at(addr, Blocks::ONE);
        let entries = self.0.get(block.mblock()).or_abort("a span's MBlock is in the class map");
        let word = &entries[block.start % BLOCKS_PER_MBLOCK];
        if word.get() == 0 {
            self.show(span, block);
        }
        Entry { word, addr }
    }

    /// For blocks that hold no object now.
    #[inline]
    pub fn hide(&self, blocks: BlockRange) {
        self.set(blocks, 0);
    }
}

/// One thread's view of a part of the map, in which an entry is one load away. It follows the thread's frees.
#[repr(C)]
pub(super) struct MapView {
    start: Cell<usize>,
    len: Word,
    /// Where the entry of address zero would be.
    entries: Cell<*const U32>,
    map: Option<Root<Entries>>,
}

impl MapView {
    pub const fn unused() -> Self {
        Self { start: Cell::new(0), len: Word::new(0), entries: Cell::new(core::ptr::null()), map: None }
    }

    pub fn on(map: &ClassMap) -> Self {
        Self { map: Some(map.0.root()), ..Self::unused() }
    }

    /// Any thread may call this. If the owner moves the view meanwhile, it may stay open.
    pub fn shut(&self) {
        self.len.set_if_changed(0);
    }

    /// Shows as many of `addresses` as lie in one leaf with `addr`, which is one of them. Only the owner calls this.
    #[inline(always)]
    pub fn move_to(&self, addr: usize, addresses: core::ops::Range<usize>) {
        let Some((first, leaf)) = self.map.as_ref().and_then(|map| map.leaf(addr >> MBLOCK_SHIFT)) else {
            return;
        };
        let start = addresses.start.max(first << MBLOCK_SHIFT);
        let end = addresses.end.min((first + leaf.len()) << MBLOCK_SHIFT);
        self.start.set(start);
        self.len.set(end.saturating_sub(start));
        self.entries.set(leaf.as_flattened().as_ptr().wrapping_sub(first * BLOCKS_PER_MBLOCK));
    }

    #[inline(always)]
    pub fn entry_at(&self, addr: usize) -> Option<Entry<'_>> {
        if addr.wrapping_sub(self.start.get()) >= self.len.get() {
            return None;
        }
        let word = self.entries.get().wrapping_add(addr / BLOCK);
        // SAFETY: `move_to` keeps the view within one leaf, and other threads only shut it. Without the hint, callers
        // would test for null.
        unsafe {
            core::hint::assert_unchecked(!word.is_null());
            Some(Entry { word: &*word, addr })
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_entry_shows_exactly_the_starts_of_its_spans_objects() {
        for class in (1..).map_while(Class::from_index) {
            for start in [0x7f12_3450_0000, 0x7f12_fff0_3000, 0x1_0000_0000, 0x5555_555a_1000] {
                let entry = encode(start, class);
                for offset in 0..usize::from(class.shape().blocks) * BLOCK {
                    let expected = offset.is_multiple_of(class.size()).then_some(class);
                    for entry in [entry, entry & !FREED_BITS] {
                        assert_eq!(decode(entry, start + offset), expected, "{class:?} at {offset}");
                    }
                    assert_eq!(decode(0, start + offset), None);
                }
            }
        }
    }
}
