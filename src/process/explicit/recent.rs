//! The bins that a thread has used last, in whichever explicit heap.
//!
//! Their address is then one load away, and the CPU checks the heap's serial number meanwhile. By way of the
//! handle and the heap's table it is four.

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::heap::Bins;

/// Unlike a heap's address, this is never used again.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Serial(u64);

impl Serial {
    const NONE: Self = Self(0);

    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

thread_local! {
    static RECENT: Cell<(Serial, *const Bins)> = const { Cell::new((Serial::NONE, ptr::null())) };
}

/// What `remember` was last given, if that was for this heap.
#[inline(always)]
pub(super) fn bins_of(heap: Serial) -> Option<*const Bins> {
    let (serial, bins) = RECENT.get();
    (serial == heap).then_some(bins)
}

#[inline(always)]
pub(super) fn remember(heap: Serial, bins: &Bins) {
    RECENT.set((heap, bins));
}

/// A thread must call this before it gives up its caches.
pub(super) fn forget() {
    RECENT.set((Serial::NONE, ptr::null()));
}
