//! What the layer knows about each MBlock and each hugepage. It is kept outside the MBlocks.
#![allow(unsafe_code, reason = "declares the records zeroable")]

use crate::meta::{Flag, Link, Linked, Links, Placed, Stacked, TickField, U8, U16, U32, Zeroable};

/// What memory is for. Each hugepage serves one placement, so that a small object that stays does
/// not pin the hugepage of a buffer that has gone, and untouched capacity faults in no hugepage.
/// Only a request that would otherwise fail lies on another placement's hugepage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// Large objects that are expected to be filled. A whole THP that is all free is `Dense` too.
    Dense,
    /// Spans of small objects.
    Spans,
    /// Large objects that are expected to stay mostly untouched. They lie on small pages.
    Sparse,
    /// Spans of objects that cover several pages and are expected to stay mostly untouched. They share the hugepages of
    /// sparse large objects, so only a chunk has this placement.
    SparseSpans,
}

impl Placement {
    pub const COUNT: usize = 4;
    #[cfg(any(test, fuzzing))]
    pub const ALL: [Self; Self::COUNT] = [Self::Dense, Self::Spans, Self::Sparse, Self::SparseSpans];

    #[inline(always)]
    pub const fn holds_spans(self) -> bool {
        matches!(self, Self::Spans | Self::SparseSpans)
    }

    #[inline(always)]
    pub const fn from_index(index: u8) -> Self {
        match index {
            0 => Self::Dense,
            1 => Self::Spans,
            2 => Self::Sparse,
            _ => Self::SparseSpans,
        }
    }
}

/// The state of a mapped MBlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Free, with no page behind it. Only whole hugepages are retained.
    Retained,
    /// Handed out, or on its way to or from the kernel.
    InUse,
    /// On a free list, and perhaps resident.
    Dirty,
    /// On a free list, with no page behind it, while the rest of its hugepage is in use.
    Released,
    /// On a free list, in a hugepage that is all free and that the kernel may take. Any page may turn to zeroes.
    Offered,
}

impl State {
    #[inline]
    pub(super) fn from_index(index: u8) -> Self {
        [Self::Retained, Self::InUse, Self::Dirty, Self::Released, Self::Offered][usize::from(index).min(4)]
    }
}

/// The record of a hugepage. Anyone may read it as a hint.
pub(crate) struct Hugepage {
    /// The lock of the free lists guards this, since it says which list the MBlocks go to.
    pub(super) placement: U8,
    /// The address space's lock guards the flags.
    pub(super) is_reserved: Flag,
    /// It may lie on small pages, and the scavenger collapses it once it is dense.
    pub(super) is_split: Flag,
    /// It was a THP at a fork. A write since then has put it on small pages, and a collapse would copy it.
    pub(super) is_forked: Flag,
    /// It has `MADV_NOHUGEPAGE`, which keeps both faults and khugepaged from filling it.
    pub(super) is_advised_small: Flag,
    /// It is retained and was split. Before Linux 6.14 its page table stays, and prevents a THP fault.
    pub(super) has_page_table: Flag,
    /// The tick before which it is not collapsed, or `Tick::LONG_AGO` until the scavenger has seen it dense.
    pub collapse_after: TickField,
}

impl Hugepage {
    #[inline]
    pub fn placement(&self) -> Placement {
        Placement::from_index(self.placement.get())
    }

    #[inline]
    pub fn is_split(&self) -> bool {
        self.is_split.get()
    }

    #[inline]
    pub fn is_forked(&self) -> bool {
        self.is_forked.get()
    }

    #[inline]
    pub fn is_reserved(&self) -> bool {
        self.is_reserved.get()
    }
}

pub(super) struct Descriptor {
    /// While the MBlock is mapped, its page heap's number plus one. That address space's lock guards it.
    pub owner: U16,
    state: U8,
    /// Whether the MBlock held only zeroes when it was last handed out, or does now if it is free.
    pub zeroed: Flag,
    /// In the first MBlock of a deferred run, which also has `start` and `len`: the state that it will get.
    pub deferred_state: U8,
    /// The tick at which the scavenger first saw the MBlock dirty, or `Tick::LONG_AGO` if it has yet to.
    pub idle_since: TickField,
    /// At both ends of a free run, the id of the `FreeRuns` that holds it; elsewhere zero. Whoever
    /// holds that set's lock and reads its id here may trust `start`, `len` and `links`.
    pub edge_of: U32,
    pub start: U32,
    pub len: U32,
    links: Links<Self>,
    /// Used only in the first MBlock of a hugepage.
    pub hugepage: Hugepage,
}

// SAFETY: a descriptor has no constructor, and exists only in the address map.
unsafe impl Placed for Descriptor {}

// SAFETY: every field is.
unsafe impl Zeroable for Descriptor {}

impl Descriptor {
    #[inline]
    pub fn state(&self) -> State {
        State::from_index(self.state.get())
    }

    #[inline]
    pub fn set_state(&self, state: State) {
        self.state.set(state as u8);
    }
}

impl Linked for Descriptor {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Stacked for Descriptor {
    fn below(&self) -> &Link<Self> {
        self.links.spare()
    }
}
