//! What the slow paths know about a thread's bins, and how they size and empty them.
#![allow(unsafe_code, reason = "moves objects in and out of bins")]

use crate::meta::{Record, Table};
use core::sync::atomic::Ordering::Relaxed;

use super::bin::{Bin, Bins};
use crate::heap::arena::shift_down;
use crate::heap::arenas::Arenas;
use crate::heap::binding::Client;
use crate::heap::class::Class;
use crate::heap::totals::Cache;
use crate::heap::tuning::{FIRST_BATCH, FIRST_BATCH_BYTES, MAX_BATCH, MAX_DEPTH, MISSES_TO_GROW, SPAN_BYTES};
use crate::mblock::Reach;
use crate::sync::AtomicUsize;
use crate::sys::OrAbort;

/// The bin in which objects of any class wait to go back to their spans: those of other nodes, and
/// those that bypass the cache.
pub(super) const OUTGOING: usize = Class::COUNT;
/// What an object in that bin is taken to weigh. Heavier ones make it go back before it is full.
pub(super) const OUTGOING_SIZE: usize = 1024;

#[derive(Default)]
struct BinState {
    slots: Record<[AtomicUsize]>,
    /// The slots below this one were emptied by a sweep.
    emptied: u16,
    /// How many objects a refill takes, or zero for a bin that is not in use.
    batch: u16,
    /// How many objects it may hold. That is at least two batches.
    depth: u16,
    /// The bin's height at the last review, unless it has had a slow path since.
    reviewed_height: Option<u16>,
    is_open: bool,
    /// Whether the bin has run full since it last ran empty.
    has_overflowed: bool,
    /// How often the bin has run full or empty since it last grew.
    misses: u8,
}

impl BinState {
    /// The objects in the bin. Unless the caller owns the bin, they may be changing, and a pop that
    /// is about to back off may have lowered the top below them.
    fn objects(&self, bin: &Bin) -> Record<[AtomicUsize]> {
        let filled = self.emptied.into()..bin.height(&self.slots);
        Record::filter_map(self.slots, |slots| slots.get(filled)).unwrap_or_default()
    }

    fn room(&self) -> &[AtomicUsize] {
        self.slots.get(..self.depth.into()).or_abort("a bin has slots for its depth")
    }
}

fn object_size(bin: usize) -> usize {
    Class::from_index(bin).map_or(OUTGOING_SIZE, Class::size)
}

/// How far a bin may grow, in objects.
struct Bounds {
    first_batch: usize,
    /// It is about a span.
    longest_batch: usize,
    most_depth: usize,
}

impl Bounds {
    fn for_size(size: usize) -> Self {
        let longest_batch = (SPAN_BYTES / size).clamp(1, MAX_BATCH);
        Self {
            first_batch: (FIRST_BATCH_BYTES / size).clamp(1, FIRST_BATCH),
            longest_batch,
            most_depth: (4 * SPAN_BYTES / size).min(MAX_DEPTH),
        }
    }
}

/// The lock of the thread's cache guards this. Each function is handed that cache's bins.
pub(super) struct BinStates {
    arenas: Record<Arenas>,
    /// The bytes that the bins may hold.
    capacity: usize,
    /// Whether pops count their bytes for a profile. It changes only while all bins are closed.
    pub counts: bool,
    /// The bins that are open and have their longest batch.
    at_longest: u128,
    /// Those of them that also have their greatest depth.
    at_deepest: u128,
    all: Table<BinState, { Class::COUNT + 1 }>,
}

impl BinStates {
    pub fn new(arenas: Record<Arenas>) -> Option<Self> {
        let all = arenas.shared.mblocks.metadata().table(BinState::default)?;
        Some(Self { arenas, capacity: 0, counts: false, at_longest: 0, at_deepest: 0, all })
    }

    /// Unless the caller owns the bins, the objects may be changing.
    pub fn objects(&self, bins: &Bins) -> impl Iterator<Item = usize> {
        let in_use = bins.all.iter().zip(&*self.all).filter(|(_, state)| !state.slots.is_empty());
        in_use.flat_map(|(bin, state)| {
            let objects = state.objects(bin);
            (0..objects.len()).map(move |index| objects[index].load(Relaxed))
        })
    }

    /// Any thread may call this.
    pub fn close(&mut self, bins: &Bins) {
        for index in 0..self.all.len() {
            self.close_bin(bins, index);
        }
    }

