//! A thread that stalls anywhere inside the heap holds up nobody else.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::*;
use crate::heap::tuning::CALL_BUDGET_MS;
use crate::sync::observer::{Event, observing};

const KIB: usize = 1024;
const SIZES: [usize; 8] = [16, 48, 700, 20 * KIB, 40 * KIB, 300 * KIB, 3 * MBLOCK, 17 * MBLOCK];

/// Objects that all threads share, each with its size. Each holds its own address.
#[derive(Clone)]
struct Objects {
    kernel: &'static Simulated,
    all: Rc<RefCell<Vec<(usize, usize)>>>,
}

impl Objects {
    fn hold(&self, object: usize, size: usize) {
        self.kernel.machine().check_unused(crate::sys::Extent::new(object, size));
        self.kernel.machine().live.insert(object, object + size);
        // SAFETY: the object is ours.
        unsafe { (object as *mut usize).write(object) };
        self.all.borrow_mut().push((object, size));
    }

    fn let_go(&self, random: &mut fastrand::Rng) -> Option<(usize, usize)> {
        let mut all = self.all.borrow_mut();
        let index = (!all.is_empty()).then(|| random.usize(..all.len()))?;
        let (object, size) = all.swap_remove(index);
        // SAFETY: the object is ours, and its first word has been written.
        assert_eq!(unsafe { (object as *const usize).read() }, object, "contents changed");
        self.kernel.machine().live.remove(&object);
        Some((object, size))
    }

    /// Allocates, frees or resizes, for long enough to miss the thread's cache.
    fn work(&self, thread: Thread, random: &mut fastrand::Rng) {
        let size = SIZES[random.usize(..SIZES.len())];
        match random.u8(..5) {
            0..2 if self.all.borrow().len() < 2000 => {
                (0..(8 * KIB / size).clamp(1, 40)).for_each(|_| self.hold(take(thread, size, 1)[0], size));
            }
            2 => self.let_go(random).into_iter().for_each(|(object, old)| {
                let size = size.min(4 * old);
                self.hold(resize(thread, object, old, size), size);
            }),
            _ => (0..16)
                .filter_map(|_| self.let_go(random))
                .for_each(|(object, size)| free(thread, size, [object])),
        }
    }
}

/// Nothing else runs in these tests, so a sleep would never end.
fn without_sleeping(run: impl FnOnce()) {
    observing(
        |event| assert!(!matches!(event, Event::Sleeps { .. }), "a call waited for a stalled thread"),
        run,
    );
}

/// Stalls `victim` at a share of the places where it has taken or is about to drop a lock, or calls
/// the kernel. Meanwhile other threads work, start and exit. Returns the number of arenas and of extra shards.
fn stall(backing: Backing, seed: u64, victim: fn(&Objects, Thread, &mut fastrand::Rng)) -> usize {
    Simulated::run(&[0], |kernel| {
        let wake_helper = if seed % 2 == 1 { || true } else { || false };
        let policy = Policy { wake_helper, ..Policy::DEFAULT };
        let heap = lasting(Heap::new(MBlockLayer::new(kernel).unwrap(), backing, policy).unwrap());
        let (objects, stalls) = (Objects { kernel, all: Rc::default() }, Rc::new(Cell::new(0)));
        let [own, other] = [(); 2].map(|()| Thread::new(heap).unwrap());
        let (shared, count, random) =
            (objects.clone(), Rc::clone(&stalls), RefCell::new(fastrand::Rng::with_seed(seed)));
        let meanwhile = move |event| {
            let random = &mut *random.borrow_mut();
            if matches!(event, Event::Locked { .. } | Event::Unlocks { .. } | Event::SystemCall)
                && random.u8(..8) == 0
            {
                count.set(count.get() + 1);
                kernel.machine().now_ms += TICK_MS / 8;
                without_sleeping(|| {
                    (0..3).for_each(|_| shared.work(other, random));
                    if let Some(passing) = Thread::new(heap) {
                        shared.work(passing, random);
                        passing.exit();
                    }
                });
            }
        };
        let (meanwhile, mut random) = (Rc::new(meanwhile), fastrand::Rng::with_seed(!seed));
        while stalls.get() < 400 {
            let meanwhile = Rc::clone(&meanwhile);
            (0..4).for_each(|_| objects.work(own, &mut random));
            observing(move |event| meanwhile(event), || victim(&objects, own, &mut random));
        }
        while let Some((object, size)) = objects.let_go(&mut random) {
            free(own, size, [object]);
        }
        heap.scavenger.make_room();
        heap.audit();
        assert_eq!(heap.mblocks.mapped(), 0, "memory was lost");
        let extra_shards = |backing| heap.mblocks.nodes()[0].page_heaps(backing).skip(1).count();
        heap.arenas.iter().count() + Backing::ALL.map(extra_shards).iter().sum::<usize>()
    })
}

