//! The thread that gives memory back while the program does not allocate. It lives only while
//! there is something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;

use super::helper_thread::HelperThread;
use super::load::origin;

pub(super) static THREAD: HelperThread = HelperThread::new();

pub(super) fn start() -> bool {
    if origin().is_some_and(|origin| origin.loader.is_busy()) {
        super::heap().inspect(|heap| heap.scavenger.release_hugepages_now());
        return false;
    }
    THREAD.spawn(run)
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    THREAD.settle_in(c"megablock");
    let Some(heap) = super::heap() else { return ptr::null_mut() };
    while THREAD.wait_for_tick() {
        let tick = || {
            if super::ending::has_outlived_the_program() {
                heap.scavenger.finish_without_helper();
                return false;
            }
            heap.scavenger.helper_tick()
        };
        if !THREAD.work(tick) {
            return ptr::null_mut();
        }
    }
    heap.scavenger.helper_quits();
    ptr::null_mut()
}
