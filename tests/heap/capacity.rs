//! Capacity that a program never touches costs almost nothing.

use std::collections::HashMap;
use std::hint::black_box;

use crate::support::child::isolated;
use crate::support::kernel::{is_on_thp, on_thp, resident, thp_excess, thp_is_enabled};
use crate::support::limits::{forbid, let_other_threads_seem_idle, refuse};
use crate::support::{KIB, MIB, barely_used, eventually, objects};

fn assert_resident_below(mib: usize) {
    assert!(resident() < mib * MIB, "{} MiB", resident() / MIB);
}

#[test]
fn reserved_buffers_are_small_until_they_are_filled_and_then_become_huge() {
    isolated().run(|| {
        let mut buffers: Vec<_> = (0..300).map(|index| barely_used(128 * KIB + index * 3000)).collect();
        assert_resident_below(12);
        buffers.iter_mut().for_each(|buffer| buffer.resize(buffer.capacity(), 1));
        eventually("they are on hugepages", || !thp_is_enabled() || is_on_thp(90));
    });
}

#[test]
fn buffers_that_are_filled_at_once_get_hugepages_at_once() {
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let _reserved: Vec<_> = (0..100).map(|_| barely_used(MIB)).collect();
        let _filled = [MIB, 100 * MIB].map(|size| objects(size, 100 * MIB));
        assert!(!thp_is_enabled() || on_thp() >= 194 * MIB, "{} MiB", on_thp() / MIB);
    });
}

#[test]
fn presized_maps_cost_little_more_than_their_control_bytes() {
    isolated().run(|| {
        let map = |index: usize| {
            let mut map = HashMap::with_capacity(14_000 << (index % 4));
            map.extend((0..10u64).map(|key| (key, [key; 7])));
            map
        };
        // They reserve 470 MiB, of which 7 MiB are control bytes and 5 MiB pages with entries.
        let _maps = black_box((0..120).map(map).collect::<Vec<_>>());
        assert_resident_below(32);
    });
}

#[test]
fn zeroed_buffers_stay_small_when_they_are_read_and_when_they_are_reused() {
    isolated().run(|| {
        for len in [MIB, 700 * KIB] {
            let buffer = |_| {
                let mut buffer = black_box(vec![0u8; len]);
                assert!(buffer.iter().step_by(KIB).all(|&byte| byte == 0));
                buffer[len / 2] = 1;
                buffer
            };
            let _buffers = black_box((0..200).map(buffer).collect::<Vec<_>>());
            assert_resident_below(16);
        }
    });
}

#[test]
fn nearly_empty_vectors_grow_for_free() {
    isolated().run(|| {
        let mut vectors: Vec<_> = (0..200).map(|_| barely_used(64 * KIB)).collect();
        vectors.iter_mut().for_each(|vector| vector.reserve_exact(MIB));
        let (mut hemmed_in, _neighbour) = (barely_used(256 * MIB), barely_used(20 * MIB));
        drop(barely_used(513 * MIB));
        hemmed_in.reserve_exact(512 * MIB);
        assert!(
            vectors.iter().chain([&hemmed_in]).all(|vector| black_box(vector).iter().all(|&byte| byte == 1))
        );
        assert_resident_below(24);
    });
}

#[test]
fn a_service_whose_filter_kills_on_mincore_still_runs_and_stays_small() {
    isolated().before_start(|| forbid(libc::SYS_mincore)).run(|| {
        let _buffers: Vec<_> = (0..200).map(|_| barely_used(MIB)).collect();
        assert_resident_below(12);
    });
}

#[test]
fn where_mincore_is_refused_filled_buffers_still_get_hugepages() {
    isolated().run(|| {
        refuse(libc::SYS_mincore, libc::EPERM);
        let_other_threads_seem_idle();
        let _buffers = objects(MIB, 100 * MIB);
        assert!(!thp_is_enabled() || on_thp() >= 96 * MIB - 2 * thp_excess(), "{} MiB", on_thp() / MIB);
    });
}
