//! Gives each thread a cache on its first slow path, and takes it back when the thread exits.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::cell::Cell;
use core::ffi::c_void;
use std::sync::OnceLock;

use crate::heap::{Bins, Caller, Context, Heap, ThreadCache};
use crate::settings::Settings;
use crate::sys::thread::ExitHook;

/// The bins of every thread that has no cache, so that the fast path need not ask.
pub(super) static CLOSED: Bins = Bins::closed();
static EXIT_HOOK: OnceLock<Option<ExitHook>> = OnceLock::new();

#[derive(Clone, Copy)]
enum State {
    New,
    Caching(&'static ThreadCache),
    /// The thread is exiting, or could not arrange to hear of its exit.
    Uncached,
}

// Neither has a destructor, so both work while the thread's other locals are dropped, and after.
thread_local! {
    static BINS: Cell<&'static Bins> = const { Cell::new(&CLOSED) };
    static STATE: Cell<State> = const { Cell::new(State::New) };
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
        BINS.get()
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
    match STATE.get() {
        State::Caching(cache) => Some(cache),
        State::New | State::Uncached => None,
    }
}

pub(super) fn create_exit_hook() {
    EXIT_HOOK.get_or_init(|| ExitHook::new(stop_caching));
}

#[cold]
fn start_caching(heap: &Heap) -> Option<&'static ThreadCache> {
    // Arming the hook may call `malloc`, which a program may have routed back here.
    if !matches!(STATE.replace(State::Uncached), State::New) || !(*EXIT_HOOK.get()?)?.arm() {
        return None;
    }
    let cache = heap.caches.take();
    STATE.set(cache.map_or(State::New, State::Caching));
    cache.inspect(|cache| BINS.set(&cache.bins))
}

extern "C" fn stop_caching(_: *mut c_void) {
    BINS.set(&CLOSED);
    if let (State::Caching(cache), Some(heap)) = (STATE.replace(State::Uncached), super::heap()) {
        // SAFETY: the cache was this thread's, which no longer knows of it.
        unsafe { heap.caches.retire(cache) };
        heap.scavenger.poll();
    }
}
