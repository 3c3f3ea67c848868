//! A thread's cache, and the slow paths that fill and drain its bins.
//!
//! The cache's lock guards the bins' states. Only the owner and a sweep take it.
#![allow(unsafe_code, reason = "moves objects in and out of bins")]

use core::alloc::Layout;
use core::array;
use core::sync::atomic::Ordering::Relaxed;

use super::bin::{Bin, Bins};
use super::large::LargeCache;
use crate::heap::arena::shift_down;
use crate::heap::arenas::{Arenas, Binding, Client};
use crate::heap::blocks::Blocks;
use crate::heap::class::Class;
use crate::heap::large::LargeObjects;
use crate::meta::{Chained, Link, U32};
use crate::sync::{AtomicUsize, HeldLocks, Mutex};
use crate::sys::OrAbort;
use crate::tuning::{
    ALLOWED_BATCH, FIRST_BATCH, FIRST_BATCH_BYTES, MAX_BATCH, MAX_BATCH_BYTES, OVERFLOWS_TO_EMPTY,
};

/// The bin in which objects of any class wait to go back to their spans: those of other nodes, and
/// those that bypass the cache.
const OUTGOING: usize = Class::COUNT;
/// What an object in that bin is taken to weigh.
const OUTGOING_SIZE: usize = 1024;

#[repr(C, align(128))]
pub(crate) struct ThreadCache {
    pub bins: Bins,
    states: Mutex<[BinState; Class::COUNT + 1]>,
    pub(in crate::heap) large: LargeCache,
    arenas: &'static Arenas,
    pub(super) binding: Binding,
    /// The node of the cached objects. Only the owner uses it.
    node_id: U32,
    /// How many more frees bypass the cache. The cache's lock guards it.
    bypass: U32,
    older: Link<Self>,
    pub(super) next_unused: Link<Self>,
}

impl Chained for ThreadCache {
    fn older(&self) -> &Link<Self> {
        &self.older
    }
}

/// What the slow paths know about a bin.
#[derive(Default)]
struct BinState {
    slots: &'static [AtomicUsize],
    /// The slots below this one were emptied by a sweep.
    emptied: u16,
    /// How many objects move at once, or zero for a bin that is not in use. It holds twice that.
    batch: u16,
    is_open: bool,
    is_at_longest: bool,
    /// How often the bin has run full since it last ran empty.
    overflows: u8,
}

impl BinState {
    /// The objects in the bin. Unless the caller owns the bin, they may be changing, and a pop that
    /// is about to back off may have lowered the top below them.
    fn objects(&self, bin: &Bin) -> &'static [AtomicUsize] {
        self.slots.get(self.emptied.into()..bin.height(self.slots)).unwrap_or_default()
    }

    fn room(&self) -> &'static [AtomicUsize] {
        self.slots.get(..2 * usize::from(self.batch)).or_abort("a bin has room for two batches")
    }
}

fn object_size(bin: usize) -> usize {
    Class::from_index(bin).map_or(OUTGOING_SIZE, Class::size)
}

/// The first and the longest batch of objects of this size.
fn batch_limits(size: usize) -> (usize, usize) {
    (
        (FIRST_BATCH_BYTES / size).clamp(1, FIRST_BATCH),
        (MAX_BATCH_BYTES / size).clamp(ALLOWED_BATCH.min(MAX_BATCH), MAX_BATCH),
    )
}

impl ThreadCache {
    /// Its bins are closed.
    pub(super) fn new(arenas: &'static Arenas, large: &'static LargeObjects) -> Self {
        Self {
            bins: array::from_fn(|_| Bin::closed()),
            states: Mutex::new(array::from_fn(|_| BinState::default())),
            large: LargeCache::new(arenas.shared, large),
            arenas,
            binding: Binding::new(),
            node_id: U32::default(),
            bypass: U32::default(),
            older: Link::new(),
            next_unused: Link::new(),
        }
    }

    /// # Safety
    ///
    /// The calling thread owns the cache.
    pub unsafe fn empty(&self) {
        self.close(0);
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { self.empty_closed_bins() };
    }

    /// The first step of a sweep. Any thread may call this.
    pub(super) fn close(&self, bypass: u32) {
        self.large.empty();
        let mut states = self.states.lock();
        self.bypass.set(bypass);
        for (bin, state) in self.bins.iter().zip(states.iter_mut()).filter(|(_, state)| state.is_open) {
            bin.close();
            state.is_open = false;
        }
    }

