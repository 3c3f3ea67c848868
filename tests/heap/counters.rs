//! The counters and the statistics, against what the test holds and what the kernel says.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;

use megablock::{Backing, counters};

use crate::support::child::{forked, isolated};
use crate::support::kernel::{mappings, on_thp, resident, thp_excess};
use crate::support::limits::allow_these;
use crate::support::{KIB, MIB, eventually, objects, survivors};

fn is_near(found: usize, truth: usize) -> bool {
    found.abs_diff(truth) <= truth / 10
}

fn bytes_of(held: &Vec<Box<[u8]>>) -> usize {
    held.iter().map(|object| object.len()).sum::<usize>() + held.capacity() * size_of::<Box<[u8]>>()
}

#[test]
fn in_use_and_resident_follow_a_heap_that_grows_thins_out_and_goes() {
    for (pages, size) in [("thp", 96), ("thp", 4 * KIB), ("thp", 200 * KIB), ("thp", 5 * MIB), ("small", KIB)]
    {
        isolated().env("MEGABLOCK_PAGES", pages).run(|| {
            let agrees = |held: &_| {
                let now = counters();
                assert!(
                    is_near(now.in_use, bytes_of(held)) && is_near(now.resident, resident()),
                    "{size}: {now:?}"
                );
                assert_eq!(now.resident, now.on(Backing::Thp) + now.on(Backing::Small));
                now
            };
            let held = objects(size, 256 * MIB);
            let full = agrees(&held);
            assert!(full.thp.abs_diff(on_thp()) < 26 * MIB, "{size}: {full:?}");
            drop(held);
            let thinned = survivors(size, 256 * MIB, 4);
            agrees(&thinned);
            megablock::trim_splitting_hugepages();
            agrees(&thinned);
            drop(thinned);
            megablock::trim();
            let end = counters();
            assert!(end.in_use < 100 * KIB && end.resident < 10 * MIB && end.released > 250 * MIB, "{end:?}");
            // Each MBlock that has ever held small objects has a table of records, and the two rounds use different ones.
            let most = 3072 * mappings()[0].page_size;
            assert!(
                end.peak_resident >= full.resident && (10 * KIB..most).contains(&end.metadata),
                "{size}: {end:?}"
            );
        });
    }
}

#[test]
fn the_caches_of_many_threads_do_not_count_as_in_use() {
    const THREADS: usize = 100;
    isolated().env("MEGABLOCK_BACKGROUND", "0").run(|| {
        static TURN: Barrier = Barrier::new(THREADS + 1);
        let work = || {
            let _held = objects(4 * KIB, MIB);
            loop {
                TURN.wait();
                (8..64).for_each(|step| drop(objects(step * step * 8, 128 * KIB)));
                TURN.wait();
            }
        };
        (0..THREADS).for_each(|_| _ = thread::spawn(work));
        // The estimate needs caches that are alike. They are not in a round during which the heap compacts.
        eventually("full caches leave `in_use` right", || {
            TURN.wait();
            TURN.wait();
            let now = counters();
            // On two CPUs all bins together may hold 64 MiB. Unlike `cached`, this leaves out free hugepages.
            let in_free_objects: usize = megablock::stats().size_classes.iter().map(|class| class.free).sum();
            in_free_objects > THREADS * MIB / 2 && is_near(now.in_use, THREADS * MIB)
        });
    });
}

#[test]
fn untouched_capacity_is_measured_and_resident_is_right_as_soon_as_it_is_filled() {
    isolated().run(|| {
        let mut held: Vec<_> = (0..400).map(|_| crate::support::barely_used(MIB)).collect();
        eventually("it has been measured", || {
            counters().resident - counters().untouched < resident() + 40 * MIB
        });
        assert!(is_near(counters().in_use, held.len() * MIB));
        held.iter_mut().for_each(|buffer| buffer.resize(MIB, 1));
        assert!(is_near(counters().resident, resident()), "{:?}", counters());
    });
}

#[test]
fn reading_them_makes_no_system_call_and_allocates_nothing() {
    isolated().run(|| {
        let held = objects(100, 32 * MIB);
        let status = forked(|| {
            allow_these(&[libc::SYS_exit_group]);
            let first = counters();
            assert!(first.in_use > 32 * MIB && (0..10_000).all(|_| black_box(counters()) == first));
        });
        assert!(status.success(), "{status}");
        drop(held);
    });
}

#[test]
fn a_fallback_and_the_limit_show() {
    isolated().env("MEGABLOCK_LIMIT", "3G").run(|| {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize) }, 0);
        let mut held = Vec::new();
        eventually("the heap falls back", || {
            held.extend(objects(KIB, 16 * MIB));
            counters().fallbacks > 0
        });
        let by_cause = megablock::stats().fallbacks.iter().map(|fallback| fallback.count).sum::<usize>();
        assert_eq!((counters().fallbacks, counters().limit), (by_cause, Some(3 << 30)));
    });
}

#[test]
fn the_statistics_say_which_sizes_have_the_memory_and_how_full_the_hugepages_are() {
    // Each sample would leave a hugepage half used, and their number depends on the clock.
    // A helper could empty the thread's cache between the count of the spans and that of the bins.
    let alone = isolated().env("MEGABLOCK_BACKGROUND", "0");
    alone.env("MEGABLOCK_RELEASE_DELAY", "never").env("MEGABLOCK_SPLIT", "0").run(|| {
        let held = [survivors(1152, 72 * MIB, 4), objects(3 * MIB, 60 * MIB)];
        let stats = megablock::stats();
        let class = |size| *stats.size_classes.iter().find(|class| class.size == size).unwrap();
        let (thinned, large) = (class(1152), class(4 * MIB));
        assert!(thinned.objects.abs_diff(held[0].len()) < 5 && thinned.in_use == 1152 * thinned.objects);
        assert!(is_near(thinned.free, 54 * MIB), "{thinned:?}");
        assert_eq!((large.objects, large.in_use, large.free), (20, 60 * MIB, 0));
        let by_size = stats.size_classes.iter().map(|class| class.in_use).sum::<usize>();
        assert!(by_size.abs_diff(stats.total.in_use) < 8 * KIB);
        let with =
            |tenths: usize| stats.hugepages.iter().map(|kind| kind.by_fullness[tenths] * kind.size).sum();
        if thp_excess() == 0 {
            assert!(with(2) >= 64 * MIB && is_near(with(9), 60 * MIB), "{stats}");
        } else {
            // Both kinds of object share the few larger THPs.
            assert!(with(2) > 0 && with(9) > 0 && (0..10).map(with).sum::<usize>() >= 116 * MIB, "{stats}");
        }
        let (short, long) = (stats.to_string(), format!("{stats:#}"));
        assert!(
            short.contains("\n  1152 B ") && short.contains("other sizes") && short.contains("90%"),
            "{short}"
        );
        assert!(long.lines().count() > stats.size_classes.len(), "{long}");
    });
}
