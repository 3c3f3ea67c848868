//! The heap on kernels with larger pages and THPs, or with few addresses, as on Arm.

use super::*;
use crate::testing::Shape;

const KIB: usize = 1024;
const LARGE_PAGES: [Shape; 2] = [Shape::PAGES_16K, Shape::PAGES_64K];

fn on_each(shapes: &[Shape], test: impl Fn(&'static Simulated, &'static Heap, Thread)) {
    for &shape in shapes {
        println!("{shape:?}");
        Simulated::run(&[0], |kernel| {
            kernel.machine().set_shape(shape);
            let heap = new_heap(kernel, true);
            test(kernel, heap, Thread::new(heap).unwrap());
        });
    }
}

/// The size of a THP in MiB.
fn thp(kernel: &Simulated) -> usize {
    kernel.machine().thp_size / MBLOCK
}

/// Touches each simulated page once, which spares the real kernel most of its faults.
fn fill(kernel: &Simulated, object: usize, len: usize) {
    let page = kernel.machine().page_size;
    (object..object + len).step_by(page).for_each(|addr| touch(addr, 1));
}

/// `mib` MiB of objects of one size, whose pages are all touched.
fn fill_heap(kernel: &Simulated, thread: Thread, size: usize, mib: usize) -> Vec<usize> {
    let objects = (0..mib * MBLOCK / size).map(|_| take(thread, size, 1)[0]);
    objects.inspect(|&object| fill(kernel, object, size)).collect()
}

#[test]
fn a_heap_of_less_than_half_a_thp_takes_none() {
    on_each(&LARGE_PAGES, |kernel, heap, thread| {
        for size in [32 * KIB, 300 * KIB, 3 * MBLOCK] {
            fill_heap(kernel, thread, size, thp(kernel) / 8);
        }
        wait(kernel, heap, 4000);
        let (all, huge) = charged(kernel);
        assert!(all <= thp(kernel) / 2 && huge == 0, "{all} MiB, {huge} huge");
    });
}

#[test]
fn a_tiny_heap_maps_little() {
    on_each(&[Shape::USUAL, Shape::NARROW, Shape::PAGES_16K, Shape::PAGES_64K], |_, heap, thread| {
        take(thread, 100, 1000);
        take(thread, 64 * KIB, 4);
        assert!(heap.mblocks.mapped() <= 2 * MBLOCK, "{} MiB", heap.mblocks.mapped() / MBLOCK);
    });
}

#[test]
fn a_reserve_of_less_than_half_a_thp_takes_none() {
    on_each(&LARGE_PAGES, |kernel, heap, thread| {
        let mib = thp(kernel) / 4;
        assert_eq!(heap.mblocks.reserve(mib * MBLOCK, Backing::Thp), mib * MBLOCK);
        fill_heap(kernel, thread, 300 * KIB, mib / 2);
        assert_eq!(heap.mblocks.mapped(), mib * MBLOCK);
    });
}

#[test]
fn a_large_heap_lies_on_thps_and_gives_them_back() {
    for size in [32 * KIB, 300 * KIB, 3 * MBLOCK] {
        on_each(&LARGE_PAGES, |kernel, heap, thread| {
            let objects = fill_heap(kernel, thread, size, thp(kernel) * 5 / 2);
            wait(kernel, heap, 4000);
            let (all, huge) = charged(kernel);
            assert!(all <= thp(kernel) * 11 / 4 && huge >= thp(kernel) * 2, "{size}: {all} MiB, {huge} huge");
            free(thread, size, objects);
            assert!(!wait(kernel, heap, 8000) && charged(kernel).0 <= 4, "{size}: {:?}", charged(kernel));
        });
    }
}

#[test]
fn the_unused_rest_of_a_thp_goes_back() {
    on_each(&LARGE_PAGES, |kernel, heap, thread| {
        let mib = thp(kernel) * 5 / 8;
        fill_heap(kernel, thread, 32 * KIB, mib);
        wait(kernel, heap, 8000);
        assert!(charged(kernel).0 <= mib + 4, "{:?} for {mib} MiB", charged(kernel));
    });
}

#[test]
fn a_thp_is_split_down_to_the_pages_of_its_survivors_and_collapsed_when_it_is_full_again() {
    on_each(&LARGE_PAGES, |kernel, heap, thread| {
        let (size, mib) = (20 * KIB, thp(kernel) * 3 / 2);
        let kept = thin_out(kernel, thread, size, fill_heap(kernel, thread, size, mib), 64);
        assert!(!wait(kernel, heap, 8000), "the helper never stops");
        let pinned = kept.len() * 2 * kernel.machine().page_size / MBLOCK;
        let (all, huge) = charged(kernel);
        assert!(all <= pinned + 4 && huge == 0, "{all} MiB for {pinned}, {huge} huge");
        fill_heap(kernel, thread, size, mib);
        wait(kernel, heap, 8000);
        assert!(charged(kernel).1 >= thp(kernel), "{:?}", charged(kernel));
    });
}

#[test]
fn reserved_buffers_cost_a_page_each() {
    for size in [MBLOCK, 20 * MBLOCK] {
        on_each(&LARGE_PAGES, |kernel, _, thread| {
            let count = 4 * thp(kernel) * MBLOCK / size;
            (0..count).for_each(|_| touch(take(thread, size, 1)[0], 1));
            let pages = count * kernel.machine().page_size / MBLOCK;
            assert!(charged(kernel).0 <= pages + 2, "{size}: {:?} for {pages} MiB", charged(kernel));
        });
    }
}

#[test]
fn buffers_that_grow_in_turn_keep_their_contents_and_are_not_copied_once_they_are_large() {
    on_each(&[Shape::NARROW, Shape::PAGES_16K, Shape::PAGES_64K], |kernel, heap, thread| {
        let mut buffers = [(); 2].map(|()| take(thread, 16 * MBLOCK, 1)[0]);
        for len in [16, 32, 64].map(|mib| mib * MBLOCK) {
            for buffer in &mut buffers {
                fill(kernel, *buffer, len);
                *buffer = resize(thread, *buffer, len, 2 * len);
                // SAFETY: the buffer is ours.
                assert_eq!(unsafe { ((*buffer + len - 64 * KIB) as *const u8).read() }, 1);
            }
        }
        heap.audit();
        assert!(footprint(heap) <= 258, "{} MiB: a copy leaves the old pages cached", footprint(heap));
    });
}

#[test]
fn with_39_bits_there_are_no_windows_and_the_mappings_still_merge() {
    on_each(&[Shape::NARROW], |kernel, heap, thread| {
        // Objects of this size are never sampled, so no hugepage has advice of its own.
        let objects = fill_heap(kernel, thread, 4 * KIB, 128);
        assert!(objects[objects.len() - 1] < objects[0], "the kernel maps downwards");
        wait(kernel, heap, 4000);
        let (all, huge) = charged(kernel);
        let mappings = kernel.machine().mappings();
        assert!(all <= 132 && huge >= 126 && mappings <= 2, "{all} MiB, {huge} huge, {mappings} mappings");
        free(thread, 4 * KIB, objects);
        assert!(!wait(kernel, heap, 8000) && charged(kernel).0 <= 4, "{:?}", charged(kernel));
    });
}
