//! loom models of the shipped heap. `docs/testing.md` has the command.
//!
//! Each object has a loom cell that its holder writes, so loom reports an object that has two
//! holders, or that changes hands without ordering. `tests/weaken-orderings` checks the models.
#![allow(unsafe_code, reason = "calls the allocator")]

use core::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
use loom::thread::JoinHandle;

use super::{Caller, Heap};
use crate::meta::MBLOCK;
use crate::sys::Backing;
use crate::testing::{Simulated, Thread, new_heap, spawn};

const SMALL: Layout = Layout::new::<[u64; 8]>();
const BUFFER: Layout = Layout::new::<[u8; 64 << 10]>();
const PAGE: Layout = Layout::new::<[u8; 4096]>();
const HALF: Layout = Layout::new::<[u8; MBLOCK]>();
const LARGE: Layout = Layout::new::<[u8; 2 * MBLOCK]>();

#[derive(Clone)]
struct World {
    heap: &'static Heap,
    /// For each address, whether it is lent. loom does not see this lock, so it orders nothing.
    is_lent: Arc<Mutex<BTreeMap<usize, UnsafeCell<bool>>>>,
}

impl World {
    fn thread(&self) -> Thread {
        Thread::new(self.heap).unwrap()
    }

    fn set_lent(&self, object: usize, lent: bool) {
        let mut cells = self.is_lent.lock().unwrap();
        let cell = cells.entry(object).or_insert_with(|| UnsafeCell::new(false));
        // SAFETY: loom checks the access.
        assert_ne!(cell.with_mut(|flag| unsafe { flag.replace(lent) }), lent, "two holders");
    }

    fn alloc(&self, thread: Thread, layout: Layout) -> usize {
        let object = thread.alloc(layout) as usize;
        self.set_lent(object, true);
        // SAFETY: the object is ours. A release that takes it too will wipe this.
        unsafe { (object as *mut usize).write(object) };
        object
    }

    fn free(&self, thread: Thread, object: usize, layout: Layout) {
        self.set_lent(object, false);
        // SAFETY: the object was ours.
        unsafe {
            assert_eq!((object as *const usize).read(), object, "contents changed");
            thread.dealloc(object as *mut u8, layout);
        }
    }

    fn spawn<R: Send + 'static>(&self, run: impl FnOnce(&Self) -> R + Send + 'static) -> JoinHandle<R> {
        let world = self.clone();
        spawn(move || run(&world))
    }
}

/// Explores `scenario`, which frees all that it takes, and checks that no memory is lost.
fn explore(scenario: fn(&World)) {
    let mut model = loom::model::Builder::new();
    (model.max_branches, model.preemption_bound) = (100_000, Some(3));
    let run = move |kernel: &'static Simulated| {
        let heap = new_heap(kernel, true);
        scenario(&World { heap, is_lent: Arc::default() });
        heap.audit();
        heap.scavenger.make_room();
        assert_eq!(kernel.machine().mapped(Backing::Thp), 0, "memory was lost");
    };
    model.check(move || spawn(move || Simulated::run(&[0], run)).join().unwrap());
}

#[test]
fn remote_free_against_the_owner() {
    explore(|world| {
        let [owner, remote] = [(); 2].map(|()| world.thread());
        let objects = [(); 3].map(|()| world.alloc(owner, SMALL));
        // The third free overflows the bin, and sends the first object home.
        let freeing = world.spawn(move |world| objects.map(|object| world.free(remote, object, SMALL)));
        let again = [(); 2].map(|()| world.alloc(owner, SMALL));
        freeing.join().unwrap();
        again.into_iter().for_each(|object| world.free(owner, object, SMALL));
    });
}

#[test]
fn thread_exit_against_remote_free() {
    explore(|world| {
        let [leaving, remote] = [(); 2].map(|()| world.thread());
        let [cached, given] = [(); 2].map(|()| world.alloc(leaving, SMALL));
        let exiting = world.spawn(move |world| {
            world.free(leaving, cached, SMALL);
            leaving.exit();
        });
        world.free(remote, given, SMALL);
        remote.exit();
        let heir = world.thread();
        world.free(heir, world.alloc(heir, SMALL), SMALL);
        exiting.join().unwrap();
    });
}

#[test]
fn release_against_allocation() {
    explore(|world| {
        let thread = world.thread();
        // Two, so that the release has work whichever thread comes first.
        let objects = [(); 2].map(|()| world.alloc(thread, LARGE));
        objects.into_iter().for_each(|object| world.free(thread, object, LARGE));
        let releasing = world.spawn(|world| {
            world
                .heap
                .mblocks
                .page_heaps()
                .for_each(|page_heap| _ = page_heap.release(usize::MAX, Releaser::PATIENT));
        });
        let object = world.alloc(thread, LARGE);
        releasing.join().unwrap();
        world.free(thread, object, LARGE);
    });
}

/// Runs `fast_path` on a bin that holds one object, while another thread sweeps it and allocates.
fn against_a_sweep(world: &World, fast_path: fn(&World, Thread, usize) -> Option<usize>) {
    let [owner, sweeper] = [(); 2].map(|()| world.thread());
    let [cached, held, pin] = [(); 3].map(|()| world.alloc(owner, SMALL));
    world.free(owner, cached, SMALL);
    let sweeping = world.spawn(move |world| {
        world.heap.caches.close_all(0);
        world.heap.caches.empty_closed();
        [(); 2].map(|()| world.alloc(sweeper, SMALL))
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
fn sweep_against_a_cached_buffer() {
    explore(|world| {
        let [owner, sweeper] = [(); 2].map(|()| world.thread());
        world.free(owner, world.alloc(owner, BUFFER), BUFFER);
        let held = world.alloc(owner, BUFFER);
        let sweeping = world.spawn(move |world| {
            owner.cache.empty_large();
            world.alloc(sweeper, BUFFER)
        });
        world.free(owner, held, BUFFER);
        let again = world.alloc(owner, BUFFER);
        let swept = sweeping.join().unwrap();
        [again, swept].into_iter().for_each(|object| world.free(owner, object, BUFFER));
    });
}

/// Frees the neighbour of one object, and runs `meanwhile` while the scavenger releases its pages.
/// What that returns is held until the scavenger is done.
fn against_a_split(
    world: &World,
    layout: Layout,
    meanwhile: fn(&World, Thread, Layout, usize) -> Vec<usize>,
) {
    let thread = Thread { is_exiting: true, ..world.thread() };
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