#[test]
fn a_stalled_allocation_or_free_holds_up_no_other() {
    for (backing, seed) in [(Backing::Thp, 1), (Backing::Thp, 2), (Backing::Huge2M, 3), (Backing::Small, 4)] {
        assert!(
            stall(backing, seed, Objects::work) >= 3,
            "threads should have gone to a second arena and shard"
        );
    }
}

#[test]
fn a_stalled_trim_tick_or_count_holds_up_no_allocation_or_free() {
    stall(Backing::Thp, 5, |_, thread, _| {
        thread.heap.scavenger.trim();
        thread.heap.scavenger.release_free_pages();
    });
    stall(Backing::Huge2M, 6, |_, thread, _| _ = thread.heap.scavenger.trim());
    stall(Backing::Thp, 7, |_, thread, _| _ = thread.heap.scavenger.helper_tick());
    stall(Backing::Thp, 8, |_, thread, _| {
        _ = thread.heap.usage(&thread.heap.mblocks.nodes()[0], Backing::Thp)
    });
}

#[test]
fn any_amount_can_be_freed_to_a_stalled_arena_and_comes_back() {
    with_thread(|kernel, heap, thread| {
        let (small, large) = (take(thread, 24, 500_000), take(thread, 100 * KIB, 2048));
        let stalled = heap.arenas.current_node().first.lock();
        std::thread::scope(|scope| {
            scope.spawn(|| without_sleeping(|| (free(thread, 24, small), free(thread, 100 * KIB, large)).1));
        });
        drop(stalled);
        assert!(footprint(heap) > 200);
        assert!(!wait(kernel, heap, 5000) && footprint(heap) < 8, "{} MiB", footprint(heap));
    });
}

#[test]
fn over_the_limit_a_stalled_scavenger_costs_one_short_sleep_and_a_trim_none() {
    for (is_trim, expected) in [(false, 1), (true, 0)] {
        with_thread(|kernel, heap, thread| {
            kernel.machine().start_under_limit(64 * MBLOCK);
            let (sleeps, buffers) = (Rc::new(Cell::new(0)), RefCell::new(filled(thread, MBLOCK, 60)));
            let count = Rc::clone(&sleeps);
            let meanwhile = move |event| {
                let count = Rc::clone(&count);
                let observer = move |event| {
                    count.set(count.get() + usize::from(event == Event::Sleeps { is_bounded: true }))
                };
                if event == (Event::Locked { is_brief: true }) {
                    observing(observer, || free(thread, MBLOCK, buffers.take()));
                }
            };
            observing(meanwhile, || {
                if is_trim { heap.scavenger.trim() > 0 } else { heap.scavenger.helper_tick() }
            });
            assert_eq!(sleeps.get(), expected, "each sleep lasts {CALL_BUDGET_MS} ms");
            cycle_small(thread);
            assert!(charged(kernel).0 < 16, "{:?}", charged(kernel));
        });
    }
}

fn cycle_small(thread: Thread) {
    free(thread, 16, take(thread, 16, 3 * MAX_BATCH));
}

