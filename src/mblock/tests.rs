//! The MBlock layer on a simulated kernel.

use super::*;
use crate::mblock::tuning::INITIAL_REGION;
use crate::sync::Wait;
use crate::sys::FallbackCause;
use crate::testing::{Simulated, drive_mblocks, for_each_seed, lasting};

const GIB: usize = 1 << 30;

struct Rig {
    kernel: &'static Simulated,
    mblocks: &'static MBlockLayer,
    backing: Backing,
}

fn with_rig(nodes: &[u32], backing: Backing, test: impl FnOnce(Rig)) {
    Simulated::run(nodes, |kernel| {
        test(Rig { kernel, mblocks: lasting(MBlockLayer::new(kernel).unwrap()), backing })
    });
}

impl Rig {
    fn take(&self, len: usize) -> Run {
        self.take_on(0, len)
    }

    fn take_on(&self, position: usize, len: usize) -> Run {
        let order = Order {
            backing: self.backing,
            placement: Placement::Dense,
            shape: RunShape::new(len, 1),
            home: &Home::default(),
            unless_grown_since: None,
        };
        self.mblocks.nodes()[position].allocate(order, Reach::Kernel).unwrap()
    }

    fn free(&self, run: Run) {
        // SAFETY: the tests free only what they took, and never touch it.
        unsafe { self.mblocks.free(run) };
    }

    fn trim(&self) -> usize {
        self.mblocks.page_heaps().map(|heap| heap.release(usize::MAX, Releaser::PATIENT)).sum()
    }

    fn page_heap(&self) -> &'static PageHeap {
        self.mblocks.nodes()[0].first_shard(self.backing).unwrap()
    }

    fn mapped(&self) -> usize {
        self.kernel.machine().mapped(self.backing)
    }

    fn backing_of(&self, run: Run) -> Backing {
        self.mblocks.page_heap_of(run.start).unwrap().context.backing
    }
}

#[test]
fn random_operations_agree_with_the_model() {
    for_each_seed(300, 1500, drive_mblocks);
}

#[test]
fn the_initial_region_lies_on_small_pages_and_what_follows_it_does_not() {
    for touched in [64 << 10, MBLOCK] {
        with_rig(&[0], Backing::Thp, |rig| {
            let take_and_touch = || {
                let addr = rig.take(1).extent().addr;
                // SAFETY: the MBlock was just taken.
                unsafe { (addr as *mut u8).write_bytes(1, touched) };
                rig.page_heap().audit();
                rig.kernel.machine().charged()
            };
            let count = INITIAL_REGION / MBLOCK;
            (1..=count).for_each(|count| assert_eq!(take_and_touch(), (count * touched, 0)));
            assert_eq!(take_and_touch(), (count * touched + 2 * MBLOCK, 2 * MBLOCK));
            assert_eq!(
                rig.page_heap().hints.split().0,
                count,
                "the scavenger would not collapse the initial region"
            );
        });
    }
}

#[test]
fn a_hugepage_serves_its_excess_and_goes_back_only_whole() {
    for (backing, page) in [(Backing::Huge2M, 2 << 20), (Backing::Huge1G, GIB)] {
        with_rig(&[0], backing, |rig| {
            let mut runs: Vec<_> = (0..page / MBLOCK).map(|_| rig.take(1)).collect();
            assert_eq!(rig.mapped(), page);
            let next = rig.take(1);
            assert_eq!(rig.mapped(), 2 * page);
            let last = runs.swap_remove(1);
            runs.into_iter().for_each(|run| rig.free(run));
            assert_eq!(rig.trim(), 0);
            rig.free(last);
            assert_eq!((rig.trim(), rig.mapped()), (page, page));
            rig.free(next);
            assert_eq!((rig.trim(), rig.mapped()), (page, 0));
        });
    }
}

#[test]
fn partly_used_hugepages_fill_before_empty_ones() {
    with_rig(&[0], Backing::Thp, |rig| {
        let all = rig.take(16);
        let [hole, ragged] = [Run::new(all.start + 13, 1), Run::new(all.start + 4, 3)];
        [hole, ragged, Run::new(all.start, 2)].into_iter().for_each(|run| rig.free(run));
        assert_eq!([rig.take(1), rig.take(1)], [hole, Run::new(ragged.end() - 1, 1)]);
        assert_eq!(rig.trim(), 4 * MBLOCK);
    });
}

#[test]
fn odd_lengths_straddle_hugepages() {
    with_rig(&[0], Backing::Huge2M, |rig| {
        (0..20).for_each(|_| _ = rig.take(3));
        assert_eq!(rig.mapped(), 60 * MBLOCK);
    });
}

#[test]
fn each_step_down_is_counted_with_its_cause() {
    with_rig(&[0], Backing::Huge1G, |rig| {
        rig.kernel.machine().pools = [0, GIB];
        rig.kernel.machine().hugetlb_limit = 2 * MBLOCK;
        assert_eq!(rig.backing_of(rig.take(2)), Backing::Huge2M);
        assert_eq!(rig.backing_of(rig.take(4)), Backing::Thp);
        rig.kernel.machine().thp = Err(FallbackCause::ThpDisabled);
        assert_eq!(rig.backing_of(rig.take(1)), Backing::Small);
        let counted = |from, cause| rig.mblocks.fallbacks.get(from, cause);
        assert_eq!(counted(Backing::Huge1G, FallbackCause::PoolEmpty), (3, 7 * MBLOCK));
        assert_eq!(counted(Backing::Huge2M, FallbackCause::LimitReached), (2, 5 * MBLOCK));
        assert_eq!(counted(Backing::Thp, FallbackCause::ThpDisabled), (1, MBLOCK));
        assert_eq!(rig.mapped(), 0);
    });
}

