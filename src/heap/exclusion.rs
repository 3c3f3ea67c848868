//! The addresses of a profile's small objects, which no free may take inline.
//!
//! A free reads no page map, and only checks that its thread *accepts* the address. So the profile node's
//! addresses are kept out of every thread's accepted range:
//!
//! 1. Before an object outside the present bounds is handed out, wider bounds are *announced*. After a
//!    fence, every thread's range is emptied. The bounds then count as *enforced*.
//! 2. A thread that sets its range reads the announced bounds again after a fence. So either it sees the
//!    wider ones, or its range is emptied afterwards.

use core::ops::Range;

use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicUsize, fence};

/// A range that only widens.
struct Bounds {
    start: AtomicUsize,
    end: AtomicUsize,
}

impl Bounds {
    fn empty() -> Self {
        Self { start: AtomicUsize::new(usize::MAX), end: AtomicUsize::new(0) }
    }

    #[inline]
    fn get(&self) -> Range<usize> {
        self.start.load(Acquire)..self.end.load(Acquire)
    }

    fn widen(&self, to: &Range<usize>) {
        self.start.fetch_min(to.start, Release);
        self.end.fetch_max(to.end, Release);
    }
}

pub(super) struct Exclusion {
    announced: Bounds,
    enforced: Bounds,
}

impl Exclusion {
    pub fn new() -> Self {
        Self { announced: Bounds::empty(), enforced: Bounds::empty() }
    }

    #[inline]
    pub fn covers(&self, object: usize) -> bool {
        object < self.enforced.end.load(Acquire) && object >= self.enforced.start.load(Acquire)
    }

    /// `revoke` empties every thread's range.
    pub fn enforce(&self, addresses: Range<usize>, revoke: impl FnOnce()) {
        self.announced.widen(&addresses);
        fence(SeqCst);
        revoke();
        self.enforced.widen(&addresses);
    }

    /// Hands `accept` the part of `wanted` that lies on the same side of the bounds as `object`.
    pub fn accept_beside(&self, wanted: Range<usize>, object: usize, accept: impl Fn(Range<usize>)) {
        let bounds = self.announced.get();
        accept(match object {
            _ if object < bounds.start => wanted.start..wanted.end.min(bounds.start),
            _ if object >= bounds.end => wanted.start.max(bounds.end)..wanted.end,
            _ => 0..0,
        });
        fence(SeqCst);
        if (self.announced.start.load(Relaxed)..self.announced.end.load(Relaxed)) != bounds {
            accept(0..0);
        }
    }
}
