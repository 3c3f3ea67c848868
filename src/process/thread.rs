//! A thread's first and last moments: it becomes a user and gets a cache, and gives that back when it exits.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::ffi::c_void;

use super::locals::{is_in_c_call, own_cache, set_own_cache};
use super::{helper, state, users};
use crate::heap::{Heap, OwnCache};
use crate::sys::ThreadWord;
use crate::sys::thread::ExitHook;

static EXIT_HOOK: ExitHook = ExitHook::new(on_exit);

/// Gives the thread a cache in the global heap.
#[cold]
pub(super) fn start_caching(heap: &Heap) -> Option<OwnCache<'static>> {
    if !users::enrol(&EXIT_HOOK) {
        return None;
    }
    let cache = heap.caches.take();
    // SAFETY: the cache has just been given to this thread, whose exit hook gives it back.
    unsafe { set_own_cache(cache.as_deref()) };
    own_cache()
}

/// For a call from Rust that has found no cache. The thread's first is a safe moment to start the helper: a thread of
/// `std` makes that call before it runs any of the program's code.
#[cold]
pub(super) fn note_rust_call() {
    if ThreadWord::HasMadeFirstCall.get() == 0 && !is_in_c_call() {
        note_safe_moment();
    }
}

/// For a call in which the thread holds none of the C library's locks, and may make any system call.
pub(super) fn note_safe_moment() {
    ThreadWord::HasMadeFirstCall.set(1);
    if users::enrol(&EXIT_HOOK) {
        helper::start_if_wanted();
    }
}

/// For a forked child. Its thread is not new, so its next call need not ask the kernel for others.
pub(super) fn forget_others() {
    ThreadWord::HasMadeFirstCall.set(1);
    users::forget_others();
}

extern "C" fn on_exit(_: *mut c_void) {
    let cache = own_cache();
    users::leave();
    // SAFETY: the thread is left with no cache.
    unsafe { set_own_cache(None) };
    if let (Some(cache), Some(heap)) = (cache, state::heap()) {
        // SAFETY: the cache was this thread's, which no longer knows of it.
        unsafe { heap.caches.retire(cache) };
        heap.scavenger.poll();
    }
    helper::note_exit();
}
