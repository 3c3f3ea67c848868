//! The settings of an explicit heap, and the checks that they can be met.
#![allow(unsafe_code, reason = "gives a trial MBlock back")]

use core::marker::PhantomData;
use core::time::Duration;

use super::HeapError;
use crate::mblock::RunShape;
use crate::meta::MBLOCK;
use crate::process::explicit::{Handle, HeapSpec, METERED_LIMIT};
use crate::stats::Size;
use crate::sys::numa::{self, NodePolicy, PolicyError};
use crate::sys::{Backing, FallbackCause, Kernel};

/// The settings of a [`Heap`](crate::Heap), or of an [`MBlockAllocator`](crate::mblock::MBlockAllocator).
/// All are optional, and a later call replaces an earlier one of the same kind.
///
/// Of the global heap's settings, only [`background`](crate::Megablock::background) and
/// [`split`](crate::Megablock::split) apply here too, since a sandbox needs them.
#[derive(Clone, Debug)]
#[must_use]
pub struct HeapBuilder<T = super::Heap> {
    pages: Backing,
    is_required: bool,
    nodes: NodePolicy,
    reserve: usize,
    limit: Option<usize>,
    release_delay: Option<Duration>,
    product: PhantomData<fn() -> T>,
}

impl<T> Default for HeapBuilder<T> {
    fn default() -> Self {
        Self {
            pages: Backing::Thp,
            is_required: false,
            nodes: NodePolicy::Local,
            reserve: 0,
            limit: None,
            release_delay: None,
            product: PhantomData,
        }
    }
}

impl<T> HeapBuilder<T> {
    /// The backing to try first. The default is [`Backing::Thp`]. When it cannot be had, the next one down is
    /// used, and the statistics say so and why.
    pub fn pages(self, pages: Backing) -> Self {
        Self { pages, is_required: false, ..self }
    }

    /// The only backing to use. `build` fails unless it gets a first page, and so does any allocation that
    /// cannot get more.
    ///
    /// Required THPs are never split, and are used from the first byte. The kernel may still answer a fault
    /// with small pages when memory is fragmented, and [`Stats::kernel`](crate::Stats::kernel) shows that.
    pub fn require_pages(self, pages: Backing) -> Self {
        Self { pages, is_required: true, ..self }
    }

    /// Takes memory from this NUMA node alone. By default, each thread gets that of the node that it runs on.
    ///
    /// When the node's hugetlb pages run out, that is a fallback or an error. When its other memory does, the
    /// kernel reclaims some or kills a process, as under `numactl --membind`. So set a [`limit`](Self::limit).
    #[doc(alias = "MPOL_BIND", alias = "membind")]
    pub fn node(self, node: u32) -> Self {
        Self { nodes: NodePolicy::Bound(node), ..self }
    }

    /// Like [`node`](Self::node), but when that is full, the kernel uses another.
    #[doc(alias = "MPOL_PREFERRED")]
    pub fn prefer_node(self, node: u32) -> Self {
        Self { nodes: NodePolicy::Preferred(node), ..self }
    }

    /// Spreads the pages over all nodes that the process may use, for memory that all of them read.
    #[doc(alias = "MPOL_INTERLEAVE")]
    pub fn interleave(self) -> Self {
        Self { nodes: NodePolicy::Interleaved, ..self }
    }

    /// Faults this many bytes in at `build`, rounded up to whole pages, and keeps them until the heap is dropped.
    /// They are used first, and count against the limit.
    pub fn reserve(self, bytes: usize) -> Self {
        Self { reserve: bytes, ..self }
    }

