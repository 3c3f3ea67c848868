//! Capacity that is never touched, with the simulated kernel as the witness.

use super::*;
use crate::sys::{Extent, Kernel};

fn reserved(thread: Thread, size: usize, count: usize) -> Vec<usize> {
    (0..count).map(|_| take(thread, size, 1)[0]).inspect(|&object| touch(object, 1)).collect()
}

#[test]
fn reserved_buffers_cost_little_and_filled_ones_beside_them_get_hugepages() {
    for size in [40_000, 300_000, MBLOCK, 3 * MBLOCK, 5 * MBLOCK, 20 * MBLOCK] {
        with_thread(|kernel, _, thread| {
            let count = 200 * MBLOCK / size;
            reserved(thread, size, count);
            let (sparse, _) = charged(kernel);
            assert!(sparse <= count * kernel.machine().page_size / MBLOCK + 6, "{size}: {sparse} MiB");
            filled(thread, 150_000, 700);
            assert!(charged(kernel).1 >= 97, "{size}: {:?}", charged(kernel));
        });
    }
}

#[test]
fn a_threads_own_buffers_are_recycled_only_if_they_are_sparse() {
    type Make = fn(Thread, usize, usize) -> Vec<usize>;
    for (make, pause_ms, is_recycled) in
        [(reserved as Make, 0, true), (reserved, 1, true), (filled, 0, false)]
    {
        with_thread(|kernel, heap, thread| {
            let (mut random, mut held) = (fastrand::Rng::with_seed(1), [(0, 0); 200]);
            let mut replace = |round: usize| {
                kernel.machine().now_ms += pause_ms;
                let size = random.usize(64 << 10..256 << 10);
                let object = make(thread, size, 1)[0];
                let (old, old_size) = core::mem::replace(&mut held[round % 200], (object, size));
                free(thread, old_size, (old != 0).then_some(old));
                heap.object_at(object).unwrap().size > size.next_multiple_of(4096)
            };
            let rounded = (0..8000).filter(|&round| replace(round)).count();
            assert!(if is_recycled { rounded > 3000 } else { rounded == 0 }, "{rounded}");
            held.into_iter().for_each(|(object, size)| free(thread, size, [object]));
            assert!(!wait(kernel, heap, 6000) && footprint(heap) < 8, "{} MiB", footprint(heap));
        });
    }
}

#[test]
fn no_sample_leaves_a_reserve_that_has_room() {
    with_thread(|kernel, heap, thread| {
        heap.mblocks.reserve(32 * MBLOCK, Backing::Thp);
        for size in [40_000, MBLOCK, 5 * MBLOCK] {
            reserved(thread, size, 3);
        }
        for object in filled(thread, 20_000, 20) {
            touch(resize(thread, object, 20_000, 40_000), 40_000);
        }
        let (all, huge) = kernel.machine().charged();
        assert_eq!((all - huge, kernel.machine().mapped(Backing::Thp)), (0, 32 * MBLOCK));
    });
}

#[test]
fn buffers_that_are_filled_later_get_hugepages_in_the_end() {
    with_thread(|kernel, heap, thread| {
        let buffers = reserved(thread, 700_000, 100);
        assert!(wait(kernel, heap, 60_000), "nobody would see them fill");
        buffers.into_iter().for_each(|buffer| touch(buffer, 700_000));
        assert!(!wait(kernel, heap, 6000));
        let (all, huge) = charged(kernel);
        assert!(huge * 100 >= all * 93, "{all} MiB, {huge} huge");
    });
}

#[test]
fn rounds_that_fill_their_buffers_only_after_taking_them_all_keep_their_pages() {
    with_thread(|kernel, _, thread| {
        let round = |_| {
            let before = kernel.machine().discards;
            let buffers = take(thread, MBLOCK, 64);
            buffers.iter().for_each(|&buffer| touch(buffer, MBLOCK));
            free(thread, MBLOCK, buffers);
            kernel.machine().now_ms += 1100;
            kernel.machine().discards - before
        };
        // The first round goes back at once, and the second shows that the program comes back.
        let discards: Vec<_> = (0..7).map(round).collect();
        assert_eq!(discards[2..], [0; 5], "{discards:?}");
        assert!(charged(kernel).0 <= 70, "{:?}", charged(kernel));
    });
}

#[test]
fn buffers_that_come_and_go_do_not_collect_each_others_pages() {
    // At a pace that the budget for system calls allows, and far beyond it.
    for pause_ms in [1, 0] {
        with_thread(|kernel, _, thread| {
            let mut random = fastrand::Rng::with_seed(1);
            let mut buffers = vec![None; 300];
            for turn in 0..20_000 {
                let size = random.usize(128 << 10..MBLOCK);
                let slot = if turn < 300 { turn } else { random.usize(..300) };
                if let Some((buffer, size)) = buffers[slot].replace((reserved(thread, size, 1)[0], size)) {
                    free(thread, size, [buffer]);
                }
                kernel.machine().now_ms += pause_ms;
            }
            assert!(charged(kernel).0 < 16, "{pause_ms} ms: {:?}", charged(kernel));
        });
    }
}

#[test]
fn vectors_that_grow_while_nearly_empty_stay_small() {
    for (first, last, count) in [(13, 20, 200), (17, 22, 50), (24, 28, 2)] {
        with_thread(|kernel, _, thread| {
            for _ in 0..count {
                let grow = |object, shift: u32| resize(thread, object, 1 << shift, 2 << shift);
                let grown = (first..last).fold(reserved(thread, 1 << first, 1)[0], grow);
                // SAFETY: the object is ours.
                assert_eq!(unsafe { (grown as *const u8).read() }, 1);
            }
            assert!(charged(kernel).0 < 20, "from 2^{first}: {:?}", charged(kernel));
        });
    }
}

