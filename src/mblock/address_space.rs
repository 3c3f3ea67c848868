//! A page heap's mappings, and its retained runs: addresses that are mapped and have no pages.
//!
//! This is the part that calls the kernel, so it has a lock of its own. Frees, and requests that a dirty
//! run can serve, never take it. Any other request that finds it taken goes to another page heap.
#![allow(unsafe_code, reason = "moves and unmaps memory")]

use super::advice::Advice;
use super::context::Context;
use super::descriptor::{Placement, State};
use super::free_runs::FreeRuns;
use super::run::{Run, round_up};
use crate::mblock::tuning::{
    INITIAL_REGION, MAX_STEP, RESIDENT_STEP_DIVISOR, SMALL_HEAP, SPARE_ADDRESSES_DIVISOR, STEP_DIVISOR,
    WORTH_UNMAPPING,
};
use crate::meta::{MBLOCK, MBLOCK_SHIFT, Record, Tick};
use crate::sync::SlowMutex;
use crate::sys::{Access, Backing, Errno, FallbackCause, invariant};

/// Where there are no windows, as under valgrind, the heap lies low. The profile node must not lie inside it.
const SPARE_WINDOW: usize = 48 << 30;

/// Where a new mapping must lie.
#[derive(Clone, Copy)]
pub(super) enum Place {
    At(usize),
    Aligned(usize),
}

/// The first few MiB of THP memory, which lie on small pages until the program outgrows them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InitialRegion {
    Due,
    InUse(Run),
    Over,
}

/// All amounts are in MBlocks.
pub(super) struct AddressSpace {
    context: Context,
    pub retained: FreeRuns,
    pub advice: Advice,
    pub mapped: usize,
    /// What it has taken from the budget. Between calls, that is what it has open.
    charged: usize,
    /// The first MBlock of the addresses that this page heap asks for, or zero. It is chosen at the first need.
    window: Option<usize>,
    /// No MBlock of the window below this one is unmapped.
    first_gap: usize,
    initial_region: InitialRegion,
}

impl AddressSpace {
    #[inline(never)]
    pub fn new(context: Context, id: u32, has_initial_region: bool) -> Option<Record<SlowMutex<Self>>> {
        let initial_region = if has_initial_region && context.backing == Backing::Thp {
            InitialRegion::Due
        } else {
            InitialRegion::Over
        };
        let retained = FreeRuns::new(id, context)?;
        let advice = Advice::new(context);
        context.shared.metadata.place(|| {
            SlowMutex::new(Self {
                context,
                retained,
                advice,
                mapped: 0,
                charged: 0,
                window: None,
                first_gap: 0,
                initial_region,
            })
        })
    }

    pub fn is_in_initial_region(&self) -> bool {
        self.initial_region != InitialRegion::Over
    }

    /// The MBlocks that may have pages.
    pub fn open_len(&self) -> usize {
        self.mapped - self.retained.len()
    }

    /// Makes sure that the limit has room for `len` more open MBlocks. That holds until `settle`.
    pub fn make_sure_of(&mut self, len: usize) -> Result<(), FallbackCause> {
        let Context { shared, backing, .. } = self.context;
        let Some(budget) = &shared.budget else { return Ok(()) };
        let more = (self.open_len() + len).saturating_sub(self.charged);
        let is_allowed = shared.limits.allows_hugepages || backing == Backing::Small;
        if !(is_allowed && budget.try_take(more)) {
            return Err(FallbackCause::OverLimit);
        }
        self.charged += more;
        Ok(())
    }

    /// Like `make_sure_of`, but holds nothing. Room that was held for hugetlb pages that then cannot be had
    /// would fail another thread's request meanwhile.
    fn check_room_for(&self, len: usize) -> Result<(), FallbackCause> {
        let shared = self.context.shared;
        let more = (self.open_len() + len).saturating_sub(self.charged);
        let fits = shared
            .budget
            .as_ref()
            .is_none_or(|budget| shared.limits.allows_hugepages && more <= budget.left());
        fits.then_some(()).ok_or(FallbackCause::OverLimit)
    }

    /// Gives the budget back what was not opened after all, or is no longer open.
    pub fn refund_budget(&mut self) {
        if let Some(budget) = &self.context.shared.budget {
            invariant!(self.charged >= self.open_len());
            budget.give_back(self.charged - self.open_len());
            self.charged = self.open_len();
        }
    }

