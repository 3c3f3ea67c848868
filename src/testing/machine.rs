//! The state of the simulated kernel: what is mapped, advised, huge and live, and what tests may set.
//!
//! A hugepage with `MADV_HUGEPAGE` becomes a THP as soon as any of its pages is touched, as by a fault
//! or by khugepaged. A THP is charged whole until it is split or all of it is freed.
//!
//! After a fork, the hugepages that had pages are *shared* with the child until it exits. A test reports its own writes
//! to those with `copy_on_write`.

use std::collections::{BTreeMap, BTreeSet};

use super::offers::Offers;
use super::shape::{self, Shape};
use crate::meta::MBLOCK;
use crate::sys::{Backing, Errno, Extent, FallbackCause, memory};

const GIB: usize = 1 << 30;
/// What a process with no limit of its own can map.
pub(super) const MOST_ADDRESSES: usize = 8 * GIB;
pub(super) const NO_MEMORY: Errno = Errno(libc::ENOMEM);

pub(crate) struct Machine {
    /// The backing of each mapped MBlock, by its address.
    pub(super) mapped: BTreeMap<usize, Backing>,
    /// The hugepages that have `MADV_HUGEPAGE`, and those that are known to be THPs.
    advised: BTreeSet<usize>,
    huge: BTreeSet<usize>,
    /// The hugepages that a child shares, and those that a write after a fork has put on small pages.
    shared: BTreeSet<usize>,
    copied: BTreeSet<usize>,
    /// Whether the heap has announced a fork, and whether the child of such a fork is alive.
    pub(super) is_fork_noted: bool,
    pub(super) has_noted_child: bool,
    pub offers: Offers,
    pub(super) metadata_len: usize,
    pub metadata_mappings: usize,
    /// The end of each object that the program holds, by its start. Tests keep this up to date.
    pub live: BTreeMap<usize, usize>,
    /// The size in bytes of each hugetlb pool, and what a cgroup lets the process have of it.
    pub pools: [usize; 2],
    pub hugetlb_limit: usize,
    pub address_limit: usize,
    /// The cgroup's limit, and what the process last read of it.
    pub cgroup_limit: usize,
    pub(super) memory_limit: usize,
    pub allows_queries: bool,
    pub cpus: usize,
    pub max_mappings: usize,
    pub thp: Result<(), FallbackCause>,
    pub thp_size: usize,
    pub page_size: usize,
    pub(super) address_bits: u32,
    pub uses_hints: bool,
    /// Each call that can fail takes the lowest bit, and fails if it is set.
    pub failures: u64,
    /// As on locked memory, or under an emulator.
    pub refuses_discard: bool,
    pub current_node: u32,
    pub current_cpu: usize,
    pub is_background_thread: bool,
    /// How long a THP fault takes, whether it has to compact memory, and how many have had to.
    pub fault_us: u64,
    pub is_fragmented: bool,
    pub compaction_stalls: u64,
    pub now_ms: u64,
    /// How far each split and collapse moves the clock.
    pub cost_ms: u64,
    pub discards: usize,
    pub offer_calls: usize,
    pub splits: usize,
    pub collapses: usize,
    pub measurements: usize,
    pub fences: usize,
}

impl Machine {
    pub(super) fn new(current_node: u32) -> Self {
        Self {
            mapped: BTreeMap::new(),
            advised: BTreeSet::new(),
            huge: BTreeSet::new(),
            shared: BTreeSet::new(),
            copied: BTreeSet::new(),
            is_fork_noted: false,
            has_noted_child: false,
            offers: Offers::default(),
            metadata_len: 0,
            metadata_mappings: 0,
            live: BTreeMap::new(),
            pools: [4 * GIB, GIB],
            hugetlb_limit: usize::MAX,
            address_limit: MOST_ADDRESSES,
            cgroup_limit: usize::MAX,
            memory_limit: usize::MAX,
            allows_queries: true,
            cpus: 4,
            max_mappings: 65_530,
            thp: Ok(()),
            thp_size: Shape::USUAL.thp_size,
            page_size: memory::page_size(),
            address_bits: Shape::USUAL.address_bits,
            uses_hints: true,
            failures: 0,
            refuses_discard: false,
            current_node,
            current_cpu: 0,
            is_background_thread: false,
            fault_us: 0,
            is_fragmented: false,
            compaction_stalls: 0,
            now_ms: 0,
            cost_ms: 0,
            discards: 0,
            offer_calls: 0,
            splits: 0,
            collapses: 0,
            measurements: 0,
            fences: 0,
        }
    }

    /// Call this before anything is mapped. A page cannot be smaller than a real one.
    pub fn set_shape(&mut self, shape: Shape) {
        self.page_size = shape.page_size.max(memory::page_size());
        (self.thp_size, self.address_bits) = (shape.thp_size, shape.address_bits);
    }

