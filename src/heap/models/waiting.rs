//! The ways around a lock that is taken.

use super::*;

/// One thread holds the arena, a second frees to it, and the first then gets that memory.
fn deferred_free(world: &World, layout: Layout) {
    let [owner, remote] = [(); 2].map(|()| world.uncached_thread());
    let [object, pin] = [(); 2].map(|()| world.alloc(owner, layout));
    let freeing = world.spawn(move |world| world.free(remote, object, layout));
    let again = [(); 2].map(|()| world.alloc(owner, layout));
    freeing.join().unwrap();
    again.into_iter().chain([pin]).for_each(|object| world.free(owner, object, layout));
}

#[test]
fn a_deferred_object_against_the_arenas_holder() {
    explore(|world| deferred_free(world, SMALL));
}

#[test]
fn deferred_blocks_against_the_arenas_holder() {
    explore(|world| deferred_free(world, BUFFER));
}

#[test]
fn a_deferred_run_against_the_page_heaps_holder() {
    explore(|world| deferred_free(world, HALF));
}

/// Either thread may make a second arena or shard, which the other then finds.
#[test]
fn growth_against_growth() {
    fn model(world: &World, layout: Layout) {
        let [first, second] = [(); 2].map(|()| world.uncached_thread());
        let growing = world.spawn(move |world| world.alloc(first, layout));
        let own = world.alloc(second, layout);
        world.heap.arenas.iter().for_each(|arena| drop(arena.try_lock(Wait::Never)));
        [own, growing.join().unwrap()].into_iter().for_each(|object| world.free(second, object, layout));
    }
    explore(|world| model(world, SMALL));
    explore(|world| model(world, LARGE));
}