#[test]
fn nearly_empty_vectors_that_come_and_go_take_back_what_they_leave_in_the_cache() {
    with_thread(|_, heap, thread| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sizes = std::iter::repeat_with(|| random.usize(40 << 10..512 << 10));
        // These show that objects of such sizes are sparse.
        for size in sizes.by_ref().take(100) {
            reserved(thread, size, 1);
        }
        let before = footprint(heap);
        let mut held = std::collections::VecDeque::new();
        for size in sizes.take(4000) {
            let first = reserved(thread, 34 << 10, 1)[0];
            held.push_back((resize(thread, first, 34 << 10, size), size));
            if held.len() > 20 {
                let (object, size) = held.pop_front().unwrap();
                free(thread, size, [object]);
            }
        }
        assert!(footprint(heap) <= before + 50, "from {before} to {} MiB", footprint(heap));
    });
}

#[test]
fn a_rounded_object_grows_into_its_slack_and_keeps_its_length() {
    with_thread(|_, heap, thread| {
        let object = reserved(thread, 260 << 10, 100)[99];
        let taken = heap.object_at(object).unwrap().size;
        assert!(taken > 270 << 10);
        assert_eq!(resize(thread, object, 260 << 10, 270 << 10), object);
        assert_eq!(heap.object_at(object).unwrap().size, taken);
        free(thread, 270 << 10, [object]);
        heap.audit();
    });
}

#[test]
fn the_first_table_of_its_size_gives_up_the_hugepages_that_its_entries_faulted_in() {
    with_thread(|kernel, heap, thread| {
        let table = take(thread, 100 * MBLOCK, 1)[0];
        touch(table + 94 * MBLOCK, 6 * MBLOCK);
        wait(kernel, heap, 2000);
        assert_eq!(charged(kernel), (6, 6));
        (0..94).for_each(|mib| touch(table + mib * MBLOCK, 1));
        wait(kernel, heap, 10_000);
        let entries = 94 * kernel.machine().page_size / MBLOCK;
        assert_eq!(charged(kernel), (6 + entries, 6));
    });
}

#[test]
fn a_buffer_that_waits_untouched_still_gets_hugepages_when_it_is_filled() {
    with_thread(|kernel, heap, thread| {
        let buffer = reserved(thread, 64 * MBLOCK, 1)[0];
        wait(kernel, heap, 10_000);
        assert_eq!(charged(kernel), (0, 0));
        touch(buffer, 64 * MBLOCK);
        assert!(!wait(kernel, heap, 6000), "the helper never stops");
        assert_eq!(charged(kernel), (64, 64));
    });
}

#[test]
fn buffers_leave_no_gaps_where_address_space_is_limited() {
    // Each of these sizes would take up to twice as much if it were aligned.
    for size in [68 << 10, 100 << 10, 520 << 10] {
        with_thread(|kernel, _, thread| {
            kernel.machine().address_limit = 200 * MBLOCK;
            // Stale pages come faster than they can be freed, since the clock stands still.
            for _ in 0..3 {
                let buffers = reserved(thread, size, 60 * MBLOCK / size);
                buffers[buffers.len() / 8..][..buffers.len() / 2].iter().for_each(|&one| touch(one, size));
                free(thread, size, buffers);
            }
            let got = (0..).take_while(|_| !thread.alloc(bytes(size)).is_null()).count() * size;
            assert!(got >= 180 * MBLOCK, "{} MiB in buffers of {size} bytes", got / MBLOCK);
        });
    }
}

#[test]
fn a_sparse_table_that_grows_by_realloc_stays_small() {
    with_thread(|kernel, heap, thread| {
        // Dense objects come first, so that the heap has credit for hugepages.
        let dense = filled(thread, 8 * MBLOCK, 8).len() * 8;
        let mut table = take(thread, 64 << 10, 1)[0];
        let entries = |len: usize| (0..len).step_by(512 << 10);
        for len in (16..28).map(|shift| 1 << shift) {
            entries(len).for_each(|offset| touch(table + offset, 1));
            table = resize(thread, table, len, 2 * len);
            // SAFETY: the table is ours.
            assert!(entries(len).all(|offset| unsafe { ((table + offset) as *const u8).read() } == 1));
        }
        entries(256 * MBLOCK).for_each(|offset| touch(table + offset, 1));
        let most = dense + 512 * kernel.machine().page_size / MBLOCK + 6;
        assert!(charged(kernel).0 <= most, "{:?}", charged(kernel));
        wait(kernel, heap, 10_000);
        assert!(charged(kernel).0 <= most, "{:?} after the walks", charged(kernel));
    });
}

#[test]
fn a_huge_zeroed_object_is_not_zeroed_by_hand_after_a_filled_one() {
    const SIZE: usize = 64 * MBLOCK;
    // After more than one round, the heap has kept the last object's pages.
    for rounds in [1, 4] {
        with_thread(|kernel, _, thread| {
            for _ in 0..rounds {
                let object = thread.alloc_zeroed(bytes(SIZE)) as usize;
                touch(object, SIZE);
                free(thread, SIZE, [object]);
            }
            let object = thread.alloc_zeroed(bytes(SIZE)) as usize;
            let resident = kernel.resident(Extent::new(object, SIZE)).unwrap();
            // A sample may take one hugepage, and the heap may time the fault of another.
            assert!(resident <= 4 * MBLOCK, "{} MiB after {rounds} rounds", resident / MBLOCK);
            // SAFETY: the object is ours.
            let is_zero = |addr: usize| unsafe { (addr as *const u8).read() } == 0;
            assert!((object..object + SIZE).step_by(4096).all(is_zero));
        });
    }
}