    /// Whether every free must leave the inline path.
    #[inline]
    fn checks_frees(&self) -> bool {
        self.arenas.is_numa() || self.bypass.get() > 0
    }

    /// Whether `empty_closed_bins` has anything to do.
    pub(super) fn has_closed_bins(&self) -> bool {
        let is_in_use = |bin, state: &BinState| state.batch > 0 || !state.objects(bin).is_empty();
        self.bins
            .iter()
            .zip(self.states.lock().iter())
            .any(|(bin, state)| !state.is_open && is_in_use(bin, state))
    }

    /// # Safety
    ///
    /// No pop that missed the closing of a bin is still unseen.
    pub(super) unsafe fn empty_closed_bins(&self) {
        for (index, state) in self.states.lock().iter_mut().enumerate().filter(|(_, state)| !state.is_open) {
            // SAFETY: the caller's promise.
            unsafe { self.empty_closed_bin(index, state) };
        }
    }

    /// # Safety
    ///
    /// The bin is closed, and no pop that missed the closing is still unseen.
    unsafe fn empty_closed_bin(&self, index: usize, state: &mut BinState) {
        let objects = state.objects(&self.bins[index]);
        // SAFETY: the objects are free, and by the caller's promise no pop takes one of them.
        unsafe { self.arenas.give_objects(objects) };
        state.emptied += objects.len() as u16;
        self.set_batch(index, state, 0);
    }

    /// Visits the small objects in the bins. Unless the caller owns the cache, they may be changing.
    pub(in crate::heap) fn for_each_object(&self, mut visit: impl FnMut(usize)) {
        for (bin, state) in self.bins.iter().zip(self.states.lock().iter()) {
            state.objects(bin).iter().for_each(|slot| visit(slot.load(Relaxed)));
        }
    }

