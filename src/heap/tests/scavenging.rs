//! What the scavenger releases, splits and collapses, with the simulated kernel as the witness.

use super::*;
use crate::heap::scavenger::HELPER_BUDGET_MS;
use crate::mblock::Placement;

const KIB: usize = 1024;

#[test]
fn free_pages_between_survivors_go_back_and_the_helper_then_stops() {
    // Pages inside spans, whole spans, blocks of chunks, and the other halves of hugepages.
    for (size, stride) in [(256, 100), (5000, 16), (100 * KIB, 10), (MBLOCK, 2)] {
        with_thread(|kernel, heap, thread| {
            let kept = thin_out(kernel, thread, size, filled(thread, size, 64 * MBLOCK / size), stride);
            assert!(wait(kernel, heap, 1000) && charged(kernel).0 >= 62, "{size}: too eager");
            assert!(!wait(kernel, heap, 8000), "{size}: the helper never stops");
            let page = kernel.machine().page_size;
            let pinned = kept.len() * (size + page).next_multiple_of(page).min(page.max(size * 16)) / MBLOCK;
            assert!(charged(kernel).0 <= pinned + 8, "{size}: {:?} for {pinned}", charged(kernel));
        });
    }
}

#[test]
fn small_holes_split_nothing() {
    with_thread(|kernel, heap, thread| {
        let objects = filled(thread, 32 * KIB, 4096);
        free(thread, 32 * KIB, objects.into_iter().step_by(6));
        assert!(!wait(kernel, heap, 8000));
        assert!(kernel.machine().splits <= 1);
    });
}

#[test]
fn a_heap_that_is_partly_refilled_is_dense_on_as_few_hugepages_as_it_needs() {
    with_thread(|kernel, heap, thread| {
        thin_out(kernel, thread, 512, filled(thread, 512, 256 * KIB), sparse_stride(kernel));
        wait(kernel, heap, 4000);
        let (all, huge) = charged(kernel);
        assert!(all < 24 && huge < 10, "{all} MiB, {huge} huge");
        filled(thread, 512, 128 * KIB);
        wait(kernel, heap, 4000);
        let (all, huge) = charged(kernel);
        assert!(all < 80 && huge >= 58, "{all} MiB, {huge} huge");
        filled(thread, 512, 128 * KIB);
        assert!(!wait(kernel, heap, 8000));
        let (all, huge) = charged(kernel);
        assert!(huge * 100 >= all * 95, "{all} MiB, {huge} huge");
    });
}

#[test]
fn spans_empty_while_a_busy_thread_replaces_its_objects() {
    with_thread(|kernel, heap, thread| {
        let mut kept = thin_out(kernel, thread, 256, filled(thread, 256, 256 * KIB), 16);
        kernel.machine().live.clear();
        for some in kept.chunks_mut(1000) {
            wait(kernel, heap, TICK_MS);
            for object in some {
                free(thread, 256, [*object]);
                *object = filled(thread, 256, 1)[0];
            }
        }
        wait(kernel, heap, 6000);
        assert!(charged(kernel).0 < 12, "{:?} for 4 MiB", charged(kernel));
    });
}

#[test]
fn records_that_stay_do_not_pin_the_hugepages_of_buffers() {
    with_thread(|kernel, heap, thread| {
        let request = |_| (filled(thread, 300 * KIB, 1)[0], filled(thread, 5000, 1)).0;
        free(thread, 300 * KIB, (0..300).map(request).collect::<Vec<_>>());
        heap.scavenger.trim();
        assert!(charged(kernel).0 <= 8 && kernel.machine().splits == 0, "{:?}", charged(kernel));
        let span = filled(thread, 9000, 5000)[4999] / MBLOCK;
        assert_eq!(
            heap.mblocks.page_heap_of(span).unwrap().context.hugepage(span).placement(),
            Placement::Spans
        );
    });
}

#[test]
fn slow_rounds_soon_find_their_memory_still_there() {
    for stride in [usize::MAX, 200] {
        with_thread(|kernel, heap, thread| {
            let round = |_| {
                let before = kernel.machine().discards;
                thin_out(kernel, thread, 2000, filled(thread, 2000, 20_000), stride);
                wait(kernel, heap, 3000);
                kernel.machine().discards - before
            };
            let discards: Vec<_> = (0..6).map(round).collect();
            assert!(
                discards[0] > 0 && discards[3..].iter().sum::<usize>() <= discards[0] / 50,
                "{discards:?}"
            );
            wait(kernel, heap, 12_000);
            assert!(charged(kernel).0 < 12, "{:?}", charged(kernel));
        });
    }
}

#[test]
fn a_tick_keeps_to_its_budget_and_the_next_goes_on() {
    with_thread(|kernel, heap, thread| {
        thin_out(kernel, thread, 32 * KIB, filled(thread, 32 * KIB, 4096), 32);
        kernel.machine().cost_ms = 10;
        for _ in 0..40 {
            kernel.machine().now_ms += TICK_MS;
            let before = kernel.machine().now_ms;
            heap.scavenger.helper_tick();
            assert!(kernel.machine().now_ms - before <= HELPER_BUDGET_MS);
        }
        assert!(charged(kernel).0 < 12, "{:?}", charged(kernel));
    });
}

