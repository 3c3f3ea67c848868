//! Where objects come from and go to.

use super::*;

#[test]
fn objects_come_out_dense_and_in_address_order() {
    with_heap(&[0], false, |_, heap| {
        let objects = take(Thread::new(heap).unwrap(), 64, 50_000);
        assert!(objects.windows(2).all(|pair| pair[1] == pair[0] + 64));
    });
}

#[test]
fn objects_that_are_freed_almost_in_order_free_no_neighbour() {
    for (size, stride) in [(8, 700), (16, 97), (48, 64), (1000, 13), (5000, 5)] {
        with_heap(&[0], false, |_, heap| {
            let thread = Thread::new(heap).unwrap();
            let mut objects = take(thread, size, 6000);
            // A stranger takes each survivor's place, so the ends of a run still look right.
            let strangers = take(thread, size, 6000 / stride);
            let mut held: Vec<_> = (objects.iter_mut().step_by(stride).zip(strangers))
                .map(|(object, stranger)| core::mem::replace(object, stranger))
                .collect();
            free(thread, size, objects);
            held.extend(take(thread, size, 7000));
            held.sort_unstable();
            assert!(held.windows(2).all(|pair| pair[0] + size <= pair[1]), "{size}: lent twice");
            free(thread, size, held);
            heap.scavenger.trim();
            assert_eq!(heap.mblocks.page_heaps().map(|page_heap| page_heap.usage().in_use).sum::<usize>(), 0);
        });
    }
}

#[test]
fn a_sleeping_threads_cache_does_not_pin_hugepages() {
    with_heap(&[0], true, |kernel, heap| {
        let sleeper = Thread::new(heap).unwrap();
        let mut objects = take(sleeper, 256, 256 << 10);
        fastrand::Rng::with_seed(1).shuffle(&mut objects);
        free(sleeper, 256, objects);
        assert!(footprint(heap) >= 64);
        let ticks = ticks_until_idle(kernel, heap);
        assert!(ticks <= IDLE_TICKS + 4, "{ticks} ticks");
        assert!(footprint(heap) < 8);
    });
}

#[test]
fn without_a_helper_calls_that_miss_the_thread_cache_give_memory_back() {
    with_heap(&[0], false, |kernel, heap| {
        let thread = Thread::new(heap).unwrap();
        free(thread, 1000, take(thread, 1000, 64 << 10));
        for _ in 0..IDLE_TICKS + 4 {
            kernel.machine().now_ms += TICK_MS;
            free(thread, 16, take(thread, 16, 2 * MAX_BATCH + 1));
        }
        assert!(footprint(heap) < 8, "{} MiB", footprint(heap));
    });
}

#[test]
fn holes_in_a_quiet_threads_arena_fill_before_the_heap_grows() {
    with_heap(&[0], true, |kernel, heap| {
        let [quiet, busy] = [(); 2].map(|()| Thread::new(heap).unwrap());
        (0..100).for_each(|_| [quiet, busy].into_iter().for_each(|thread| _ = take(thread, 48, 500)));
        assert_eq!(heap.arenas.current_node().iter().count(), 2, "busy threads should have parted");
        free(quiet, 128, take(quiet, 128, 256 << 10).into_iter().skip(1).step_by(2));
        kernel.machine().now_ms += 1000;
        let before = footprint(heap);
        take(busy, 128, 120 << 10);
        assert_eq!(footprint(heap), before);
    });
}

#[test]
fn a_thread_gets_its_own_nodes_memory_after_foreign_frees_and_after_migrating() {
    with_heap(&[0, 3], true, |kernel, heap| {
        let on = |node, objects: &[usize]| {
            objects
                .iter()
                .filter(|&object| heap.mblocks.page_heap_of(object / MBLOCK).unwrap().context.node == node)
                .count()
        };
        let [first, second] = [(); 2].map(|()| Thread::new(heap).unwrap());
        let objects = take(first, 64, 10_000);
        kernel.machine().current_node = 3;
        free(second, 64, objects);
        assert_eq!(on(3, &take(second, 64, 10_000)), 10_000);
        assert_eq!(on(3, &take(first, 64, 10_000)[256..]), 10_000 - 256);
    });
}

#[test]
fn awkward_large_sizes_pack_without_gaps() {
    for size in [600 << 10, 1100 << 10, 2100 << 10] {
        // Without splitting there are no samples, each of which leaves a gap where it interrupts the others.
        for (may_split, spare) in [(false, 4), (true, 4 + 100 * size / MBLOCK / 7)] {
            Simulated::run(&[0], |kernel| {
                let policy = Policy { may_split, ..Policy::DEFAULT };
                let heap = new_heap_with(kernel, Backing::Thp, policy);
                filled(Thread::new(heap).unwrap(), size, 100);
                let taken = if may_split { charged(kernel).0 } else { footprint(heap) };
                assert!(taken <= 100 * size / MBLOCK + spare, "{size}: {taken} MiB");
            });
        }
    }
}

fn cycle(thread: Thread, size: usize) -> usize {
    let object = take(thread, size, 1)[0];
    free(thread, size, [object]);
    object
}

