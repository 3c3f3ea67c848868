//! The thread that gives memory back while the program does not allocate. It lives only while
//! there is something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::load::origin;
use crate::sys::thread::{self, futex_wait, futex_wake_one};
use crate::tuning::{HELPER_EXIT_MS, TICK_MS};

const NONE: u32 = 0;
const STARTING: u32 = u32::MAX;

/// The kernel's id of the newest helper, which may have ended, or one of the values above.
static ID: AtomicU32 = AtomicU32::new(NONE);
/// Not zero while the helper is told to quit.
static QUIT: AtomicU32 = AtomicU32::new(0);

pub(super) fn start() -> bool {
    let Some(origin) = origin() else { return false };
    if origin.loader.is_busy() {
        super::heap().inspect(|heap| heap.scavenger.release_hugepages_now());
        return false;
    }
    let before = ID.swap(STARTING, Relaxed);
    let has_started = origin.scheduling.spawn(run);
    if !has_started {
        ID.store(before, Relaxed);
    }
    has_started
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    ID.store(thread::id(), Relaxed);
    let (Some(origin), Some(heap)) = (origin(), super::heap()) else { return ptr::null_mut() };
    origin.scheduling.settle_in(c"megablock");
    loop {
        futex_wait(&QUIT, 0, Some(TICK_MS));
        if QUIT.load(Relaxed) != 0 {
            heap.scavenger.helper_quits();
            return ptr::null_mut();
        }
        if !heap.scavenger.helper_tick() {
            return ptr::null_mut();
        }
    }
}

/// Ends the helper, and waits until the kernel no longer counts it as a thread of the process.
pub(super) fn stop() {
    let id = || ID.load(Relaxed);
    if id() == NONE {
        return;
    }
    QUIT.store(1, Relaxed);
    futex_wake_one(&QUIT);
    // The wait has an end, since the id of a helper that ended long ago may be another thread's now.
    let deadline_ms = thread::now_ms() + HELPER_EXIT_MS;
    while (id() == STARTING || thread::exists(id())) && thread::now_ms() < deadline_ms {
        thread::sleep_us(50);
    }
    forget();
}

/// For when there is no helper, as in a forked child.
pub(super) fn forget() {
    ID.store(NONE, Relaxed);
    QUIT.store(0, Relaxed);
}
