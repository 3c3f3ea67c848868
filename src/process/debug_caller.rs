//! The calling thread, when the call has come through `GlobalAlloc` in a debug build. Each call tries a shortcut first.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]

use core::alloc::Layout;

use super::locals::OWN_BINS;
use super::{rust_caller, state};
use crate::heap::Caller;
use crate::heap::shortcuts::Shortcuts;
use crate::settings::Settings;

static SHORTCUTS: Shortcuts = Shortcuts::closed();

/// It has the calls of a `Caller`.
#[derive(Clone, Copy)]
pub(crate) struct ThisThread<'a>(pub &'a Settings);

impl<'a> ThisThread<'a> {
    /// For a call that has found no shortcut, perhaps since they have yet to be opened.
    fn long_way(self) -> rust_caller::ThisThread<'a> {
        if SHORTCUTS.is_closed()
            && let Some(heap) = state::heap()
            && let Some(offset) = OWN_BINS.offset_of(0)
        {
            // SAFETY: the global heap lasts, and that word has the address of the thread's bins in it, or of closed ones.
            unsafe { SHORTCUTS.open(heap, offset) };
        }
        rust_caller::ThisThread(self.0)
    }

    #[inline(always)]
    pub fn alloc(self, layout: Layout) -> *mut u8 {
        let object = SHORTCUTS.alloc(layout.size(), layout.align());
        if object as usize != 0 { object } else { self.alloc_the_long_way(layout) }
    }

    #[inline(never)]
    fn alloc_the_long_way(self, layout: Layout) -> *mut u8 {
        self.long_way().alloc(layout)
    }

    #[inline(always)]
    pub fn alloc_zeroed(self, layout: Layout) -> *mut u8 {
        let size = layout.size();
        let object = SHORTCUTS.alloc(size, layout.align());
        if object as usize == 0 {
            return self.long_way().alloc_zeroed(layout);
        }
        // SAFETY: the object was just taken, and is this long.
        unsafe { libc::memset(object as _, 0, size) as _ }
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::dealloc`.
    #[inline(always)]
    pub unsafe fn dealloc(self, object: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up the object.
        unsafe {
            if !SHORTCUTS.dealloc(object, layout.size(), layout.align()) {
                self.dealloc_the_long_way(object, layout);
            }
        }
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::dealloc`.
    #[inline(never)]
    unsafe fn dealloc_the_long_way(self, object: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up the object.
        unsafe { self.long_way().dealloc(object, layout) }
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::realloc`.
    #[inline(always)]
    pub unsafe fn realloc(self, object: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller holds the object, and gives it up once it has been copied.
        unsafe {
            let resized = SHORTCUTS.realloc(object, old, size, || self.dealloc_the_long_way(object, old));
            if resized as usize != 0 { resized } else { self.long_way().realloc(object, old, size) }
        }
    }
}
