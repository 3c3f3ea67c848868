//! A thread's cache: its record, and what a sweep does with it. `own` has the owner's side.
//!
//! Only the owner and a sweep take the cache's lock. An owner that finds it taken does without its
//! cache for that call.
#![allow(unsafe_code, reason = "moves objects in and out of bins")]

use super::bin::Bins;
use super::large::LargeBins;
use super::state::BinStates;
use crate::heap::arenas::Arenas;
use crate::heap::binding::Binding;
use crate::heap::class_map::MapView;
use crate::meta::{Flag, Link, Placed, Record, Stack, Stacked, U32, Word};
use crate::sync::{HeldLocks, Mutex, Wait};

/// The stacks that a cache can lie on.
pub(super) enum All {}
pub(super) enum InUse {}
pub(super) enum Unowned {}

/// What a sweep asks of a thread that turns out to be busy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::heap) enum Flush {
    /// To empty the bins that it does not use.
    Unused,
    /// To empty all of them, and to let its next frees bypass them, so that sparse spans can drain.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Active,
    /// The owner's next free takes the slow path, and any slow path handles the request.
    Asked(Flush),
    /// All bins are closed.
    Closed,
}

/// What the first step of a sweep did with a cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    LeftAlone,
    Asked,
    Closed,
}

pub(super) struct State {
    pub(super) status: Status,
    /// Whether the cache is on the registry's stack of those in use, or a sweep has it from there.
    pub(super) is_listed: bool,
    pub(super) bins: BinStates,
}

#[repr(C, align(128))]
pub(crate) struct ThreadCache {
    pub bins: Record<Bins>,
    /// A copy of whether the status is `Active`.
    pub(super) is_active: Flag,
    /// Whether the registry lists it among all caches, which it does from its first owner on.
    pub(super) is_registered: Flag,
    /// Only the owner uses these: the node of the cached objects, and when it last looked up that
    /// node's addresses.
    pub(super) node_id: U32,
    pub(super) layout_version: Word,
    /// How many more frees bypass the cache, and the bytes that have done so since the last answer.
    pub(super) bypass: U32,
    pub(super) bypassed: Word,
    /// About the bytes of the objects that are not tiny in the `OUTGOING` bin. Some may have gone back since.
    pub(super) outgoing_bytes: Word,
    /// The frees between the last two polls that they caused, and the time of the last.
    pub(super) poll_gap: U32,
    pub(super) polled_ms: U32,
    pub(super) arenas: Record<Arenas>,
    pub(super) binding: Binding,
    pub(in crate::heap) large: LargeBins,
    pub(super) in_use: Record<Stack<Self, InUse>>,
    links: [Link<Self>; 3],
    pub(super) state: Mutex<State>,
}

// SAFETY: its only constructor places it.
unsafe impl Placed for ThreadCache {}

macro_rules! stacked {
    ($($kind:ty => $link:literal),*) => {$(
        impl Stacked<$kind> for ThreadCache {
            fn below(&self) -> &Link<Self> {
                &self.links[$link]
            }
        }
    )*};
}

stacked!(All => 0, InUse => 1, Unowned => 2);

impl ThreadCache {
    /// Its bins are closed.
    #[inline(never)]
    pub(super) fn new(arenas: Record<Arenas>, in_use: Record<Stack<Self, InUse>>) -> Option<Record<Self>> {
        let view = arenas.shared.page_map.classes().map_or(MapView::unused(), MapView::on);
        let metadata = arenas.shared.mblocks.metadata();
        let bins = Bins::place(metadata, view)?;
        let states = BinStates::new(arenas)?;
        let large = LargeBins::new(arenas)?;
        metadata.place(|| Self {
            bins,
            is_active: Flag::new(false),
            is_registered: Flag::new(false),
            node_id: U32::new(0),
            layout_version: Word::new(0),
            bypass: U32::new(0),
            bypassed: Word::new(0),
            outgoing_bytes: Word::new(0),
            poll_gap: U32::new(0),
            polled_ms: U32::new(0),
            arenas,
            binding: Binding::new(),
            large,
            in_use,
            links: [const { Link::new() }; _],
            state: Mutex::new(State { status: Status::Closed, is_listed: false, bins: states }),
        })
    }

    pub(super) fn set_status(&self, state: &mut State, status: Status) {
        state.status = status;
        self.is_active.set(status == Status::Active);
        self.bins.accept_nothing();
    }

    pub(super) fn close(&self, state: &mut State) {
        state.bins.close(&self.bins);
        self.set_status(state, Status::Closed);
    }

    /// Closes the bins of a thread that has not answered since the last sweep, and asks any other.
    pub(super) fn begin_sweep(&self, request: Option<Flush>) -> Step {
        let Some(mut state) = self.state.try_lock(Wait::Short) else { return Step::Asked };
        match (state.status, request) {
            (Status::Active, None) => return Step::LeftAlone,
            (Status::Active, Some(request)) => {
                self.set_status(&mut state, Status::Asked(request));
                return Step::Asked;
            }
            _ => self.close(&mut state),
        }
        Step::Closed
    }

    /// Closes the bins however busy the owner is, and says whether any holds an object.
    pub(super) fn close_now(&self) -> bool {
        let state = &mut *self.state.lock();
        self.close(state);
        // A push that is under way may not show yet, but only in a cache that is listed.
        state.is_listed || state.bins.objects(&self.bins).next().is_some()
    }

    /// Empties the cache if its owner has stayed away since it was closed, and says whether that was so.
    /// With `unlists`, the caller has it from the stack of those in use, and does not then put it back.
    ///
    /// # Safety
    ///
    /// If `is_fenced`, no pop that missed the closing is still unseen.
    pub(super) unsafe fn finish_sweep(&self, wait: Wait, is_fenced: bool, unlists: bool) -> bool {
        let Some(mut state) = self.state.try_lock(wait).filter(|state| state.status == Status::Closed) else {
            return false;
        };
        if is_fenced {
            // SAFETY: with `is_fenced`, the caller has seen every pop that missed the closing.
            unsafe { state.bins.empty_closed(&self.bins) };
        }
        state.is_listed &= !unlists;
        drop(state);
        self.large.empty();
        true
    }

    /// Visits the small objects in the bins. Unless the caller owns the cache, they may be changing.
    pub(in crate::heap) fn for_each_object(&self, visit: impl FnMut(usize)) {
        self.state.lock().bins.objects(&self.bins).for_each(visit);
    }

    pub(super) fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.state);
    }
}

#[cfg(all(test, loom))]
impl ThreadCache {
    /// The last step of a sweep, which needs no lock.
    pub(in crate::heap) fn empty_large(&self) {
        self.large.empty();
    }
}
