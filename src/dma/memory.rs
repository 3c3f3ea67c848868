//! Gets a region's memory from the MBlock layer: faulted in, locked, and kept from forked children.
//!
//! Pools have an MBlock layer apart from the heap's, and a region is unmapped when it is dropped.
//! So no lock, advice or hugetlb page of a pool can ever reach a heap.
#![allow(unsafe_code, reason = "advises, locks and unmaps memory")]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::error::Error;
use super::fork::{DontFork, Generation};
use super::stats::PoolFallback;
use crate::mblock::{MBlockLayer, Node, PageHeap, Run};
use crate::meta::{Link, MBLOCK, Record};
use crate::sys::{Backing, Extent, FallbackCause, Linux, file, memory, numa, process, smaps};

/// Regions are multiples of this, whatever their backing.
pub(super) const REGION_UNIT: usize = 2 << 20;

/// Zeroed memory that stays valid until `owner` is dropped.
pub(crate) struct Memory {
    pub extent: Extent,
    pub backing: Backing,
    pub node: Option<u32>,
    pub fallbacks: Vec<PoolFallback>,
    pub owner: Box<dyn Send + Sync>,
}

fn no_records() -> Error {
    Error::System {
        action: "map the pool's records",
        source: std::io::Error::from_raw_os_error(libc::ENOMEM),
    }
}

/// The locked-memory limit in bytes, or `None` if there is none.
pub(crate) fn lock_limit() -> Option<usize> {
    process::limit_of(libc::RLIMIT_MEMLOCK as usize)
}

/// What is cheap to find out, and whose change may let a supply succeed that has failed.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Conditions {
    lock_limit: Option<usize>,
    regions_unmapped: usize,
}

static REGIONS_UNMAPPED: AtomicUsize = AtomicUsize::new(0);

/// Where a pool's regions come from. Tests have their own.
///
/// # Safety
///
/// The memory is as [`Memory`] says, is aligned to 4096 bytes, and is the caller's alone.
pub(crate) unsafe trait Supplier: Send + Sync {
    /// At least `least` bytes, and `wanted` if that needs no smaller pages. `total` is what the pool is growing to, for
    /// error messages.
    fn supply(&self, least: usize, wanted: usize, total: usize) -> Result<Memory, Error>;

    fn conditions(&self) -> Conditions {
        Conditions::default()
    }
}

struct Layer {
    generation: Generation,
    mblocks: &'static MBlockLayer,
}

/// A forked child makes its own, since another thread may have held a lock of its parent's.
fn layer() -> Result<&'static MBlockLayer, Error> {
    static LAYER: Link<Layer> = Link::new();
    let generation = Generation::current();
    if let Some(layer) = LAYER.get().filter(|layer| layer.generation == generation) {
        return Ok(layer.mblocks);
    }
    let mblocks =
        MBlockLayer::new(Box::leak(Box::new(Linux::detect().for_pools()))).ok_or_else(no_records)?;
    // SAFETY: this layer is never destroyed.
    let mblocks = unsafe { Record::borrow(mblocks) };
    LAYER.set(Some(Record::from_static(Box::leak(Box::new(Layer { generation, mblocks })))));
    Ok(mblocks)
}

struct Mapped {
    page_heap: &'static PageHeap,
    run: Run,
    dont_fork: Option<DontFork>,
    /// Whether a pool has had the memory, so that unmapping it makes room that was not there.
    was_supplied: bool,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        self.dont_fork = None;
        // SAFETY: the run came from this page heap, and a region is dropped after its last buffer.
        unsafe { self.page_heap.unmap_apart(self.run) };
        REGIONS_UNMAPPED.fetch_add(self.was_supplied.into(), Relaxed);
    }
}

pub(super) struct Pages {
    pub mblocks: &'static MBlockLayer,
    node: &'static Node,
    demands_node: bool,
    backings: Vec<Backing>,
    locks: bool,
}

impl Pages {
    pub fn new(node: Option<u32>, backings: Vec<Backing>, locks: bool) -> Result<Self, Error> {
        let mblocks = layer()?;
        let wanted = node.unwrap_or_else(|| mblocks.kernel().current_node());
        let found = mblocks
            .nodes()
            .iter()
            .find(|found| found.id == wanted)
            .or(mblocks.nodes().first().filter(|_| node.is_none()));
        let missing = || Error::NoSuchNode {
            node: wanted,
            usable: mblocks.nodes().iter().map(|node| node.id).collect(),
        };
        Ok(Self { mblocks, node: found.ok_or_else(missing)?, demands_node: node.is_some(), backings, locks })
    }