    /// Maps at least `len` MBlocks. They are retained; or if they are hugetlb, returned as by `map`.
    pub fn map_step(&mut self, len: usize, place: Place) -> Result<Option<Run>, FallbackCause> {
        let granule = self.context.granule;
        let kernel = self.context.shared.kernel;
        let least = round_up(len, granule);
        let starting = self.may_extend_initial_region(len);
        let is_tiny =
            self.context.backing == Backing::Small && self.mapped + least <= INITIAL_REGION / MBLOCK;
        let step = if starting || is_tiny {
            // A heap begins with one granule, since `mlockall` counts address space.
            self.mapped.min(INITIAL_REGION / MBLOCK)
        } else if self.context.is_hugetlb() || kernel.locks_new_mappings() {
            (self.mapped / RESIDENT_STEP_DIVISOR) & !(granule - 1)
        } else {
            // The rest of a step must not count as too many spare addresses, or it would be unmapped at once.
            let most = kernel.address_limit().map_or(MAX_STEP, |limit| limit / SPARE_ADDRESSES_DIVISOR / 4);
            (self.mapped / STEP_DIVISOR).max(SMALL_HEAP / MBLOCK).min(most.min(MAX_STEP) / MBLOCK)
        };
        let generous = round_up(step, granule).max(least);
        let run = match self.map(generous, place, starting) {
            Err(_) if generous > least => self.map(least, place, starting),
            result => result,
        }?;
        let before = if let InitialRegion::InUse(initial_region) = self.initial_region {
            initial_region
        } else {
            Run::new(run.start, 0)
        };
        if starting && before.end() == run.start {
            self.initial_region = InitialRegion::InUse(Run::between(before.start, run.end()));
        } else if self.context.backing == Backing::Thp {
            self.end_initial_region();
            // If this fails, the memory counts as split once it is opened.
            let _ = self.advice.set(run, false);
            // SAFETY: the run was just mapped.
            unsafe { kernel.keep_mergeable(Run::new(run.start, granule).extent()) };
        }
        if self.context.is_hugetlb() {
            return Ok(Some(run));
        }
        for descriptor in self.context.descriptors(run) {
            descriptor.set_state(State::Retained);
        }
        self.retained.insert(run);
        Ok(None)
    }

    /// Whether the initial region may grow for `len` more MBlocks.
    fn may_extend_initial_region(&self, len: usize) -> bool {
        let more = round_up(len, self.context.granule);
        match self.initial_region {
            InitialRegion::Due => more <= INITIAL_REGION / MBLOCK,
            InitialRegion::InUse(initial_region) => initial_region.len + more <= INITIAL_REGION / MBLOCK,
            InitialRegion::Over => false,
        }
    }

    /// From now on the initial region's hugepages count as split, so the scavenger collapses those that are dense.
    pub fn end_initial_region(&mut self) {
        let InitialRegion::InUse(initial_region) =
            core::mem::replace(&mut self.initial_region, InitialRegion::Over)
        else {
            return;
        };
        let context = self.context;
        for (run, hugepage) in context.hugepages(initial_region) {
            if context.state(run.start) == State::Retained {
                hugepage.has_page_table.set(true);
            } else {
                self.advice.set_split(hugepage, true);
            }
        }
    }

    /// Readies whole hugepages, which the caller has taken off a list, for a placement. Their contents may be lost.
    pub fn open(&mut self, run: Run, placement: Placement) {
        let context = self.context;
        for descriptor in context.descriptors(run) {
            descriptor.set_state(State::InUse);
        }
        let is_avoiding =
            || !self.is_in_initial_region() && context.shared.stalls.is_avoiding(context.kernel());
        if placement == Placement::Sparse || (context.backing == Backing::Thp && is_avoiding()) {
            // If that fails, the memory merely gets hugepages.
            let _ = self.advice.make_small(run);
        } else if !self.is_in_initial_region() {
            self.drop_page_tables(run);
            self.advice.make_huge(run);
            for (_, one) in context.hugepages(run) {
                let is_small = one.is_split() || one.has_page_table.get() || one.is_advised_small.get();
                self.advice.set_split(one, is_small);
            }
        }
        for (_, hugepage) in context.hugepages(run) {
            hugepage.has_page_table.set(false);
            hugepage.collapse_after.set(Tick::LONG_AGO);
        }
    }

