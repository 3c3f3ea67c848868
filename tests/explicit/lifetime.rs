//! What a heap costs, and that all of it goes back.

use std::time::Duration;

use megablock::Heap;

use crate::support::child::isolated;
use crate::support::kernel::{mappings, on_thp, resident, status, thread_count};
use crate::support::limits::forbid;
use crate::support::{KIB, MIB, eventually};
use crate::{Object, helpers, new_heap, objects, resident_in};

fn footprint() -> [usize; 4] {
    [resident(), status("VmSize:"), status("VmPTE:"), mappings().len() * KIB]
}

#[test]
fn twenty_thousand_heaps_come_and_go_with_no_growth() {
    // The helper's stack and its arena in `malloc` would count as growth.
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let round = |index: usize| {
            let heap = Heap::builder().limit([usize::MAX, MIB, 64 * MIB][index % 3]).build().unwrap();
            drop([24, 40 * KIB].map(|size| Object::new(&heap, size).unwrap()));
        };
        let (lasting, _) = (Object::new(&new_heap(), 100), footprint());
        (0..100).for_each(round);
        let before = footprint();
        (0..20_000).for_each(round);
        let after = footprint();
        assert!(
            after.iter().zip(before).all(|(&after, before)| after <= before + 64 * KIB),
            "{before:?} {after:?}"
        );
        drop(lasting);
    });
}

#[test]
fn the_last_handle_takes_every_page_with_it_even_those_in_use() {
    isolated().run(|| {
        let (before, heap) = (resident(), new_heap());
        let held = [2 * KIB, 100 * KIB, 20 * MIB].map(|size| objects(&heap, size, 40 * MIB));
        let addresses = held.each_ref().map(|held| held[0].addr());
        for object in held.into_iter().flatten().map(std::mem::ManuallyDrop::new) {
            // SAFETY: the object is never used or dropped, so its handle is dropped only here.
            drop(unsafe { std::ptr::read(&raw const object.heap) });
        }
        assert!(resident() > before + 100 * MIB);
        std::thread::spawn(move || drop(heap)).join().unwrap();
        assert!(resident() < before + 2 * MIB);
        assert!(!mappings().iter().any(|mapping| addresses.iter().any(|addr| mapping.range.contains(addr))));
    });
}

#[test]
fn a_thousand_small_heaps_take_no_hugepages() {
    isolated().run(|| {
        let (before, thp_before) = (resident(), on_thp());
        let use_one = |heap| [24, 200, 3000, 40 * KIB].map(|size| Object::new(&heap, size).unwrap());
        let held: Vec<_> = (0..1000).map(|_| use_one(new_heap())).collect();
        let (each, page) = ((resident() - before) / held.len(), mappings()[0].page_size);
        assert!(each < 64 * KIB + 24 * page && on_thp() <= thp_before + 8 * MIB, "{each}");
    });
}

#[test]
fn one_helper_scavenges_many_heaps_and_ends_with_the_last() {
    isolated().run(|| {
        let (before, heaps) = (resident(), [(); 60].map(|()| new_heap()));
        let kept = heaps.each_ref().map(|heap| Object::new(heap, 1000));
        let use_each = |index: usize| {
            let (size, bytes) = [(4 * KIB, 3 * MIB), (100 * KIB, 2 * MIB), (4 * KIB, 12 * MIB)][index % 3];
            drop(objects(&heaps[index], size, bytes));
        };
        // The caches of a thread that has exited are swept too.
        std::thread::scope(|scope| scope.spawn(|| (0..30).for_each(use_each)).join().unwrap());
        (30..60).for_each(use_each);
        eventually("one helper runs", || helpers() == 1);
        eventually("the memory is back", || resident() < before + heaps.len() * 600 * KIB);
        eventually("the helper has parked", crate::support::kernel::is_helper_parked);
        drop((kept, heaps));
        eventually("the helper has ended", || helpers() == 0);
    });
}

#[test]
fn with_no_release_delay_only_a_trim_gives_memory_back() {
    isolated().run(|| {
        let [keeping, releasing] = [Duration::MAX, Duration::ZERO]
            .map(|delay| Heap::builder().release_delay(delay).build().unwrap());
        drop([&keeping, &releasing].map(|heap| objects(heap, 8 * KIB, 64 * MIB)));
        eventually("one heap has released its memory", || resident_in(&releasing) < 4 * MIB);
        assert!(keeping.counters().cached >= 64 * MIB && keeping.trim() >= 64 * MIB);
        assert_eq!((resident_in(&keeping), keeping.counters().in_use), (0, 0));
    });
}

#[test]
fn the_settings_of_a_sandbox_hold_for_explicit_heaps() {
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let (threads, _first) = (thread_count(), new_heap());
        [libc::SYS_clone, libc::SYS_clone3, libc::SYS_mincore].into_iter().for_each(forbid);
        let heap = new_heap();
        drop([200, 100 * KIB].map(|size| objects(&heap, size, 32 * MIB)));
        assert!(heap.trim() > 0 && thread_count() == threads);
    });
}

#[test]
fn a_small_heap_that_was_dropped_empty_serves_the_next_with_no_trace_of_its_objects() {
    isolated().run(|| {
        for _ in 0..3 {
            let used = objects(&new_heap(), 1000, MIB);
            let heap = used[0].heap.clone();
            std::thread::spawn(|| drop(used)).join().unwrap();
            drop(heap);
        }
        let before = resident();
        let next = new_heap();
        let counters = next.counters();
        assert_eq!((counters.in_use, counters.released), (0, 0));
        assert!(counters.peak_resident <= counters.resident && next.stats().size_classes.is_empty());
        let used = objects(&next, 1000, MIB);
        assert!(resident() < before + 256 * KIB, "its pages were not kept");
        drop((used, next));
        let other = Heap::builder().limit(64 * MIB).build().unwrap();
        assert_eq!(other.stats().total.cached, 0, "other settings got its pages");
        assert!(megablock::trim() >= MIB && resident() < before - 512 * KIB);
    });
}

#[test]
fn an_earlier_heap_takes_no_room_from_the_limit_of_the_next() {
    isolated().run(|| {
        let limited = || Heap::builder().limit(4 * MIB).build().unwrap();
        drop(Object::new(&limited(), 8));
        let heap = limited();
        let both = [(); 2].map(|()| Object::new(&heap, 2 * MIB));
        assert!(both.iter().all(Option::is_some));
    });
}

#[test]
fn the_spare_heaps_have_a_bound_on_their_sum() {
    isolated().run(|| {
        let before = (new_heap(), resident()).1;
        let heaps = [(); 50].map(|()| new_heap());
        let all: Vec<_> = heaps.iter().map(|heap| objects(heap, 1000, MIB + MIB / 2)).collect();
        drop((all, heaps));
        assert!(resident() < before + 10 * MIB);
    });
}