    /// A hard limit. An allocation that would exceed it fails, once all free memory has been tried.
    ///
    /// It counts every page that the heap holds, whole, whether it is touched or not. So resident memory
    /// never exceeds it, and objects may fill less of it. The heap's own records are not counted. A
    /// small object that shrinks to another size class moves, so at the limit even that can fail.
    ///
    /// Below 4 MiB, unless hugepages are required, a [`Heap`](crate::Heap)'s limit counts the objects' sizes
    /// instead, and it takes only small pages. Each call then costs an atomic operation.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes).filter(|&bytes| bytes != usize::MAX), ..self }
    }

    /// How long memory must stay unused before it goes back to the kernel, as for the
    /// [global heap](crate::Megablock::release_delay).
    pub fn release_delay(self, delay: Duration) -> Self {
        Self { release_delay: Some(delay), ..self }
    }

    /// `has_objects` is false for an allocator of MBlocks, whose owner decides how dense they are.
    pub(super) fn build_handle(&self, has_objects: bool) -> Result<Handle, HeapError> {
        let needs_hugepages = self.is_required && self.pages != Backing::Small;
        let spec = HeapSpec {
            nodes: self.nodes,
            // Any other heap holds something scarce, must be checked when it is built, or was told when to give memory back.
            // The owner of raw MBlocks may have changed their mappings.
            may_be_spare: has_objects
                && !self.is_required
                && self.pages.hugetlb_size().is_none()
                && self.reserve == 0
                && self.release_delay.is_none()
                && self.nodes == NodePolicy::Local,
            backing: self.pages,
            is_required: self.is_required,
            may_use_small_pages: has_objects && !needs_hugepages,
            limit: self.limit,
            is_metered: has_objects
                && !needs_hugepages
                && self.limit.is_some_and(|limit| limit < METERED_LIMIT),
            release_delay: self.release_delay,
        };
        let handle = Handle::new(spec).map_err(|error| match error {
            PolicyError::NoSuchNode(node) => {
                HeapError::NoSuchNode { node, usable: numa::usable_nodes().collect() }
            }
            PolicyError::Refused => HeapError::NoMemoryPolicy,
        })?;
        let handle = handle.ok_or(HeapError::NoPages {
            bytes: MBLOCK,
            backing: Backing::Small,
            cause: FallbackCause::Refused,
        })?;
        let mblocks = handle.heap.mblocks;
        let page = mblocks.nodes().first().map_or(1, |node| node.granule(self.pages)) * MBLOCK;
        let least = if spec.is_metered {
            1
        } else if self.is_required {
            page
        } else {
            MBLOCK
        };
        self.check_sizes(least, &*handle.kernel).map_err(|problem| HeapError::InvalidSettings { problem })?;
        if mblocks.reserve(self.reserve, self.pages) < self.reserve {
            return Err(HeapError::noted(&handle, self.reserve));
        }
        if self.is_required && self.reserve == 0 {
            let trial = handle
                .heap
                .take_mblocks(None, RunShape::new(1, 1))
                .ok_or_else(|| HeapError::noted(&handle, page))?;
            // SAFETY: the run was just taken. It is scavenged like any free memory.
            unsafe { handle.heap.give_mblocks(trial) };
        }
        Ok(handle)
    }

    fn bound_node(&self) -> Option<u32> {
        if let NodePolicy::Bound(node) = self.nodes { Some(node) } else { None }
    }

    /// How much of the reserve could lie on hugetlb pages, which a memory cgroup does not count.
    fn beyond_cgroup(&self, kernel: &dyn Kernel) -> usize {
        if self.is_required && self.pages.hugetlb_size().is_some() {
            return usize::MAX;
        }
        let free = |page| {
            let on_node = self.bound_node().and_then(|node| numa::free_hugetlb_of(node, page));
            kernel.hugetlb_available(page).unwrap_or(0).min(on_node.unwrap_or(usize::MAX))
        };
        self.pages.and_below().filter_map(Backing::hugetlb_size).map(free).sum()
    }

    /// `least` is the smallest limit under which anything could be allocated.
    fn check_sizes(&self, least: usize, kernel: &dyn Kernel) -> Result<(), String> {
        let (limit, reserve) = (self.limit.unwrap_or(usize::MAX), Size(self.reserve));
        if limit < least {
            return Err(format!(
                "its limit is {}; raise that to at least {}, or set none",
                Size(limit),
                Size(least)
            ));
        } else if self.reserve > limit {
            return Err(format!(
                "its reserve of {reserve} exceeds its limit of {}; lower the reserve",
                Size(limit)
            ));
        } else if self.reserve == 0 {
            return Ok(());
        }
        // Faulting in more than one of these has would get the process killed.
        let node = self.bound_node().and_then(numa::memory_of);
        kernel.read_memory_limit();
        let cgroup = Some(kernel.memory_limit().saturating_add(self.beyond_cgroup(kernel)));
        let owners =
            [("the machine", Some(kernel.total_memory())), ("its node", node), ("the cgroup", cgroup)];
        match owners
            .into_iter()
            .find_map(|(owner, has)| Some((owner, has.filter(|&has| has < self.reserve)?)))
        {
            Some((owner, has)) => {
                Err(format!("its reserve is {reserve} and {owner} has {}; lower it", Size(has)))
            }
            None => Ok(()),
        }
    }
}
