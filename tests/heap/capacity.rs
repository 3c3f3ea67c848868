//! Capacity that a program never touches costs almost nothing.

use std::collections::HashMap;
use std::hint::black_box;

use crate::support::child::isolated;
use crate::support::kernel::{
    is_on_thp, mappings, on_thp, resident, resident_in, status, thp_excess, thp_is_enabled,
};
use crate::support::limits::{forbid, let_other_threads_seem_idle, refuse};
use crate::support::{GIB, KIB, MIB, barely_used, call_the_heap, eventually, objects, outgrow_a_slight_heap};

fn assert_resident_below(mib: usize) {
    assert!(resident() < mib * MIB, "{} MiB", resident() / MIB);
}

fn has_huge(mib: usize) -> bool {
    !thp_is_enabled() || on_thp() + 2 * thp_excess() >= mib * MIB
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
fn filled_buffers_get_hugepages_at_once_when_others_were_dense_and_the_first_get_them_later() {
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let _reserved: Vec<_> = (0..100).map(|_| barely_used(MIB)).collect();
        let _after_a_change_of_habit = objects(MIB, 100 * MIB);
        let _beyond_the_credit = objects(100 * MIB, 100 * MIB);
        let _on_credit = [MIB, 100 * MIB].map(|size| {
            let before = on_thp() / MIB;
            let filled = objects(size, 100 * MIB);
            assert!(has_huge(before + 90), "{size}: {before} MiB and then {}", on_thp() / MIB);
            filled
        });
        eventually("the program's calls have collapsed the rest", || {
            call_the_heap();
            has_huge(388)
        });
    });
}

#[test]
fn a_sparse_table_that_grows_by_realloc_stays_sparse() {
    let ways: [fn(usize) -> usize; 3] = [|len| len + MIB, |len| 2 * len, |_| GIB];
    for next_len in ways {
        isolated().run(|| {
            let mut table = Vec::<u8>::new();
            let mut marked = 0;
            while marked < GIB {
                table.reserve_exact(if marked == 0 { MIB } else { next_len(marked) });
                for byte in table.spare_capacity_mut()[marked..].iter_mut().step_by(MIB) {
                    byte.write(1);
                }
                marked = black_box(&mut table).capacity();
            }
            // Each mark needs a page.
            let most = 16 * MIB + GIB / MIB * mappings()[0].page_size;
            assert!(status("VmHWM:") < most, "{} MiB", status("VmHWM:") / MIB);
        });
    }
}

#[test]
fn barely_written_buffers_of_many_lengths_keep_touching_the_same_pages() {
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            black_box(Vec::from_iter((0..200).map(|_| barely_used(random.usize(MIB..10 * MIB)))));
        }
        // The buffers of one round take about 1,100 MiB of addresses.
        let most = 16 * MIB + 2000 * mappings()[0].page_size;
        assert!(status("VmHWM:") < most, "{} MiB", status("VmHWM:") / MIB);
    });
}

#[test]
fn zeroing_a_barely_written_buffer_again_adds_no_pages() {
    isolated().run(|| {
        let stride = 16 * mappings()[0].page_size;
        let marked = |_| {
            let mut buffer = black_box(vec![0u8; 2 * MIB]);
            for byte in buffer.iter_mut().step_by(stride) {
                assert_eq!(std::mem::replace(byte, 1), 0);
            }
            buffer
        };
        let mut buffers = Vec::from_iter((0..100).map(marked));
        for index in 0..300 {
            buffers[index % 100] = marked(index);
        }
        assert!(status("VmHWM:") < 40 * MIB, "{} MiB", status("VmHWM:") / MIB);
    });
}

#[test]
fn a_huge_zeroed_buffer_costs_only_what_is_touched_even_after_filled_ones() {
    for filled in [1, 4] {
        isolated().run(|| {
            for _ in 0..filled {
                black_box(&mut vec![0u8; 64 * MIB]).fill(1);
            }
            for _ in 0..10 {
                let before = resident();
                let mut buffer = black_box(vec![0u8; 64 * MIB]);
                black_box(&mut buffer)[MIB] = 1;
                assert!(resident() < before + 6 * MIB + 2 * thp_excess(), "{} MiB", resident() / MIB);
                assert!(resident_in(&buffer) < 6 * MIB + 2 * thp_excess());
            }
        });
    }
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
        let _reserved = outgrow_a_slight_heap();
        let _buffers = objects(MIB, 100 * MIB);
        // Samples lie on small pages at first.
        assert!(has_huge(80), "{} MiB", on_thp() / MIB);
        eventually("the samples are on hugepages too", || has_huge(96));
    });
}
