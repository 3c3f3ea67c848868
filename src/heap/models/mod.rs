//! loom models of the shipped heap. `docs/testing.md` has the command.
//!
//! Each object has a loom cell that its holder writes, so loom reports an object that has two
//! holders, or that changes hands without ordering. `tests/scripts/weaken-orderings` checks the models.
#![allow(unsafe_code, reason = "calls the allocator")]

mod large;
mod profiled;
mod splits;
mod sweeps;
mod waiting;

use core::alloc::Layout;
use core::time::Duration;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;
use loom::thread::JoinHandle;

use super::{Caller, Heap};
use crate::mblock::Releaser;
use crate::meta::MBLOCK;
use crate::sync::Wait;
use crate::sys::Backing;
use crate::testing::{Simulated, Thread, new_heap, spawn};

const SMALL: Layout = Layout::new::<[u64; 8]>();
const BUFFER: Layout = Layout::new::<[u8; 64 << 10]>();
const PAGE: Layout = Layout::new::<[u8; 4096]>();
const HALF: Layout = Layout::new::<[u8; MBLOCK]>();
const LARGE: Layout = Layout::new::<[u8; 2 * MBLOCK]>();

#[derive(Clone)]
struct World {
    kernel: &'static Simulated,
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

    fn resize(&self, thread: Thread, object: usize, layout: Layout, size: usize) -> usize {
        self.set_lent(object, false);
        // SAFETY: the object was ours, and the result is.
        unsafe {
            let resized = thread.realloc(object as *mut u8, layout, size).cast::<usize>();
            assert_eq!(resized.replace(resized.addr()), object, "contents changed");
            self.set_lent(resized.addr(), true);
            resized.addr()
        }
    }

    /// Leaves two free hugepages on the lists, so that a release or an offer has work whichever thread comes first.
    fn leave_surplus(&self, thread: Thread) {
        self.heap.scavenger.set_delay(Some(Duration::MAX));
        for object in [(); 2].map(|()| self.alloc(thread, LARGE)) {
            self.free(thread, object, LARGE);
        }
        assert_eq!(self.heap.shared.footprint().surplus, 2 * LARGE.size());
    }

    /// A thread whose every call goes to an arena.
    fn uncached_thread(&self) -> Thread {
        Thread { is_exiting: true, ..self.thread() }
    }

    fn spawn<R: Send + 'static>(&self, run: impl FnOnce(&Self) -> R + Send + 'static) -> JoinHandle<R> {
        let world = self.clone();
        spawn(move || run(&world))
    }
}

/// Explores `scenario`, which frees all that it takes, and checks that no memory is lost.
fn explore(scenario: fn(&World)) {
    explore_on(&[0], scenario);
}

fn explore_on(nodes: &'static [u32], scenario: fn(&World)) {
    explore_with(Setup { nodes, has_helper: true, preemptions: 3 }, scenario);
}

#[derive(Clone, Copy)]
struct Setup {
    nodes: &'static [u32],
    has_helper: bool,
    /// The most times that one execution preempts a thread.
    preemptions: usize,
}

fn explore_with(Setup { nodes, has_helper, preemptions }: Setup, scenario: fn(&World)) {
    let mut model = loom::model::Builder::new();
    (model.max_branches, model.preemption_bound) = (100_000, Some(preemptions));
    let run = move |kernel: &'static Simulated| {
        let heap = new_heap(kernel, has_helper);
        scenario(&World { kernel, heap, is_lent: Arc::default() });
        heap.audit();
        heap.scavenger.make_room();
        assert_eq!(kernel.machine().mapped(Backing::Thp), 0, "memory was lost");
    };
    model.check(move || spawn(move || Simulated::run(nodes, run)).join().unwrap());
}

#[test]
fn remote_free_against_the_owner() {
    explore(|world| {
        let [owner, remote] = [(); 2].map(|()| world.thread());
        let objects = [(); 5].map(|()| world.alloc(owner, SMALL));
        // The last free overflows the bin, and sends a batch of two home.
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
        let thread = world.uncached_thread();
        world.leave_surplus(thread);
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

/// The kernel must not be able to take a page that the new holder has written.
#[test]
fn an_offer_against_reuse() {
    fn model(world: &World, layout: Layout) {
        let thread = world.uncached_thread();
        world.leave_surplus(thread);
        let offering = world.spawn(|world| {
            for page_heap in world.heap.mblocks.page_heaps() {
                page_heap.offer_surplus(Wait::Long);
            }
        });
        let object = world.alloc(thread, layout);
        offering.join().unwrap();
        world.kernel.machine().take_all_offers();
        world.heap.audit();
        world.free(thread, object, layout);
    }
    explore(|world| model(world, LARGE));
    explore(|world| model(world, HALF));
}

#[test]
fn realloc_against_the_allocation_of_what_follows() {
    fn model(world: &World, old: Layout, new: Layout) {
        let [growing, other] = [(); 2].map(|()| world.uncached_thread());
        let object = world.alloc(growing, old);
        let taking = world.spawn(move |world| world.alloc(other, old));
        let resized = world.resize(growing, object, old, new.size());
        let taken = taking.join().unwrap();
        assert!(taken + old.size() <= resized || resized + new.size() <= taken, "they overlap");
        world.free(growing, resized, new);
        world.free(other, taken, old);
    }
    // Within a chunk, out of a chunk, and by whole MBlocks. A longer jump would always be a copy.
    explore(|world| model(world, BUFFER, Layout::new::<[u8; 128 << 10]>()));
    explore(|world| model(world, Layout::new::<[u8; MBLOCK / 2]>(), Layout::new::<[u8; MBLOCK + 4096]>()));
    explore(|world| model(world, HALF, LARGE));
}

#[test]
fn a_foreign_free_against_the_owner_on_two_nodes() {
    explore_on(&[0, 1], |world| {
        let [owner, foreign] = [(); 2].map(|()| world.thread());
        let objects = [(); 5].map(|()| world.alloc(owner, SMALL));
        let freeing = world.spawn(move |world| {
            Simulated::run_on_node(1);
            objects.into_iter().for_each(|object| world.free(foreign, object, SMALL));
            world.alloc(foreign, SMALL)
        });
        let again = world.alloc(owner, SMALL);
        let theirs = freeing.join().unwrap();
        assert_eq!([again, theirs].map(|object| world.heap.object_at(object).unwrap().node), [0, 1]);
        [again, theirs].into_iter().for_each(|object| world.free(owner, object, SMALL));
    });
}
