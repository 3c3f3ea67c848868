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

/// `fork` takes the lock of the list of streams after all hooks. Its holder may wait for a stream whose holder
/// allocates, so it must be taken before the heap's locks. It is recursive.
#[cfg(all(feature = "malloc", target_env = "gnu"))]
mod streams {
    unsafe extern "C" {
        pub fn _IO_list_lock();
        pub fn _IO_list_unlock();
        pub fn _IO_list_resetlock();
    }
}

/// Only the first call does anything.
pub(crate) fn register() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the hooks are safe functions.
        unsafe { at_fork(before, in_parent, in_child) };
    }
}

extern "C" fn before() {
    #[cfg(all(feature = "malloc", target_env = "gnu"))]
    // SAFETY: one of the other two hooks follows on this thread.
    unsafe {
        streams::_IO_list_lock()
    };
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
    drop_locks();
    #[cfg(all(feature = "malloc", target_env = "gnu"))]
    // SAFETY: `before` has taken the lock.
    unsafe {
        streams::_IO_list_unlock()
    };
}

fn drop_locks() {
    let held = core::mem::replace(&mut *HELD.lock(), HeldLocks::new());
    drop(held);
}

extern "C" fn in_child() {
    drop_locks();
    #[cfg(all(feature = "malloc", target_env = "gnu"))]
    // SAFETY: the child has no other thread.
    unsafe {
        streams::_IO_list_resetlock()
    };
    #[cfg(feature = "malloc")]
    {
        super::c_caller::note_process();
        super::exit::close_saved_stderr();
    }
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