    pub fn close_all_but_tiny(&mut self, bins: &Bins) {
        for class in (0..).map_while(Class::from_index).filter(|class| !class.is_tiny()) {
            self.close_bin(bins, class.index());
        }
    }

    fn close_bin(&mut self, bins: &Bins, index: usize) {
        if core::mem::take(&mut self.all[index].is_open) {
            bins.all[index].close();
            self.at_longest &= !(1 << index);
            self.at_deepest &= !(1 << index);
        }
    }

    /// Closes the bins that the owner seems not to have used since its last review.
    pub fn close_unused(&mut self, bins: &Bins) {
        for (index, bin) in bins.all.iter().enumerate() {
            let state = &mut self.all[index];
            let height = state.is_open.then(|| bin.height(&state.slots) as u16);
            if core::mem::replace(&mut state.reviewed_height, height) == height || index == OUTGOING {
                self.close_bin(bins, index);
            }
        }
    }

    /// # Safety
    ///
    /// No pop that missed the closing of a bin is still unseen.
    pub unsafe fn empty_closed(&mut self, bins: &Bins) {
        for index in 0..self.all.len() {
            if !self.all[index].is_open && !self.all[index].slots.is_empty() {
                // SAFETY: the bin is closed, and the caller has seen every pop that missed the closing.
                unsafe { self.empty_closed_bin(bins, index) };
            }
        }
        self.report_capacity(bins);
    }

    /// # Safety
    ///
    /// The bin is closed, and no pop that missed the closing is still unseen.
    unsafe fn empty_closed_bin(&mut self, bins: &Bins, index: usize) {
        let objects = self.all[index].objects(&bins.all[index]);
        // SAFETY: the objects are free, and the caller has seen every pop that could take one of them.
        unsafe { self.arenas.give_objects(&objects) };
        self.all[index].emptied += objects.len() as u16;
        self.set_size(index, 0, 0);
    }

    /// Takes a batch into a bin whose pop has failed, and returns one object. It never grows the heap.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline]
    pub unsafe fn refill(&mut self, bins: &Bins, client: Client<'_>, class: Class) -> Option<usize> {
        // SAFETY: the caller owns the bins.
        unsafe {
            // The pop was on other bins if the thread has only just got this cache, whose last owner may have left
            // objects in it.
            if let Some(object) = bins.pop_uncounted(class) {
                return Some(object);
            }
            let has_overflowed = core::mem::take(&mut self.all[class.index()].has_overflowed);
            self.adapt(bins, class.index(), has_overflowed);
        }
        let state = &mut self.all[class.index()];
        let slots = state.slots.get(..state.batch.into()).filter(|slots| !slots.is_empty())?;
        let count = self.arenas.take_objects(client, class, slots)?;
        // SAFETY: the caller owns the bin, which was empty, and the objects were just taken.
        unsafe { bins.all[class.index()].open(state.room(), count - 1, self.counts) };
        Some(slots.get(count - 1).or_abort("no more objects were taken than there are slots").load(Relaxed))
    }

    /// Pushes an object, after making room if need be. It fails if there is no memory for the bin's slots.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bins and holds the object, which suits this bin. Nothing uses the object again.
    #[inline]
    pub unsafe fn push(&mut self, bins: &Bins, index: usize, object: usize) -> bool {
        let bin = &bins.all[index];
        // SAFETY: the caller owns the bins and holds the object, and with the lock held no sweep closes the bin.
        // The objects that are given back are free, and the bin is opened again without them.
        unsafe {
            if bin.push(object) {
                return true;
            }
            self.adapt(bins, index, false);
            if bin.push(object) {
                return true;
            }
            // The oldest go, since the newest are the likeliest to be in the CPU's cache.
            let state = &mut self.all[index];
            let objects = state.objects(bin);
            // A bin that runs full twice in a row is only being freed to, as in producer-consumer. Keeping half of it would
            // double the locks that it takes.
            let is_only_freed_to = core::mem::replace(&mut state.has_overflowed, true);
            let batch = if is_only_freed_to { objects.len() } else { objects.len().div_ceil(2) };
            self.arenas.give_objects(objects.get(..batch).or_abort("no more objects go than the bin holds"));
            shift_down(&objects, batch);
            bin.open(state.room(), objects.len() - batch, self.counts);
            bin.push(object)
        }
    }

