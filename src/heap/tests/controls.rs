//! Changes of the release delay and of the limit while the heap runs.

use core::time::Duration;

use super::*;
use crate::heap::tuning::EVIDENCE_LIFE_MS;

/// 64 MiB of free hugepages, and as much between survivors.
fn leave_free_memory(kernel: &Simulated, thread: Thread) {
    let (small, large) = (filled(thread, 4096, 16 << 10), filled(thread, MBLOCK, 64));
    thin_out(kernel, thread, 4096, small, 64);
    free(thread, MBLOCK, large);
}

#[test]
fn memory_goes_back_after_the_chosen_delay_and_not_before() {
    for delay_ms in [0, 500, 5000, 9000, 120_000] {
        with_thread(|kernel, heap, thread| {
            heap.scavenger.set_delay(Some(Duration::from_millis(delay_ms)));
            leave_free_memory(kernel, thread);
            wait(kernel, heap, delay_ms - delay_ms / 16);
            // With no delay, the free hugepages have gone inside the frees.
            let least = if delay_ms == 0 { 62 } else { 126 };
            assert!(charged(kernel).0 >= least, "{delay_ms} ms: too eager");
            wait(kernel, heap, delay_ms / 4 + 1000);
            assert!(charged(kernel).0 <= 8, "{delay_ms} ms: {:?}", charged(kernel));
            assert!(!wait(kernel, heap, delay_ms + 8000), "{delay_ms} ms: the helper never stops");
        });
    }
}

#[test]
fn never_needs_no_helper_and_can_be_undone() {
    with_thread(|kernel, heap, thread| {
        heap.scavenger.set_delay(Some(Duration::MAX));
        leave_free_memory(kernel, thread);
        assert!(!wait(kernel, heap, 20_000) && charged(kernel).0 >= 126);
        heap.scavenger.set_delay(None);
        assert!(heap.shared.scheduler.has_work());
        assert!(!wait(kernel, heap, 8000) && charged(kernel).0 <= 8);
    });
}

#[test]
fn a_new_limit_acts_at_once_whatever_the_delay_and_the_cgroups_comes_back() {
    with_thread(|kernel, heap, thread| {
        kernel.machine().start_under_limit(1000 * MBLOCK);
        heap.scavenger.set_delay(Some(Duration::MAX));
        leave_free_memory(kernel, thread);
        let set = |limit| {
            heap.scavenger.set_limit(limit);
            heap.scavenger.poll();
            heap.scavenger.limit()
        };
        assert!(set(Some(usize::MAX)).is_none() && charged(kernel).0 >= 126);
        for mib in [32, 8] {
            assert_eq!(set(Some(mib * MBLOCK)), Some(mib * MBLOCK));
            assert!(charged(kernel).0 <= mib, "{:?} under {mib} MiB", charged(kernel));
        }
        kernel.machine().cgroup_limit = 100 * MBLOCK;
        kernel.machine().now_ms += EVIDENCE_LIFE_MS;
        assert_eq!(set(None), Some(90 * MBLOCK));
    });
}
