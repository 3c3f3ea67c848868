//! Gives each thread a cache on its first slow path, and takes it back when the thread exits.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;

use crate::heap::{Bins, Caller, Context, Heap, ThreadCache};
use crate::settings::Settings;
use crate::sys::thread::ExitHook;
use crate::sys::{ThreadWord, ThreadWords, nearby};

/// The bins of every thread that has no cache, so that the fast path need not ask.
pub(super) static CLOSED: Bins = Bins::closed();
static EXIT_HOOK: ExitHook = ExitHook::new(stop_caching);

thread_local!(static BINS_KEY: [Cell<*const ()>; 1] = const { [Cell::new((&raw const CLOSED).cast())] });
/// The address of the bins of the thread's cache, or of `CLOSED`.
static OWN_BINS: ThreadWords<1> = ThreadWords::new(&BINS_KEY);
/// The address of the thread's cache, or one of the two values below.
const OWN_CACHE: ThreadWord = ThreadWord::Cache;

const NEW: usize = 0;
/// The thread is exiting, or could not arrange to hear of its exit.
const UNCACHED: usize = 1;

/// Lets the fast paths read the thread's words inline.
///
/// # Safety
///
/// This crate's thread-local data lies at the same offset from the thread pointer in every thread.
pub(crate) unsafe fn fix_thread_words() {
    // SAFETY: the caller vouches for the offset.
    unsafe {
        ThreadWord::fix_offset();
        OWN_BINS.fix_offset();
    }
}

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
        let by_loader = || unsafe { &*BINS_KEY.with(|words| words[0].get()).cast() };
        self.bins_inline().unwrap_or_else(by_loader)
    }

    #[inline(always)]
    fn bins_inline(self) -> Option<&'static Bins> {
        let bins = nearby!(OWN_BINS: ThreadWords<1>).get_inline(0)?;
        // SAFETY: only the addresses of bins that last are stored. Without the hint, callers would test for null.
        unsafe {
            core::hint::assert_unchecked(bins != 0);
            Some(&*ptr::with_exposed_provenance(bins))
        }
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
    let cache = OWN_CACHE.get();
    // SAFETY: any other value is the address of a cache, which lasts.
    (cache > UNCACHED).then(|| unsafe { &*ptr::with_exposed_provenance(cache) })
}

#[cold]
pub(super) fn start_caching(heap: &Heap) -> Option<&'static ThreadCache> {
    if OWN_CACHE.get() != NEW {
        return None;
    }
    // Arming the hook may call `malloc`, which may lead back here.
    OWN_CACHE.set(UNCACHED);
    if !EXIT_HOOK.arm() {
        return None;
    }
    let cache = heap.caches.take();
    OWN_CACHE.set(cache.map_or(NEW, |cache| ptr::from_ref(cache).expose_provenance()));
    cache.inspect(|cache| OWN_BINS.set(0, ptr::from_ref(cache.bins).expose_provenance()))
}

extern "C" fn stop_caching(_: *mut c_void) {
    let cache = own_cache();
    OWN_BINS.set(0, ptr::from_ref(&CLOSED).expose_provenance());
    OWN_CACHE.set(UNCACHED);
    if let (Some(cache), Some(heap)) = (cache, super::heap()) {
        // SAFETY: the cache was this thread's, which no longer knows of it.
        unsafe { heap.caches.retire(cache) };
        heap.scavenger.poll();
        super::ending::end_helpers_if_last();
    }
}
