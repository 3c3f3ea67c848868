//! A thread's cache: its slow paths, and its side of a sweep.
//!
//! Only the owner and a sweep take the cache's lock. An owner that finds it taken does without its
//! cache for that call.
#![allow(unsafe_code, reason = "moves objects in and out of bins")]

use core::ops::Range;

use super::bin::Bins;
use super::large::LargeBins;
use super::state::{BinStates, OUTGOING};
use crate::heap::arenas::Arenas;
use crate::heap::binding::{Binding, Client};
use crate::heap::blocks::Blocks;
use crate::heap::class::Class;
use crate::heap::class_map::Window;
use crate::meta::{Flag, Link, MBLOCK, Stack, Stacked, U32, Word};
use crate::sync::{AtomicUsize, HeldLocks, Mutex, Wait};
use crate::tuning::{FREES_PER_POLL, FREES_TO_BYPASS, PROFILES};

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
enum Status {
    Active,
    /// The owner's next free takes the slow path, and any slow path answers.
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

struct State {
    status: Status,
    /// Whether the cache is on the registry's stack of those in use, or a sweep has it from there.
    is_listed: bool,
    bins: BinStates,
}

#[repr(C, align(128))]
pub(crate) struct ThreadCache {
    pub bins: &'static Bins,
    /// A copy of whether the status is `Active`.
    is_active: Flag,
    /// Only the owner uses these: the node of the cached objects, and when it last looked up that
    /// node's addresses.
    node_id: U32,
    layout_version: Word,
    /// How many more frees bypass the cache, and the bytes that have done so since the last answer.
    bypass: U32,
    bypassed: Word,
    /// The frees between the last two polls that they caused, and the time of the last.
    poll_gap: U32,
    polled_ms: U32,
    arenas: &'static Arenas,
    pub(super) binding: Binding,
    pub(in crate::heap) large: LargeBins,
    in_use: &'static Stack<Self, InUse>,
    links: [Link<Self>; 3],
    state: Mutex<State>,
}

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

/// The owner's side. Each `unsafe` function requires that the calling thread owns the cache.
impl ThreadCache {
    /// Its bins are closed.
    #[inline(never)]
    pub(super) fn new(arenas: &'static Arenas, in_use: &'static Stack<Self, InUse>) -> Option<&'static Self> {
        let window = arenas.shared.page_map.classes().map_or(Window::unused(), Window::on);
        let metadata = arenas.shared.mblocks.metadata();
        let bins = Bins::place(metadata, window)?;
        let states = BinStates::new(arenas)?;
        let large = LargeBins::new(arenas)?;
        metadata.place(|| Self {
            bins,
            is_active: Flag::new(false),
            node_id: U32::new(0),
            layout_version: Word::new(0),
            bypass: U32::new(0),
            bypassed: Word::new(0),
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

    /// Says whether it could. If not, a sweep is at work on the cache.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    pub unsafe fn empty(&self, wait: Wait) -> bool {
        self.empty_large();
        let Some(mut state) = self.state.try_lock(wait) else { return false };
        self.close(&mut state);
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { state.bins.empty_closed(self.bins) };
        true
    }

    /// The calling thread, on the node that it runs on now. If that has changed, the cache is emptied.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub(in crate::heap) unsafe fn client(&self) -> Client<'_> {
        let arenas = self.arenas.current_node();
        // SAFETY: the caller's promise.
        if self.node_id.get() != arenas.node.id && unsafe { self.empty(Wait::Short) } {
            self.node_id.set(arenas.node.id);
        }
        if self.arenas.is_numa() && self.layout_version.get() != self.arenas.shared.mblocks.layout_version() {
            self.bins.accept_nothing();
        }
        Client { arenas, binding: &self.binding }
    }

