//! A profile's small objects, whose frees must never be inline.

use super::*;
use crate::heap::cache::Flush;
use crate::testing::samples;

#[test]
fn a_first_sample_against_a_thread_that_sets_its_range() {
    explore(|world| {
        let [sampler, other] = [(); 2].map(|()| world.thread());
        let held = world.alloc(other, SMALL);
        world.heap.profiled.set_interval(&samples::HOOKS, 1).unwrap();
        let sampling = world.spawn(move |world| world.alloc(sampler, SMALL));
        world.free(other, held, SMALL);
        let sample = sampling.join().unwrap();
        assert!(samples::live() == 1 && !other.cache.bins.accepts(sample));
        world.free(other, sample, SMALL);
        assert_eq!(samples::live(), 0);
    });
}

#[test]
fn sweep_against_a_pop_that_counts() {
    explore(|world| {
        world.heap.profiled.set_interval(&samples::HOOKS, MBLOCK).unwrap();
        let (owner, sweeper) = (world.thread(), world.uncached_thread());
        let [cached, pin] = [(); 2].map(|()| world.alloc(owner, SMALL));
        world.free(owner, cached, SMALL);
        world.heap.caches.sweep(Some(Flush::Unused));
        let sweeping = world.spawn(move |world| {
            world.heap.caches.sweep(None);
            [(); 2].map(|()| world.alloc(sweeper, SMALL))
        });
        let popped = world.alloc(owner, SMALL);
        let swept = sweeping.join().unwrap();
        swept.into_iter().chain([popped, pin]).for_each(|object| world.free(owner, object, SMALL));
    });
}
