//! Runs of MBlocks for a program that shares them out itself, as a language runtime does.
#![allow(unsafe_code, reason = "owns raw memory")]

use core::mem::MaybeUninit;
use core::{fmt, ptr, slice};

use super::heap::describe;
use super::{HeapBuilder, HeapError};
use crate::mblock::{MAX_BYTES, Node, Run, RunShape};
use crate::meta::MBLOCK;
use crate::process::explicit::Handle;
use crate::stats::{Counters, Size, Stats};
use crate::sys::{Backing, OrAbort};

/// The size and the alignment of an MBlock in bytes: 1 MiB.
pub const MBLOCK_SIZE: usize = MBLOCK;

/// Gives out runs of MBlocks from whole hugepages, and keeps the excess on a free list for each NUMA node.
///
/// ```
/// use megablock::mblock::{MBLOCK_SIZE, MBlockAllocator};
///
/// let mblocks = MBlockAllocator::builder().build()?;
/// let mut run = mblocks.allocate(3)?;
/// run.as_uninit_mut()[0].write(1);
///
/// assert!(run.as_ptr().addr().is_multiple_of(MBLOCK_SIZE));
/// assert_eq!(mblocks.stats().total.in_use, 3 * MBLOCK_SIZE);
/// # Ok::<(), megablock::HeapError>(())
/// ```
///
/// It never splits a hugepage. One that is all free goes back to the kernel, unless the program keeps coming back for it. A clone is
/// another handle on the same lists, and all memory goes back when the last handle and the last run have gone.
#[derive(Clone)]
#[doc(alias = "getMBlocks")]
pub struct MBlockAllocator(Handle);

/// MBlocks that follow each other in memory. Dropping it puts them back on their node's free list.
#[must_use]
pub struct MBlockRun {
    run: Run,
    owner: MBlockAllocator,
}

// No call unwinds while the lists are changing.
impl std::panic::UnwindSafe for MBlockAllocator {}
impl std::panic::RefUnwindSafe for MBlockAllocator {}

impl HeapBuilder<MBlockAllocator> {
    /// Makes the allocator. It takes no pages yet, unless it has a reserve or requires its backing.
    ///
    /// # Errors
    ///
    /// If a setting is beyond its limits, or the nodes, the reserve or a required backing cannot be had.
    pub fn build(&self) -> Result<MBlockAllocator, HeapError> {
        self.build_handle(false).map(MBlockAllocator)
    }
}

impl MBlockAllocator {
    /// By default, MBlocks lie on THPs of the calling thread's node.
    pub fn builder() -> HeapBuilder<Self> {
        HeapBuilder::default()
    }

    /// Takes `count` MBlocks, whose contents are not initialised.
    ///
    /// # Errors
    ///
    /// If `count` is zero, the limit has no room, or the kernel has no pages.
    pub fn allocate(&self, count: usize) -> Result<MBlockRun, HeapError> {
        self.take(None, count, 1)
    }

    /// Like [`allocate`](Self::allocate), and all bytes are zero. Fresh pages are not touched.
    ///
    /// # Errors
    ///
    /// As for `allocate`.
    pub fn allocate_zeroed(&self, count: usize) -> Result<MBlockRun, HeapError> {
        // SAFETY: the run was just taken.
        self.allocate(count).inspect(|run| unsafe { self.0.heap.mblocks.zero(run.run) })
    }

    /// Like [`allocate`](Self::allocate), at a multiple of `align` MBlocks.
    ///
    /// # Errors
    ///
    /// As for `allocate`, and if `align` is no power of two.
    pub fn allocate_aligned(&self, count: usize, align: usize) -> Result<MBlockRun, HeapError> {
        self.take(None, count, align)
    }

    /// Like [`allocate`](Self::allocate), from this node's lists rather than the calling thread's. When the node
    /// is full, the kernel uses another, unless the builder has [demanded](HeapBuilder::node) it.
    ///
    /// # Errors
    ///
    /// As for `allocate`, and if the allocator has no lists for the node.
    #[doc(alias = "getMBlocksOnNode")]
    pub fn allocate_on(&self, node: u32, count: usize) -> Result<MBlockRun, HeapError> {
        let nodes = if self.is_interleaved() { &[] } else { self.0.heap.mblocks.nodes() };
        let missing = || HeapError::NoSuchNode { node, usable: nodes.iter().map(|one| one.id).collect() };
        self.take(Some(nodes.iter().find(|one| one.id == node).ok_or_else(missing)?), count, 1)
    }

