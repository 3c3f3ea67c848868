//! Settings from the builder, which take a program of their own.

mod support;

use megablock::{Backing, Megablock};
use support::child::isolated;
use support::kernel::{has_helper_thread, resident};
use support::{MIB, objects};

#[global_allocator]
static ALLOC: Megablock = Megablock::new()
    .pages(Backing::Small)
    .reserve(32 * MIB)
    .background(false)
    .print_stats(true)
    .limit(1024 * MIB)
    .split(false);

#[test]
fn the_builder_applies() {
    let body = || {
        assert!(resident() >= 32 * MIB && megablock::stats().limit == Some(1024 * MIB));
        drop(objects(MIB, 128 * MIB));
        std::thread::sleep(std::time::Duration::from_millis(100));
        assert!(!has_helper_thread());
    };
    isolated().run_and_check(body, |stderr| assert!(stderr.contains("prefers small pages"), "{stderr}"));
}

#[test]
fn the_environment_wins() {
    let settings =
        [("PAGES", "thp"), ("RESERVE", "0"), ("BACKGROUND", "on"), ("STATS", "no"), ("LIMIT", "none")];
    settings
        .iter()
        .fold(isolated(), |child, (name, value)| child.env(&format!("MEGABLOCK_{name}"), value))
        .run(|| {
            assert!(megablock::stats().preferred == Some(Backing::Thp) && resident() < 16 * MIB);
            assert_eq!(megablock::stats().limit, None);
            drop(objects(MIB, 128 * MIB));
            support::eventually("the helper runs", has_helper_thread);
        });
}
