//! Sweeps of other threads' caches, and the ticks that run them.

use super::*;
use crate::heap::cache::Flush;
use crate::meta::TICK_MS;

/// Runs `fast_path` on a bin that holds one object, while another thread sweeps it and allocates.
fn against_a_sweep(world: &World, fast_path: fn(&World, Thread, usize) -> Option<usize>) {
    let (owner, sweeper) = (world.thread(), world.uncached_thread());
    // In this order the slot that `held` is pushed to has had another object, so a stale read shows.
    let [cached, pin, held] = [(); 3].map(|()| world.alloc(owner, SMALL));
    world.free(owner, cached, SMALL);
    // The sweep finds its request unanswered, while the owner's call is already under way.
    world.heap.caches.sweep(Some(Flush::Unused));
    owner.cache.bins.accept(0..usize::MAX);
    let sweeping = world.spawn(move |world| {
        world.heap.caches.sweep(None);
        [(); 3].map(|()| world.alloc(sweeper, SMALL))
    });
    let kept = fast_path(world, owner, held);
    let swept = sweeping.join().unwrap();
    swept.into_iter().chain(kept).chain([pin]).for_each(|object| world.free(owner, object, SMALL));
}

#[test]
fn sweep_against_pop() {
    explore(|world| {
        against_a_sweep(world, |world, owner, held| {
            let popped = world.alloc(owner, SMALL);
            world.free(owner, held, SMALL);
            Some(popped)
        });
    });
}

#[test]
fn sweep_against_push() {
    explore(|world| {
        against_a_sweep(world, |world, owner, held| {
            world.free(owner, held, SMALL);
            None
        });
    });
}

#[test]
fn a_request_and_a_closing_against_the_answer() {
    explore(|world| {
        let owner = world.thread();
        let [cached, held] = [(); 2].map(|()| world.alloc(owner, SMALL));
        world.free(owner, cached, SMALL);
        let sweeping =
            world.spawn(|world| [Some(Flush::All), None].map(|request| world.heap.caches.sweep(request)));
        world.free(owner, held, SMALL);
        world.free(owner, world.alloc(owner, SMALL), SMALL);
        sweeping.join().unwrap();
        // However the race went, sweeps must know of a cache that has been used since.
        world.free(owner, world.alloc(owner, SMALL), SMALL);
        _ = [Some(Flush::Unused), None].map(|request| world.heap.caches.sweep(request));
        owner.cache.for_each_object(|object| panic!("{object:#x} is still cached"));
    });
}

#[test]
fn a_trim_against_an_exit_and_the_caches_next_owner() {
    explore(|world| {
        let leaving = world.thread();
        let [cached, held] = [(); 2].map(|()| world.alloc(leaving, SMALL));
        world.free(leaving, cached, SMALL);
        let trimming = world.spawn(|world| world.heap.caches.empty_all());
        leaving.exit();
        let heir = world.thread();
        [held, world.alloc(heir, SMALL)].into_iter().for_each(|object| world.free(heir, object, SMALL));
        trimming.join().unwrap();
    });
}

#[test]
fn an_exit_against_a_start() {
    /// Stands for the fields of a cache that only its owner uses.
    fn use_as_owner(world: &World, thread: Thread) {
        [true, false]
            .into_iter()
            .for_each(|is_lent| world.set_lent(core::ptr::from_ref(thread.cache).addr(), is_lent));
    }
    explore(|world| {
        let leaving = world.thread();
        let exiting = world.spawn(move |world| {
            use_as_owner(world, leaving);
            leaving.exit();
        });
        use_as_owner(world, world.thread());
        exiting.join().unwrap();
    });
}

#[test]
fn the_last_tick_against_a_notice() {
    explore(|world| {
        let (scheduler, scavenger) = (&world.heap.shared.scheduler, &world.heap.scavenger);
        scheduler.notice_if(true);
        assert!(scheduler.try_start() && scheduler.take_notice());
        let helper = world.spawn(move |_| scavenger.helper_tick());
        scheduler.notice_if(true);
        let has_started_another = scheduler.try_start();
        assert_ne!(helper.join().unwrap(), has_started_another, "there must be exactly one helper");
    });
}

/// With no helper, two frees that hit their caches count down to a poll at once, and either may run the tick.
#[test]
fn two_countdowns_against_each_other() {
    // A tick has so many steps that a third preemption would take most of the time of all models.
    explore_with(Setup { nodes: &[0], has_helper: false, preemptions: 2 }, |world| {
        let (scheduler, sleeper) = (&world.heap.shared.scheduler, world.thread());
        world.free(sleeper, world.alloc(sleeper, SMALL), SMALL);
        world.heap.caches.sweep(Some(Flush::Unused));
        world.kernel.machine().now_ms += 1;
        scheduler.notice_if(true);
        world.heap.scavenger.poll();
        assert!(scheduler.is_left_to_callers());
        let [(first, first_object), (second, second_object)] = [(); 2].map(|()| {
            let thread = world.thread();
            let [object, held] = [(); 2].map(|()| world.alloc(thread, SMALL));
            world.free(thread, object, SMALL);
            assert!(thread.cache.bins.accepts(held));
            (thread, held)
        });
        world.kernel.machine().now_ms += TICK_MS;
        let freeing = world.spawn(move |world| world.free(second, second_object, SMALL));
        world.free(first, first_object, SMALL);
        freeing.join().unwrap();
        assert_eq!(world.kernel.machine().fences, 1, "exactly one tick must have swept");
        sleeper.cache.for_each_object(|object| panic!("{object:#x} is still cached"));
        assert!(scheduler.is_left_to_callers(), "the next tick was lost");
    });
}