#[test]
fn alternating_dense_and_sparse_hugepages_stay_far_below_the_limit_on_mappings() {
    Simulated::run(&[0], |kernel| {
        kernel.machine().max_mappings = 128;
        let heap = new_heap(kernel, true);
        let thread = Thread::new(heap).unwrap();
        let objects = filled(thread, 32 * KIB, 8192);
        let is_freed = |&object: &usize| object / (2 * MBLOCK) % 2 == 1 && !object.is_multiple_of(MBLOCK);
        free(thread, 32 * KIB, objects.into_iter().filter(is_freed));
        wait(kernel, heap, 8000);
        let (all, huge) = charged(kernel);
        assert!(all < 148 && huge >= 124, "{all} MiB, {huge} huge");
        assert!(kernel.machine().mappings() < 32);
        filled(thread, 32 * KIB, 4096);
        wait(kernel, heap, 8000);
        let (all, huge) = charged(kernel);
        assert!(huge * 100 >= all * 95 && kernel.machine().mappings() < 32, "{all} MiB, {huge} huge");
    });
}

#[test]
fn under_a_limit_holes_go_back_before_the_heap_grows_and_no_request_fails() {
    with_thread(|kernel, _, thread| {
        kernel.machine().start_under_limit(100 * MBLOCK);
        thin_out(kernel, thread, 16 * KIB, filled(thread, 16 * KIB, 5000), 16);
        // The survivors have 5 MiB, and holes may take half of the rest of the heap's 90.
        assert!(charged(kernel).0 <= 48, "{:?} just after the frees", charged(kernel));
        let buffers = filled(thread, 5 * MBLOCK, 15);
        assert!(charged(kernel).0 < 95, "{:?}", charged(kernel));
        free(thread, 5 * MBLOCK, buffers.into_iter().chain(filled(thread, 5 * MBLOCK, 30)));
        kernel.machine().take_all_offers();
        assert!(charged(kernel).0 < 16, "{:?}", charged(kernel));
    });
}

#[test]
fn a_steady_load_notices_a_lower_limit() {
    with_thread(|kernel, heap, thread| {
        kernel.machine().start_under_limit(1000 * MBLOCK);
        for limit in [1000 * MBLOCK, 500 * MBLOCK] {
            kernel.machine().cgroup_limit = limit;
            kernel.machine().now_ms += 1000;
            (0..20).for_each(|step| {
                free(thread, 40 * KIB + step * 4096, take(thread, 40 * KIB + step * 4096, 1))
            });
            assert_eq!(heap.scavenger.limit(), Some(limit / 100 * 90));
        }
    });
}

#[test]
fn holes_that_growth_leaves_alone_still_go_back_at_the_limit() {
    with_thread(|kernel, _, thread| {
        kernel.machine().start_under_limit(700 * MBLOCK);
        let objects = filled(thread, 32 * KIB, 12_000);
        free(thread, 32 * KIB, objects.into_iter().step_by(5));
        filled(thread, 100 * KIB, 3200);
        assert!(charged(kernel).0 < 640, "{:?}", charged(kernel));
    });
}

#[test]
fn a_hugetlb_heap_keeps_its_pages_whatever_the_memory_cgroup_allows() {
    Simulated::run(&[0], |kernel| {
        kernel.machine().start_under_limit(16 * MBLOCK);
        let policy = Policy { wake_helper: || true, ..Policy::DEFAULT };
        let heap = lasting(Heap::new(MBlockLayer::new(kernel).unwrap(), Backing::Huge2M, policy).unwrap());
        let thread = Thread::new(heap).unwrap();
        wait(kernel, heap, 2000);
        // The second round shows that the program comes back for its memory.
        (0..2).for_each(|_| free(thread, 8 * MBLOCK, filled(thread, 8 * MBLOCK, 8)));
        assert!(heap.scavenger.limit().is_none() && footprint(heap) >= 64);
    });
}

#[test]
fn a_reserve_protects_its_own_bytes_and_no_others() {
    with_thread(|kernel, heap, thread| {
        heap.mblocks.reserve(16 * MBLOCK, Backing::Thp);
        thin_out(kernel, thread, 32 * KIB, filled(thread, 32 * KIB, 2560), 32);
        wait(kernel, heap, 6000);
        heap.scavenger.release_free_pages();
        assert_eq!(charged(kernel), (18, 16));
    });
}

#[test]
fn with_splitting_off_and_on_hugetlb_only_whole_pages_go_back() {
    for (backing, may_split) in [(Backing::Thp, false), (Backing::Huge2M, true)] {
        Simulated::run(&[0], |kernel| {
            let policy = Policy { may_split, limit: Some(MBLOCK), wake_helper: || true, ..Policy::DEFAULT };
            let heap = lasting(Heap::new(MBlockLayer::new(kernel).unwrap(), backing, policy).unwrap());
            let thread = Thread::new(heap).unwrap();
            thin_out(kernel, thread, 32 * KIB, filled(thread, 32 * KIB, 1024), 32);
            take(thread, MBLOCK, 32);
            assert!(!wait(kernel, heap, 6000));
            assert!(footprint(heap) >= 64 && kernel.machine().splits == 0);
            assert!(kernel.machine().mappings() <= 2);
        });
    }
}

#[test]
fn where_pages_cannot_be_discarded_the_helper_still_stops() {
    with_thread(|kernel, heap, thread| {
        kernel.machine().refuses_discard = true;
        thin_out(kernel, thread, 32 * KIB, filled(thread, 32 * KIB, 1024), 32);
        thin_out(kernel, thread, MBLOCK, filled(thread, MBLOCK, 32), 2);
        assert!(!wait(kernel, heap, 15_000));
    });
}

#[test]
fn a_forked_child_releases_whole_hugepages_at_once() {
    with_thread(|kernel, heap, thread| {
        free(thread, MBLOCK, filled(thread, MBLOCK, 64));
        heap.after_fork(false);
        assert!(charged(kernel).0 <= 2, "{:?}", charged(kernel));
    });
}
