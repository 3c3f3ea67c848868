//! The one thread that scavenges all explicit heaps. Like the global heap's, it lives only while one of them
//! has something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;

use super::registry;
use crate::heap::Heap;
use crate::process::helper_thread::HelperThread;
use crate::process::load::origin;
use crate::sync::{Duty, Wait};

static DUTY: Duty = Duty::new();
pub(in crate::process) static THREAD: HelperThread = HelperThread::new();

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
        if !THREAD.work(round) && DUTY.try_end() {
            break;
        }
    }
    ptr::null_mut()
}

/// Says whether any heap has work left.
fn round() -> bool {
    let is_last = crate::process::ending::has_outlived_the_program();
    let mut has_work = false;
    let visit = |heap: &Heap| {
        if is_last {
            heap.scavenger.finish_without_helper();
        } else {
            has_work |= heap.scavenger.helper_tick();
        }
    };
    let has_seen_all = registry::visit_each(|heap| heap.scavenger.wants_helper(), visit).is_some();
    has_work || !has_seen_all
}

/// Ends the thread, and does the work that it had left.
pub(in crate::process) fn finish() {
    THREAD.stop();
    // This comes first, so that a heap that calls later gets a new thread.
    DUTY.reset();
    registry::for_each(Wait::Forever, |heap| {
        if heap.scavenger.has_work() {
            heap.scavenger.finish_without_helper();
        }
    });
}

/// For a forked child, which has no helper.
pub(in crate::process) fn forget() {
    THREAD.forget();
    DUTY.reset();
}