    /// The inner error means that another backing may do.
    fn try_backing(
        &self,
        page_heap: &'static PageHeap,
        len: usize,
        total: usize,
    ) -> Result<Result<Mapped, FallbackCause>, Error> {
        // Only a pool that asked for 1 GiB pages is rounded up to a page that large.
        let kernel = self.mblocks.kernel();
        if page_heap.context.backing == Backing::Thp && !len.is_multiple_of(kernel.thp_size()) {
            return Ok(Err(kernel.thp_available().err().unwrap_or(FallbackCause::PartialThp)));
        }
        let mut mapped = match page_heap.map_apart(len / MBLOCK) {
            Ok(run) => Mapped { page_heap, run, dont_fork: None, was_supplied: false },
            Err(cause) => return Ok(Err(cause)),
        };
        let extent = mapped.run.extent();
        let system =
            |action, errno| Error::System { action, source: std::io::Error::from_raw_os_error(errno) };
        let dont_fork = DontFork::new(extent);
        mapped.dont_fork =
            Some(dont_fork.map_err(|errno| system("keep the pool out of forked children", errno.0))?);
        let faults_before = memory::page_faults();
        if self.locks {
            memory::lock(extent).map_err(|errno| match (errno.0, lock_limit()) {
                (libc::ENOMEM | libc::EPERM, Some(limit)) => {
                    Error::LockLimit { needed: total.max(extent.len), limit }
                }
                (errno, _) => system("lock the pool's memory", errno),
            })?;
        }
        // SAFETY: the run is ours, and holds only zeroes.
        unsafe { page_heap.fault_in(mapped.run) }
            .map_err(|errno| system("fault the pool's memory in", errno.0))?;
        let faults = memory::page_faults().zip(faults_before).map(|(after, before)| after - before);
        Ok(self.check(page_heap.context.backing, extent, faults).map(|()| mapped))
    }

    /// The kernel treats THP and a node as hints, so ask it what it did.
    fn check(&self, backing: Backing, extent: Extent, faults: Option<usize>) -> Result<(), FallbackCause> {
        if backing == Backing::Thp && !self.is_on_thp(extent, faults) {
            return Err(FallbackCause::Fragmented);
        }
        let step = backing.hugetlb_size().unwrap_or(REGION_UNIT);
        let mut nodes =
            (extent.addr..extent.end()).step_by(step).chain([extent.end() - 1]).filter_map(numa::node_at);
        if self.demands_node && nodes.any(|node| node != self.node.id) {
            Err(FallbackCause::NodeFull)
        } else {
            Ok(())
        }
    }

    /// Whether memory that took this many faults to fill is wholly on THP, or could be moved there.
    fn is_on_thp(&self, extent: Extent, faults: Option<usize>) -> bool {
        let kernel = self.mblocks.kernel();
        // Each hugepage takes one fault, and its small pages would take more. Under `mlockall` the
        // faults came earlier.
        if faults == Some(extent.len / kernel.thp_size()) && !kernel.locks_new_mappings() {
            return true;
        }
        match kernel.collapse(extent).map_err(|errno| errno.0) {
            Ok(()) => true,
            Err(libc::ENOMEM | libc::EAGAIN | libc::EBUSY) => false,
            // Before Linux 6.1. This costs time for every mapping of the process.
            Err(_) => !has_small_pages(extent),
        }
    }
}

/// Without `/proc` the answer is a hopeful no.
fn has_small_pages(extent: Extent) -> bool {
    let mut found = false;
    let visit = |mapping: smaps::Mapping| {
        found |= mapping.extent.addr < extent.end()
            && extent.addr < mapping.extent.end()
            && mapping.thp < mapping.rss;
    };
    // A pool may grow on a thread that the program does not know of.
    file::privately(|files| smaps::for_each(files, visit));
    found
}

// SAFETY: the memory is a new mapping, which in this process only dropping `Mapped` unmaps.
unsafe impl Supplier for Pages {
    fn supply(&self, least: usize, wanted: usize, total: usize) -> Result<Memory, Error> {
        let mut fallbacks = Vec::new();
        for &backing in &self.backings {
            let page_heap = self.node.first_shard(backing).ok_or_else(no_records)?;
            let mut tried = self.try_backing(page_heap, wanted, total)?;
            if tried.is_err() && least < wanted {
                // A region has one backing. So a shorter one comes before smaller pages, or a single hugepage that is
                // missing would cost the pool all of them.
                tried = self.try_backing(page_heap, least, total)?;
            }
            match tried {
                Ok(mut mapped) => {
                    mapped.was_supplied = true;
                    let extent = mapped.run.extent();
                    return Ok(Memory {
                        extent,
                        backing,
                        node: numa::node_at(extent.addr),
                        fallbacks,
                        owner: Box::new(mapped),
                    });
                }
                Err(cause) => fallbacks.push(PoolFallback { from: backing, cause }),
            }
        }
        let PoolFallback { from, cause } = fallbacks.pop().expect("a pool allows at least one backing");
        Err(Error::NoPages { len: least, backing: from, cause })
    }

    fn conditions(&self) -> Conditions {
        Conditions { lock_limit: lock_limit(), regions_unmapped: REGIONS_UNMAPPED.load(Relaxed) }
    }
}
