//! The hard limit, the reserve, and settings that cannot be met.

use std::thread;

use megablock::{Backing, FallbackCause, Heap, HeapError};

use crate::support::child::isolated;
use crate::support::kernel::{resident, status, thp_size};
use crate::support::limits::set_limit;
use crate::support::{GIB, KIB, MIB};
use crate::{Object, churn, fill, new_heap, objects, resident_in, slots};

fn limited(bytes: usize) -> Heap {
    Heap::builder().limit(bytes).build().unwrap()
}

#[test]
fn objects_of_any_size_fill_the_limit_and_no_more() {
    isolated().run(|| {
        for limit in [4 * MIB, 5 * MIB, 24 * MIB, 64 * MIB] {
            let heap = limited(limit);
            for size in [256, 4 * KIB, 64 * KIB, MIB, 256, limit] {
                let held = fill(&heap, size);
                assert!(
                    (limit / 100 * 85..=limit).contains(&(held.len() * size)),
                    "{size}: {}",
                    heap.stats()
                );
                assert!(resident_in(&heap).max(heap.counters().resident) <= limit, "{}", heap.stats());
                let failure = heap.last_failure().unwrap();
                assert!(matches!(failure, HeapError::OverLimit { bytes, .. } if bytes == size), "{failure}");
            }
            assert!(heap.counters().peak_resident <= limit && heap.counters().limit == Some(limit));
        }
    });
}

#[test]
fn a_higher_limit_never_holds_less() {
    let limits =
        [MIB, 3 * MIB, 4 * MIB - 8 * KIB, 4 * MIB, 4 * MIB + 8 * KIB, 5 * MIB, 6 * MIB, 31 * MIB, 32 * MIB];
    for size in [72, 3000, 33 * KIB, 600 * KIB, MIB + 1, 3 * MIB] {
        let held = limits.map(|limit| fill(&limited(limit), size).len());
        assert!(held.is_sorted(), "{size}: {held:?}");
    }
}

#[test]
fn at_the_limit_free_halves_of_hugepages_serve_objects_of_any_size() {
    for (first, then) in [(MIB, 256), (256, MIB), (MIB, 100 * KIB)] {
        let heap = limited(64 * MIB);
        let mut held = fill(&heap, first);
        held.retain(|object| (object.addr() / MIB).is_multiple_of(2));
        let mut more = fill(&heap, then);
        assert!(more.len() * then >= 28 * MIB && resident_in(&heap) <= 64 * MIB, "{then}: {}", heap.stats());
        for object in more.iter_mut().filter(|_| then == MIB) {
            assert!(object.resize(MIB / 2) && object.resize(MIB));
        }
    }
}

#[test]
fn a_try_for_hugetlb_pages_that_fails_takes_no_room_from_other_threads() {
    for _ in 0..100 {
        let heap = Heap::builder().pages(Backing::Huge1G).limit(GIB).build().unwrap();
        let start = std::sync::Barrier::new(4);
        let allocate = || (start.wait(), drop(objects(&heap, 100 * KIB, 400 * KIB)));
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(allocate)));
    }
}

#[test]
fn a_tiny_limit_counts_objects_and_takes_no_hugepage() {
    for limit in [8 * KIB, 256 * KIB, MIB, 3 * MIB] {
        let heap = limited(limit);
        for size in [64, 8 * KIB, limit, 64] {
            assert_eq!(fill(&heap, size).len(), limit / size);
        }
        let mut growing = Object::new(&heap, 8).unwrap();
        assert!((4..=limit.ilog2()).all(|shift| growing.resize(1 << shift)) && growing.resize(limit));
        assert!(!growing.resize(limit + 1) && Object::new(&heap, 1).is_none());
        assert!(growing.resize(limit / 2) && Object::new(&heap, limit / 2).is_some());
        let stats = heap.stats();
        assert_eq!(stats.backing(Backing::Small), stats.total);
        // So small a heap never asks for a larger THP.
        let cause = (thp_size() == 2 * MIB).then_some(FallbackCause::OverLimit);
        assert_eq!(stats.fallbacks.first().map(|step| step.cause), cause);
    }
}

