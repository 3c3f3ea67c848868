//! MBlocks for a program that shares memory out itself, as a language runtime does.
//!
//! An MBlock is 1 MiB, aligned. Memory comes from the kernel in whole hugepages, and the excess waits on a free
//! list of its NUMA node. Start with [`MBlockAllocator`].

// The MBlock layer: address space, the state of each hugepage, free lists for each node, and release.
//
// | Word | Meaning |
// |---|---|
// | MBlock | 1 MiB of address space, aligned |
// | page heap, shard | some of one node's MBlocks of one backing, with locks of its own |
// | granule | the MBlocks that come from the kernel as one: a hugepage, or one MBlock on small pages |
// | dirty run | free MBlocks that may be resident |
// | offered | said of free hugepages that the kernel may take when it needs memory |
// | surplus | the free MBlocks that make up whole hugepages |
// | retained run | free hugepages that are mapped and not resident |
// | profile node | a second node with the first one's id, whose addresses lie apart from all others' |
// | split | said of a transparent hugepage that may lie on small pages |
//
// Each file uses only those before it: `run`, `descriptor`, `territory`, `stalls`, `creep`, `limits`, `context`,
// `free_runs`, `free_lists`, `advice`, `address_space`, `page_heap`, `fallbacks`, `node`.
#![allow(unsafe_code, reason = "callers vouch for the runs that they give back")]

mod address_space;
mod advice;
mod context;
mod creep;
mod descriptor;
mod fallbacks;
mod free_lists;
mod free_runs;
mod limits;
mod node;
mod page_heap;
mod run;
mod stalls;
mod territory;
#[cfg(all(test, not(loom)))]
mod tests;
pub(crate) mod tuning;

use core::ops::Range;
use core::{iter, ptr};

use context::SharedContext;
pub(crate) use descriptor::{Hugepage, Placement, State};
use fallbacks::Fallbacks;
use limits::Budget;
pub(crate) use limits::Limits;
pub(crate) use node::{Home, MAX_BYTES, Node, Order};
pub(crate) use page_heap::{Hints, PageHeap, Releaser, Usage};
pub(crate) use run::{Run, RunShape, round_up};
use stalls::Stalls;

// These need a process around the layer, so they are made above it. Nothing here uses them.
#[cfg(not(loom))]
pub use crate::explicit::{MBLOCK_SIZE, MBlockAllocator, MBlockRun};
use crate::mblock::tuning::{LOCAL_STRETCH, MAX_SHARDS, PROFILE_SHARDS};
pub(crate) use crate::meta::Reach;
use crate::meta::{AddressMap, Gauge, MBLOCK, MBlocks, MetadataAllocator, Record, Slot, Stack};
use crate::sync::HeldLocks;
use crate::sys::{Backing, Extent, Kernel, memory};

/// Whether the heap has the code that samples allocations.
pub(crate) const PROFILES: bool = cfg!(any(feature = "profile", fuzzing, loom));

pub(crate) struct MBlockLayer {
    shared: Record<SharedContext>,
    nodes: Record<[Node]>,
    pub profile_node: Option<Record<Node>>,
    /// Those of `nodes`, and then the profile node.
    pub all_nodes: Record<[Node]>,
    /// Each node's slots in turn.
    slots: Record<[Slot<PageHeap>]>,
    page_heaps: Record<Stack<PageHeap>>,
    pub fallbacks: Record<Fallbacks>,
}

impl MBlockLayer {
    /// What this layer keeps for each MBlock.
    pub const RECORD_BYTES: usize = size_of::<descriptor::Descriptor>();

    #[cfg(any(feature = "dma", test, fuzzing))]
    pub fn new(kernel: &'static dyn Kernel) -> Option<Record<Self>> {
        Self::with_limits(Record::from_static(kernel), Limits::NONE)
    }

    pub fn with_limits(kernel: Record<dyn Kernel>, limits: Limits) -> Option<Record<Self>> {
        Self::with_profile_shards(kernel, limits, 0)
    }

    /// With a profile node, if the heap can sample allocations. `table_bytes` is as in `Limits`.
    pub fn for_heap(kernel: &'static dyn Kernel, table_bytes: usize) -> Option<Record<Self>> {
        Self::with_profile_shards(
            Record::from_static(kernel),
            Limits { table_bytes, ..Limits::NONE },
            if PROFILES { PROFILE_SHARDS } else { 0 },
        )
    }

    fn with_profile_shards(kernel: Record<dyn Kernel>, limits: Limits, extra: usize) -> Option<Record<Self>> {
        let metadata = MetadataAllocator::new(
            kernel,
            AddressMap::<descriptor::Descriptor>::FIRST_BYTES + limits.table_bytes,
        )?;
        let placed = Self::place(metadata, kernel, limits, extra);
        if placed.is_none() {
            // SAFETY: nothing knows of the records.
            unsafe { MetadataAllocator::destroy(Record::as_ptr(metadata)) };
        }
        placed
    }

