//! The owner's side of a thread's cache: its slow paths.
#![allow(unsafe_code, reason = "moves objects in and out of bins")]

use core::marker::PhantomData;
use core::ops::{Deref, Range};

use super::countdown::Countdown;
use super::state::{BinStates, OUTGOING, OUTGOING_SIZE};
use super::thread::{Flush, State, Status, ThreadCache};
use crate::heap::binding::Client;
use crate::heap::blocks::{BlockRange, Blocks};
use crate::heap::class::Class;
use crate::heap::tuning::{FREES_PER_POLL, FREES_PER_RARE_POLL, FREES_TO_BYPASS, MAX_DEPTH, SPAN_BYTES};
use crate::mblock::PROFILES;
use crate::meta::MBLOCK;
use crate::sync::{AtomicUsize, Wait};

/// Proof that the calling thread owns a cache. It cannot move to another thread.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct OwnCache<'a>(&'a ThreadCache, PhantomData<*const ()>);

impl Deref for OwnCache<'_> {
    type Target = ThreadCache;

    #[inline(always)]
    fn deref(&self) -> &ThreadCache {
        self.0
    }
}

impl<'a> OwnCache<'a> {
    /// # Safety
    ///
    /// No other thread acts as the cache's owner while this token or a copy of it is in use.
    #[inline(always)]
    pub unsafe fn new(cache: &'a ThreadCache) -> Self {
        Self(cache, PhantomData)
    }

