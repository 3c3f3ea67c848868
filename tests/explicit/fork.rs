//! A forked child has a copy of each heap, whatever the other threads were doing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use megablock::Heap;
use megablock::mblock::MBlockAllocator;

use crate::support::child::{forked, isolated};
use crate::support::kernel::resident;
use crate::support::{KIB, MIB, eventually};
use crate::{Object, churn, helpers, new_heap, objects, slots};

#[test]
fn forks_while_heaps_are_used_made_and_dropped() {
    isolated().run(|| {
        let (heap, mblocks) =
            (Heap::builder().limit(256 * MIB).build().unwrap(), MBlockAllocator::builder().build().unwrap());
        let (mut held, done) = (slots(50), AtomicBool::new(false));
        let until_done = |work: &dyn Fn(u64)| (0..).take_while(|_| !done.load(Relaxed)).for_each(work);
        churn(&heap, &mut held, 0, 200);
        thread::scope(|scope| {
            scope.spawn(|| until_done(&|seed| churn(&heap, &mut slots(20), seed, 200)));
            scope.spawn(|| until_done(&|seed| churn(&new_heap(), &mut slots(5), seed, 5)));
            scope.spawn(|| until_done(&|_| _ = (mblocks.allocate(3), mblocks.trim(), heap.trim())));
            let mut child = |seed| {
                churn(&heap, &mut held, seed, 100);
                heap.trim();
                assert!(mblocks.allocate(2).is_ok() && Object::new(&new_heap(), 100).is_some());
            };
            let failure = (0..100).map(|seed| forked(|| child(seed))).find(|status| !status.success());
            done.store(true, Relaxed);
            assert_eq!(failure, None);
        });
    });
}

#[test]
fn a_child_scavenges_and_drops_its_copy_and_the_parent_keeps_its_own() {
    isolated().env("MEGABLOCK_BACKGROUND", "1").run(|| {
        let (before, heap) = (resident(), new_heap());
        let mut held = Some(objects(&heap, 8 * KIB, 96 * MIB));
        drop(objects(&heap, 8 * KIB, 32 * MIB));
        eventually("the helper runs", || helpers() == 1);
        let child = || {
            drop(held.take());
            eventually("the child's memory is back", || resident() < before + 8 * MIB);
        };
        assert!(forked(child).success());
        assert!(heap.counters().in_use >= 95 * MIB);
        drop(held);
    });
}
