//! The one thread that scavenges all explicit heaps. Like the global heap's, it lives only while one of them
//! has something to release or to collapse, never allocates, and takes no signals.

use core::ffi::c_void;
use core::ptr;

use super::registry;
use crate::process::load::origin;
use crate::sync::{Duty, Wait};
use crate::sys::thread::sleep_us;
use crate::tuning::TICK_MS;

static DUTY: Duty = Duty::new();

pub(super) fn start() -> bool {
    DUTY.call(|| {
        let Some(origin) = origin() else { return false };
        if origin.loader.is_busy() {
            registry::for_each(Wait::Never, |heap| {
                if heap.scavenger.has_work() {
                    heap.scavenger.release_hugepages_now();
                }
            });
            return false;
        }
        origin.scheduling.spawn(run)
    })
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    DUTY.begin_round();
    origin().inspect(|origin| origin.scheduling.settle_in(c"megablock-heaps"));
    loop {
        sleep_us(TICK_MS * 1000);
        DUTY.begin_round();
        let mut has_work = false;
        registry::visit_each(
            |heap| heap.scavenger.wants_helper(),
            |heap| has_work |= heap.scavenger.helper_tick(),
        );
        if !has_work && DUTY.try_end() {
            return ptr::null_mut();
        }
    }
}

/// For a forked child, which has no helper.
pub(in crate::process) fn forget() {
    DUTY.reset();
}