#[test]
fn an_object_grows_up_to_the_limit_and_survives_a_refusal() {
    isolated().run(|| {
        let heap = limited(64 * MIB);
        let mut object = Object::new(&heap, 20 * MIB).unwrap();
        assert!(object.resize(40 * MIB) && object.resize(64 * MIB));
        assert!(
            ![64 * MIB + 1, GIB, 1 << 45, isize::MAX as usize - 8]
                .into_iter()
                .any(|size| object.resize(size))
        );
        assert!(object.resize(MIB) && Object::new(&heap, 60 * MIB).is_some());
    });
}

#[test]
fn threads_at_the_limit_never_exceed_it_and_lose_none_of_it() {
    isolated().run(|| {
        for limit in [2 * MIB, 12 * MIB, 48 * MIB] {
            let heap = &limited(limit);
            thread::scope(|scope| {
                (0..4).for_each(|seed| _ = scope.spawn(move || churn(heap, &mut slots(400), seed, 6000)));
            });
            assert!(
                heap.last_failure().is_some() && (limit < 4 * MIB || heap.counters().peak_resident <= limit)
            );
            assert!(Object::new(heap, limit).is_some(), "{}", heap.stats());
        }
    });
}

#[test]
fn a_reserve_is_resident_from_the_start_until_the_drop() {
    isolated().run(|| {
        let before = resident();
        let heap = Heap::builder().reserve(32 * MIB).limit(32 * MIB).build().unwrap();
        assert_eq!(resident_in(&heap), 32 * MIB);
        assert_eq!(fill(&heap, MIB).len(), 32);
        heap.trim_splitting_hugepages();
        assert_eq!(resident_in(&heap), 32 * MIB);
        drop(heap);
        assert!(resident() < before + MIB);
    });
}

#[test]
fn settings_that_cannot_be_met_name_the_fix() {
    let builder = Heap::builder;
    for (builder, expected) in [
        (builder().limit(0), "its limit is 0 B; raise that"),
        (builder().require_pages(Backing::Huge1G).limit(512 * MIB), "raise that to at least 1 GiB"),
        (builder().reserve(2 * GIB).limit(GIB), "its reserve of 2 GiB exceeds its limit of 1 GiB; lower"),
        (builder().reserve(usize::MAX), "and the machine has"),
        (builder().node(1023), "node 1023: the usable nodes are [0"),
        (builder().prefer_node(u32::MAX), "choose one of those"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(!builder().limit(usize::MAX).build().unwrap().stats().is_limit_hard);
    let stats = builder().node(0).interleave().limit(GIB).build().unwrap().stats();
    assert!(stats.to_string().contains("the hard limit is 1 GiB"), "{stats}");
}

#[test]
fn without_addresses_a_build_or_an_allocation_fails_and_leaves_nothing() {
    isolated().run(|| {
        let heap = new_heap();
        drop(objects(&heap, 100, KIB));
        let (size, mut outcomes) = (status("VmSize:"), [0; 2]);
        for room in (0..4 * MIB).step_by(128 * KIB).rev() {
            set_limit(libc::RLIMIT_AS, size + room);
            let built = Heap::builder().build();
            assert!(!built.as_ref().is_err_and(|error| !error.to_string().contains("ulimit -v")));
            outcomes[usize::from(built.is_ok())] += 1;
            drop(built);
            assert_eq!(status("VmSize:"), size);
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0 && Object::new(&heap, 64 * MIB).is_none());
        assert!(matches!(
            heap.last_failure(),
            Some(HeapError::NoPages { cause: FallbackCause::Refused, .. })
        ));
        assert!(Object::new(&heap, 100).is_some());
    });
}