    /// Gives all objects of the `OUTGOING` bin back to their spans.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bins.
    pub unsafe fn send_outgoing(&mut self, bins: &Bins) {
        let state = &self.all[OUTGOING];
        let bin = &bins.all[OUTGOING];
        if state.is_open {
            // SAFETY: the caller owns the bin, whose objects are free, and it is opened again without them.
            unsafe {
                self.arenas.give_objects(&state.objects(bin));
                bin.open(state.room(), 0, self.counts);
            }
        }
    }

    /// Lets a bin grow that has run full or empty, or opens one that is closed. One that `swings` has now run empty after it
    /// ran full, so a deeper one would have kept what it needs.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline]
    unsafe fn adapt(&mut self, bins: &Bins, index: usize, swings: bool) {
        self.all[index].reviewed_height = None;
        let is_grown = if swings { self.at_deepest } else { self.at_longest };
        if is_grown >> index & 1 == 0 {
            // SAFETY: the calling thread owns the bins.
            unsafe { self.resize_bin(bins, index, swings) };
        }
    }

    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline(never)]
    unsafe fn resize_bin(&mut self, bins: &Bins, index: usize, swings: bool) {
        let shared = self.arenas.shared;
        let bin = &bins.all[index];
        if !self.all[index].is_open {
            // SAFETY: the bin is closed, and its owner is here.
            unsafe { self.empty_closed_bin(bins, index) };
        }
        let state = &mut self.all[index];
        let bounds = Bounds::for_size(object_size(index));
        // Once all threads' bins together may hold enough, only a bin that keeps missing grows, and in the end none.
        state.misses = state.misses.saturating_add(1);
        let is_busy = state.misses >= MISSES_TO_GROW;
        let mut batch = usize::from(state.batch);
        let mut depth = usize::from(state.depth);
        if shared.has_cache_room(Cache::Bins, 0, is_busy) {
            batch = (2 * batch).max(bounds.first_batch).min(bounds.longest_batch);
            depth = (depth << u32::from(swings)).min(bounds.most_depth).max(2 * batch);
            state.misses = 0;
        }
        let objects = state.objects(bin);
        if state.slots.len() < depth {
            // Slots are never freed, so a bin has at most three sizes of them. Most bins stay small.
            let sizes = [2 * bounds.first_batch, 2 * bounds.longest_batch];
            let len = sizes.into_iter().find(|&len| len >= depth).unwrap_or(bounds.most_depth);
            let values = objects.iter().map(|slot| slot.load(Relaxed)).chain(core::iter::repeat(0));
            // A spare slot comes first, for `Bin::open`.
            let values = core::iter::once(0).chain(values).map(AtomicUsize::new);
            let placed = shared.mblocks.metadata().place_slice(1 + len, values, Reach::Lists);
            match placed.and_then(|all| Record::filter_map(all, |all| all.get(1..))) {
                Some(slots) => state.slots = slots,
                None => shared.scheduler.ask_for_metadata(),
            }
        }
        let depth = depth.min(state.slots.len());
        let batch = batch.min(depth / 2);
        state.emptied = 0;
        state.is_open = true;
        self.at_longest |= u128::from(batch == bounds.longest_batch) << index;
        self.at_deepest |= u128::from(batch == bounds.longest_batch && depth >= bounds.most_depth) << index;
        self.set_size(index, batch, depth);
        self.report_capacity(bins);
        // SAFETY: the caller owns the bin, and its objects are at the front of its slots.
        unsafe { bin.open(self.all[index].room(), objects.len(), self.counts) };
    }

    fn set_size(&mut self, index: usize, batch: usize, depth: usize) {
        let state = &mut self.all[index];
        state.batch = batch as u16;
        let before = usize::from(core::mem::replace(&mut state.depth, depth as u16));
        self.capacity = self.capacity + depth * object_size(index) - before * object_size(index);
    }

    fn report_capacity(&self, bins: &Bins) {
        let reported = bins.reported_capacity.get();
        let change = self.capacity as isize - reported as isize;
        if self.capacity == 0 || change.unsigned_abs() > (4 * FIRST_BATCH_BYTES).max(reported / 4) {
            self.arenas.shared.resize_cache(Cache::Bins, change);
            bins.reported_capacity.set(self.capacity);
        }
    }
}