    /// A fault gives a THP only where there is no page table, and before Linux 6.14 only a new mapping has none. So this
    /// maps free hugepages that have had small pages afresh. If that fails, they stay split.
    fn drop_page_tables(&mut self, run: Run) {
        let context = self.context;
        let mut with_tables =
            context.hugepages(run).filter(|(_, one)| one.is_split() || one.has_page_table.get());
        let Some((first, _)) = with_tables.next() else { return };
        let last = with_tables.last().map_or(first, |(last, _)| last);
        // SAFETY: the hugepages are free, and the caller has taken them off their list.
        if unsafe { self.map_afresh(Run::between(first.start, last.end()), false) } {
            self.advice.rejoin(first);
            self.advice.rejoin(last);
        }
    }

    /// Replaces whole THPs by a new mapping, which has the advice for small pages or not. Says whether it did.
    ///
    /// # Safety
    ///
    /// The caller holds the run, and has no use for its contents.
    unsafe fn map_afresh(&mut self, run: Run, is_small: bool) -> bool {
        let context = self.context;
        let kernel = self.context.kernel();
        let extent = run.extent();
        // Libraries that register memory with a device see the discard, and would miss the new mapping.
        // SAFETY: the caller has no use for the contents.
        if unsafe { kernel.discard(extent).and_then(|()| kernel.map_afresh(extent)) }.is_err() {
            return false;
        }
        let _ = kernel.set_policy(extent, context.node);
        // Without advice, the pages are small or the kernel's choice. They count as small, so advice is given again.
        let is_advised = kernel.advise_thp(extent, !is_small).is_ok();
        for descriptor in context.descriptors(run) {
            descriptor.zeroed.set(true);
        }
        for (_, hugepage) in context.hugepages(run) {
            hugepage.has_page_table.set(false);
            hugepage.is_advised_small.set(is_small || !is_advised);
            self.advice.set_split(hugepage, false);
        }
        true
    }

    /// Like `retain`, for sparse THPs that still have their pages. It says whether it could. The addresses stay mapped,
    /// since a program that frees such an object soon takes another.
    ///
    /// # Safety
    ///
    /// As for `map_afresh`.
    pub unsafe fn retain_afresh(&mut self, run: Run) -> bool {
        // SAFETY: the caller has no use for the contents.
        if !unsafe { self.map_afresh(run, true) } {
            return false;
        }
        for descriptor in self.context.descriptors(run) {
            descriptor.set_state(State::Retained);
        }
        self.retained.insert(run);
        true
    }

    /// Takes whole hugepages whose pages were just freed, and which the caller holds.
    pub fn retain(&mut self, run: Run) {
        for (_, hugepage) in self.context.hugepages(run) {
            hugepage.has_page_table.set(hugepage.is_split());
            self.advice.set_split(hugepage, false);
        }
        for descriptor in self.context.descriptors(run) {
            descriptor.zeroed.set(true);
            descriptor.set_state(State::Retained);
        }
        let merged = self.retained.insert(run);
        if merged.len >= WORTH_UNMAPPING / MBLOCK {
            self.unmap_retained(merged);
        }
    }

    pub fn unmap_retained(&mut self, run: Run) -> bool {
        self.retained.cut(run, run);
        // SAFETY: the run was free, and is on no list now.
        let unmapped = unsafe { self.unmap(run) };
        if !unmapped {
            self.retained.insert(run);
        }
        unmapped
    }

    /// Maps exactly `len` MBlocks, a whole number of granules. The caller holds them. With `is_small`,
    /// THP memory starts on small pages.
    pub fn map(&mut self, len: usize, place: Place, is_small: bool) -> Result<Run, FallbackCause> {
        let Context { granule, backing, .. } = self.context;
        let kernel = self.context.shared.kernel;
        let is_hugetlb = self.context.is_hugetlb();
        let (hint, align) = match place {
            Place::At(start) if self.is_unmapped(Run::new(start, len)) => (start, granule),
            Place::At(_) => return Err(FallbackCause::Refused),
            Place::Aligned(align) => (self.find_gap(len, align.max(granule)), align.max(granule)),
        };
        if backing == Backing::Thp {
            kernel.thp_available()?;
        } else if is_hugetlb {
            self.check_room_for(len)?;
        }
        let access = if kernel.locks_new_mappings() { Access::Later } else { Access::Now };
        let addr =
            kernel.map(hint * MBLOCK, len * MBLOCK, align * MBLOCK, backing, access).map_err(|errno| {
                match errno {
                    Errno(libc::ENOMEM) if is_hugetlb => self.why_no_pages(len),
                    Errno(libc::EINVAL | libc::ENOSYS) if is_hugetlb => FallbackCause::Unsupported,
                    _ => FallbackCause::Refused,
                }
            })?;
        let run = Run::new(addr >> MBLOCK_SHIFT, len);
        let ready = match place {
            Place::At(start) if start != run.start => Err(FallbackCause::Refused),
            _ => (if is_hugetlb { self.make_sure_of(len) } else { Ok(()) })
                .and_then(|()| self.prepare(run, access, is_small))
                .and_then(|()| self.adopt(run).ok_or(FallbackCause::Refused)),
        };
        if ready.is_err() {
            // SAFETY: the mapping was just made, and nothing knows of it.
            let _ = unsafe { kernel.unmap(run.extent()) };
        }
        ready?;
        for (_, hugepage) in self.context.hugepages(run) {
            hugepage.is_advised_small.set(is_small);
        }
        Ok(run)
    }

