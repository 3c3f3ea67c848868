//! Threads and heaps that come and go in any order.

use std::cell::RefCell;
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use megablock::Heap;

use crate::support::child::isolated;
use crate::support::kernel::resident;
use crate::support::{KIB, MIB};
use crate::{Object, churn, new_heap, objects, slots};

#[test]
fn any_thread_frees_the_objects_of_any_heap() {
    let heaps = [(); 5].map(|()| new_heap());
    let shared = [(); 8].map(|()| Mutex::new(slots(100)));
    let trade = |seed: usize| {
        for round in seed * 1000..seed * 1000 + 150 {
            churn(&heaps[round % 5], &mut shared[round % 8].lock().unwrap(), round as u64, 50);
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || trade(seed))));
    drop(shared);
    assert_eq!(heaps.each_ref().map(|heap| heap.stats().total.in_use), [0; 5]);
}

#[test]
fn threads_that_come_and_go_reuse_their_caches() {
    isolated().run(|| {
        // Otherwise the helper would change what is resident, where this takes long.
        let heap = Heap::builder().release_delay(std::time::Duration::MAX).build().unwrap();
        let briefly =
            |_| thread::scope(|scope| scope.spawn(|| drop(objects(&heap, 500, 20 * KIB))).join().unwrap());
        (0..10).for_each(briefly);
        let before = heap.counters();
        (0..2000).for_each(briefly);
        let after = heap.counters();
        assert!(
            after.metadata < before.metadata + 16 * KIB && after.resident == before.resident,
            "{after:?}"
        );
    });
}

#[test]
fn a_thread_outlives_its_heaps_and_their_successors_at_the_same_addresses() {
    let (sender, receiver) = mpsc::sync_channel::<Heap>(0);
    let (done, wait) = mpsc::channel();
    let worker = thread::spawn(move || {
        for heap in receiver {
            drop((objects(&heap, 64, 4 * KIB), heap));
            done.send(()).unwrap();
        }
    });
    for _ in 0..300 {
        let heap = new_heap();
        sender.send(heap.clone()).unwrap();
        wait.recv().unwrap();
        assert!(heap.counters().resident > 0);
    }
    drop(sender);
    worker.join().unwrap();
}

#[test]
fn an_exiting_thread_may_use_and_drop_heaps_to_its_end() {
    thread_local!(static HELD: RefCell<Vec<Object>> = const { RefCell::new(Vec::new()) });
    extern "C" fn late(held: *mut libc::c_void) {
        // SAFETY: the value came from `Box::into_raw`.
        let held = unsafe { Box::from_raw(held.cast::<Vec<Object>>()) };
        drop(objects(&held[0].heap, 100, 64 * KIB));
    }
    isolated().run(|| {
        let (before, mut key) = ((new_heap(), resident()).1, 0);
        // SAFETY: the output is live. The key is newer than the crate's, so its destructor runs later.
        unsafe { libc::pthread_key_create(&raw mut key, Some(late)) };
        let hold = move || {
            HELD.set(objects(&new_heap(), 4 * KIB, 16 * MIB));
            let held = Box::new(objects(&new_heap(), 4 * KIB, 16 * MIB));
            // SAFETY: the destructor owns the box.
            unsafe { libc::pthread_setspecific(key, Box::into_raw(held).cast()) };
        };
        thread::spawn(hold).join().unwrap();
        assert!(resident() < before + 2 * MIB);
    });
}

#[test]
fn heaps_are_dropped_while_the_helper_works_on_them() {
    isolated().run(|| {
        let (before, start) = (resident(), Barrier::new(2));
        let drop_busy_heaps = || {
            start.wait();
            for round in 0..4 {
                let heaps = [(); 20].map(|()| Heap::builder().release_delay(Duration::ZERO).build().unwrap());
                heaps.iter().for_each(|heap| drop(objects(heap, 64 * KIB, 4 * MIB)));
                // The first release shows that a round has begun.
                while heaps[round].counters().released == 0 {
                    thread::sleep(Duration::from_micros(200));
                }
            }
        };
        thread::scope(|scope| [(); 2].map(|()| scope.spawn(drop_busy_heaps)).map(|one| one.join().unwrap()));
        assert!(resident() < before + 4 * MIB);
    });
}