    /// Sets the cgroup's limit as if the process had started under it, and so had read it.
    pub fn start_under_limit(&mut self, bytes: usize) {
        self.cgroup_limit = bytes;
        self.memory_limit = bytes;
    }

    /// Whether the address space is too small for windows, so that the kernel places every mapping.
    pub(super) fn is_narrow(&self) -> bool {
        self.address_bits <= 40
    }

    pub(super) fn may_fail(&mut self) -> Result<(), Errno> {
        let fails = self.failures & 1 == 1;
        self.failures >>= 1;
        if fails { Err(NO_MEMORY) } else { Ok(()) }
    }

    pub fn mapped(&self, backing: Backing) -> usize {
        self.mapped.values().filter(|&&found| found == backing).count() * MBLOCK
    }

    pub fn backing_at(&self, addr: usize) -> Option<Backing> {
        self.mapped.get(&(addr & !(MBLOCK - 1))).copied()
    }

    pub(super) fn last_mapped_in(&self, extent: Extent) -> Option<usize> {
        self.mapped.range(extent.addr..extent.end()).next_back().map(|(addr, _)| *addr)
    }

    fn check_mapped(&self, extent: Extent) {
        let mut mblocks = (extent.addr & !(MBLOCK - 1)..extent.end()).step_by(MBLOCK);
        assert!(extent.len > 0 && mblocks.all(|addr| self.backing_at(addr).is_some()), "not mapped");
    }

    pub(super) fn check_whole_pages(&self, extent: Extent) {
        self.check_mapped(extent);
        for (edge, inside) in [(extent.addr, extent.addr), (extent.end(), extent.end() - 1)] {
            let page = match self.backing_at(inside).expect("not mapped") {
                Backing::Thp => self.thp_size,
                backing => backing.hugetlb_size().unwrap_or(self.page_size),
            };
            assert!(edge.is_multiple_of(page), "{extent:x?} splits a page of {page} bytes");
        }
    }

    pub fn check_unused(&self, extent: Extent) {
        let last = self.live.range(..extent.end()).next_back();
        assert!(last.is_none_or(|(_, &end)| end <= extent.addr), "{extent:x?} holds a live byte");
    }

    /// The addresses of the hugepages that a range reaches into.
    fn hugepages(&self, extent: Extent) -> impl Iterator<Item = usize> + use<> {
        (extent.addr & !(self.thp_size - 1)..extent.end()).step_by(self.thp_size)
    }

    fn is_huge(&mut self, hugepage: usize) -> bool {
        let is_touched = || shape::resident(Extent::new(hugepage, self.thp_size), self.thp_size) > 0;
        let may_become_huge = self.advised.contains(&hugepage) && !self.copied.contains(&hugepage);
        if !self.huge.contains(&hugepage) && may_become_huge && is_touched() {
            self.huge.insert(hugepage);
        }
        self.huge.contains(&hugepage)
    }

    pub(super) fn advise(&mut self, extent: Extent, wanted: bool) {
        for hugepage in self.hugepages(extent) {
            self.is_huge(hugepage);
            _ = if wanted { self.advised.insert(hugepage) } else { self.advised.remove(&hugepage) };
        }
    }

    pub(super) fn uniform_advice(&self, extent: Extent) -> Option<bool> {
        let first = self.advised.contains(&extent.addr);
        self.hugepages(extent).all(|hugepage| self.advised.contains(&hugepage) == first).then_some(first)
    }

    pub(super) fn collapse(&mut self, extent: Extent) {
        (self.now_ms, self.collapses) = (self.now_ms + self.cost_ms, self.collapses + 1);
        for hugepage in self.hugepages(extent) {
            if self.advised.contains(&hugepage) {
                self.forget_pages(hugepage);
                self.huge.insert(hugepage);
            }
        }
    }

    /// All pages of a hugepage have been freed or replaced.
    fn forget_pages(&mut self, hugepage: usize) {
        self.huge.remove(&hugepage);
        self.shared.remove(&hugepage);
        self.copied.remove(&hugepage);
    }

    pub(super) fn split(&mut self, addr: usize) {
        assert_eq!(self.backing_at(addr), Some(Backing::Thp));
        let hugepage = addr & !(self.thp_size - 1);
        if self.is_huge(hugepage) {
            self.huge.remove(&hugepage);
            (self.now_ms, self.splits) = (self.now_ms + self.cost_ms, self.splits + 1);
        }
    }

