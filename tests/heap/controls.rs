//! What a running program can change.

use std::time::Duration;

use megablock::counters;

use crate::support::child::{Isolated, isolated};
use crate::support::kernel::{is_helper_parked, resident};
use crate::support::{KIB, MIB, eventually, objects};

/// A case whose heap puts nothing on small pages. How much it otherwise does depends on the clock, and an offer gives
/// those pages up, whatever the delay.
fn on_whole_hugepages() -> Isolated {
    isolated().env("MEGABLOCK_SPLIT", "0")
}

#[test]
fn a_limit_can_be_lowered_lifted_and_reset() {
    // A call does not wait for a helper that is preempted in the middle of a tick.
    let alone = on_whole_hugepages().env("MEGABLOCK_BACKGROUND", "0");
    alone.env("MEGABLOCK_LIMIT", "4G").env("MEGABLOCK_RELEASE_DELAY", "1 h").run(|| {
        drop(objects(KIB, 128 * MIB));
        assert!(resident() > 128 * MIB);
        megablock::set_limit(64 * MIB);
        // The process has a little memory outside the heap.
        assert!(resident() < 67 * MIB, "{} MiB", resident() / MIB);
        assert_eq!(megablock::stats().limit, Some(64 * MIB));
        megablock::set_limit(0);
        drop(objects(KIB, 128 * MIB));
        assert!(resident() > 128 * MIB && counters().limit.is_none());
        megablock::reset_limit();
        assert_eq!(counters().limit, Some(4 << 30));
    });
}

#[test]
fn a_new_delay_wakes_the_helper_for_memory_that_is_free_already() {
    on_whole_hugepages().env("MEGABLOCK_RELEASE_DELAY", "Never").run(|| {
        for _ in 0..2 {
            drop(objects(KIB, 64 * MIB));
            eventually("the helper has nothing to do", is_helper_parked);
            assert!(resident() > 64 * MIB);
            megablock::set_release_delay(Duration::ZERO);
            eventually("the memory is back", || resident() < 16 * MIB);
            megablock::reset_release_delay();
        }
    });
}

#[test]
fn a_flush_gives_back_what_the_thread_has_cached() {
    isolated().run(|| {
        let free_in = |size| {
            megablock::stats().size_classes.iter().find(|class| class.size == size).map(|class| class.free)
        };
        drop(objects(20 * KIB, 80 * KIB));
        assert!(free_in(20 * KIB).is_some_and(|free| free >= 40 * KIB));
        megablock::flush_thread_cache();
        assert_eq!(free_in(20 * KIB), None);
    });
}
