//! Makes, moves and removes a page heap's mappings, and finds addresses for them.
#![allow(unsafe_code, reason = "moves and unmaps memory")]

use super::{AddressSpace, Place};
use crate::mblock::context::Context;
use crate::mblock::descriptor::{Placement, State};
use crate::mblock::run::{Run, round_up};
use crate::mblock::tuning::MAX_STEP;
use crate::meta::{MBLOCK, MBLOCK_SHIFT};
use crate::sys::{Access, Backing, Errno, FallbackCause, invariant};

/// Where there are no windows, as under valgrind, the heap lies low. The profile node must not lie inside it.
const SPARE_WINDOW: usize = 48 << 30;

impl AddressSpace {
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
