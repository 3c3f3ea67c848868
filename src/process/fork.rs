//! Holds every lock across `fork`, so that the child finds the heap whole.
//!
//! The caches of the threads that the child lacks stay registered. To a sweep they are threads
//! that never run again, so their objects come back like those of any quiet thread.
#![allow(unsafe_code, reason = "registers hooks before main")]

use crate::sync::{HeldLocks, Mutex};
use crate::sys::process::at_fork;

/// Filled and emptied with `STARTING` held, so by one forking thread at a time.
static HELD: Mutex<HeldLocks> = Mutex::new(HeldLocks::new());

/// Hooks that are registered early take their locks last and drop them first, so the program's own
/// hooks may allocate. Registering at the first allocation could also deadlock inside such a hook.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static REGISTER: extern "C" fn() = register;

/// A linker drops an object file that nothing refers to, with its constructors.
pub(super) fn keep_linked() {
    core::hint::black_box(&REGISTER);
}

extern "C" fn register() {
    // SAFETY: the hooks are safe functions.
    unsafe { at_fork(before, in_parent, in_child) };
}

extern "C" fn before() {
    let mut held = HeldLocks::new();
    held.hold(&super::STARTING);
    if let Some(heap) = super::heap() {
        heap.hold_locks(&mut held);
    }
    *HELD.lock() = held;
}

extern "C" fn in_parent() {
    let held = core::mem::replace(&mut *HELD.lock(), HeldLocks::new());
    drop(held);
}

extern "C" fn in_child() {
    in_parent();
    super::heap().inspect(|heap| heap.scavenger.after_fork());
}
