//! Raw MBlocks.

use std::mem::MaybeUninit;

use megablock::mblock::{MBLOCK_SIZE, MBlockAllocator, MBlockRun};
use megablock::{Backing, HeapError};

use crate::support::child::isolated;
use crate::support::kernel::{mapping_at, node_at, on_thp, resident, thp_is_enabled};
use crate::support::{MIB, eventually};

fn new() -> MBlockAllocator {
    MBlockAllocator::builder().build().unwrap()
}

fn filled(mut run: MBlockRun, byte: u8) -> MBlockRun {
    run.as_uninit_mut().fill(MaybeUninit::new(byte));
    run
}

fn holds_only(run: &MBlockRun, byte: u8) -> bool {
    // SAFETY: the tests read only runs that are filled or zeroed.
    unsafe { std::slice::from_raw_parts(run.as_ptr(), run.size()) }
        .iter()
        .step_by(512)
        .all(|&one| one == byte)
}

#[test]
fn two_single_mblocks_share_a_hugepage_and_the_statistics_show_the_excess() {
    isolated().run(|| {
        let (mblocks, thp_before) = (MBlockAllocator::builder().prefer_node(0).build().unwrap(), on_thp());
        let first = filled(mblocks.allocate(1).unwrap(), 1);
        assert_eq!((first.backing() == Backing::Thp, first.node()), (thp_is_enabled(), Some(0)));
        let page = mblocks.stats().hugepages.first().map_or(MIB, |kind| kind.size);
        let usage =
            |mblocks: &MBlockAllocator| [mblocks.stats().node(0).in_use, mblocks.stats().node(0).cached];
        assert_eq!((usage(&mblocks), mblocks.counters().cached), ([MIB, page - MIB], page - MIB));
        let second = filled(mblocks.allocate(1).unwrap(), 2);
        assert_eq!(usage(&mblocks), [2 * MIB, page.saturating_sub(2 * MIB)]);
        let is_shared =
            first.as_ptr().addr() / page == second.as_ptr().addr() / page && on_thp() == thp_before + page;
        assert_eq!((is_shared, node_at(second.as_ptr().addr())), (thp_is_enabled(), 0));
        drop(first);
        assert_eq!(mblocks.trim() == 0, thp_is_enabled());
        assert!(holds_only(&second, 2));
    });
}

#[test]
fn runs_are_aligned_apart_and_outlive_their_allocator() {
    let (mblocks, mut random, mut held) = (new(), fastrand::Rng::with_seed(1), Vec::<(MBlockRun, u8)>::new());
    for stamp in 1..=200 {
        let (count, align) = (random.usize(1..5), 1 << random.u32(..5));
        let run =
            if align == 1 { mblocks.allocate_zeroed(count) } else { mblocks.allocate_aligned(count, align) }
                .unwrap();
        assert_eq!((run.count(), run.as_ptr().addr() % (align * MBLOCK_SIZE)), (count, 0));
        assert!(align > 1 || holds_only(&run, 0));
        let mut run = filled(run, stamp);
        held.extend((count > 2).then(|| (run.split_off(1), stamp)).into_iter().chain([(run, stamp)]));
        while held.len() > 20 {
            let (run, stamp) = held.swap_remove(random.usize(..held.len()));
            assert!(holds_only(&run, stamp));
        }
    }
    assert_eq!(mblocks.stats().total.in_use, held.iter().map(|(run, _)| run.size()).sum::<usize>());
    drop(mblocks);
    assert!(
        std::thread::spawn(move || held.iter().all(|(run, stamp)| holds_only(run, *stamp))).join().unwrap()
    );
}

#[test]
fn a_raw_run_comes_back_in_parts_or_goes_with_the_allocator() {
    isolated().run(|| {
        let mblocks = new();
        let start = filled(mblocks.allocate(4).unwrap(), 1).into_raw();
        // SAFETY: this is a part of that run, which nothing owns.
        drop(unsafe { mblocks.from_raw(start.add(MIB), 2) });
        assert_eq!(mblocks.counters().in_use, 2 * MIB);
        drop(mblocks);
        assert!(mapping_at(start.addr()).is_none());
    });
}

#[test]
fn free_hugepages_go_back_by_themselves() {
    isolated().run(|| {
        let (before, mblocks) = (resident(), new());
        drop(filled(mblocks.allocate(64).unwrap(), 1));
        eventually("the memory is back", || {
            resident() < before + MIB && mblocks.counters().released == 64 * MIB
        });
    });
}

#[test]
fn requests_beyond_a_limit_name_the_fix() {
    let (limited, unlimited) = (MBlockAllocator::builder().limit(5 * MIB).build().unwrap(), new());
    let held: Vec<_> = std::iter::from_fn(|| limited.allocate(1).ok()).collect();
    assert!(held.len() == 5 && matches!(limited.allocate(1), Err(HeapError::OverLimit { .. })));
    for (result, expected) in [
        (limited.allocate(6), "cannot allocate 6 MiB: the heap's limit of 5 MiB has no room for it; free"),
        (unlimited.allocate(0), "the count is 0; ask for 1 to"),
        (unlimited.allocate(usize::MAX), "ask for 1 to"),
        (unlimited.allocate(1 << 25), "cannot get 32 TiB on small pages: the kernel refused"),
        (unlimited.allocate_aligned(1, 3), "choose a power of two"),
        (unlimited.allocate_aligned(1, 1 << 63), "choose a power of two"),
        (unlimited.allocate_on(1023, 1), "node 1023: the usable nodes are [0"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    drop(held);
    assert_eq!(limited.allocate(4).unwrap().size(), 4 * MIB);
    assert!(MBlockAllocator::builder().limit(MIB - 1).build().is_err());
}
