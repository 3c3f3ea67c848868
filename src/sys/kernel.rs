//! Everything that the MBlock layer and the heap ask of the kernel, as one interface, so that
//! tests can run the shipped code against failing calls, other topologies and their own clock.
#![allow(unsafe_code, reason = "declares the calls that destroy memory")]

use super::{Backing, Errno, FallbackCause};

/// A range of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub addr: usize,
    pub len: usize,
}

impl Extent {
    pub const fn new(addr: usize, len: usize) -> Self {
        Self { addr, len }
    }

    pub const fn end(self) -> usize {
        self.addr + self.len
    }

    /// The largest part whose ends are multiples of `align`, a power of two.
    pub fn aligned_within(self, align: usize) -> Option<Self> {
        let start = self.addr.next_multiple_of(align);
        let end = self.end() & !(align - 1);
        (start < end).then(|| Self::new(start, end - start))
    }
}

/// When a new mapping may be touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Now,
    /// After `Kernel::allow_access`. A locked mapping gets its pages only then, so advice can come first.
    Later,
}

/// The kernel's side of the allocator.
///
/// # Safety
///
/// A successful `map`, `map_metadata` or `remap` returns memory that nothing else uses, readable and
/// writable as its `Access` says, and zeroed except for what `remap` carried over. A successful `discard`
/// or `map_afresh` zeroes its range. After `offer`, a page may turn to zeroes until it is written. No other call changes
/// memory. `fence_all_threads` returns true only if it did as it says.
pub(crate) unsafe trait Kernel: Sync {
    /// Maps `len` bytes at a multiple of `align`: at `hint` if that is not zero and is free.
    fn map(
        &self,
        hint: usize,
        len: usize,
        align: usize,
        backing: Backing,
        access: Access,
    ) -> Result<usize, Errno>;

    fn allow_access(&self, extent: Extent) -> Result<(), Errno>;

    /// Takes back what a program may have done to a range that it has freed, such as a guard page.
    ///
    /// # Safety
    ///
    /// The caller owns the range and has no use for its contents.
    unsafe fn reset_attributes(&self, extent: Extent, backing: Backing);

    /// Whether new mappings are locked, and so faulted in at once.
    fn locks_new_mappings(&self) -> bool;

    /// Whether a mapping of `len` bytes would be granted now.
    fn could_map(&self, len: usize) -> bool;

    /// Where the `index`th of `count` stretches of unused address space starts, or zero. A hint.
    fn window(&self, index: usize, count: usize) -> usize;

    /// Maps small pages for the allocator's own records.
    fn map_metadata(&self, len: usize) -> Result<usize, Errno>;

    /// # Safety
    ///
    /// The caller owns the range, and nothing uses it again.
    unsafe fn unmap(&self, extent: Extent) -> Result<(), Errno>;

    /// Frees the pages of a range and keeps its addresses.
    ///
    /// # Safety
    ///
    /// The caller owns the range and has no use for its contents.
    unsafe fn discard(&self, extent: Extent) -> Result<(), Errno>;

    /// Lets the kernel take the pages of a range whenever it needs memory, as `MADV_FREE` does.
    ///
    /// # Safety
    ///
    /// The caller owns the range and has no use for its contents.
    unsafe fn offer(&self, extent: Extent);

    /// Replaces a range by a new mapping of ordinary pages, with no page tables, advice or memory policy.
    ///
    /// # Safety
    ///
    /// The caller owns the range, and has discarded it.
    unsafe fn map_afresh(&self, extent: Extent) -> Result<(), Errno>;

    /// Unmaps a range. At `vm.max_map_count` that may fail, and then at least its pages go.
    ///
    /// # Safety
    ///
    /// As for `unmap`.
    unsafe fn get_rid_of(&self, extent: Extent) {
        // SAFETY: the caller owns the range, and nothing uses it again.
        let _ = unsafe { self.unmap(extent).or_else(|_| self.discard(extent)) };
    }

