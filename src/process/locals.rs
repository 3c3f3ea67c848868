//! What each thread holds: its cache in the global heap, and whether it is inside a call from C.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::cell::Cell;
use core::ptr;

use crate::heap::{Bins, OwnCache, ThreadCache};
use crate::sys::{ThreadWord, ThreadWords, assume, nearby};

/// The bins of every thread that has no cache, so that the fast path need not ask.
pub(super) static CLOSED: Bins = Bins::closed();

thread_local!(static BINS_KEY: [Cell<*const ()>; 1] = const { [Cell::new((&raw const CLOSED).cast())] });
/// The address of the bins of the thread's cache, or of `CLOSED`.
pub(super) static OWN_BINS: ThreadWords<1> = ThreadWords::new(&BINS_KEY);
/// The address of the thread's cache, or zero.
const OWN_CACHE: ThreadWord = ThreadWord::Cache;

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

#[inline(always)]
pub(super) fn own_bins() -> &'static Bins {
    if let Some(bins) = own_bins_inline() {
        return bins;
    }
    // SAFETY: only the addresses of bins that last are stored.
    unsafe { &*BINS_KEY.with(|words| words[0].get()).cast() }
}

/// The bins, unless finding them takes a call.
#[inline(always)]
pub(super) fn own_bins_inline() -> Option<&'static Bins> {
    let Some(bins) = nearby!(OWN_BINS: ThreadWords<1>).get_inline(0) else { return None };
    // SAFETY: only the addresses of bins that last are stored. Without the hint, callers would test for null.
    unsafe {
        assume!(bins != 0);
        Some(&*(bins as *const Bins))
    }
}

#[inline]
pub(super) fn own_cache() -> Option<OwnCache<'static>> {
    // SAFETY: the word is zero or the address of a cache of the global heap, which lasts. Only this thread has it.
    unsafe { Some(OwnCache::new(ptr::with_exposed_provenance::<ThreadCache>(OWN_CACHE.get()).as_ref()?)) }
}

/// # Safety
///
/// The cache is the global heap's, and no other thread has it until this one has set another or none.
pub(super) unsafe fn set_own_cache(cache: Option<&ThreadCache>) {
    OWN_BINS.set(0, ptr::from_ref(cache.map_or(&CLOSED, |cache| &*cache.bins)).expose_provenance());
    OWN_CACHE.set(cache.map_or(0, |cache| ptr::from_ref(cache).expose_provenance()));
}

/// Whether a slow path of `malloc` or one of its relatives is under way. The C library may then hold any of its locks.
#[inline(always)]
pub(crate) fn is_in_c_call() -> bool {
    ThreadWord::IsInCCall.get() != 0
}

#[cfg(feature = "malloc")]
#[inline(always)]
pub(super) fn in_c_call<R>(slow_path: impl FnOnce() -> R) -> R {
    let outer = ThreadWord::IsInCCall.get();
    ThreadWord::IsInCCall.set(1);
    let result = slow_path();
    ThreadWord::IsInCCall.set(outer);
    result
}

/// Runs `work`, whose allocations no profile counts.
#[cfg(feature = "profile")]
pub(crate) fn unprofiled<R>(work: impl FnOnce() -> R) -> R {
    let _paused = own_cache().map(|cache| cache.countdown().pause());
    work()
}
