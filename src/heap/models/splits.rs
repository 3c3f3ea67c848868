//! The release of free pages beside live objects.

use super::*;

/// Frees the neighbour of one object, and runs `meanwhile` while the scavenger releases its pages.
/// What that returns is held until the scavenger is done.
fn against_a_split(
    world: &World,
    layout: Layout,
    meanwhile: fn(&World, Thread, Layout, usize) -> Vec<usize>,
) {
    let thread = world.uncached_thread();
    let [survivor, neighbour] = [(); 2].map(|()| world.alloc(thread, layout));
    world.free(thread, neighbour, layout);
    let scavenging = world.spawn(|world| world.heap.scavenger.release_free_pages());
    let held = meanwhile(world, thread, layout, survivor);
    scavenging.join().unwrap();
    world.heap.audit();
    held.into_iter().for_each(|object| world.free(thread, object, layout));
}

/// The new object must keep its contents, though its page was idle when the scavenger looked.
fn allocate_beside(world: &World, thread: Thread, layout: Layout, survivor: usize) -> Vec<usize> {
    vec![survivor, world.alloc(thread, layout)]
}

#[test]
fn split_of_a_span_against_allocation() {
    explore(|world| against_a_split(world, PAGE, allocate_beside));
}

#[test]
fn split_of_a_chunk_against_allocation() {
    explore(|world| against_a_split(world, BUFFER, allocate_beside));
}

#[test]
fn split_of_a_hugepage_against_allocation() {
    explore(|world| against_a_split(world, HALF, allocate_beside));
}

#[test]
fn split_against_the_last_free() {
    explore(|world| {
        against_a_split(world, PAGE, |world, thread, layout, last| {
            world.free(thread, last, layout);
            Vec::new()
        })
    });
}

#[test]
fn split_against_an_allocation_and_the_last_frees() {
    fn allocate_and_free_all(world: &World, thread: Thread, layout: Layout, survivor: usize) -> Vec<usize> {
        let held = allocate_beside(world, thread, layout, survivor);
        held.into_iter().for_each(|object| world.free(thread, object, layout));
        Vec::new()
    }
    explore(|world| against_a_split(world, PAGE, allocate_and_free_all));
    explore(|world| against_a_split(world, BUFFER, allocate_and_free_all));
    explore(|world| against_a_split(world, HALF, allocate_and_free_all));
}
