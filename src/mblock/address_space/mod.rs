//! A page heap's mappings, and its retained runs: addresses that are mapped and have no pages.
//!
//! This is the part that calls the kernel, so it has a lock of its own. Frees, and requests that a dirty
//! run can serve, never take it. Any other request that finds it taken goes to another page heap.
//!
//! This file decides how far the heap may grow, and in which steps. `mapping` carries that out, and `retained` moves
//! hugepages between use and retention.
#![allow(unsafe_code, reason = "advises on memory that it has just mapped")]

mod mapping;
mod retained;

use super::advice::Advice;
use super::context::Context;
use super::creep::Creep;
use super::descriptor::State;
use super::free_runs::FreeRuns;
use super::run::{Run, round_up};
use crate::mblock::tuning::{
    INITIAL_REGION, MAX_STEP, RESIDENT_STEP_DIVISOR, SMALL_HEAP, SPARE_ADDRESSES_DIVISOR, STEP_DIVISOR,
};
use crate::meta::{MBLOCK, Record};
use crate::sync::SlowMutex;
use crate::sys::{Backing, FallbackCause, invariant};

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
    creep: Creep,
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
                creep: Creep::new(context.kernel().now_ms()),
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
}
