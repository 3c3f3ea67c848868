//! Holds every lock across `fork`, so that the child finds every heap whole.
//!
//! The caches of the threads that the child lacks stay registered. To a sweep they are threads
//! that never run again, so their objects come back like those of any quiet thread.
#![allow(unsafe_code, reason = "registers hooks")]

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::explicit;
use crate::sync::{HeldLocks, SlowMutex, Wait};
use crate::sys::process::at_fork;

/// Filled and emptied with `STARTING` held, so by one forking thread at a time.
static HELD: SlowMutex<HeldLocks> = SlowMutex::new(HeldLocks::new());

/// Only the first call does anything.
pub(crate) fn register() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the hooks are safe functions.
        unsafe { at_fork(before, in_parent, in_child) };
    }
}

extern "C" fn before() {
    let mut held = HeldLocks::new();
    held.hold(&super::STARTING);
    if let Some(heap) = super::heap() {
        heap.scavenger.before_fork();
        heap.hold_locks(&mut held);
    }
    explicit::registry::hold_locks(&mut held);
    *HELD.lock() = held;
}

extern "C" fn in_parent() {
    let held = core::mem::replace(&mut *HELD.lock(), HeldLocks::new());
    drop(held);
}

extern "C" fn in_child() {
    in_parent();
    #[cfg(feature = "malloc")]
    super::c_caller::note_process();
    super::helper::THREAD.forget();
    explicit::helper::forget();
    explicit::numbers::forget_other_holders();
    if let Some(heap) = super::heap() {
        let owners = &heap.caches.owners;
        owners.add(isize::from(super::own_cache().is_some()) - owners.get() as isize);
        heap.scavenger.after_fork();
    }
    explicit::registry::for_each(Wait::Forever, |heap| heap.scavenger.after_fork());
}