    fn place(
        metadata: Record<MetadataAllocator>,
        kernel: Record<dyn Kernel>,
        limits: Limits,
        extra: usize,
    ) -> Option<Record<Self>> {
        let descriptors = AddressMap::new(&metadata)?;
        let stalls = Stalls::default();
        let count = (0..).map_while(|position| kernel.node(position)).count();
        let shards = MAX_SHARDS.min((usize::from(u16::MAX) / Backing::COUNT - extra) / count.max(1));
        let per_node = shards * Backing::COUNT;
        let windows = (count * shards + extra) * Backing::COUNT;
        let shared = metadata.place(|| SharedContext {
            kernel,
            metadata,
            descriptors,
            stalls,
            limits,
            budget: limits.limit.map(Budget::new),
            maps: Gauge::default(),
            splits: Gauge::default(),
            collapses: Gauge::default(),
            windows,
            nodes: count,
            shards,
        })?;
        let slots = metadata.place_slice(windows, iter::repeat_with(Slot::empty), Reach::Kernel)?;
        let page_heaps = metadata.place(Stack::empty)?;
        let fallbacks = metadata.place(Fallbacks::default)?;
        let all = Record::chunks(slots, per_node).enumerate().map_while(|(position, slots)| {
            let id = kernel.node(position % count)?;
            Node::new(shared, id, position * per_node, slots, page_heaps, fallbacks)
        });
        let len = windows.div_ceil(per_node);
        let all = metadata.place_slice(len, all, Reach::Kernel).filter(|all| all.len() == len)?;
        let nodes = Record::filter_map(all, |all| all.get(..count))?;
        let profile_node = Record::filter_map(all, |all| all.get(count));
        metadata.place(|| Self { shared, nodes, profile_node, all_nodes: all, slots, page_heaps, fallbacks })
    }

    pub fn kernel(&self) -> &dyn Kernel {
        &*self.shared.kernel
    }

    pub fn kernel_record(&self) -> Record<dyn Kernel> {
        self.shared.kernel
    }

    pub fn metadata(&self) -> &MetadataAllocator {
        &self.shared.metadata
    }

    pub fn stalls(&self) -> &Stalls {
        &self.shared.stalls
    }

