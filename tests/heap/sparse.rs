//! A heap that has become sparse gives its free pages back, and gets hugepages again once it is dense.

use crate::support::child::{forked, isolated};
use crate::support::kernel::{
    is_helper_parked, is_on_thp, mappings, minor_faults, on_thp, resident, thp_excess, thp_is_enabled,
    thread_count,
};
use crate::support::limits::{forbid, ignore_dontneed};
use crate::support::{KIB, MIB, call_the_heap, eventually, objects, survivors};

#[test]
fn the_pages_between_survivors_go_back_unasked_and_a_refilled_heap_is_huge_again() {
    isolated().run(|| {
        let sizes = [(KIB, 200), (32 * KIB, 32), (200 * KIB, 16)];
        let held = sizes.map(|(size, stride)| survivors(size, 96 * MIB, stride));
        eventually("the memory is back", || resident() <= 24 * MIB);
        assert!(mappings().len() < 200 && held.iter().flatten().flatten().all(|&byte| byte == 1));
        let _refilled = sizes.map(|(size, _)| objects(size, 96 * MIB));
        eventually("the heap is on hugepages", || !thp_is_enabled() || is_on_thp(90));
        eventually("the helper has parked", is_helper_parked);
    });
}

#[test]
fn work_in_rounds_takes_next_to_no_faults() {
    isolated().run(|| {
        let round = |_| {
            let before = minor_faults();
            drop([100, 5000, 300 * KIB, 5 * MIB].map(|size| objects(size, 20 * MIB)));
            minor_faults() - before
        };
        let faults: Vec<_> = (0..10).map(round).collect();
        assert!(faults[5..].iter().min() < Some(&20), "{faults:?}");
    });
}

#[test]
fn with_splitting_off_hugepages_stay_whole() {
    isolated().env("MEGABLOCK_SPLIT", "0").run(|| {
        forbid(libc::SYS_mincore);
        let _held = survivors(32 * KIB, 64 * MIB, 32);
        drop(objects(MIB, 64 * MIB));
        eventually("the whole hugepages are back", || resident() < 72 * MIB + thp_excess());
        // Pages inside hugepages would have gone by the next ticks.
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!(resident() >= 64 * MIB && (!thp_is_enabled() || on_thp() >= 62 * MIB - thp_excess()));
    });
}

#[test]
fn a_reserve_protects_only_its_own_bytes() {
    isolated().env("MEGABLOCK_RESERVE", "32M").run(|| {
        let _held = survivors(32 * KIB, 160 * MIB, 32);
        megablock::trim_splitting_hugepages();
        assert!((35 * MIB..42 * MIB).contains(&resident()), "{} MiB", resident() / MIB);
    });
}

#[test]
fn near_the_limit_free_memory_goes_back_at_once_and_beyond_it_nothing_fails() {
    isolated().env("MEGABLOCK_LIMIT", "128M").env("MEGABLOCK_BACKGROUND", "0").run(|| {
        assert!(megablock::stats().to_string().contains("the soft limit is 128 MiB"));
        let _held = survivors(16 * KIB, 110 * MIB, 16);
        // The survivors have 7 MiB, and holes may take half of the rest.
        assert!(resident() < 72 * MIB, "{} MiB", resident() / MIB);
        drop(objects(MIB, 256 * MIB));
        assert!(resident() < 131 * MIB, "{} MiB", resident() / MIB);
        eventually("the rest is back", || {
            call_the_heap();
            resident() < 24 * MIB
        });
    });
}

#[test]
fn an_idle_child_releases_what_its_parent_freed() {
    isolated().run(|| {
        drop(objects(MIB, 128 * MIB));
        let has_nothing_left = || assert_eq!((resident() / (16 * MIB), thread_count()), (0, 1));
        assert!(forked(has_nothing_left).success());
    });
    isolated().env("MEGABLOCK_BACKGROUND", "1").run(|| {
        let _held = survivors(32 * KIB, 128 * MIB, 32);
        // Nothing here calls the heap.
        assert!(forked(|| eventually("the memory is back", || resident() < 24 * MIB)).success());
    });
}

#[test]
fn zeroed_memory_is_zero_where_dontneed_does_nothing() {
    let is_zero = |len| std::hint::black_box(vec![0u8; len]).iter().all(|&byte| byte == 0);
    for has_worked_before in [false, true] {
        isolated().run(|| {
            if has_worked_before {
                drop(objects(MIB, 16 * MIB));
                megablock::trim();
            }
            ignore_dontneed();
            drop(objects(256 * KIB, 40 * MIB));
            let _held = survivors(100 * KIB, 40 * MIB, 8);
            megablock::trim_splitting_hugepages();
            assert!([64 * KIB, 500 * KIB, 20 * MIB].into_iter().all(is_zero));
            drop(objects(160 * MIB, 160 * MIB));
            assert!(is_zero(150 * MIB));
        });
    }
}

/// A filter belongs to one thread, and can come at any moment.
#[test]
fn zeroed_memory_is_zero_where_dontneed_has_only_just_stopped_working() {
    let round = || {
        let mut held = objects(MIB, 8 * MIB);
        held[1] = Box::default();
        megablock::trim_splitting_hugepages();
        ignore_dontneed();
        held.iter_mut().skip(3).step_by(2).for_each(|object| *object = Box::default());
        megablock::trim_splitting_hugepages();
        let zeroed = std::hint::black_box([(); 4].map(|()| vec![0u8; MIB]));
        assert!(zeroed.iter().all(|object| object.iter().step_by(KIB).all(|&byte| byte == 0)));
    };
    isolated().run(|| (0..20).for_each(|_| std::thread::spawn(round).join().unwrap()));
}