    /// Answers a sweep, if there was one, and says whether the cache may be used.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    unsafe fn attend(&'static self) -> bool {
        // SAFETY: the caller's promise.
        self.is_active.get() || unsafe { self.with_bins(|_| ()) }.is_some()
    }

    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[cold]
    unsafe fn answer(&'static self, state: &mut State) {
        let (shared, status) = (self.arenas.shared, state.status);
        match status {
            Status::Active => return,
            Status::Asked(Flush::Unused) => state.bins.close_unused(self.bins),
            // Even a busy bin has objects at its bottom that it never uses, and they pin pages.
            Status::Asked(Flush::All) | Status::Closed => state.bins.close(self.bins),
        }
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { state.bins.empty_closed(self.bins) };
        if PROFILES && status == Status::Closed {
            state.bins.counts = shared.profile_interval.get() != 0;
            // SAFETY: the caller's promise.
            unsafe { self.bins.countdown() }.follow(shared.profile_interval.get());
        }
        let compacts = status == Status::Asked(Flush::All)
            || (status == Status::Closed && shared.guidance.is_compacting());
        self.bypass.set(if compacts { FREES_TO_BYPASS } else { 0 });
        shared.cache_totals.report_bypassed(self.bypassed.get());
        self.bypassed.set(0);
        shared.pacer.notice_if(shared.has_new_holes());
        self.set_status(state, Status::Active);
        if !core::mem::replace(&mut state.is_listed, true) {
            self.in_use.push(self);
        }
    }

