//! The cache of large objects: a thread's `LargeBins`, and its arena's `LargeStacks`.

use super::*;
use crate::heap::blocks::{BlockRange, Blocks};
use crate::heap::predictor::{Group, Method, Sample};
use crate::heap::totals::Cache;

/// Tells the predictor that buffers stay untouched, which makes them recyclable.
fn make_buffers_sparse(world: &World) {
    let len = Blocks::within(BUFFER.size());
    let sample = Sample { object: BlockRange::new(1, len), method: Method::Whole };
    world.heap.shared.predictor.record(Group::of_large(len, false), sample, 0, 0);
}

fn on_stacks(world: &World) -> usize {
    let stacks = world.heap.arenas.iter().filter_map(|arena| arena.large_stacks.get());
    stacks.map(|stacks| stacks.bytes.get()).sum::<usize>() / BUFFER.size()
}

/// A producer, a consumer, and a buffer that is still held. The consumer's slot has one more, and the stack another.
fn recycling(world: &World) -> (Thread, Thread, usize) {
    make_buffers_sparse(world);
    let [producer, consumer] = [(); 2].map(|()| world.thread());
    let [first, second, held] = [(); 3].map(|()| world.alloc(producer, BUFFER));
    world.free(consumer, first, BUFFER);
    world.free(consumer, second, BUFFER);
    assert_eq!((consumer.cache.large.kept().count(), on_stacks(world)), (1, 1));
    (producer, consumer, held)
}

/// However a race went, empty caches must have given back all that they took of their limit.
fn check_capacity(world: &World) {
    world.heap.scavenger.trim();
    let totals = &world.heap.shared.cache_totals;
    assert_eq!([Cache::LargeBins, Cache::LargeStacks].map(|cache| totals.capacity(cache)), [0, 0]);
}

#[test]
fn sweep_against_a_cached_buffer() {
    explore(|world| {
        let (owner, sweeper) = (world.thread(), world.uncached_thread());
        (0..3).for_each(|_| world.free(owner, world.alloc(owner, BUFFER), BUFFER));
        assert_eq!(owner.cache.large.kept().count(), 1);
        let held = world.alloc(owner, BUFFER);
        let sweeping = world.spawn(move |world| {
            owner.cache.empty_large();
            [(); 2].map(|()| world.alloc(sweeper, BUFFER))
        });
        world.free(owner, held, BUFFER);
        let again = world.alloc(owner, BUFFER);
        let swept = sweeping.join().unwrap();
        swept.into_iter().chain([again]).for_each(|object| world.free(owner, object, BUFFER));
        check_capacity(world);
    });
}

/// The owner passes its slot's buffer on to the stack while a sweep takes it.
#[test]
fn sweep_against_a_buffer_that_is_passed_on() {
    explore(|world| {
        let (producer, consumer, held) = recycling(world);
        let sweeping = world.spawn(move |world| {
            consumer.cache.empty_large();
            [(); 2].map(|()| world.alloc(producer, BUFFER))
        });
        world.free(consumer, held, BUFFER);
        sweeping.join().unwrap().into_iter().for_each(|object| world.free(producer, object, BUFFER));
        check_capacity(world);
    });
}

#[test]
fn recycling_against_the_producer() {
    explore(|world| {
        let (producer, consumer, held) = recycling(world);
        let other = world.alloc(producer, BUFFER);
        let freeing =
            world.spawn(move |world| [held, other].map(|object| world.free(consumer, object, BUFFER)));
        let again = [(); 2].map(|()| world.alloc(producer, BUFFER));
        freeing.join().unwrap();
        again.into_iter().for_each(|object| world.free(producer, object, BUFFER));
    });
}

#[test]
fn draining_a_stack_against_a_push_and_a_pop() {
    explore(|world| {
        let (producer, consumer, held) = recycling(world);
        let draining = world.spawn(|world| world.heap.arenas.empty_large_stacks(Wait::Long));
        world.free(consumer, held, BUFFER);
        let popped = world.alloc(producer, BUFFER);
        draining.join().unwrap();
        world.free(producer, popped, BUFFER);
        check_capacity(world);
    });
}