    #[inline(always)]
    pub fn cache(self) -> &'a ThreadCache {
        self.0
    }

    /// The bytes until the thread's next sample for a profile.
    #[inline]
    pub fn countdown(self) -> &'a Countdown {
        // SAFETY: the token proves that the thread owns the bins.
        unsafe { self.0.bins.countdown() }
    }

    /// Takes an object without counting its bytes for a profile.
    pub(in crate::heap) fn pop_uncounted(self, class: Class) -> Option<usize> {
        // SAFETY: the token proves that the thread owns the bins.
        unsafe { self.bins.pop_uncounted(class) }
    }

    /// Says whether it could. If not, a sweep is at work on the cache.
    pub fn empty(self, wait: Wait) -> bool {
        self.large.empty();
        let Some(mut state) = self.state.try_lock(wait) else { return false };
        self.close(&mut state);
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { state.bins.empty_closed(&self.bins) };
        true
    }

    /// Empties the bins of all classes but the tiny ones, so that their memory can serve other sizes. It does nothing while a
    /// sweep is at work on the cache.
    #[cold]
    pub(in crate::heap) fn keep_only_tiny(self) {
        let Some(mut state) = self.state.try_lock(Wait::Never) else { return };
        state.bins.close_all_but_tiny(&self.bins);
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { state.bins.empty_closed(&self.bins) };
    }

    /// The calling thread, on the node that it runs on now. If that has changed, the cache is emptied.
    #[inline]
    pub(in crate::heap) fn client(self) -> Client<'a> {
        let arenas = self.0.arenas.current_node();
        if self.node_id.get() != arenas.node.id && self.empty(Wait::Short) {
            self.node_id.set(arenas.node.id);
        }
        if self.arenas.is_numa() && self.layout_version.get() != self.arenas.shared.mblocks.layout_version() {
            self.bins.accept_nothing();
        }
        Client { arenas, binding: &self.0.binding }
    }

    /// Handles a sweep's request, if there was one, and says whether the cache may be used.
    #[inline]
    fn ensure_active(self) -> bool {
        self.is_active.get() || self.with_bins(|_| ()).is_some()
    }

    /// The cache is not active.
    #[cold]
    fn handle_flush_request(self, state: &mut State) {
        let shared = &*self.arenas.shared;
        let status = state.status;
        if status == Status::Asked(Flush::Unused) {
            state.bins.close_unused(&self.bins);
        } else {
            // Even a busy bin has objects at its bottom that it never uses, and they pin pages.
            state.bins.close(&self.bins);
        }
        // SAFETY: the owner is here, so not in the middle of a pop.
        unsafe { state.bins.empty_closed(&self.bins) };
        if PROFILES && status == Status::Closed {
            state.bins.counts = shared.profile_interval.get() != 0;
            self.countdown().follow(shared.profile_interval.get());
        }
        let compacts = status == Status::Asked(Flush::All)
            || (status == Status::Closed && shared.guidance.is_compacting());
        self.bypass.set(if compacts { FREES_TO_BYPASS } else { 0 });
        shared.cache_totals.report_bypassed(self.bypassed.get());
        self.bypassed.set(0);
        shared.scheduler.notice_if(shared.has_new_holes());
        self.set_status(state, Status::Active);
        if !state.is_listed {
            state.is_listed = true;
            self.in_use.push(self.0);
        }
    }

    /// Runs a slow path on the bins, unless a sweep is at work on them.
    #[inline]
    fn with_bins<R>(self, change: impl FnOnce(&mut BinStates) -> R) -> Option<R> {
        if !self.is_active.get() {
            // This may call the kernel, so it comes before the lock.
            self.large.empty();
        }
        let mut state = self.state.try_lock(Wait::Short)?;
        if state.status != Status::Active {
            self.handle_flush_request(&mut state);
        }
        Some(change(&mut state.bins))
    }

    /// Takes a batch into a bin whose pop has failed, and returns one object. It never grows the heap.
    pub(in crate::heap) fn refill(self, class: Class) -> Option<usize> {
        let client = self.client();
        client.choose();
        // SAFETY: the token proves that the thread owns the bins.
        self.with_bins(|bins| unsafe { bins.refill(&self.bins, client, class) })?
    }

    /// Caches a small object whose push has failed. Says whether the scavenger should be polled.
    ///
    /// # Safety
    ///
    /// The caller holds the object, which is of this class, and nothing uses it again.
    #[inline]
    pub(in crate::heap) unsafe fn dealloc_slow(self, class: Class, object: usize) -> bool {
        // SAFETY: the token proves that the thread owns the bins.
        let has_counted_down = unsafe { self.bins.is_poll_due() };
        if has_counted_down && !class.is_tiny() && self.arenas.shared.page_map.classes().is_some() {
            self.move_away_from_busy_threads(class);
        }
        let is_poll_due = has_counted_down && self.restart_poll_countdown();
        let index = if self.is_active.get() { Some(self.bin_for(class, object)) } else { None };
        // SAFETY: the thread owns the bins, the caller gives up the object, and `bin_for` has checked its node.
        unsafe {
            let is_pushed = index.is_some_and(|index| self.bins.all[index].push(object));
            if !is_pushed {
                self.make_room_and_push(class, object, index);
            }
            if index == Some(OUTGOING) && class.size() > OUTGOING_SIZE {
                self.weigh_outgoing(class);
            }
            is_poll_due || !is_pushed
        }
    }

    /// Bounds the bytes of the `OUTGOING` bin, which has just got a heavy object. A full one could hold megabytes.
    #[cold]
    fn weigh_outgoing(self, class: Class) {
        let bytes = self.outgoing_bytes.get() + class.size();
        // SAFETY: the token proves that the thread owns the bins.
        let is_sent =
            bytes >= SPAN_BYTES && self.with_bins(|bins| unsafe { bins.send_outgoing(&self.bins) }).is_some();
        self.outgoing_bytes.set(if is_sent { 0 } else { bytes });
    }

    /// C's calls write to the class map for an object that is not tiny, and 64 KiB of objects share a cache line there.
    /// Threads whose calls all hit their caches never meet at a lock, so they would share that line for good. A pool of
    /// workers that each keep a few such buffers then takes two or three times as long. So a poll counts as a visit to the arena.
    #[cold]
    fn move_away_from_busy_threads(self, class: Class) {
        // The free that ends the countdown stands for all since the last poll.
        let bytes = class.size() * (self.poll_gap.get() as usize + 1);
        let has_moved = self.client().note_cached(bytes);
        if has_moved && self.empty(Wait::Short) && self.ensure_active() {
            // The objects that are in use lie in the old arena too, and must not come back to the bins. A thread that has more
            // of them than a bin holds misses its cache anyway.
            self.bypass.set(self.bypass.get().max(MAX_DEPTH as u32));
        }
    }

    /// The bin for a free. If that is the object's own, such frees are inline from now on.
    #[inline]
    fn bin_for(self, class: Class, object: usize) -> usize {
        if self.bins.accepts(object) {
            return class.index();
        }
        let shared = &*self.arenas.shared;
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
    fn accept_own_node(self, object: usize) {
        let mblocks = self.arenas.shared.mblocks;
        self.layout_version.set(mblocks.layout_version());
        let local = mblocks.local_range(&self.arenas.on_node(self.node_id.get()).node, object / MBLOCK);
        self.accept(local.start.saturating_mul(MBLOCK)..local.end * MBLOCK, object);
    }

    #[inline]
    fn accept(self, addresses: Range<usize>, object: usize) {
        if PROFILES {
            self.arenas.shared.exclusion.accept_beside(addresses, object, |part| self.bins.accept(part));
        } else {
            self.bins.accept(addresses);
        }
    }

    /// # Safety
    ///
    /// As for `dealloc_slow`. `index` is what `bin_for` has said, if it was asked.
    #[inline(never)]
    unsafe fn make_room_and_push(self, class: Class, object: usize, index: Option<usize>) {
        let node_id = self.node_id.get();
        self.client();
        let index = index.filter(|_| self.node_id.get() == node_id);
        // SAFETY: the thread owns the bins, and the caller gives up the object.
        unsafe {
            let push = |bins: &mut BinStates| {
                bins.push(&self.bins, index.unwrap_or_else(|| self.bin_for(class, object)), object)
            };
            if self.with_bins(push) != Some(true) {
                self.arenas.give_objects(&[AtomicUsize::new(object)]);
            }
        }
    }

    /// Takes a large object of `len` blocks, which have a class, at a multiple of `align` blocks.
    #[inline]
    pub(in crate::heap) fn take_large(self, len: Blocks, align: Blocks) -> Option<BlockRange> {
        // A thread that has changed its node empties its cache first.
        self.client();
        if self.ensure_active() { self.large.take(len, align) } else { None }
    }

    /// Says whether it has kept a large object.
    ///
    /// # Safety
    ///
    /// The caller holds the object, whose length has a class. If it is kept, nothing uses it again.
    #[inline]
    pub(in crate::heap) unsafe fn keep_large(self, object: BlockRange, is_recyclable: bool) -> bool {
        let page_heap = || self.arenas.shared.mblocks.page_heap_of(object.mblock());
        let is_local =
            !self.arenas.is_numa() || page_heap().is_some_and(|heap| heap.context.node == self.node_id.get());
        if is_recyclable && !is_local {
            // This thread must not take it again, but the threads of its own arena may.
            // SAFETY: the caller gives up the object, and a recyclable one has the rounded length of its class.
            unsafe { self.arenas.recycle(&mut core::iter::once(object)) };
            return true;
        }
        // SAFETY: the thread owns the cache, and the caller gives up the object.
        is_local && self.ensure_active() && unsafe { self.large.keep(object, is_recyclable) }
    }

    /// The thread is about to poll a scavenger whose ticks are left to the program's calls.
    #[inline]
    pub(in crate::heap) fn prepare_to_tick(self) {
        // A tick then finds this cache in use, and needs no fence to empty it.
        self.ensure_active();
        // SAFETY: the token proves that the thread owns the bins.
        unsafe { self.bins.poll_within(FREES_PER_POLL) };
    }

    /// The thread's frees have counted down to a poll. This sets when the next is due: at once while they come slowly, since
    /// the scavenger may have no other chance, and ever later while they come fast. Says whether this poll is worth
    /// making, which it is not if the clock has stood still since the last.
    #[cold]
    fn restart_poll_countdown(self) -> bool {
        let shared = &*self.arenas.shared;
        let mut gap = FREES_PER_RARE_POLL - 1;
        let mut is_worth_it = true;
        if shared.scheduler.is_left_to_callers() {
            let now_ms = shared.kernel.now_ms() as u32;
            is_worth_it = now_ms != self.polled_ms.get();
            gap = if is_worth_it { 0 } else { (2 * self.poll_gap.get() + 1).min(FREES_PER_POLL) };
            self.polled_ms.set(now_ms);
        }
        self.poll_gap.set(gap);
        // SAFETY: the token proves that the thread owns the bins.
        unsafe { self.bins.poll_after(gap) };
        is_worth_it
    }
}
