//! Thread caches, and the registry through which other threads sweep them.
//!
//! A *sweep* closes bins, and later empties those that have stayed closed. `bin` has the protocol.
#![allow(unsafe_code, reason = "takes objects from other threads")]

mod bin;
mod large;
mod thread;

pub(crate) use bin::{Bin, Bins};
pub(crate) use thread::ThreadCache;

use super::arenas::Arenas;
use super::large::LargeObjects;
use crate::meta::Chain;
use crate::sync::{HeldLocks, Mutex};

pub(crate) struct CacheRegistry {
    arenas: &'static Arenas,
    large: &'static LargeObjects,
    /// Held to close or empty other threads' bins, so that a second sweep cannot close a bin between
    /// the first one's fence and its reading of that bin.
    sweeping: Mutex<()>,
    /// The caches of threads that have exited. This lock also guards additions to `all`.
    unused: Mutex<Option<&'static ThreadCache>>,
    all: Chain<ThreadCache>,
}

impl CacheRegistry {
    pub(super) fn new(arenas: &'static Arenas, large: &'static LargeObjects) -> Option<&'static Self> {
        let registry =
            || Self { arenas, large, sweeping: Mutex::new(()), unused: Mutex::new(None), all: Chain::new() };
        arenas.shared.mblocks.metadata().place(registry)
    }

    /// A cache for the calling thread. Its bins are closed.
    pub fn take(&self) -> Option<&'static ThreadCache> {
        let mut unused = self.unused.lock();
        if let Some(cache) = *unused {
            *unused = cache.next_unused.get();
            return Some(cache);
        }
        let cache =
            self.arenas.shared.mblocks.metadata().place(|| ThreadCache::new(self.arenas, self.large))?;
        self.all.push(cache);
        Some(cache)
    }

    /// Empties a cache and keeps it for another thread.
    ///
    /// # Safety
    ///
    /// The calling thread owns the cache, and does not use it again.
    pub unsafe fn retire(&self, cache: &'static ThreadCache) {
        // SAFETY: the caller's promise.
        unsafe { cache.empty() };
        cache.binding.leave();
        let mut unused = self.unused.lock();
        cache.next_unused.set(unused.replace(cache));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &'static ThreadCache> {
        self.all.iter()
    }

    /// Closes every bin, and empties the caches of large objects. The next `bypass` frees of each
    /// thread go back to their spans.
    pub(super) fn close_all(&self, bypass: u32) {
        let _sweeping = self.sweeping.lock();
        self.iter().for_each(|cache| cache.close(bypass));
    }

    /// Empties the bins that have not been used since they were closed. Where the kernel refuses
    /// the fence, each owner still empties its bins when it next uses them.
    pub(super) fn empty_closed(&self) {
        let _sweeping = self.sweeping.lock();
        let mut caches = self.iter().filter(|cache| cache.has_closed_bins()).peekable();
        if caches.peek().is_some() && self.arenas.shared.kernel.fence_all_threads() {
            // SAFETY: each bin was closed by a sweep before the fence, or by its owner. An owner
            // pops from a closed bin only to back off.
            caches.for_each(|cache| unsafe { cache.empty_closed_bins() });
        }
    }

    pub(super) fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.sweeping);
        held.hold(&self.unused);
        self.iter().for_each(|cache| cache.hold_locks(held));
    }
}
