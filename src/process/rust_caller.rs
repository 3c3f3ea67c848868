//! The calling thread, when the call has come through `GlobalAlloc`.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use super::start::start;
use super::{locals, state, thread};
use crate::heap::{Bins, Caller, Heap, OwnCache, ThreadHeap};
use crate::settings::Settings;

/// The calling thread, with the settings to start the heap with if it is the first.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct ThisThread<'a>(pub &'a Settings);

// SAFETY: there is one heap, and a cache is in one thread's locals from `start_caching` until that
// thread retires it.
unsafe impl Caller for ThisThread<'_> {
    #[inline(always)]
    fn bins(&self) -> &Bins {
        locals::own_bins()
    }

    #[inline(always)]
    fn bins_inline(&self) -> Option<&Bins> {
        locals::own_bins_inline()
    }

    #[inline]
    fn thread_heap(&self) -> Option<ThreadHeap<'_>> {
        let heap = state::heap().or_else(|| start(self.0))?;
        Some(ThreadHeap { heap, cache: locals::own_cache().or_else(|| first_call(heap)) })
    }

    #[cfg(debug_assertions)]
    #[inline(always)]
    fn heap(&self) -> Option<&Heap> {
        // A pointer from another allocator may come before any allocation.
        if let Some(heap) = state::heap() { Some(heap) } else { start(self.0) }
    }

    #[inline]
    fn uses_system(self) -> bool {
        state::uses_system()
    }
}

#[cold]
fn first_call(heap: &Heap) -> Option<OwnCache<'static>> {
    thread::start_caching(heap);
    thread::note_rust_call();
    // The start of the helper may have called `malloc`, and got the cache that was not to be had before.
    locals::own_cache()
}