    fn take(&self, node: Option<&Node>, count: usize, align: usize) -> Result<MBlockRun, HeapError> {
        const MOST: usize = MAX_BYTES / MBLOCK;
        let problem = if !(1..=MOST).contains(&count) {
            format!("the count is {count}; ask for 1 to {MOST} MBlocks of {} each", Size(MBLOCK))
        } else if !align.is_power_of_two() || align > MOST {
            format!("the alignment is {align} MBlocks; choose a power of two up to {MOST}")
        } else {
            let run = self.0.heap.take_mblocks(node, RunShape::new(count, align));
            let run = run.ok_or_else(|| HeapError::noted(&self.0, count * MBLOCK))?;
            return Ok(MBlockRun { run, owner: self.clone() });
        };
        Err(HeapError::InvalidRequest { problem })
    }

    fn is_interleaved(&self) -> bool {
        self.0.kernel.topology().interleaved().next().is_some()
    }

    /// Owns MBlocks again that [`MBlockRun::into_raw`] has given up.
    ///
    /// # Safety
    ///
    /// They are all, or a part of at least one MBlock, of one such run of this allocator. Nothing else owns them.
    pub unsafe fn from_raw(&self, start: *mut u8, count: usize) -> MBlockRun {
        MBlockRun { run: Run::new(start.expose_provenance() / MBLOCK, count), owner: self.clone() }
    }

    /// The totals, with no lock. `cached` is the excess on the free lists.
    #[must_use]
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// The figures of each node and backing, the fallbacks, and what the kernel gave. `cached` is the excess.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// Gives every free hugepage back to the kernel now, and returns how many bytes that was. A reserve stays.
    pub fn trim(&self) -> usize {
        self.0.trim(false)
    }
}

impl MBlockRun {
    /// The first byte. All of the run may be read and written through it, until the run is dropped.
    #[must_use]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.run.extent().addr)
    }

    /// The run's bytes.
    pub fn as_uninit_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the run owns these bytes, and is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.as_ptr().cast(), self.size()) }
    }

    /// How many MBlocks it has.
    #[must_use]
    pub fn count(&self) -> usize {
        self.run.len
    }

    /// How many bytes it has.
    #[must_use]
    pub fn size(&self) -> usize {
        self.run.extent().len
    }

    /// The backing that was asked of the kernel.
    #[must_use]
    pub fn backing(&self) -> Backing {
        self.place().1
    }

    /// The node that was asked of the kernel, unless the pages are interleaved over several.
    #[must_use]
    pub fn node(&self) -> Option<u32> {
        (!self.owner.is_interleaved()).then(|| self.place().0)
    }

    fn place(&self) -> (u32, Backing) {
        let page_heap = self.owner.0.heap.mblocks.page_heap_of(self.run.start).or_abort("a run is mapped");
        (page_heap.context.node, page_heap.context.backing)
    }

    /// Keeps the first `count` MBlocks, and returns the others as a run of their own.
    ///
    /// # Panics
    ///
    /// Unless both runs have at least one MBlock.
    pub fn split_off(&mut self, count: usize) -> Self {
        assert!((1..self.run.len).contains(&count), "cannot split {} MBlocks after {count}", self.run.len);
        let rest = Run::between(self.run.start + count, self.run.end());
        self.run.len = count;
        Self { run: rest, owner: self.owner.clone() }
    }

    /// Gives up the run without freeing it, and returns its first byte. The memory stays valid until
    /// [`MBlockAllocator::from_raw`] owns it again, or the allocator's last handle and last run have gone.
    #[must_use]
    pub fn into_raw(mut self) -> *mut u8 {
        self.run.len = 0;
        self.as_ptr()
    }
}

impl Drop for MBlockRun {
    fn drop(&mut self) {
        // SAFETY: the run is this allocator's, and is not used again.
        unsafe { self.owner.0.heap.give_mblocks(self.run) };
    }
}

impl fmt::Debug for MBlockAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("MBlockAllocator", &self.0, f)
    }
}

impl fmt::Debug for MBlockRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MBlockRun");
        fields.field("start", &self.as_ptr()).field("count", &self.count());
        fields.field("backing", &self.backing()).field("node", &self.node()).finish()
    }
}
