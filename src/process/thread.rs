//! Gives each thread a cache on its first slow path, and takes it back when the thread exits.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::ffi::c_void;
use core::ptr;
use std::sync::OnceLock;

use crate::heap::{Bins, Caller, Context, Heap, ThreadCache};
use crate::settings::Settings;
use crate::sys::thread::ExitHook;
use crate::sys::thread_word;

/// The bins of every thread that has no cache, so that the fast path need not ask.
pub(super) static CLOSED: Bins = Bins::closed();
static EXIT_HOOK: OnceLock<Option<ExitHook>> = OnceLock::new();

thread_word! {
    /// The address of the bins of the thread's cache, or of `CLOSED`.
    OwnBins = &CLOSED
}
thread_word! {
    /// The address of the thread's cache, or one of the two values below.
    OwnCache
}

const NEW: usize = 0;
/// The thread is exiting, or could not arrange to hear of its exit.
const UNCACHED: usize = 1;

/// The calling thread, with the settings to start the heap with if it is the first.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct ThisThread<'a>(pub &'a Settings);

// SAFETY: there is one heap, and a cache is in one thread's locals from `start_caching` until that
// thread retires it.
unsafe impl Caller for ThisThread<'_> {
    #[inline(always)]
    fn bins(self) -> &'static Bins {
        // SAFETY: only the addresses of bins that last are stored.
        unsafe { &*ptr::with_exposed_provenance(OwnBins::get()) }
    }

    #[inline]
    fn context(self) -> Option<Context> {
        let heap = super::heap().or_else(|| super::start(self.0))?;
        Some((heap, own_cache().or_else(|| start_caching(heap))))
    }

    #[inline]
    fn uses_system(self) -> bool {
        super::uses_system()
    }
}

#[inline]
pub(crate) fn own_cache() -> Option<&'static ThreadCache> {
    let cache = OwnCache::get();
    // SAFETY: any other value is the address of a cache, which lasts.
    (cache > UNCACHED).then(|| unsafe { &*ptr::with_exposed_provenance(cache) })
}

pub(super) fn create_exit_hook() {
    EXIT_HOOK.get_or_init(|| ExitHook::new(stop_caching));
}

#[cold]
pub(super) fn start_caching(heap: &Heap) -> Option<&'static ThreadCache> {
    if OwnCache::get() != NEW {
        return None;
    }
    // Arming the hook may call `malloc`, which may lead back here.
    OwnCache::set(UNCACHED);
    if !(*EXIT_HOOK.get()?)?.arm() {
        return None;
    }
    let cache = heap.caches.take();
    OwnCache::set(cache.map_or(NEW, |cache| ptr::from_ref(cache).expose_provenance()));
    cache.inspect(|cache| OwnBins::set(ptr::from_ref(&cache.bins).expose_provenance()))
}

extern "C" fn stop_caching(_: *mut c_void) {
    let cache = own_cache();
    OwnBins::set(ptr::from_ref(&CLOSED).expose_provenance());
    OwnCache::set(UNCACHED);
    if let (Some(cache), Some(heap)) = (cache, super::heap()) {
        // SAFETY: the cache was this thread's, which no longer knows of it.
        unsafe { heap.caches.retire(cache) };
        heap.scavenger.poll();
    }
}