    pub(super) fn note_discard(&mut self, extent: Extent) {
        self.check_mapped(extent);
        self.check_unused(extent);
        self.discards += 1;
        self.offers.remove(extent);
        for hugepage in self.hugepages(extent) {
            let backing = self.backing_at(hugepage.max(extent.addr)).expect("not mapped");
            assert_eq!(backing.hugetlb_size(), None, "a hugetlb page goes back only by unmapping");
            if extent.addr <= hugepage && hugepage + self.thp_size <= extent.end() {
                self.forget_pages(hugepage);
            } else if backing == Backing::Thp {
                assert!(!self.advised.contains(&hugepage), "khugepaged would fill {extent:x?} again");
            }
        }
    }

    pub(super) fn forget(&mut self, extent: Extent) {
        (extent.addr..extent.end()).step_by(MBLOCK).for_each(|addr| _ = self.mapped.remove(&addr));
        self.forget_contents(extent);
    }

    /// The range has no pages and no advice any more.
    pub(super) fn forget_contents(&mut self, extent: Extent) {
        self.offers.remove(extent);
        for hugepage in self.hugepages(extent) {
            self.advised.remove(&hugepage);
            self.forget_pages(hugepage);
        }
    }

    /// The parts of a range that no child shares.
    pub(super) fn unshared(&self, extent: Extent) -> Vec<Extent> {
        let hugepages = self.hugepages(extent).filter(|hugepage| !self.shared.contains(hugepage));
        hugepages.map(|hugepage| self.part_in(hugepage, extent)).collect()
    }

    fn part_in(&self, hugepage: usize, extent: Extent) -> Extent {
        let start = hugepage.max(extent.addr);
        Extent::new(start, (hugepage + self.thp_size).min(extent.end()) - start)
    }

    fn take_offers_in(&mut self, extent: Extent) {
        let mut hugepages: Vec<_> =
            self.offers.take(extent).iter().map(|page| page & !(self.thp_size - 1)).collect();
        hugepages.dedup();
        for hugepage in hugepages {
            if shape::resident(Extent::new(hugepage, self.thp_size), self.thp_size) == 0 {
                self.forget_pages(hugepage);
            }
        }
    }

    /// Takes a few offered pages, if the machine is under pressure.
    pub(super) fn take_some_offers(&mut self) {
        if let Some(extent) = self.offers.pick() {
            self.take_offers_in(extent);
        }
    }

    /// Takes every offered page that has not been written since, as the kernel does before it kills a process.
    pub fn take_all_offers(&mut self) {
        self.take_offers_in(Extent::new(0, usize::MAX));
    }

    /// Makes a child, which shares every hugepage that has a page.
    pub fn fork(&mut self) {
        let hugepages: BTreeSet<_> = self.mapped.keys().map(|addr| addr & !(self.thp_size - 1)).collect();
        for hugepage in hugepages {
            if self.resident(Extent::new(hugepage, self.thp_size)) > 0 {
                self.shared.insert(hugepage);
            }
        }
        self.has_noted_child |= core::mem::take(&mut self.is_fork_noted);
    }

    pub fn end_children(&mut self) {
        self.shared.clear();
        self.has_noted_child = false;
    }

    /// The program has written to a range. Each THP of it that a child shares stays on small pages until a collapse.
    pub fn copy_on_write(&mut self, extent: Extent) {
        for hugepage in self.hugepages(extent) {
            if self.shared.contains(&hugepage) && self.huge.remove(&hugepage) {
                self.copied.insert(hugepage);
            }
        }
    }

    pub(super) fn resident(&mut self, extent: Extent) -> usize {
        let hugepages = self.hugepages(extent);
        let part = |hugepage: usize| {
            let part = self.part_in(hugepage, extent);
            if self.is_huge(hugepage) { part.len } else { shape::resident(part, self.page_size) }
        };
        hugepages.map(part).sum()
    }

    /// The bytes that have pages. A hugetlb page counts whole, touched or not.
    pub fn held(&mut self) -> usize {
        let mblocks: Vec<_> = self.mapped.keys().copied().collect();
        let held = |addr| match self.backing_at(addr).and_then(Backing::hugetlb_size) {
            Some(_) => MBLOCK,
            None => self.resident(Extent::new(addr, MBLOCK)),
        };
        mblocks.into_iter().map(held).sum()
    }
}

#[cfg(all(test, not(loom)))]
impl Machine {
    /// What a cgroup would be charged for the heap, and how much of that is THPs.
    pub fn charged(&mut self) -> (usize, usize) {
        let mblocks: Vec<_> = self.mapped.keys().copied().collect();
        let all = mblocks.into_iter().map(|addr| self.resident(Extent::new(addr, MBLOCK))).sum();
        (all, self.huge.len() * self.thp_size)
    }

    /// The number of mappings that the heap's memory would make up.
    pub fn mappings(&self) -> usize {
        let kind =
            |addr: usize| (self.backing_at(addr), self.advised.contains(&(addr & !(self.thp_size - 1))));
        self.mapped.keys().filter(|&&addr| kind(addr) != kind(addr - MBLOCK)).count()
    }
}
