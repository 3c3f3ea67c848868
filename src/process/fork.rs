//! Holds every lock across `fork`, so that the child finds every heap whole.
//!
//! The caches of the threads that the child lacks stay registered. To a sweep they are threads
//! that never run again, so their objects come back like those of any quiet thread. What they had half changed
//! outside the locks is put right by `Heap::after_fork`.
//!
//! An [urgent fork](crate::sync::urgent_fork) takes no lock.
#![allow(unsafe_code, reason = "registers hooks")]

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{helper, locals, registry, state, thread};
use crate::sync::{HeldLocks, SlowMutex, Wait, urgent_fork};
use crate::sys::process::at_fork;
use crate::sys::side_stack;

/// Filled and emptied with `STARTING` held, so by one forking thread at a time.
static HELD: SlowMutex<HeldLocks<'static>> = SlowMutex::new(HeldLocks::new());

/// Only the first call does anything.
pub(crate) fn register() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the hooks are safe functions.
        unsafe { at_fork(before, in_parent, in_child) };
    }
}

extern "C" fn before() {
    if urgent_fork::begin() {
        helper::wait_until_paused();
        return;
    }
    let mut held = HeldLocks::new();
    held.hold(&state::STARTING);
    #[cfg(feature = "malloc")]
    super::fork_gate::close();
    if let Some(heap) = state::heap() {
        heap.scavenger.before_fork();
        heap.hold_locks(&mut held);
    }
    registry::hold_locks(&mut held);
    *HELD.lock() = held;
}

extern "C" fn in_parent() {
    if !urgent_fork::end() {
        #[cfg(feature = "malloc")]
        super::fork_gate::open_in_parent();
        drop_locks();
        // The fork may cost the heap its hugepages, and the program may make no other call.
        helper::wake();
    }
}

fn drop_locks() {
    let held = core::mem::replace(&mut *HELD.lock(), HeldLocks::new());
    drop(held);
}

extern "C" fn in_child() {
    let is_urgent = urgent_fork::end();
    urgent_fork::forget_other_threads();
    side_stack::forget_other_threads();
    if !is_urgent {
        #[cfg(feature = "malloc")]
        super::fork_gate::open_in_child();
        drop_locks();
    }
    #[cfg(feature = "malloc")]
    super::exit::close_saved_stderr();
    helper::forget();
    thread::forget_others();
    if let Some(heap) = state::heap() {
        let owners = &heap.caches.owners;
        owners.add(isize::from(locals::own_cache().is_some()) - owners.get() as isize);
        heap.after_fork(is_urgent);
    }
    // The child has no other thread, so only an interrupted call can have the registry.
    registry::for_each(Wait::Never, |heap| heap.after_fork(is_urgent));
    if !is_urgent {
        helper::start_in_child();
    }
}
