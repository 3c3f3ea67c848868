//! Which pages the heap lies on, and whether the statistics agree with the kernel.

use megablock::{Backing, FallbackCause};

use crate::support::child::isolated;
use crate::support::kernel::{is_on_thp, mapping_at, on_thp, resident, thp_is_enabled};
use crate::support::limits::disable_thp;
use crate::support::{MIB, addr, call_the_heap, eventually, objects};

#[test]
fn a_512_mib_heap_lies_on_hugepages_or_says_why_not() {
    isolated().run(|| {
        let _held = [48, 1000, 300_000, 5 * MIB].map(|size| objects(size, 128 * MIB));
        // The first vector of boxes is larger than any credit, so it gets its hugepages from a collapse.
        eventually("the heap lies on hugepages", || {
            call_the_heap();
            is_on_thp(95) || !thp_is_enabled()
        });
        let mut readings = None;
        eventually("no collapse has come between the readings", || {
            let before = on_thp();
            let (_, after, _) = readings.insert((megablock::stats(), on_thp(), resident()));
            before == *after
        });
        let (stats, on_thp, resident) = readings.unwrap();
        if thp_is_enabled() {
            assert!(is_on_thp(95), "{on_thp} of {resident}");
        } else {
            assert!(stats.fallbacks[0].from == Backing::Thp && on_thp == 0, "{stats}");
        }
        let kernel = stats.kernel.unwrap();
        assert!(
            kernel.thp.abs_diff(on_thp) <= 4 * MIB && kernel.total().abs_diff(resident) < 16 * MIB,
            "{stats}"
        );
    });
}

#[test]
fn a_tiny_program_takes_no_hugepage() {
    isolated().run(|| {
        let object = Box::new(1);
        let mapping = mapping_at(addr(&*object)).unwrap();
        assert!(mapping.thp == 0 && mapping.rss < MIB, "{mapping:?}");
    });
}

#[test]
fn thp_that_prctl_has_disabled_is_a_counted_fallback() {
    isolated().before_start(disable_thp).run(|| {
        let _held = objects(100, 64 * MIB);
        let stats = megablock::stats();
        let [fallback] = stats.fallbacks[..] else { panic!("{stats}") };
        assert_eq!((fallback.to, fallback.cause), (Backing::Small, FallbackCause::ThpDisabledForProcess));
        assert!(fallback.bytes >= 64 * MIB && stats.backing(Backing::Small).in_use >= 64 * MIB);
        assert_eq!((on_thp(), stats.kernel.unwrap().thp, stats.backing(Backing::Thp).in_use), (0, 0, 0));
        assert!(stats.to_string().contains("PR_SET_THP_DISABLE"));
    });
}

#[test]
fn the_statistics_follow_each_byte() {
    isolated().env("MEGABLOCK_BACKGROUND", "off").run(|| {
        let before = megablock::stats().total;
        let held = [64, 64 << 10].map(|size| objects(size, 32 * MIB));
        let lists: usize = held.iter().map(|list| size_of_val(&**list)).sum();
        let grown = megablock::stats().total.in_use - before.in_use;
        assert!(grown.abs_diff(64 * MIB + lists) < 1024, "{grown}");
        drop(held);
        let freed = megablock::stats().total;
        assert!(freed.in_use.abs_diff(before.in_use) < 1024 && freed.cached + freed.returned >= 64 * MIB);
        let released = megablock::trim();
        assert_eq!(megablock::stats().total.returned, freed.returned + released);
        assert!(megablock::stats().total.cached < 6 * MIB);
    });
}