    /// Grows a range by moving its pages, and returns its new address. On failure it is unchanged.
    ///
    /// # Safety
    ///
    /// The caller owns the range, and after success nothing uses its old addresses.
    unsafe fn remap(&self, old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno>;

    /// Faults a range in, and reports failure as an error rather than a signal.
    fn populate(&self, extent: Extent) -> Result<(), Errno>;

    /// Faults the page at `addr` in, and returns how many microseconds that took.
    ///
    /// # Safety
    ///
    /// The caller owns the page, which holds only zeroes.
    unsafe fn time_fault(&self, addr: usize) -> u64;

    /// A count that rises whenever a fault has to compact memory, if it is known.
    fn compaction_stalls(&self) -> Option<u64>;

    /// Asks for transparent hugepages on a range, or for none.
    fn advise_thp(&self, extent: Extent, wanted: bool) -> Result<(), Errno>;

    /// Lets the parts of a new THP mapping merge again after they have had different advice.
    ///
    /// # Safety
    ///
    /// The range is the first hugepage of a mapping that the caller has just made.
    unsafe fn keep_mergeable(&self, extent: Extent);

    /// Moves what a range holds onto transparent hugepages. `EINVAL` means that trying again is futile.
    fn collapse(&self, extent: Extent) -> Result<(), Errno>;

    /// Tries to split the transparent hugepage at `addr` into small pages. Since Linux 6.12 that
    /// also frees those of them that hold only zeroes.
    fn split(&self, addr: usize);

    /// How many bytes of a range have a page, if known. A hint: a page that was only read counts,
    /// one that is swapped out does not, and a THP counts whole.
    fn resident(&self, extent: Extent) -> Option<usize>;

    /// Like `resident`, but slower, and without pages that were only read or that `fork` has shared. It may be an
    /// estimate, after which `resident` counts a few more pages.
    fn written(&self, extent: Extent) -> usize;

    /// Notes that the calling thread is about to fork.
    fn note_fork(&self);

    /// Whether a child or the parent still shares pages with this process.
    fn shares_pages(&self) -> bool;

    /// Whether the heap may make queries that a sandbox could forbid. If not, it gets the answers of its start.
    fn allows_queries(&self) -> bool;

    /// How many CPUs the process could use at its start.
    fn cpus(&self) -> usize;

    /// Gives a range the heap's memory policy, for a node. It fails only if that is more than a preference.
    fn set_policy(&self, extent: Extent, node: u32) -> Result<(), Errno>;

    /// Whether advising THP can have any effect now.
    fn thp_available(&self) -> Result<(), FallbackCause>;

    /// The bytes of the hugetlb pool of this page size that nobody has or has reserved, if known.
    fn hugetlb_available(&self, page: usize) -> Option<usize>;

    fn thp_size(&self) -> usize;

    fn page_size(&self) -> usize;

    /// The size of the machine's memory in bytes.
    fn total_memory(&self) -> usize;

    /// The lowest memory limit of the process's cgroups, or `usize::MAX`, as it was last read.
    fn memory_limit(&self) -> usize;

    /// Reads that limit again, if the heap may.
    fn read_memory_limit(&self);

    /// The size of the machine's swap space in bytes.
    fn total_swap(&self) -> usize;

    /// Whether addresses that have no pages count against a limit of the whole machine.
    fn is_overcommit_strict(&self) -> bool;

    /// The process's own limit on addresses, with pages or without, as `ulimit -v` and `ulimit -d` set it.
    fn address_limit(&self) -> Option<usize>;

    /// How many mappings the process may have.
    fn max_mappings(&self) -> usize;

    /// The ids of the nodes that memory may come from, by position. There is at least one.
    fn node(&self, position: usize) -> Option<u32>;

    /// Whether the calling thread has a far lower priority than the process. If it is preempted in a
    /// system call, the kernel's lock on the address space may stay taken for seconds.
    fn is_background_thread(&self) -> bool;

    /// The CPU that the calling thread runs on, or zero.
    fn current_cpu(&self) -> usize;

    /// The node that the calling thread should get memory from.
    fn current_node(&self) -> u32;

    /// A cheap, coarse and monotonic clock.
    fn now_ms(&self) -> u64;

    /// Makes every running thread of the process execute a full memory fence.
    fn fence_all_threads(&self) -> bool;
}