    /// A cgroup's limit on reservations fails a mapping just as an empty pool does.
    fn why_no_pages(&self, len: usize) -> FallbackCause {
        match self.context.kernel().hugetlb_available(self.context.granule * MBLOCK) {
            Some(available) if available >= len * MBLOCK => FallbackCause::LimitReached,
            _ => FallbackCause::PoolEmpty,
        }
    }

    fn prepare(&self, run: Run, access: Access, is_small: bool) -> Result<(), FallbackCause> {
        let context = self.context;
        let kernel = self.context.kernel();
        let extent = run.extent();
        kernel.set_policy(extent, context.node).map_err(|_| FallbackCause::Refused)?;
        if context.backing == Backing::Thp {
            // Merging with the mapping below, however briefly, lets the two merge again later.
            if !is_small
                && context.owns(run.start - 1)
                && context.hugepage(run.start - 1).is_advised_small.get()
            {
                let _ = kernel.advise_thp(extent, false);
            }
            kernel.advise_thp(extent, !is_small).map_err(|errno| match errno {
                Errno(libc::EINVAL) => FallbackCause::Unsupported,
                _ => FallbackCause::Refused,
            })?;
        } else if context.backing == Backing::Small {
            // The advice fails on a kernel without THP, where the pages are small anyway.
            let _ = kernel.advise_thp(extent, false);
        }
        if access == Access::Later {
            kernel.allow_access(extent).map_err(|_| FallbackCause::Refused)?;
        }
        // A hugetlb page that is mapped but cannot be had would raise SIGBUS at its first touch.
        let populated = if context.is_hugetlb() { kernel.populate(extent) } else { Ok(()) };
        populated.map_err(|errno| match errno {
            Errno(libc::EINVAL) => FallbackCause::KernelTooOld,
            Errno(libc::EFAULT | libc::ENOMEM) if context.shared.limits.is_bound => FallbackCause::NodeFull,
            Errno(libc::EFAULT | libc::ENOMEM) => FallbackCause::LimitReached,
            _ => FallbackCause::Refused,
        })
    }

    /// Records fresh memory as this page heap's, and in use. It does all of that or nothing.
    fn adopt(&mut self, run: Run) -> Option<()> {
        let context = self.context;
        context.shared.descriptors.cover(run.start, run.end() - 1, &context.shared.metadata)?;
        for descriptor in context.descriptors(run) {
            let hugepage = &descriptor.hugepage;
            invariant!(descriptor.owner.get() == 0 && !hugepage.is_split());
            hugepage.is_advised_small.set(false);
            hugepage.has_page_table.set(false);
            hugepage.placement.set(Placement::Dense as u8);
            descriptor.zeroed.set(true);
            descriptor.set_state(State::InUse);
            descriptor.owner.set(context.owner);
        }
        self.mapped += run.len;
        context.territory.add(run);
        context.shared.maps.add(1);
        self.advice.follow_size();
        Some(())
    }

    /// Runs a call that, if it succeeds, takes `run` out of the address space.
    fn give_up<R>(&mut self, run: Run, call: impl FnOnce() -> Result<R, Errno>) -> Option<R> {
        // Otherwise advice for the initial region could later reach memory that is someone else's.
        self.end_initial_region();
        // Let go of the descriptors first: after the call, another page heap may map these addresses.
        let context = self.context;
        let split = self.advice.split;
        for (_, hugepage) in context.hugepages(run) {
            self.advice.set_split(hugepage, false);
        }
        for descriptor in context.descriptors(run) {
            descriptor.owner.set(0);
        }
        let Ok(result) = call() else {
            for descriptor in context.descriptors(run) {
                descriptor.owner.set(context.owner);
            }
            // The scavenger finds out which of them really are split.
            let had_split = self.advice.split < split;
            for (_, hugepage) in context.hugepages(run) {
                self.advice.set_split(hugepage, had_split);
            }
            return None;
        };
        self.mapped -= run.len;
        context.territory.mapped.add(-(run.len as isize));
        if self.window.is_some_and(|window| run.start >= window) {
            self.first_gap = self.first_gap.min(run.start);
        }
        Some(result)
    }

