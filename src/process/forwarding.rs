//! Takes the place of `process` on platforms that have no heap. The system allocator gets every call.
#![allow(unsafe_code, reason = "forwards GlobalAlloc")]

use core::alloc::{GlobalAlloc, Layout};
use std::alloc::System;

use crate::settings::Settings;
use crate::stats::{Counters, Stats};

#[derive(Clone, Copy)]
pub(crate) struct ThisThread<'a>(#[expect(dead_code, reason = "no setting has an effect")] pub &'a Settings);

/// Each call requires what its namesake in [`GlobalAlloc`] does.
pub(crate) trait Caller: Copy {
    #[inline]
    unsafe fn alloc(self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout whose size is not zero.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout whose size is not zero.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(self, object: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up the object, which came from `System` with this layout.
        unsafe { System.dealloc(object, layout) }
    }

    #[inline]
    unsafe fn realloc(self, object: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller holds the object, which came from `System` with this layout, and the new size is valid.
        unsafe { System.realloc(object, layout, size) }
    }
}

impl Caller for ThisThread<'_> {}

pub(crate) fn counters() -> Counters {
    Counters::default()
}

pub(crate) fn stats() -> Stats {
    Stats { uses_system: true, ..Stats::default() }
}

pub(crate) fn trim(_splits: bool) -> usize {
    0
}

pub(crate) mod controls {
    pub(crate) fn set_limit(_: Option<usize>) {}

    pub(crate) fn set_release_delay(_: Option<core::time::Duration>) {}

    pub(crate) fn flush_thread_cache() {}
}
