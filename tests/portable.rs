//! A program that takes the allocator builds and runs on every platform, with or without a heap.

use std::time::Duration;

use megablock::{Backing, Counters, Megablock};

const HAS_HEAP: bool = cfg!(all(target_os = "linux", target_pointer_width = "64"));

#[global_allocator]
static ALLOC: Megablock = Megablock::new()
    .pages(Backing::Thp)
    .reserve(1 << 20)
    .print_stats(false)
    .background(true)
    .limit(1 << 30)
    .split(true)
    .release_delay(Duration::from_secs(1))
    .system(false);

#[test]
fn memory_is_zeroed_aligned_and_kept_as_it_grows() {
    #[repr(align(4096))]
    struct Page(u8);

    let page = Box::new(Page(7));
    assert_eq!((std::ptr::from_ref(&*page).addr() % 4096, page.0), (0, 7));
    drop(std::hint::black_box(vec![1u8; 100_000]));
    assert!(vec![0u8; 100_000].iter().all(|&byte| byte == 0));
    let mut numbers = Vec::new();
    (0..1_000_000u32).for_each(|number| numbers.push(number));
    assert!(std::thread::spawn(move || numbers.into_iter().eq(0..1_000_000)).join().unwrap());
}

#[test]
fn the_controls_exist_and_the_figures_say_whether_there_is_a_heap() {
    let _held = std::hint::black_box(vec![1u8; 8 << 20]);
    megablock::set_limit(1 << 29);
    megablock::reset_limit();
    megablock::set_release_delay(Duration::ZERO);
    megablock::reset_release_delay();
    megablock::flush_thread_cache();
    megablock::trim_splitting_hugepages();
    assert!(megablock::trim() == 0 || HAS_HEAP);
    let stats = megablock::stats();
    assert_eq!(stats.uses_system, !HAS_HEAP);
    assert_eq!(stats.to_string().contains("the heap is not in use"), !HAS_HEAP, "{stats}");
    assert_eq!(megablock::counters() == Counters::default(), !HAS_HEAP);
}
