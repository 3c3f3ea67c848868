//! What all page heaps share, and one page heap's view of it.

use super::descriptor::{Descriptor, Hugepage, State};
use super::limits::{Budget, Limits};
use super::run::Run;
use super::stalls::Stalls;
use super::territory::Territory;
use crate::mblock::tuning::INITIAL_REGION;
use crate::meta::{AddressMap, Gauge, MBLOCK, MetadataAllocator, Record};
use crate::sys::{Backing, Errno, Kernel, OrAbort};

/// Whether a page of `granule` MBlocks is too large to take on a guess, like 1 GiB pages and some Arm kernels' THPs.
#[inline]
pub(super) fn is_coarse(granule: usize) -> bool {
    granule > INITIAL_REGION / MBLOCK
}

pub(super) struct SharedContext {
    pub kernel: Record<dyn Kernel>,
    pub metadata: Record<MetadataAllocator>,
    pub descriptors: AddressMap<Descriptor>,
    pub stalls: Stalls,
    pub limits: Limits,
    /// Only with a limit.
    pub budget: Option<Budget>,
    /// Counts the mappings that were ever made.
    pub maps: Gauge,
    /// Count the THPs that were split on purpose, and the hugepages that were collapsed.
    pub splits: Gauge,
    pub collapses: Gauge,
    /// How many page heaps there may be, each with a window of addresses.
    pub windows: usize,
    /// How many nodes there are, and how many page heaps each may have of one backing.
    pub nodes: usize,
    pub shards: usize,
}

/// The facts about a page heap that never change.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    pub(super) shared: Record<SharedContext>,
    pub(super) territory: Record<Territory>,
    /// The value of `Descriptor::owner` in its MBlocks.
    pub(super) owner: u16,
    pub node: u32,
    pub backing: Backing,
    /// The number of MBlocks that come from the kernel as one: a hugepage, or one on small pages.
    pub granule: usize,
}

impl Context {
    pub(super) fn kernel(&self) -> &dyn Kernel {
        &*self.shared.kernel
    }

    pub fn is_hugetlb(&self) -> bool {
        self.backing.hugetlb_size().is_some()
    }

    pub fn is_coarse(&self) -> bool {
        is_coarse(self.granule)
    }

    pub(super) fn is_of_profile_node(&self) -> bool {
        usize::from(self.owner) > self.shared.nodes * self.shared.shards * Backing::COUNT
    }

    /// Says whether the hugepage counts as whole. Where the call is futile, its advice leaves the work to
    /// khugepaged.
    pub(super) fn collapse(&self, hugepage: Run) -> bool {
        let collapsed = self.kernel().collapse(hugepage.extent()).map(|()| self.shared.collapses.add(1));
        matches!(collapsed, Ok(()) | Err(Errno(libc::EINVAL)))
    }

    pub(super) fn owns(&self, mblock: usize) -> bool {
        self.shared.descriptors.get(mblock).is_some_and(|descriptor| descriptor.owner.get() == self.owner)
    }

    /// The MBlock is, or once was, mapped. The same goes for the look-ups below.
    #[inline]
    pub(super) fn descriptor(&self, mblock: usize) -> &Descriptor {
        self.shared.descriptors.get(mblock).or_abort("a mapped MBlock has a descriptor")
    }

    #[inline]
    pub(super) fn descriptors(&self, run: Run) -> impl Iterator<Item = &Descriptor> {
        run.indices().map(|mblock| self.descriptor(mblock))
    }

    /// A hint, unless the caller holds the MBlock.
    pub fn state(&self, mblock: usize) -> State {
        self.descriptor(mblock).state()
    }

    /// The record of the hugepage that holds an MBlock.
    #[inline]
    pub fn hugepage(&self, mblock: usize) -> &Hugepage {
        &self.descriptor(mblock & !(self.granule - 1)).hugepage
    }

    /// The hugepages that a run reaches into.
    #[inline]
    pub fn hugepages(&self, run: Run) -> impl Iterator<Item = (Run, &Hugepage)> {
        let starts = run.widened(self.granule).indices().step_by(self.granule);
        starts.map(|start| (Run::new(start, self.granule), self.hugepage(start)))
    }
}
