//! The bins that a thread has used last, in whichever explicit heap.
//!
//! Their address is then one load away, and the CPU checks the heap's serial number meanwhile. By way of the
//! handle and the heap's table it is four.

use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::heap::Bins;
use crate::sys::ThreadWord;

/// Unlike a heap's address, this is never used again.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Serial(pub usize);

impl Serial {
    /// It is never zero, which a thread's word holds until it has used a heap and after it has given up its number.
    pub fn next() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// What `remember` was last given, if that was for this heap and can be read with no call.
#[inline(always)]
pub(super) fn bins_of(heap: Serial) -> Option<*const Bins> {
    let [serial, bins] = ThreadWord::RecentHeap.get_inline_with(ThreadWord::RecentBins)?;
    (Serial(serial) == heap).then_some(ptr::with_exposed_provenance(bins))
}

#[inline(always)]
pub(super) fn remember(heap: Serial, bins: &Bins) {
    if ThreadWord::are_inline() {
        ThreadWord::RecentBins.set(ptr::from_ref(bins).expose_provenance());
        ThreadWord::RecentHeap.set(heap.0);
    }
}