    /// The calling thread, on the node that it runs on now. If that has changed, the cache is emptied.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub(in crate::heap) unsafe fn client(&self) -> Client<'_> {
        let node = self.arenas.current_node();
        if self.node_id.get() != node.node_id() {
            // SAFETY: the caller's promise.
            unsafe { self.empty() };
            self.node_id.set(node.node_id());
        }
        Client { node, binding: &self.binding }
    }

    /// Takes a batch into a bin whose pop has failed, and returns one object. It never grows the heap.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache.
    pub(in crate::heap) unsafe fn refill(&self, class: Class) -> Option<usize> {
        // SAFETY: the caller's promise.
        let client = unsafe { self.client() };
        let mut states = self.states.lock();
        let (bin, state) = (&self.bins[class.index()], &mut states[class.index()]);
        // SAFETY: the caller's promise.
        unsafe { self.adapt(class.index(), state) };
        state.overflows = 0;
        let slots = state.slots.get(..state.batch.into()).filter(|slots| !slots.is_empty())?;
        let count = self.arenas.take_objects(client, class, slots)?;
        // SAFETY: the caller owns the bin, which was empty, and the objects were just taken.
        unsafe { bin.open(state.room(), count - 1, self.checks_frees()) };
        Some(slots.get(count - 1).or_abort("no more objects were taken than there are slots").load(Relaxed))
    }

    /// Caches a small object whose push has failed. Says whether that took the slow path.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache and holds the object, which is of this class.
    #[inline]
    pub(in crate::heap) unsafe fn stash(&self, class: Class, object: usize) -> bool {
        // SAFETY: the caller's promises, and `bin_for` checks the node.
        unsafe {
            let is_full = !(self.arenas.is_numa()
                && self.bypass.get() == 0
                && self.bins[self.bin_for(class, object)].push_checked(object));
            if is_full {
                self.make_room_and_push(class, object);
            }
            is_full
        }
    }

    /// # Safety
    ///
    /// The calling thread owns the cache.
    #[inline]
    pub(in crate::heap) unsafe fn take_large(&self, layout: Layout) -> Option<Blocks> {
        // SAFETY: the caller's promise. A thread that has changed its node empties its cache first.
        unsafe {
            self.client();
            self.large.take(layout)
        }
    }

    /// Says whether it has kept a large object.
    ///
    /// # Safety
    ///
    /// As for `LargeCache::keep`.
    #[inline]
    pub(in crate::heap) unsafe fn keep_large(&self, object: Blocks) -> bool {
        let page_heap = || self.arenas.shared.mblocks.page_heap_of(object.mblock());
        let is_local =
            !self.arenas.is_numa() || page_heap().is_some_and(|heap| heap.context.node == self.node_id.get());
        // SAFETY: the caller's promise.
        is_local && unsafe { self.large.keep(object) }
    }

    #[inline]
    fn bin_for(&self, class: Class, object: usize) -> usize {
        let node = || u32::from(self.arenas.shared.page_map.chunk_at(object).node.get());
        if self.arenas.is_numa() && node() != self.node_id.get() { OUTGOING } else { class.index() }
    }

    /// # Safety
    ///
    /// As for `stash`.
    #[inline(never)]
    unsafe fn make_room_and_push(&self, class: Class, object: usize) {
        // SAFETY: the caller owns the cache, and with its lock held no sweep closes the bin. The
        // objects that are given back are free, and the bin is opened again without them.
        unsafe {
            self.client();
            let mut states = self.states.lock();
            let index =
                if self.bypass.get() > 0 { self.count_bypass(&*states) } else { self.bin_for(class, object) };
            let (bin, state) = (&self.bins[index], &mut states[index]);
            if bin.push_checked(object) {
                return;
            }
            self.adapt(index, state);
            if !bin.push_checked(object) {
                // The oldest go, since the newest are the likeliest to be in the CPU's cache.
                let objects = state.objects(bin);
                state.overflows = state.overflows.saturating_add(1);
                let batch =
                    if state.overflows > OVERFLOWS_TO_EMPTY { objects.len() } else { state.batch.into() };
                self.arenas.give_objects(objects.get(..batch).or_abort("a full bin holds two batches"));
                shift_down(objects, batch);
                bin.open(state.room(), objects.len() - batch, self.checks_frees());
                // A bin has no room at all if there was no memory for its slots.
                if !bin.push_checked(object) {
                    self.arenas.give_objects(&[AtomicUsize::new(object)]);
                }
            }
        }
    }

    /// Returns the bin for a free that bypasses the cache. After the last, frees are inline again.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache, and holds its lock.
    #[cold]
    unsafe fn count_bypass(&self, states: &[BinState]) -> usize {
        self.bypass.set(self.bypass.get() - 1);
        if self.bypass.get() == 0 {
            for (bin, state) in self.bins.iter().zip(states).filter(|(_, state)| state.is_open) {
                // SAFETY: the caller's promise, and the bin keeps its objects.
                unsafe { bin.open(state.room(), state.objects(bin).len(), self.checks_frees()) };
            }
        }
        OUTGOING
    }

    /// Doubles the batch of a bin that has run full or empty, or reopens one that a sweep closed.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bin.
    #[inline]
    unsafe fn adapt(&self, index: usize, state: &mut BinState) {
        if !(state.is_open && state.is_at_longest) {
            // SAFETY: the caller's promise.
            unsafe { self.resize_bin(index, state) };
        }
    }

    /// # Safety
    ///
    /// The calling thread owns the bin.
    #[inline(never)]
    unsafe fn resize_bin(&self, index: usize, state: &mut BinState) {
        let (shared, bin) = (self.arenas.shared, &self.bins[index]);
        let ((first, longest), old) = (batch_limits(object_size(index)), usize::from(state.batch));
        let batch = if state.is_open { old * 2 } else { old / 2 }.clamp(first, longest.max(first));
        if !state.is_open {
            // Even a busy bin has objects at its bottom that it never uses, and they pin pages.
            // SAFETY: the bin is closed, and its owner is here.
            unsafe { self.empty_closed_bin(index, state) };
            shared.pacer.notice_if(shared.has_slack());
        }
        let objects = state.objects(bin);
        if state.slots.len() < 2 * batch {
            // Most bins stay small, so they start with few slots.
            let len = 2 * if batch == first { first } else { longest };
            let values = objects.iter().map(|slot| slot.load(Relaxed)).chain(core::iter::repeat(0));
            state.slots = shared
                .mblocks
                .metadata()
                .place_slice(len, values.map(AtomicUsize::new))
                .unwrap_or(state.slots);
        }
        self.set_batch(index, state, batch.min(state.slots.len() / 2));
        (state.emptied, state.is_open, state.is_at_longest) = (0, true, batch == longest);
        // SAFETY: the caller owns the bin, and its objects are at the front of its slots.
        unsafe { bin.open(state.room(), objects.len(), self.checks_frees()) };
    }

    fn set_batch(&self, index: usize, state: &mut BinState, batch: usize) {
        let change = (batch as isize - state.batch as isize) * 2 * object_size(index) as isize;
        self.arenas.shared.change_cache_capacity(change);
        state.batch = batch as u16;
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.states);
    }
}