    /// # Safety
    ///
    /// The run is this page heap's, is on no list, and is not in use.
    pub unsafe fn unmap(&mut self, run: Run) -> bool {
        let kernel = self.context.shared.kernel;
        // SAFETY: the caller passes a run of this page heap that is on no list and not in use.
        self.give_up(run, || unsafe { kernel.unmap(run.extent()) }).is_some()
    }

    /// Grows whole hugepages to `len` MBlocks by moving their pages. The move cannot be undone, so
    /// with no memory for descriptors the new run has no owner, and is unmapped when it is freed.
    ///
    /// # Safety
    ///
    /// The caller holds the run, and after success nothing uses its old addresses.
    pub unsafe fn remap(&mut self, old: Run, len: usize, align: usize, is_sparse: bool) -> Option<Run> {
        let context = self.context;
        let kernel = self.context.shared.kernel;
        self.make_sure_of(len - old.len).ok()?;
        self.end_initial_region();
        // Only a single mapping can move, so all of it needs the same advice.
        self.advice.set(old, is_sparse).ok()?;
        if is_sparse {
            for (_, hugepage) in context.hugepages(old) {
                self.advice.set_split(hugepage, true);
            }
        }
        let last_split = context.hugepages(old).filter(|(_, hugepage)| hugepage.is_split()).last();
        let split_len = if is_sparse { len } else { last_split.map_or(0, |(run, _)| run.end() - old.start) };
        let gap = self.find_gap(len, align);
        let shared = context.shared;
        if shared.limits.is_explicit && gap != 0 {
            // A run with no owner would escape the limit, and outlast the heap.
            shared.descriptors.cover(gap, gap + len - 1, &shared.metadata)?;
        }
        let hint = gap * MBLOCK;
        // SAFETY: the caller holds the run, and after success nothing uses its old addresses.
        let remap = || unsafe { kernel.remap(old.extent(), len * MBLOCK, hint, align * MBLOCK) };
        let new = Run::new(self.give_up(old, remap)? >> MBLOCK_SHIFT, len);
        if self.adopt(new).is_some() {
            for (_, hugepage) in context.hugepages(Run::new(new.start, split_len)) {
                hugepage.is_advised_small.set(is_sparse);
                hugepage.placement.set(if is_sparse { Placement::Sparse } else { Placement::Dense } as u8);
                self.advice.set_split(hugepage, true);
            }
        }
        Some(new)
    }

    fn is_mapped(&self, mblock: usize) -> bool {
        self.context.shared.descriptors.get(mblock).is_some_and(|descriptor| descriptor.owner.get() != 0)
    }

    /// A hint, which looks only so far that an absurd request is refused quickly.
    fn is_unmapped(&self, run: Run) -> bool {
        !run.indices().take(MAX_STEP / MBLOCK).any(|index| self.is_mapped(index))
    }

    /// The lowest place in the window where `len` MBlocks may fit. Mapping upwards lets runs grow in
    /// place, and reusing addresses keeps the descriptors from spreading.
    fn find_gap(&mut self, len: usize, align: usize) -> usize {
        if self.window.is_none() {
            let context = self.context;
            self.first_gap =
                match context.kernel().window(usize::from(context.owner) - 1, context.shared.windows) {
                    0 if context.is_of_profile_node() => SPARE_WINDOW,
                    window => window,
                } >> MBLOCK_SHIFT;
            self.window = Some(self.first_gap);
        }
        if self.window == Some(0) {
            return 0;
        }
        while self.is_mapped(self.first_gap) {
            self.first_gap += self.context.granule;
        }
        let mut start = round_up(self.first_gap, align);
        // The window holds no more than has been mapped, so a longer look finds nothing new.
        while let Some(taken) = (start..start + len.min(self.mapped)).rfind(|&index| self.is_mapped(index)) {
            start = round_up(taken + 1, align);
        }
        start
    }
}
