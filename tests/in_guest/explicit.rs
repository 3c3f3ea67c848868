//! Explicit heaps and raw MBlocks on two nodes and on hugetlb pages, with the kernel as the witness.

use allocator_api2::vec::Vec as VecIn;
use megablock::mblock::MBlockAllocator;
use megablock::{Backing, FallbackCause, Heap, HeapError};

use crate::guest::{hide, pages_taken, set_pools, strays};
use crate::support::child::{forked, isolated};
use crate::support::kernel::{node_at, page_size_at};
use crate::support::limits::{refuse, run_on_cpu};
use crate::support::{GIB, KIB, MIB, addr};

type Object = VecIn<u8, Heap>;

/// Only the first page is touched, since the guest is slow to fault.
fn object(heap: &Heap, size: usize) -> Option<Object> {
    let mut object = VecIn::new_in(heap.clone());
    object.try_reserve_exact(size).ok()?;
    object.push(1);
    Some(object)
}

fn assortment(heap: &Heap) -> Vec<Object> {
    let sizes = [(400, 2000), (100 * KIB, 40), (4 * MIB, 2)];
    sizes.into_iter().flat_map(|(size, count)| (0..count).map(move |_| object(heap, size).unwrap())).collect()
}

fn cause_of(error: Option<HeapError>) -> FallbackCause {
    match error {
        Some(HeapError::NoPages { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

guest_tests! {
    fn a_table_gets_a_1_gib_page_of_the_other_node_under_its_budget() {
        isolated().before_start(|| run_on_cpu(0)).run(|| {
            let builder = Heap::builder().require_pages(Backing::Huge1G).node(1).limit(GIB);
            let heap = builder.build().unwrap();
            let table = object(&heap, 900 * MIB).unwrap();
            assert_eq!((page_size_at(addr(&*table)), node_at(addr(&*table)), pages_taken(GIB)), (GIB, 1, [0, 1]));
            assert!(object(&heap, 200 * MIB).is_none());
            assert!(matches!(heap.last_failure(), Some(HeapError::OverLimit { .. })));
            assert_eq!(strays(&assortment(&heap), 1), 0);

            assert_eq!(cause_of(builder.build().err()), FallbackCause::NodeFull);
            let error = builder.limit(512 * MIB).build().unwrap_err().to_string();
            assert!(error.contains("at least 1 GiB"), "{error}");
            drop((heap, table));
            assert_eq!(pages_taken(GIB), [0, 0]);
        });
    }

    fn a_preferred_page_that_exceeds_the_limit_gives_way_to_a_smaller_one() {
        let heap = Heap::builder().pages(Backing::Huge1G).limit(64 * MIB).build().unwrap();
        let table = object(&heap, 8 * MIB).unwrap();
        let step = heap.stats().fallbacks[0];
        assert_eq!((step.from, step.to, step.cause), (Backing::Huge1G, Backing::Huge2M, FallbackCause::OverLimit));
        assert_eq!(page_size_at(addr(&*table)), 2 * MIB);
    }

    fn a_chosen_node_serves_a_thread_of_the_other() {
        isolated().before_start(|| run_on_cpu(0)).run(|| {
            for pages in [Backing::Thp, Backing::Huge2M, Backing::Small] {
                for builder in [Heap::builder().node(1), Heap::builder().prefer_node(1)] {
                    let heap = builder.pages(pages).build().unwrap();
                    let (held, stats) = (assortment(&heap), heap.stats());
                    assert!(strays(&held, 1) == 0 && stats.node(1) == stats.total && stats.fallbacks.is_empty(), "{stats}");
                }
            }
            assert_eq!(strays(&assortment(&Heap::builder().build().unwrap()), 0), 0);
        });
    }

    fn when_a_nodes_pool_is_empty_a_heap_stays_on_the_node_and_falls_back_or_fails() {
        let _pools = set_pools(2 * MIB, 4);
        let preferring = Heap::builder().pages(Backing::Huge2M).node(1).build().unwrap();
        let held = assortment(&preferring);
        assert_eq!((strays(&held, 1), pages_taken(2 * MIB)[0]), (0, 0));
        assert_eq!(preferring.stats().fallbacks[0].cause, FallbackCause::NodeFull);
        drop((held, preferring));

        let requiring = Heap::builder().require_pages(Backing::Huge2M).node(1).build().unwrap();
        let mut held: Vec<_> = std::iter::from_fn(|| object(&requiring, MIB)).collect();
        assert_eq!((held.len(), pages_taken(2 * MIB)), (8, [0, 4]));
        assert_eq!(cause_of(requiring.last_failure()), FallbackCause::NodeFull);
        held.pop();
        assert!(object(&requiring, 400).is_some());

        // A reserve that cannot be had in full leaves no pages taken.
        assert!(Heap::builder().require_pages(Backing::Huge2M).node(0).reserve(10 * MIB).build().is_err());
        assert_eq!(pages_taken(2 * MIB), [0, 4]);
    }

    fn interleaved_pages_lie_on_both_nodes() {
        isolated().before_start(|| run_on_cpu(0)).run(|| {
            for pages in [Backing::Thp, Backing::Huge2M, Backing::Small] {
                let heap = Heap::builder().require_pages(pages).interleave().build().unwrap();
                let mut table = object(&heap, 16 * MIB).unwrap();
                table.resize(16 * MIB, 1);
                let step = if pages == Backing::Small { 129 * 4 * KIB } else { 2 * MIB };
                let samples: Vec<_> = table.chunks(step).collect();
                assert!(strays(&samples, 0).abs_diff(strays(&samples, 1)) <= 2, "{pages}");
                assert_eq!([0, 1].map(|node| heap.stats().node(node).in_use), [8 * MIB; 2]);
            }
        });
    }

    fn a_cpuset_rules_out_a_node_and_the_error_says_so() {
        isolated().in_cgroup("cpuset.mems", "1").run(|| {
            let error = Heap::builder().node(0).build().unwrap_err();
            assert!(matches!(&error, HeapError::NoSuchNode { node: 0, usable, .. } if *usable == [1]), "{error}");
            assert_eq!(strays(&assortment(&Heap::builder().interleave().build().unwrap()), 1), 0);
        });
    }

    fn a_node_that_cannot_be_enforced_is_an_error() {
        isolated().run(|| {
            let [bound, spread, preferring] = [Heap::builder().node(1), Heap::builder().interleave(), Heap::builder().prefer_node(1)]
                .map(|builder| builder.build().unwrap());
            refuse(libc::SYS_mbind, libc::EPERM);
            assert!(object(&bound, 8 * MIB).is_none() && object(&spread, 8 * MIB).is_none());
            assert!(cause_of(bound.last_failure()) == FallbackCause::Refused && object(&preferring, 8 * MIB).is_some());

            // Without `/sys` too, nothing says that there is only one node.
            refuse(libc::SYS_get_mempolicy, libc::EPERM);
            hide(c"/sys");
            assert_eq!(Heap::builder().node(0).build().err(), Some(HeapError::NoMemoryPolicy));
        });
    }

    fn a_reserve_that_would_fall_back_into_a_full_cgroup_is_refused() {
        let _pools = set_pools(2 * MIB, 48);
        isolated().in_cgroup("memory.max", "64M").run(|| {
            let builder = Heap::builder().pages(Backing::Huge2M).node(1);
            let error = builder.clone().reserve(180 * MIB).build().unwrap_err().to_string();
            assert!(error.contains("the cgroup has 160 MiB"), "{error}");
            let _heap = builder.reserve(100 * MIB).build().unwrap();
            assert_eq!(pages_taken(2 * MIB), [0, 48]);
        });
    }

    fn each_node_has_its_own_list_of_mblocks() {
        let builder = MBlockAllocator::builder().release_delay(std::time::Duration::from_secs(3600));
        let mblocks = builder.require_pages(Backing::Huge2M).build().unwrap();
        mblocks.trim();
        let runs = [0, 1, 1, 0, 1].map(|node| (node, mblocks.allocate_on(node, 1).unwrap()));
        for (node, run) in &runs {
            assert_eq!((node_at(run.as_ptr().addr()), run.node(), run.backing()), (*node, Some(*node), Backing::Huge2M));
        }
        assert_eq!(pages_taken(2 * MIB), [1, 2]);
        assert_eq!([0, 1].map(|node| mblocks.stats().node(node).cached), [0, MIB]);
        drop(runs);
        assert_eq!((mblocks.trim(), pages_taken(2 * MIB)), (6 * MIB, [0, 0]));
    }

    fn a_child_changes_and_drops_its_copy_of_a_heap_on_hugetlb_pages() {
        isolated().run(|| {
            let heap = Heap::builder().require_pages(Backing::Huge2M).node(1).build().unwrap();
            let mut held = assortment(&heap);
            drop(heap);
            let child = forked(|| {
                held[0][0] = 2;
                assert_eq!(strays(&assortment(held[0].allocator()), 1), 0);
                held.clear();
            });
            assert!(child.success() && held.iter().all(|object| object[0] == 1));
            drop(held);
            assert_eq!(pages_taken(2 * MIB), [0, 0]);
        });
    }
}