#[test]
fn a_thread_keeps_a_large_buffer_only_if_its_length_repeats() {
    with_heap(&[0], true, |_, heap| {
        let [owner, other] = [(); 2].map(|()| Thread::new(heap).unwrap());
        (0..50).for_each(|step| _ = cycle(owner, 100_000 + step * 4096));
        assert_eq!(owner.cache.large.kept().count(), 0);
        (0..REQUESTS_TO_KEEP).for_each(|_| _ = cycle(owner, 64 << 10));
        let kept = cycle(owner, 64 << 10);
        assert!(!take(other, 64 << 10, 100).contains(&kept));
        assert_eq!(take(owner, 64 << 10, 1), [kept]);
    });
}

#[test]
fn the_buffers_that_sleeping_threads_keep_go_back() {
    with_cpus(16, |kernel, heap| {
        for sleeper in [(); 16].map(|()| Thread::new(heap).unwrap()) {
            (0..=REQUESTS_TO_KEEP).for_each(|_| _ = cycle(sleeper, 4 * MBLOCK));
        }
        assert!(footprint(heap) >= 64);
        ticks_until_idle(kernel, heap);
        assert!(footprint(heap) < 8);
    });
}

#[test]
fn a_growing_buffer_stays_in_place_and_remaps_when_hemmed_in() {
    with_heap(&[0], true, |_, heap| {
        let thread = Thread::new(heap).unwrap();
        let object = take(thread, 64 << 10, 1)[0];
        for shift in 16..25 {
            touch(object, 1 << shift);
            assert_eq!(resize(thread, object, 1 << shift, 2 << shift), object);
        }
        touch(object, 32 << 20);
        assert_eq!(take(thread, MBLOCK, 1), [object + (32 << 20)]);
        assert_ne!(resize(thread, object, 32 << 20, 64 << 20), object);
        assert_eq!(footprint(heap), 66, "a copy would have left the old pages cached");
    });
}

#[test]
fn spare_capacity_that_realloc_carries_around_does_not_look_freed() {
    with_heap(&[0], true, |_, heap| {
        let thread = Thread::new(heap).unwrap();
        let first = take(thread, 3000, 1)[0];
        take(thread, 100, 1);
        free(thread, 3000, [first]);
        heap.scavenger.trim();
        assert_eq!(take(thread, 2000, 1), [first]);
        let small = resize(thread, first, 2000, 100);
        heap.scavenger.trim();
        assert_eq!(resize(thread, small, 100, 3000), first);
        free(thread, 3000, [first]);
    });
}

#[test]
fn exhaustion_gives_null_and_any_size_can_then_use_what_was_freed() {
    with_heap(&[0, 1], true, |kernel, heap| {
        kernel.machine().address_limit = 64 * MBLOCK;
        let thread = Thread::new(heap).unwrap();
        for (size, node) in [(200, 0), (3 << 20, 1), (20_000, 0), (60 << 20, 1)] {
            kernel.machine().current_node = node;
            let objects: Vec<_> =
                (0..).map(|_| thread.alloc(bytes(size)) as usize).take_while(|&object| object != 0).collect();
            assert!(objects.len() * size > 56 * MBLOCK, "{size}: {}", objects.len());
            free(thread, size, objects);
        }
    });
}

#[test]
fn on_two_nodes_local_frees_stay_inline_and_foreign_ones_never_do() {
    for uses_hints in [true, false] {
        Simulated::run(&[0, 1], |kernel| {
            kernel.machine().uses_hints = uses_hints;
            let heap = new_heap(kernel, true);
            let [own, foreign] = [(); 2].map(|()| Thread::new(heap).unwrap());
            let round = |_| {
                let local = take(own, 1000, 3000);
                kernel.machine().current_node = 1;
                let remote = take(foreign, 1000, 3000);
                kernel.machine().current_node = 0;
                take(own, 1000, 100);
                free(own, 1000, [local[2999]]);
                assert!(own.cache.bins.accepts(local[2990]));
                remote
            };
            let remote: Vec<_> = (0..8).flat_map(round).collect();
            assert!(!remote.iter().any(|&object| own.cache.bins.accepts(object)));
        });
    }
}

