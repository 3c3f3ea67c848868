//! The one thread that scavenges all explicit heaps. Like the global heap's, it lives only while one of them
//! has something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;

use super::registry;
use crate::process::helper_thread::HelperThread;
use crate::process::load::origin;
use crate::sync::{Duty, Wait};

static DUTY: Duty = Duty::new();
static THREAD: HelperThread = HelperThread::new();

pub(super) fn start() -> bool {
    DUTY.call(|| {
        if origin().is_some_and(|origin| origin.loader.is_busy()) {
            registry::for_each(Wait::Never, |heap| {
                if heap.scavenger.has_work() {
                    heap.scavenger.release_hugepages_now();
                }
            });
            return false;
        }
        THREAD.spawn(run)
    })
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    DUTY.begin_round();
    THREAD.settle_in(c"megablock-heaps");
    while THREAD.wait_for_tick() {
        DUTY.begin_round();
        let mut has_work = false;
        registry::visit_each(
            |heap| heap.scavenger.wants_helper(),
            |heap| has_work |= heap.scavenger.helper_tick(),
        );
        if !has_work && DUTY.try_end() {
            break;
        }
    }
    ptr::null_mut()
}

/// Ends the thread, and does the work that it had left.
pub(in crate::process) fn finish() {
    THREAD.stop();
    // This comes first, so that a heap that calls later gets a new thread.
    DUTY.reset();
    registry::for_each(Wait::Forever, |heap| {
        if heap.scavenger.has_work() {
            heap.scavenger.trim();
            heap.scavenger.finish();
            heap.scavenger.helper_quits();
        }
    });
}

/// For a forked child, which has no helper.
pub(in crate::process) fn forget() {
    THREAD.forget();
    DUTY.reset();
}