#[test]
fn faults_that_compact_memory_are_left_to_the_scavenger_and_merely_slow_ones_are_not() {
    for (is_fragmented, size) in [(true, 4 * KIB), (true, 100 * MBLOCK), (false, 4 * KIB)] {
        with_thread(|kernel, heap, thread| {
            // Only objects of a size that has been seen dense get hugepages at once.
            free(thread, size, filled(thread, size, (8 * MBLOCK).div_ceil(size)));
            heap.scavenger.make_room();
            kernel.machine().fault_us = 5000;
            kernel.machine().is_fragmented = is_fragmented;
            filled(thread, size, 100 * MBLOCK / size);
            let huge = charged(kernel).1;
            let stalls = kernel.machine().compaction_stalls;
            assert!(
                if is_fragmented { stalls == 2 && huge <= 10 } else { huge >= 98 },
                "{stalls}, {huge} MiB"
            );
            wait(kernel, heap, 6000);
            assert!(charged(kernel).1 >= 96, "{:?}", charged(kernel));
        });
    }
}

#[test]
fn growth_that_avoids_stalls_calls_for_the_scavenger_however_it_happens() {
    // The last of ten large buffers grows in place, and one in the middle grows by `mremap`.
    let allocated = [4 * KIB, 200 * KIB, 2 * MBLOCK, 20 * MBLOCK].map(|size| (size, None));
    let resized = [9, 5].map(|index| (20 * MBLOCK, Some(index)));
    for case @ (size, to_resize) in allocated.into_iter().chain(resized) {
        with_thread(|kernel, heap, thread| {
            let held = filled(thread, size, 200 * MBLOCK / size);
            while wait(kernel, heap, 1000) {}
            kernel.machine().fault_us = 5000;
            kernel.machine().is_fragmented = true;
            match to_resize {
                Some(index) => {
                    touch(resize(thread, held[index], size, size + 40 * MBLOCK), size + 40 * MBLOCK)
                }
                None => _ = filled(thread, size, 40 * MBLOCK / size),
            }
            assert!(
                charged(kernel).1 < 210 && heap.shared.scheduler.has_work(),
                "{case:?}: {:?}",
                charged(kernel)
            );
            wait(kernel, heap, 6000);
            assert!(charged(kernel).1 >= 236, "{case:?}: {:?}", charged(kernel));
        });
    }
}

#[test]
fn only_the_scavenger_collapses() {
    with_thread(|kernel, heap, thread| {
        [4 * KIB, MBLOCK].into_iter().for_each(|size| _ = filled(thread, size, 10 * MBLOCK / size));
        assert!(kernel.machine().collapses == 0 && heap.shared.scheduler.has_work());
        wait(kernel, heap, 4000);
        assert!(charged(kernel).1 >= 18, "{:?}", charged(kernel));
    });
}

#[test]
fn a_background_thread_neither_measures_nor_discards_unless_the_heap_must_grow() {
    with_thread(|kernel, _, thread| {
        kernel.machine().is_background_thread = true;
        let round = || {
            let sizes = (0..200).map(|step| 33 * KIB + step * 1000);
            let objects: Vec<_> = sizes.map(|size| (take(thread, size, 1)[0], size)).collect();
            objects.into_iter().for_each(|(object, size)| free(thread, size, [object]));
        };
        // The first rounds show how much the program comes back for.
        (0..3).for_each(|_| round());
        let calls = || Some(kernel.machine()).map(|machine| machine.measurements + machine.discards);
        let before = calls();
        (0..20).for_each(|_| round());
        assert_eq!(calls(), before);
    });
}

#[test]
fn a_thread_that_stalls_while_it_makes_its_cache_leaves_no_other_without_one() {
    with_heap(&[0], true, |_, heap| {
        let stalls = Rc::new(Cell::new(0));
        let count = Rc::clone(&stalls);
        let start_another = move |event| {
            if event == Event::SystemCall {
                count.set(count.get() + 1);
                assert!(Thread::new(heap).is_some());
            }
        };
        // So many caches need more room for records than the heap has mapped.
        observing(start_another, || (0..200).for_each(|_| assert!(Thread::new(heap).is_some())));
        assert!(stalls.get() > 0);
        assert_eq!(heap.caches.iter().count(), 200 + stalls.get());
    });
}
