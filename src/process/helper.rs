//! The thread that gives memory back while the program does not allocate. It lives only while
//! there is something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;

use crate::sys::thread::{set_name, sleep_ms, spawn_detached};
use crate::tuning::TICK_MS;

pub(super) fn start() -> bool {
    spawn_detached(run)
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    set_name(c"megablock");
    loop {
        sleep_ms(TICK_MS);
        if !super::heap().is_some_and(|heap| heap.scavenger.helper_tick()) {
            return ptr::null_mut();
        }
    }
}
