//! A heap as the allocator of `Vec`, `Box` and hashbrown.

use std::alloc::Layout;
use std::ptr::NonNull;

use allocator_api2::alloc::Allocator;
use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec;
use megablock::Heap;

use crate::support::child::isolated;
use crate::support::{KIB, MIB};
use crate::{bytes, new_heap};

#[test]
fn collections_live_in_the_heap_and_keep_it_alive() {
    let heap = new_heap();
    let mut table = hashbrown::HashMap::new_in(heap.clone());
    table.extend((0..100_000u64).map(|key| (key, Box::new_in(key * 3, heap.clone()))));
    let mut list = Vec::new_in(&heap);
    (0..1_000_000u32).for_each(|number| list.push(number));
    assert!(heap.stats().total.in_use > 6 * MIB);
    list.truncate(3);
    list.shrink_to_fit();
    assert_eq!(list[..], [0, 1, 2]);
    drop(list);
    drop(heap);
    assert!(std::thread::spawn(move || table.iter().all(|(key, value)| **value == key * 3)).join().unwrap());
    assert_eq!((size_of::<Option<Heap>>(), megablock::stats().preferred), (size_of::<usize>(), None));
}

#[test]
fn a_leaked_box_keeps_its_heap() {
    let leaked: &'static mut [u64; 4] = Box::leak(Box::new_in([7; 4], new_heap()));
    assert_eq!(*std::hint::black_box(leaked), [7; 4]);
}

#[test]
fn empty_layouts_take_nothing_and_are_aligned() {
    let heap = Heap::builder().limit(1).build().unwrap();
    for align in [1, 8, 4096, 1 << 30] {
        let layout = Layout::from_size_align(0, align).unwrap();
        for block in [heap.allocate(layout), heap.allocate_zeroed(layout)].map(Result::unwrap) {
            assert_eq!((block.len(), block.addr().get() % align), (0, 0));
            // SAFETY: the block is the heap's, with this layout.
            unsafe { heap.deallocate(heap.grow(block.cast(), layout, layout).unwrap().cast(), layout) };
        }
    }
    drop((Box::new_in((), &heap), Vec::<(), _>::with_capacity_in(1000, &heap)));
    assert_eq!((heap.counters().resident, heap.last_failure()), (0, None));
}

#[test]
fn any_change_of_size_and_alignment_keeps_the_bytes() {
    let (heap, mut random) = (new_heap(), fastrand::Rng::with_seed(1));
    let (mut old, mut start) = (Layout::new::<()>(), NonNull::dangling());
    for step in 0..3000u32 {
        let most = [1, 20, 2000, 40_000, 400_000][random.usize(..5)];
        let align = if random.bool() { old.align() } else { 1 << random.u32(..22) };
        let (new, zeroes) = (Layout::from_size_align(random.usize(..most), align).unwrap(), random.bool());
        // SAFETY: each call gets the block's current layout, and only bytes that were written are read.
        unsafe {
            let block = match new.size() < old.size() {
                true => heap.shrink(start, old, new),
                false if zeroes => heap.grow_zeroed(start, old, new),
                false => heap.grow(start, old, new),
            };
            start = block.unwrap().cast();
            assert_eq!((block.unwrap().len(), start.addr().get() % align), (new.size(), 0));
            let known = if zeroes { new.size() } else { old.size().min(new.size()) };
            let expected = (0..known).map(|index| if index < old.size() { step as u8 | 1 } else { 0 });
            assert!(NonNull::slice_from_raw_parts(start, known).as_ref().iter().copied().eq(expected));
            start.write_bytes((step + 1) as u8 | 1, new.size());
        }
        old = new;
    }
    // SAFETY: as above.
    unsafe { heap.deallocate(start, old) };
    assert_eq!(heap.stats().total.in_use, 0);
}

#[test]
fn a_block_grows_and_shrinks_in_place() {
    isolated().run(|| {
        let sizes: [&[usize]; 3] = [
            &[130, 144, 129],
            &[40 * KIB, 300 * KIB, MIB, 3 * MIB, 64 * KIB],
            &[8 * MIB, 100 * MIB, 17 * MIB, MIB],
        ];
        for sizes in sizes {
            let heap = new_heap();
            let start = heap.allocate(bytes(sizes[0])).unwrap().cast::<u8>();
            for pair in sizes.windows(2) {
                let [old, new] = [pair[0], pair[1]].map(bytes);
                // SAFETY: the block is the heap's, has the layout `old`, and is checked to have stayed.
                let resized = unsafe {
                    start.write_bytes(1, old.size());
                    if pair[0] < pair[1] { heap.grow(start, old, new) } else { heap.shrink(start, old, new) }
                };
                assert_eq!(resized.unwrap().cast(), start, "{pair:?}");
            }
        }
    });
}

#[test]
fn a_collection_that_meets_the_limit_keeps_its_contents() {
    let heap = Heap::builder().limit(16 * MIB).build().unwrap();
    let mut table = hashbrown::HashMap::new_in(&heap);
    while table.try_reserve(1).is_ok() {
        table.insert(table.len(), [1u64; 3]);
    }
    assert!(table.len() > 100_000 && (0..table.len()).all(|key| table.contains_key(&key)));
    drop(table);
    assert!(Vec::<u8, _>::new_in(&heap).try_reserve(16 * MIB).is_ok());
}
