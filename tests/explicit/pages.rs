//! Which pages a heap gets. `tests/in_guest` has hugetlb pages and several nodes.

use megablock::{Backing, FallbackCause, Heap, HeapError};

use crate::support::child::isolated;
use crate::support::kernel::{mapping_at, node_at, on_thp, thp_is_enabled, thp_size};
use crate::support::limits::{disable_thp, refuse};
use crate::support::{KIB, MIB};
use crate::{Object, new_heap, objects};

#[test]
fn a_table_lies_on_hugepages_and_counts_in_its_own_heap_alone() {
    isolated().run(|| {
        let (heap, other) = (new_heap(), new_heap());
        let table = Object::new(&heap, 256 * MIB).unwrap();
        let (counters, stats) = (heap.counters(), heap.stats());
        assert_eq!([counters.in_use, stats.total.in_use, stats.kernel.unwrap().total()], [table.size; 3]);
        assert_eq!(on_thp() >= table.size / 100 * 95, thp_is_enabled(), "{stats}");
        assert_eq!((other.counters().resident, other.stats().kernel.unwrap().total()), (0, 0));
        assert!(heap == table.heap && heap != other);
    });
}

#[test]
fn a_preferred_backing_falls_back_and_a_required_one_fails() {
    isolated().before_start(disable_thp).run(|| {
        let heap = new_heap();
        let _held = objects(&heap, 4 * KIB, thp_size().max(8 * MIB));
        let step = heap.stats().fallbacks[0];
        assert_eq!((step.from, step.to), (Backing::Thp, Backing::Small));
        let error = Heap::builder().require_pages(Backing::Thp).build().unwrap_err();
        assert!(
            matches!(error, HeapError::NoPages { backing: Backing::Thp, cause, .. } if cause == step.cause)
        );
        assert!(error.to_string().contains("THP is "), "{error}");
    });
}

#[test]
fn required_thps_serve_the_first_byte_and_are_never_split() {
    isolated().run(|| {
        let built = Heap::builder().require_pages(Backing::Thp).build();
        assert_eq!(built.is_ok(), thp_is_enabled());
        let Ok(heap) = built else { return };
        let first = Object::new(&heap, 8).unwrap();
        drop(objects(&heap, 100 * KIB, 16 * MIB));
        heap.trim_splitting_hugepages();
        assert!(mapping_at(first.addr()).unwrap().thp > 0 && heap.stats().kernel.unwrap().small == 0);

        // Once the backing is gone, an allocation that needs more of it fails.
        disable_thp();
        crate::support::eventually("the heap notices", || {
            heap.trim();
            Object::new(&heap, 256 * MIB).is_none()
        });
        let cause = FallbackCause::ThpDisabledForProcess;
        assert!(
            matches!(heap.last_failure(), Some(HeapError::NoPages { cause: found, .. }) if found == cause)
        );
    });
}

#[test]
fn each_choice_of_nodes_works_on_the_node_that_the_thread_has() {
    let node = node_at(crate::support::addr(&*std::hint::black_box(Box::new(1))));
    for builder in [Heap::builder().node(node), Heap::builder().prefer_node(node)] {
        let heap = builder.build().unwrap();
        let object = Object::new(&heap, MIB).unwrap();
        assert_eq!((node_at(object.addr()), heap.stats().node(node).in_use), (node, MIB));
    }
}

#[test]
fn a_container_that_hides_memory_policies_allows_only_a_choice_that_is_none() {
    let hide =
        || [libc::SYS_get_mempolicy, libc::SYS_mbind].into_iter().for_each(|call| refuse(call, libc::EPERM));
    isolated().before_start(hide).run(|| {
        let has_one_node = !std::fs::exists("/sys/devices/system/node/node1").unwrap();
        for builder in [Heap::builder().node(0), Heap::builder().interleave()] {
            assert_eq!(builder.build().err(), (!has_one_node).then_some(HeapError::NoMemoryPolicy));
        }
        assert!(Heap::builder().node(1).build().is_err() && Object::new(&new_heap(), MIB).is_some());
    });
}
