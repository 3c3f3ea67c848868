//! Leaks 50 MB in one function, keeps less in another, and allocates far more in a third.

use std::hint::black_box;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

#[inline(never)]
fn planted_leak() {
    for _ in 0..10_000 {
        black_box(vec![1u8; 5000].leak()); // This line leaks.
    }
}

#[inline(never)]
fn small_cache() -> Vec<String> {
    (0..10_000).map(|number| format!("{number:1000}")).collect()
}

#[inline(never)]
fn churn() {
    (0..100_000).for_each(|number| drop(black_box(Vec::<u8>::with_capacity(number % 10_000))));
}

fn main() {
    static CACHE: std::sync::OnceLock<Vec<String>> = std::sync::OnceLock::new();
    black_box(CACHE.get_or_init(small_cache));
    churn();
    std::thread::spawn(planted_leak).join().unwrap();
}
