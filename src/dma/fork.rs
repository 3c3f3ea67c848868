//! Tells whether something was made in this process or in one that it was forked from.
#![allow(unsafe_code, reason = "registers a fork hook")]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::sys::process::at_fork;

static FORKS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(usize);

impl Generation {
    pub fn current() -> Self {
        // This is not a `Once`, on which a forked child could wait for ever. A second hook does no
        // harm.
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        extern "C" fn nothing() {}
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Relaxed);
        }
        if !IS_HOOKED.load(Relaxed) {
            // SAFETY: the hooks are safe functions.
            unsafe { at_fork(nothing, nothing, count_fork) };
            IS_HOOKED.store(true, Relaxed);
        }
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
