//! Thread caches, and the registry through which other threads sweep them.
//!
//! A *sweep* visits only caches that have been used since they were last emptied. It *asks* each for a
//! sign of life, which costs a busy thread one slow free. A cache that has not answered by the next sweep
//! is closed and emptied. `bin` has the protocol for that.
#![allow(unsafe_code, reason = "takes objects from other threads")]

mod bin;
mod countdown;
mod estimate;
mod large;
mod own;
mod state;
mod thread;

pub(crate) use bin::Bins;
#[allow(unused_imports, reason = "only some debug builds have `shortcuts`")]
pub(super) use bin::LAYOUT as BINS_LAYOUT;
pub(crate) use countdown::Countdown;
pub(crate) use countdown::Gaps;
pub(crate) use own::OwnCache;
pub(super) use thread::Flush;
pub(crate) use thread::ThreadCache;
use thread::{All, InUse, Step, Unowned};

use super::arenas::Arenas;
use super::totals::Cache;
use crate::meta::{Gauge, Record, Stack, Stacked};
use crate::sync::{HeldLocks, Mutex, SlowMutex, Wait};

pub(crate) struct CacheRegistry {
    arenas: Record<Arenas>,
    /// Held to close or empty other threads' bins, so that a second sweep cannot close a bin between
    /// the first one's fence and its reading of that bin. Only its holder takes from `in_use`.
    sweeping: SlowMutex<()>,
    in_use: Record<Stack<ThreadCache, InUse>>,
    /// New caches and those of threads that have exited. `take` moves them to `spare`, and hands them out from there.
    unowned: Stack<ThreadCache, Unowned>,
    /// This lock also guards additions to `all`.
    spare: Mutex<Option<Record<ThreadCache>>>,
    all: Stack<ThreadCache, All>,
    /// How many threads have a cache.
    pub owners: Gauge,
}

impl CacheRegistry {
    pub(super) fn new(arenas: Record<Arenas>) -> Option<Record<Self>> {
        let metadata = arenas.shared.mblocks.metadata();
        let in_use = metadata.place(Stack::empty)?;
        metadata.place(|| Self {
            arenas,
            sweeping: SlowMutex::new(()),
            in_use,
            unowned: Stack::empty(),
            spare: Mutex::new(None),
            all: Stack::empty(),
            owners: Gauge::default(),
        })
    }

    /// A cache for the calling thread. If another thread is getting one, it may have to ask again later.
    pub fn take(&self) -> Option<Record<ThreadCache>> {
        // A third round comes only if another thread has taken the cache that this one made.
        loop {
            let mut spare = self.spare.try_lock(Wait::Long)?;
            if let Some(cache) = spare.or_else(|| self.unowned.take_all().next().map(Record::of)) {
                *spare = Stacked::<Unowned>::below(&*cache).record();
                // This happens under the lock, so that a fork knows of every cache that has an owner.
                if !cache.is_registered.get() {
                    cache.is_registered.set(true);
                    self.all.push(&cache);
                }
                self.owners.add(1);
                return Some(cache);
            }
            // Making a cache faults pages in, where a thread may well sleep. If it held the lock, all threads that start
            // meanwhile would have no cache, and would take an arena's lock in every call.
            drop(spare);
            self.unowned.push(&*ThreadCache::new(self.arenas, self.in_use)?);
        }
    }

    /// Empties a cache, or leaves that to a sweep, and keeps it for another thread.
    ///
    /// # Safety
    ///
    /// No copy of the token is used again.
    pub unsafe fn retire(&self, cache: OwnCache<'_>) {
        cache.empty(Wait::Long);
        cache.binding.end();
        self.owners.add(-1);
        self.unowned.push(&cache);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ThreadCache> {
        self.all.iter()
    }

    /// Empties the caches that have not answered the last sweep, and with a `request`, asks the others.
    /// Says whether another sweep must follow.
    pub(super) fn sweep(&self, request: Option<Flush>) -> bool {
        let _sweeping = self.sweeping.lock();
        let closed = Stack::<_, InUse>::empty();
        let mut is_asking = false;
        for cache in self.in_use.take_all() {
            let step = cache.begin_sweep(request);
            is_asking |= step == Step::Asked;
            if step == Step::Closed {
                closed.push(cache);
            } else {
                self.in_use.push(cache);
            }
        }
        // Where the kernel refuses the fence, each owner still empties its bins when it next uses them.
        let is_fenced = !closed.is_empty() && self.arenas.shared.kernel.fence_all_threads();
        for cache in closed.take_all() {
            // SAFETY: each bin was closed before the fence, or by its owner. An owner pops from a closed
            // bin only to back off.
            if !unsafe { cache.finish_sweep(Wait::Short, is_fenced, true) } {
                self.in_use.push(cache);
                is_asking = true;
            }
        }
        is_asking
    }

    /// Empties every cache now. A thread that is busy loses only what it holds at this moment.
    pub(super) fn empty_all(&self) {
        let _sweeping = self.sweeping.lock();
        let all = self.all.iter();
        let is_any_used = all.clone().filter(|cache| cache.close_now()).count() > 0;
        let is_fenced = is_any_used && self.arenas.shared.kernel.fence_all_threads();
        for cache in all {
            // SAFETY: each bin was closed before the fence.
            unsafe { cache.finish_sweep(Wait::Forever, is_fenced, false) };
        }
    }

    /// For a forked child, whose parent's threads may have been between a cache's figure and the heap's gauge.
    pub(super) fn recount_large_capacity(&self) {
        let shared = self.arenas.shared;
        let capacity: usize = self.iter().map(|cache| cache.large.capacity()).sum();
        shared.cache_totals.correct(Cache::LargeBins, capacity);
    }

    /// Sends every thread's next free to the slow path.
    pub(super) fn accept_nothing(&self) {
        for cache in self.iter() {
            cache.bins.accept_nothing();
        }
    }

    pub(super) fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.sweeping);
        held.hold(&self.spare);
        for cache in self.iter() {
            cache.hold_locks(held);
        }
    }
}