    /// Runs a slow path on the bins, unless a sweep is at work on them.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    unsafe fn with_bins<R>(&'static self, change: impl FnOnce(&mut BinStates) -> R) -> Option<R> {
        if !self.is_active.get() {
            // This may call the kernel, so it comes before the lock.
            self.empty_large();
        }
        let state = &mut *self.state.try_lock(Wait::Short)?;
        if state.status != Status::Active {
            // SAFETY: the caller's promise.
            unsafe { self.answer(state) };
        }
        Some(change(&mut state.bins))
    }

    /// Takes a batch into a bin whose pop has failed, and returns one object. It never grows the heap.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    pub(in crate::heap) unsafe fn refill(&'static self, class: Class) -> Option<usize> {
        // SAFETY: the caller's promise.
        unsafe {
            let client = self.client();
            client.choose();
            self.with_bins(|bins| bins.refill(self.bins, client, class))?
        }
    }

    /// Caches a small object whose push has failed. Says whether the scavenger should be polled.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache and holds the object, which is of this class.
    #[inline]
    pub(in crate::heap) unsafe fn stash(&'static self, class: Class, object: usize) -> bool {
        // SAFETY: the caller's promises, and `bin_for` checks the node.
        unsafe {
            let is_poll_due = self.bins.is_poll_due();
            if is_poll_due {
                self.restart_poll_countdown();
            }
            let index = self.is_active.get().then(|| self.bin_for(class, object));
            let is_full = !index.is_some_and(|index| self.bins.all[index].push(object));
            if is_full {
                self.make_room_and_push(class, object, index);
            }
            is_full || is_poll_due
        }
    }

    /// The bin for a free. If that is the object's own, such frees are inline from now on.
    #[inline]
    fn bin_for(&self, class: Class, object: usize) -> usize {
        if self.bins.accepts(object) {
            return class.index();
        }
        let shared = self.arenas.shared;
        if self.bypass.get() > 0 {
            self.bypass.set(self.bypass.get() - 1);
            self.bypassed.set(self.bypassed.get() + class.size());
            return OUTGOING;
        }
        if !self.arenas.is_numa() {
            self.accept(0..usize::MAX, object);
        } else if u32::from(shared.page_map.chunk_at(object).node.get()) == self.node_id.get() {
            self.accept_own_node(object);
        } else {
            return OUTGOING;
        }
        class.index()
    }

    #[inline(never)]
    fn accept_own_node(&self, object: usize) {
        let mblocks = self.arenas.shared.mblocks;
        self.layout_version.set(mblocks.layout_version());
        let local = mblocks.local_range(self.arenas.on_node(self.node_id.get()).node, object / MBLOCK);
        self.accept(local.start.saturating_mul(MBLOCK)..local.end * MBLOCK, object);
    }

    #[inline]
    fn accept(&self, addresses: Range<usize>, object: usize) {
        if PROFILES {
            self.arenas.shared.exclusion.accept_beside(addresses, object, |part| self.bins.accept(part));
        } else {
            self.bins.accept(addresses);
        }
    }

    /// # Safety
    ///
    /// As for `stash`. `index` is what `bin_for` has said, if it was asked.
    #[inline(never)]
    unsafe fn make_room_and_push(&'static self, class: Class, object: usize, index: Option<usize>) {
        let node_id = self.node_id.get();
        // SAFETY: the caller's promises.
        unsafe {
            self.client();
            let index = index.filter(|_| self.node_id.get() == node_id);
            let push = |bins: &mut BinStates| {
                bins.push(self.bins, index.unwrap_or_else(|| self.bin_for(class, object)), object)
            };
            if self.with_bins(push) != Some(true) {
                self.arenas.give_objects(&[AtomicUsize::new(object)]);
            }
        }
    }

    /// Takes a large object of `len` blocks, which have a class, at a multiple of `align` blocks.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub(in crate::heap) unsafe fn take_large(&'static self, len: usize, align: usize) -> Option<Blocks> {
        // SAFETY: the caller's promise. A thread that has changed its node empties its cache first.
        unsafe {
            self.client();
            self.attend().then(|| self.large.take(len, align))?
        }
    }

    /// Says whether it has kept a large object.
    ///
    /// # Safety
    ///
    /// As for `LargeBins::keep`.
    #[inline]
    pub(in crate::heap) unsafe fn keep_large(&'static self, object: Blocks, is_recyclable: bool) -> bool {
        let page_heap = || self.arenas.shared.mblocks.page_heap_of(object.mblock());
        let is_local =
            !self.arenas.is_numa() || page_heap().is_some_and(|heap| heap.context.node == self.node_id.get());
        // SAFETY: the caller's promise.
        is_local && unsafe { self.attend() && self.large.keep(object, is_recyclable) }
    }

    /// The thread is about to poll a scavenger whose ticks are left to the program's calls.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub(in crate::heap) unsafe fn prepare_to_tick(&'static self) {
        // SAFETY: the caller's promise.
        unsafe {
            // A tick then finds this cache in use, and needs no fence to empty it.
            self.attend();
            self.bins.poll_within(FREES_PER_POLL);
        }
    }

    /// The thread's frees have counted down to a poll. Says when the next is due: at once while they come slowly, since
    /// the scavenger may have no other chance, and ever later while they come fast.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[cold]
    unsafe fn restart_poll_countdown(&self) {
        let shared = self.arenas.shared;
        let mut gap = 32 * FREES_PER_POLL;
        if shared.pacer.is_left_to_callers() {
            let now_ms = shared.kernel.now_ms() as u32;
            gap = if now_ms == self.polled_ms.get() {
                (2 * self.poll_gap.get() + 1).min(FREES_PER_POLL)
            } else {
                0
            };
            self.polled_ms.set(now_ms);
        }
        self.poll_gap.set(gap);
        // SAFETY: the caller's promise.
        unsafe { self.bins.poll_after(gap) };
    }
}

/// The side of a sweep, which any thread may run.
impl ThreadCache {
    fn set_status(&self, state: &mut State, status: Status) {
        state.status = status;
        self.is_active.set(status == Status::Active);
        self.bins.accept_nothing();
    }

    pub(in crate::heap) fn empty_large(&self) {
        self.large.empty();
    }

    fn close(&self, state: &mut State) {
        state.bins.close(self.bins);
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
        state.is_listed || state.bins.objects(self.bins).next().is_some()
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
            // SAFETY: the caller's promise.
            unsafe { state.bins.empty_closed(self.bins) };
        }
        state.is_listed &= !unlists;
        drop(state);
        self.empty_large();
        true
    }

    /// Visits the small objects in the bins. Unless the caller owns the cache, they may be changing.
    pub(in crate::heap) fn for_each_object(&self, visit: impl FnMut(usize)) {
        self.state.lock().bins.objects(self.bins).for_each(visit);
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.state);
    }
}
