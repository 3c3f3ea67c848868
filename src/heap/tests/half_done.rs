//! State outside the locks that a thread leaves half changed, by stalling or by vanishing in a fork.

use std::cell::Cell;
use std::rc::Rc;

use super::*;
use crate::heap::totals::Cache;
use crate::sync::HeldLocks;
use crate::sync::observer::{Event, observing};

const KIB: usize = 1024;

#[test]
fn a_cache_that_could_not_be_emptied_at_an_exit_loses_no_object_to_its_next_thread() {
    with_thread(|_, heap, first| {
        free(first, 64, take(first, 64, 100));
        let cache = first.thread_heap().unwrap().cache.unwrap();
        let mut as_a_sweep = HeldLocks::new();
        heap.caches.hold_locks(&mut as_a_sweep);
        // SAFETY: the thread does not use its cache again.
        unsafe { heap.caches.retire(cache) };
        drop(as_a_sweep);
        assert!(core::ptr::eq(&*heap.caches.take().unwrap(), first.cache));
        // A new thread's first pop is on the closed bins of a thread that has no cache.
        // SAFETY: the cache is the next thread's now, which frees the object once.
        unsafe {
            let object = cache.refill(Class::of(bytes(64)).unwrap()).unwrap();
            heap.arenas.give_objects(&[object.into()]);
        }
        heap.scavenger.trim();
        assert_eq!(heap.usage(&heap.mblocks.nodes()[0], Backing::Thp).in_use, 0);
    });
}

#[test]
fn a_childs_helper_ends_although_a_deferred_free_was_counted_and_never_pushed() {
    with_thread(|kernel, heap, thread| {
        free(thread, KIB, filled(thread, KIB, 20_000));
        heap.arenas.iter().next().unwrap().deferred.bytes.add(KIB as isize);
        heap.mblocks.nodes()[0].first_shard(Backing::Thp).unwrap().hints.count_unpushed(8);
        heap.shared.resize_cache(Cache::LargeBins, 64 * MBLOCK as isize);
        assert!(wait(kernel, heap, 20_000));
        heap.after_fork(false);
        heap.scavenger.poll();
        assert!(!wait(kernel, heap, 20_000));
        assert_eq!(heap.shared.cache_totals.capacity(Cache::LargeBins), 0);
    });
}

#[test]
fn a_childs_scavenger_does_not_hurry_for_a_thread_that_was_waiting_in_the_parent() {
    with_thread(|_, heap, thread| {
        let objects = filled(thread, MBLOCK, 64);
        heap.scavenger.set_limit(Some(16 * MBLOCK));
        heap.scavenger.poll();
        let mut as_a_fork = HeldLocks::new();
        heap.scavenger.hold_locks(&mut as_a_fork);
        let forks = Rc::new(Cell::new(0));
        let seen = forks.clone();
        let fork_while_it_waits = move |event| {
            if matches!(event, Event::Sleeps { .. }) && heap.scavenger.is_wanted() {
                heap.after_fork(true);
                seen.set(seen.get() + 1);
                assert!(!heap.scavenger.is_wanted());
            }
        };
        observing(fork_while_it_waits, || free(thread, MBLOCK, objects));
        assert!(forks.get() > 0);
    });
}
