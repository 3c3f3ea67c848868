//! Memory goes back to the kernel.

use std::sync::mpsc;
use std::thread;

use crate::support::child::isolated;
use crate::support::kernel::{has_helper_thread, is_helper_parked, mappings, resident};
use crate::support::limits::let_other_threads_seem_idle;
use crate::support::{GIB, KIB, MIB, eventually, objects, survivors};

#[test]
fn an_idle_program_gives_back_the_newest_98_percent_and_the_helper_then_parks() {
    isolated().run(|| {
        let_other_threads_seem_idle();
        let mut chunks: Vec<_> = (0..1000).map(|chunk| objects(32 + chunk % 8 * 32, GIB / 1000)).collect();
        eventually("a dense heap leaves the helper no work", is_helper_parked);
        assert!(resident() > GIB);
        chunks.truncate(20);
        eventually("the memory is back", || resident() <= 64 * MIB);
        eventually("the helper has parked", is_helper_parked);
    });
}

#[test]
fn what_a_sleeping_thread_freed_in_random_order_goes_back() {
    isolated().run(|| {
        let (freed, wait) = mpsc::channel();
        thread::spawn(move || {
            let mut held = objects(200, 256 * MIB);
            fastrand::Rng::with_seed(1).shuffle(&mut held);
            drop(held);
            freed.send(()).unwrap();
            loop {
                thread::park();
            }
        });
        wait.recv().unwrap();
        eventually("the memory is back", || resident() <= 24 * MIB);
    });
}

#[test]
fn without_the_helper_the_programs_own_calls_give_memory_back() {
    isolated().env("MEGABLOCK_BACKGROUND", "off").run(|| {
        drop(objects(100, 256 * MIB));
        eventually("the memory is back", || {
            drop(objects(64 * KIB, 64 * KIB));
            assert!(!has_helper_thread());
            resident() <= 24 * MIB
        });
    });
}

#[test]
fn only_the_trim_that_asks_splits_hugepages() {
    // Otherwise the scavenger would soon split them too.
    isolated().env("MEGABLOCK_SPLIT", "0").run(|| {
        let held = survivors(KIB, 256 * MIB, 200);
        megablock::trim();
        assert!(resident() >= 250 * MIB);
        megablock::trim_splitting_hugepages();
        // Each survivor keeps a page.
        assert!(resident() <= 16 * MIB + held.len() * mappings()[0].page_size, "{} MiB", resident() / MIB);
        assert!(held.iter().flatten().all(|&byte| byte == 1));
    });
}

#[test]
fn memory_follows_the_live_data_as_sizes_shift() {
    isolated().run(|| {
        let sizes = [24, 700, 9000, 64, 100 * KIB, 3000, 1100 * KIB, 200, 17 * MIB, 30 * KIB];
        let (mut live, mut most_in_use) = (Vec::new(), 0);
        for (phase, size) in sizes.into_iter().cycle().take(100).enumerate() {
            // Each phase replaces the one before, a sixteenth at a time.
            for slice in 0..16 {
                live.push(objects(size, (4 * MIB).max(if slice % 4 == 0 { size } else { 0 })));
                live.drain(..live.len().saturating_sub(16));
            }
            let in_use = megablock::stats().total.in_use;
            most_in_use = most_in_use.max(in_use);
            assert!(resident() < 2 * most_in_use, "phase {phase}: {} MiB", resident() / MIB);
            if phase % 33 == 0 {
                eventually("memory is near the live data", || resident() < in_use + 64 * MIB);
            }
        }
    });
}

#[test]
fn many_large_blocks_need_few_mappings() {
    isolated().run(|| {
        let mut random = fastrand::Rng::with_seed(2);
        let mut block = || Vec::<u8>::with_capacity(random.usize(40 * KIB..3 * MIB));
        let mut blocks: Vec<_> = (0..4000).map(|_| block()).collect();
        for round in 0..6 {
            blocks.iter_mut().skip(round % 2).step_by(2).for_each(|slot| *slot = Vec::new());
            megablock::trim();
            assert!(mappings().len() < 200, "{} mappings", mappings().len());
            blocks.iter_mut().skip(round % 2).step_by(2).for_each(|slot| *slot = block());
        }
    });
}
