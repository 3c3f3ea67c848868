//! A record for each MBlock of the address space, found in two loads and with no lock.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Link, MetadataAllocator, Record, Zeroable};

pub(crate) const MBLOCK_SHIFT: u32 = 20;
/// The size and alignment of an MBlock in bytes.
pub(crate) const MBLOCK: usize = 1 << MBLOCK_SHIFT;
/// Linux maps nothing above this unless it is asked to, even with five-level page tables.
pub(crate) const ADDRESS_BITS: u32 = if cfg!(target_arch = "x86_64") { 47 } else { 48 };

/// A number for choices that should differ from one object to the next. It leaves out the high bits, which the kernel
/// draws at random, so that a seeded test makes the same choices in every run.
pub(crate) fn seed_from_address(addr: usize) -> usize {
    addr % (1 << 32)
}

/// A leaf covers 2 GiB. That makes the roots and the first leaves smallest, and `mlockall` counts them.
pub(crate) const LEAF_LEN: usize = 1 << 11;
pub(crate) const ROOT_LEN: usize = (1 << (ADDRESS_BITS - MBLOCK_SHIFT)) / LEAF_LEN;

/// All that a look-up needs.
pub(crate) struct Root<T>(Record<[Link<[T; LEAF_LEN]>; ROOT_LEN]>);

impl<T: Zeroable> Root<T> {
    #[inline(always)]
    pub fn get(&self, mblock: usize) -> Option<&T> {
        if mblock >= ROOT_LEN * LEAF_LEN {
            return None;
        }
        let Some(leaf) = self.0[mblock / LEAF_LEN].get() else { return None };
        Some(&leaf[mblock % LEAF_LEN])
    }

    /// The records that lie in one array with this MBlock's, and the MBlock of the first.
    #[inline(always)]
    pub fn leaf(&self, mblock: usize) -> Option<(usize, &[T])> {
        Some((mblock / LEAF_LEN * LEAF_LEN, self.0.get(mblock / LEAF_LEN)?.get()?))
    }
}

/// Indexed by MBlock number. Records start as zeroes.
pub(crate) struct AddressMap<T> {
    root: Root<T>,
    /// A leaf for when the kernel refuses another.
    spare: Link<[T; LEAF_LEN]>,
    /// The lowest MBlock that was ever covered, and one past the highest.
    start: AtomicUsize,
    end: AtomicUsize,
}

impl<T: Zeroable> AddressMap<T> {
    /// The bytes of the root and of one leaf, in whole pages of any size.
    pub const FIRST_BYTES: usize =
        ROOT_LEN * size_of::<usize>() + size_of::<[T; LEAF_LEN]>().next_multiple_of(64 << 10);

    pub fn new(metadata: &MetadataAllocator) -> Option<Self> {
        let start = usize::MAX.into();
        let end = 0.into();
        Some(Self { root: Root(metadata.sparse_table()?), spare: Link::new(), start, end })
    }

    #[inline(always)]
    pub fn get(&self, mblock: usize) -> Option<&T> {
        self.root.get(mblock)
    }

    /// The address of the root, which is `ROOT_LEN` pointers to leaves, or nulls.
    #[allow(dead_code, reason = "only some debug builds have `shortcuts`")]
    pub fn root_address(&self) -> usize {
        Record::as_ptr(self.root.0).expose_provenance()
    }

    pub fn root(&self) -> Root<T> {
        Root(self.root.0)
    }

    #[inline]
    pub fn keep_spare(&self, metadata: &MetadataAllocator) -> Option<()> {
        self.spare
            .get()
            .map(drop)
            .or_else(|| metadata.sparse_table().map(|leaf| self.spare.set_if_none(leaf)))
    }

    /// Like `cover` and then `get`, and it may use the spare leaf.
    #[cold]
    pub fn get_or_make(&self, mblock: usize, metadata: &MetadataAllocator) -> Option<&T> {
        if self.cover(mblock, mblock, metadata).is_none() {
            self.root.0.get(mblock / LEAF_LEN)?.set_if_none(self.spare.take()?);
            self.cover(mblock, mblock, metadata);
        }
        self.get(mblock)
    }

    /// Makes sure that `get` finds the records of `first..=last`. It may call the kernel.
    pub fn cover(&self, first: usize, last: usize, metadata: &MetadataAllocator) -> Option<()> {
        for link in self.root.0.get(first / LEAF_LEN..=last / LEAF_LEN)? {
            if link.get().is_none() {
                link.set_if_none(metadata.sparse_table()?);
            }
        }
        if first < self.start.load(Relaxed) || last >= self.end.load(Relaxed) {
            self.start.fetch_min(first, Relaxed);
            self.end.fetch_max(last + 1, Relaxed);
        }
        Some(())
    }

    /// The first MBlock at or after `from` whose record `is_wanted` accepts.
    pub fn find_from(&self, from: usize, is_wanted: impl Fn(&T) -> bool) -> Option<usize> {
        let from = from.max(self.start.load(Relaxed));
        let end = self.end.load(Relaxed);
        (from / LEAF_LEN..end.div_ceil(LEAF_LEN)).find_map(|index| {
            let leaf = self.root.0.get(index)?.get()?;
            let first = index * LEAF_LEN;
            (from.max(first)..end.min(first + LEAF_LEN)).find(|mblock| is_wanted(&leaf[mblock % LEAF_LEN]))
        })
    }
}