#[test]
fn a_freed_run_goes_to_its_own_node() {
    with_rig(&[1, 5], Backing::Huge2M, |rig| {
        let first = rig.take_on(0, 8);
        rig.free(first);
        assert_eq!(rig.mblocks.page_heap_of(rig.take_on(1, 8).start).unwrap().context.node, 5);
        assert_eq!(rig.take_on(0, 8), first);
    });
}

#[test]
fn only_what_demand_has_left_alone_is_released() {
    for offers in [false, true] {
        with_rig(&[0], Backing::Thp, |rig| {
            let page_heap = rig.page_heap();
            let end_period = || {
                if offers {
                    page_heap.offer_surplus(Wait::Forever);
                }
                let released = page_heap.release_unused(usize::MAX, Releaser::PATIENT);
                page_heap.start_period(Wait::Forever);
                released / MBLOCK
            };
            rig.free(rig.take(100));
            let round = |()| {
                rig.free(rig.take(40));
                end_period()
            };
            assert_eq!([(); 4].map(round), [0, 60, 0, 0]);
            assert_eq!(end_period(), 40);
        });
    }
}

#[test]
fn the_kernel_takes_offered_pages_until_they_are_written_again() {
    with_rig(&[0], Backing::Thp, |rig| {
        // SAFETY: the test fills only runs that it holds.
        let fill = |run: Run| unsafe { (run.extent().addr as *mut u8).write_bytes(1, run.extent().len) };
        let all = rig.take(16);
        fill(all);
        rig.free(all);
        assert_eq!([(); 2].map(|()| rig.page_heap().offer_surplus(Wait::Forever)), [1, 0]);
        let again = rig.take(4);
        assert!(!again.indices().any(|mblock| rig.mblocks.was_zeroed(mblock)));
        fill(again);
        rig.kernel.machine().take_all_offers();
        assert_eq!(rig.kernel.machine().charged().0, 4 * MBLOCK);
        // SAFETY: the run is ours.
        let contents = unsafe { core::slice::from_raw_parts(again.extent().addr as *const u8, 4 * MBLOCK) };
        assert!(contents.iter().all(|&byte| byte == 1));
        rig.page_heap().audit();
    });
}

#[test]
fn a_reserve_is_spread_takes_what_a_short_pool_has_and_stays() {
    with_rig(&[0, 1], Backing::Huge2M, |rig| {
        rig.kernel.machine().pools[1] = 86 * MBLOCK;
        assert_eq!(rig.mblocks.reserve(128 * MBLOCK, rig.backing), 128 * MBLOCK);
        rig.free(rig.take(500));
        rig.trim();
        let page_heaps = rig
            .mblocks
            .nodes()
            .iter()
            .flat_map(|node| Backing::ALL.map(|backing| node.first_shard(backing).unwrap()));
        let cached: Vec<_> = page_heaps.map(|heap| heap.usage().cached / MBLOCK).collect();
        assert_eq!(cached, [0, 64, 0, 0, 0, 22, 42, 0]);
    });
}

#[test]
fn addresses_are_reused_rather_than_walked_through() {
    with_rig(&[0], Backing::Thp, |rig| {
        let rounds = (0..50).map(|round| {
            let run = rig.take(200 + round % 7 * 50);
            rig.free(run);
            rig.trim();
            run.start
        });
        let starts: Vec<_> = rounds.collect();
        assert!(starts.iter().all(|start| start.abs_diff(starts[0]) < 1024));
    });
}

#[test]
fn a_small_heap_takes_no_thp_of_512_mib() {
    Simulated::run(&[0], |kernel| {
        kernel.machine().thp_size = 512 * MBLOCK;
        let rig = Rig { kernel, mblocks: lasting(MBlockLayer::new(kernel).unwrap()), backing: Backing::Thp };
        assert_eq!(
            [1, 255, 1].map(|len| rig.backing_of(rig.take(len))),
            [Backing::Small, Backing::Small, Backing::Thp]
        );
    });
}

#[test]
fn an_order_that_had_to_wait_gives_way_if_its_home_has_grown_meanwhile() {
    Simulated::run(&[0], |kernel| {
        let mblocks = MBlockLayer::new(kernel).unwrap();
        let home = &Home::default();
        let before = home.growths();
        let take = |len| {
            let shape = RunShape::new(len, 1);
            let unless_grown_since = Some(before);
            let order =
                Order { backing: Backing::Thp, placement: Placement::Dense, shape, home, unless_grown_since };
            mblocks.nodes()[0].allocate(order, Reach::Kernel)
        };
        assert!(take(2).is_some() && take(2).is_some(), "an order that need not wait is served");
        let mut held = HeldLocks::new();
        mblocks.hold_locks(&mut held);
        assert_eq!(take(2), None);
        drop(held);
        assert_eq!(mblocks.fallbacks.last_failure(), None);
    });
}