    pub fn limits(&self) -> &Limits {
        &self.shared.limits
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// How many THPs were split on purpose, and how many hugepages were collapsed.
    pub fn splits_and_collapses(&self) -> (usize, usize) {
        (self.shared.splits.get(), self.shared.collapses.get())
    }

    /// Zeroes the counts of splits, collapses and returned bytes. No other thread may be using the layer.
    pub fn forget_history(&self) {
        self.shared.splits.reset();
        self.shared.collapses.reset();
        self.page_heaps().for_each(PageHeap::forget_returned);
    }

    pub fn page_heaps(&self) -> impl Iterator<Item = &PageHeap> + Clone {
        self.page_heaps.iter()
    }

    /// The page heap that an MBlock belongs to, which gives its node and its backing.
    #[inline]
    pub fn page_heap_of(&self, mblock: usize) -> Option<&PageHeap> {
        self.slots.get(usize::from(self.shared.descriptors.get(mblock)?.owner.get()).wrapping_sub(1))?.get()
    }

    /// MBlocks around one of a node's, among which no other node has any now.
    pub fn local_range(&self, node: &Node, mblock: usize) -> Range<usize> {
        let hull = node.territory.hull();
        let mut others =
            self.nodes.iter().filter(|other| other.id != node.id).map(|other| other.territory.hull());
        if others.all(|other| other.end <= hull.start || hull.end <= other.start) {
            return hull;
        }
        // The kernel or an emulator has ignored the windows, so look at the neighbours themselves.
        let is_local =
            |&mblock: &usize| self.page_heap_of(mblock).is_some_and(|heap| heap.context.node == node.id);
        let below = (0..mblock).rev().take(LOCAL_STRETCH / MBLOCK).take_while(is_local).count();
        mblock - below..mblock + (mblock..).take(LOCAL_STRETCH / MBLOCK).take_while(is_local).count()
    }

    /// A result of `local_range` holds until this changes.
    #[inline]
    pub fn layout_version(&self) -> usize {
        self.shared.maps.get()
    }

    /// The bytes that are mapped, whether they have pages or not.
    pub fn mapped(&self) -> usize {
        self.all_nodes.iter().map(|node| node.territory.mapped.get()).sum::<usize>() * MBLOCK
    }

    /// The first mapped hugepage that starts at or after the MBlock `from` and is not retained. A hint.
    pub fn next_hugepage(&self, mut from: usize) -> Option<(&PageHeap, Run)> {
        loop {
            let is_open =
                |one: &descriptor::Descriptor| one.owner.get() != 0 && one.state() != State::Retained;
            let start = self.shared.descriptors.find_from(from, is_open)?;
            match self.page_heap_of(start) {
                Some(heap) if start.is_multiple_of(heap.context.granule) => {
                    return Some((heap, Run::new(start, heap.context.granule)));
                }
                _ => from = start + 1,
            }
        }
    }

    /// Returns the run's page heap.
    ///
    /// # Safety
    ///
    /// The caller holds the run, which is not empty, and is all or part of one that this layer gave
    /// out, with any extensions. Nothing uses it again.
    pub unsafe fn free(&self, run: Run) -> Option<&PageHeap> {
        let heap = self.page_heap_of(run.start);
        match heap {
            // SAFETY: the caller gives up the run, which is this page heap's.
            Some(heap) => unsafe { heap.put_back(run) },
            // SAFETY: the caller gives up the run. `AddressSpace::remap` says how a run comes to have no owner.
            None => drop(unsafe { self.kernel().unmap(run.extent()) }),
        }
        heap
    }

    /// Takes the `len` MBlocks that follow `last`, which the caller holds, if they can be had.
    pub fn extend(&self, last: usize, len: MBlocks, reach: Reach) -> Option<Run> {
        self.page_heap_of(last)?.extend(last, len.0, reach)
    }

    /// Whether an MBlock held only zeroes when it was given out.
    pub fn was_zeroed(&self, mblock: usize) -> bool {
        self.shared.descriptors.get(mblock).is_some_and(|descriptor| descriptor.zeroed.get())
    }

    /// For each MBlock that a range reaches into: whether it lies on small pages that may be discarded.
    pub fn on_small_pages(&self, extent: Extent) -> impl Iterator<Item = bool> {
        (extent.addr / MBLOCK..extent.end().div_ceil(MBLOCK)).map(|mblock| {
            self.page_heap_of(mblock).is_some_and(|heap| {
                let hugepage = heap.context.hugepage(mblock);
                (hugepage.is_split() && hugepage.is_advised_small.get())
                    || (heap.context.backing == Backing::Small && !hugepage.is_reserved())
            })
        })
    }

    /// The MBlocks of a run that may hold anything but zeroes, as of when it was handed out.
    pub fn used_mblocks(&self, run: Run) -> impl Iterator<Item = Extent> {
        run.indices().filter(|&mblock| !self.was_zeroed(mblock)).map(|mblock| Run::new(mblock, 1).extent())
    }

    /// Zeroes a run, without touching what is fresh from the kernel.
    ///
    /// # Safety
    ///
    /// The caller has just been given the run.
    pub unsafe fn zero(&self, run: Run) {
        for extent in self.used_mblocks(run) {
            // SAFETY: the caller holds the run, and wants zeroes in it.
            unsafe {
                // Some CPUs would read each line before they write it, which slows large-buffers.
                if run.extent().len >= memory::BEYOND_CPU_CACHES {
                    memory::stream_zeroes(extent);
                } else {
                    ptr::write_bytes(extent.addr as *mut u8, 0, extent.len);
                }
            }
        }
    }

    /// Faults in about `bytes`, spread over the nodes, and keeps them. Returns how much it got.
    pub fn reserve(&self, bytes: usize, backing: Backing) -> usize {
        let wanted = bytes.min(MAX_BYTES).div_ceil(MBLOCK);
        let mut got = 0;
        if wanted == 0 {
            return 0;
        }
        for (nodes_left, node) in (1..=self.nodes().len()).rev().zip(self.nodes()) {
            got += node.reserve(wanted.saturating_sub(got).div_ceil(nodes_left), backing);
        }
        got * MBLOCK
    }

    /// The sum of one of the hints over all page heaps, in bytes.
    #[inline]
    pub fn total(&self, figure: impl Fn(&Hints) -> MBlocks) -> usize {
        self.page_heaps().fold(0, |sum: usize, heap| sum.wrapping_add(figure(&heap.hints).bytes()))
    }

    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        for node in self.all_nodes.iter() {
            node.hold_locks(held);
        }
    }

    /// Unmaps all memory and all records, of this layer and of the heap above it.
    ///
    /// # Safety
    ///
    /// Nothing uses any of them again.
    pub unsafe fn destroy(this: *const Self) {
        // SAFETY: nothing uses the layer's memory or records after this call.
        unsafe {
            let shared = (*this).shared;
            let mut from = 0;
            while let Some(start) = shared.descriptors.find_from(from, |one| one.owner.get() != 0) {
                let len = (start..).take_while(|&mblock| (*this).page_heap_of(mblock).is_some()).count();
                shared.kernel.get_rid_of(Run::new(start, len).extent());
                from = start + len;
            }
            MetadataAllocator::destroy(Record::as_ptr(shared.metadata));
        }
    }
}

#[cfg(any(test, fuzzing))]
impl MBlockLayer {
    /// Audits each page heap, and checks that the budget has lost exactly what has pages.
    pub fn audit(&self) {
        for page_heap in self.page_heaps() {
            page_heap.audit();
        }
        let open = self.page_heaps().map(PageHeap::open_len).sum::<usize>();
        if let Some((budget, limit)) = self.shared.budget.as_ref().zip(self.limits().limit) {
            assert_eq!(budget.left() + open, limit / MBLOCK);
        }
    }
}