#[test]
fn buffers_that_are_handed_on_are_recycled_if_sparse_and_otherwise_keep_their_exact_length() {
    for (pause_ms, is_recycled) in [(0, true), (1, true), (0, false)] {
        with_heap(&[0], true, |kernel, heap| {
            let [producer, consumer] = [(); 2].map(|()| Thread::new(heap).unwrap());
            let mut random = fastrand::Rng::with_seed(1);
            let mut hand_on = |_| {
                kernel.machine().now_ms += pause_ms;
                let sizes = [(); 8].map(|()| random.usize(33 << 10..MBLOCK - 4096));
                let objects = sizes.map(|size| (take(producer, size, 1)[0], size));
                for (object, size) in objects {
                    touch(object, if is_recycled { 1 } else { size });
                }
                let is_rounded = |&(object, size): &(usize, usize)| {
                    let taken = heap.object_at(object).unwrap().size;
                    assert!((size..size / 2 * 3).contains(&taken));
                    taken > size.next_multiple_of(4096)
                };
                let rounded = objects.into_iter().filter(is_rounded).count();
                // A recycled object can be resized like any other.
                let resized = (resize(consumer, objects[0].0, sizes[0], sizes[1]), sizes[1]);
                [resized]
                    .iter()
                    .chain(&objects[1..])
                    .for_each(|&(object, size)| free(consumer, size, [object]));
                rounded
            };
            let rounded: usize = (0..1000).map(&mut hand_on).sum();
            assert!(if is_recycled { rounded > 4000 } else { rounded == 0 }, "{rounded}");
            assert!(footprint(heap) < 100, "{} MiB", footprint(heap));
            heap.shared.scheduler.notice_if(true);
            // With filled buffers the heap stays small, and so has the longest decay time.
            assert!(
                !wait(kernel, heap, if is_recycled { 6000 } else { 10_000 }) && footprint(heap) < 8,
                "{} MiB",
                footprint(heap)
            );
        });
    }
}

#[test]
fn a_request_that_can_never_be_met_leaves_the_heap_as_it_was() {
    with_thread(|kernel, heap, thread| {
        kernel.machine().address_limit = 1024 * MBLOCK;
        let buffers = filled(thread, 4 * MBLOCK, 100);
        free(thread, 4 * MBLOCK, buffers.iter().copied().step_by(2));
        let state = || (footprint(heap), heap.mblocks.mapped(), charged(kernel));
        let before = state();
        for size in [900 * MBLOCK, 1 << 46] {
            assert!(thread.alloc(bytes(size)).is_null() && resize(thread, buffers[1], 4 * MBLOCK, size) == 0);
            assert_eq!(state(), before);
        }
        assert!(!thread.alloc(bytes(800 * MBLOCK)).is_null());
    });
}

#[test]
fn temporaries_on_an_old_heap_stay_in_the_same_few_spans() {
    with_thread(|_, _, thread| {
        let mut old = take(thread, 48, 400_000);
        fastrand::Rng::with_seed(1).shuffle(&mut old);
        free(thread, 48, old.split_off(200_000));
        let mut pages = std::collections::BTreeSet::new();
        for _ in 0..100 {
            let temporaries = take(thread, 48, 5000);
            pages.extend(temporaries.iter().map(|object| object / 4096));
            free(thread, 48, temporaries);
        }
        // One round touches about 120 pages, and the heap has 4,700.
        assert!(pages.len() < 400, "{} pages", pages.len());
    });
}

#[test]
fn a_bin_that_keeps_running_full_and_empty_grows_to_hold_the_swing() {
    with_thread(|_, heap, thread| {
        let cached = |count| {
            free(thread, 32, take(thread, 32, count));
            let mut cached = 0;
            heap.caches.iter().for_each(|cache| cache.for_each_object(|_| cached += 1));
            cached
        };
        assert!(cached(800) <= 2 * MAX_BATCH, "one burst has made it deep");
        assert!([800; 5].map(cached)[4] >= 800);
        assert!((0..5).all(|_| cached(5000) <= tuning::MAX_DEPTH));
    });
}

#[test]
fn busy_threads_that_never_miss_their_caches_still_come_to_share_no_line_of_the_class_map() {
    const SIZE: usize = 3300;
    with_heap(&[0], true, |_, heap| {
        let threads = [(); 2].map(|()| Thread::new(heap).unwrap());
        // This leaves the first arena room that other threads could take.
        let spread = take(threads[0], 100, 30_000);
        free(
            threads[0],
            100,
            spread.into_iter().enumerate().filter(|(index, _)| index % 3000 != 0).map(|(_, one)| one),
        );
        let mut held = threads.map(|thread| take(thread, SIZE, 1)[0]);
        assert_eq!(held[0] / MBLOCK, held[1] / MBLOCK, "quiet threads share memory");
        for _ in 0..200_000 {
            for (thread, object) in threads.into_iter().zip(&mut held) {
                free(thread, SIZE, [*object]);
                *object = take(thread, SIZE, 1)[0];
            }
        }
        let [first, second] = held.map(|object| heap.shared.page_map.chunk_at(object).arena.get());
        assert_ne!(first, second);
        heap.audit();
    });
}

#[test]
fn a_thread_holds_few_bytes_of_another_nodes_objects_however_large_they_are() {
    for size in [1500, 9000, 32 << 10] {
        with_heap(&[0, 1], true, |kernel, heap| {
            let objects = take(Thread::new(heap).unwrap(), size, 500);
            kernel.machine().current_node = 1;
            let consumer = Thread::new(heap).unwrap();
            take(consumer, 8, 1);
            for object in objects {
                free(consumer, size, [object]);
                let mut held = 0;
                consumer.cache.for_each_object(|cached| held += heap.object_at(cached).unwrap().size);
                assert!(held <= 64 << 10, "{held} bytes in objects of {size}");
            }
        });
    }
}
