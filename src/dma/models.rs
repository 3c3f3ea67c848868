//! loom models of the shipped pool. `docs/testing.md` has the command.
#![allow(unsafe_code, reason = "lets loom watch a table's contents")]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use loom::cell::UnsafeCell;

use super::{ALIGNMENT, DmaPool, Region, Registrar, RegistrarError, Registration};
use crate::sync::blocking::HELPERS;
use crate::testing::pool_rig::Rig;
use crate::testing::spawn;

/// Explores `scenario` on a pool with these sizes in blocks, and checks that it is unmapped once.
fn explore(region: usize, max: usize, scenario: fn(DmaPool)) {
    explore_packing(region, max, 0, scenario);
}

fn explore_packing(region: usize, max: usize, reuses: u32, scenario: fn(DmaPool)) {
    let mut model = loom::model::Builder::new();
    (model.max_branches, model.preemption_bound) = (100_000, Some(2));
    let run = move || {
        let rig = Rig::default();
        scenario(rig.packing_pool(region, region, max, reuses));
        HELPERS.take().into_iter().for_each(|helper| helper.join().unwrap());
        assert!(rig.records().regions.is_empty(), "memory was lost");
    };
    model.check(move || spawn(run).join().unwrap());
}

#[test]
fn get_against_drop() {
    explore(2, 2, |pool| {
        // Either thread may empty the other's cache, and each fails only while the other has a buffer.
        let other = pool.clone();
        let cycling = spawn(move || (0..2).any(|_| other.get(1).is_err()));
        let failed = pool.get(2 * ALIGNMENT).is_err();
        let both_failed = cycling.join().unwrap() && failed;
        assert!(!both_failed && pool.get(2 * ALIGNMENT).is_ok());
    });
}

#[test]
fn the_start_of_packing_against_a_cached_drop() {
    explore_packing(64, 64, 2, |pool| {
        let other = pool.clone();
        let cycling = spawn(move || (0..2).for_each(|_| drop(other.get(1).unwrap())));
        drop(pool.get(40 * ALIGNMENT).unwrap());
        cycling.join().unwrap();
        assert!(pool.stats().in_use == 0 && pool.get(64 * ALIGNMENT).is_ok());
    });
}

#[test]
fn a_drop_wakes_a_waiter() {
    explore(2, 2, |pool| {
        // The first drop puts the thread's cache to use, so that the second may take the fast path.
        let bufs = [(); 2].map(|()| pool.get(1).unwrap());
        let dropping = spawn(move || drop(bufs));
        pool.get_timeout(2 * ALIGNMENT, Duration::MAX).unwrap();
        dropping.join().unwrap();
    });
}

#[test]
fn waiters_hand_one_buffer_on() {
    explore(1, 1, |pool| {
        let held = pool.get(1).unwrap();
        let waiters =
            [pool.clone(), pool].map(|pool| spawn(move || drop(pool.get_timeout(1, Duration::MAX).unwrap())));
        drop(held);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn the_last_handle_against_the_last_buffers() {
    explore(2, 2, |pool| {
        let bufs = [(); 2].map(|()| pool.get(1).unwrap());
        let dropping = spawn(move || drop(bufs));
        drop(pool);
        dropping.join().unwrap();
    });
}

/// Registering and deregistering write a region's cell. Whoever has a buffer reads it, so loom reports
/// a buffer that is not ordered between the two.
struct Watched([UnsafeCell<bool>; 2]);

// SAFETY: loom checks each access.
unsafe impl Sync for Watched {}

impl Registrar for Watched {
    type Key = usize;

    fn register(&self, region: &Region) -> Result<usize, RegistrarError> {
        // SAFETY: loom checks the access.
        self.0[region.index()].with_mut(|is_registered| unsafe { *is_registered = true });
        Ok(region.index())
    }

    fn deregister(&self, _: &Region, key: usize) -> Result<(), RegistrarError> {
        // SAFETY: loom checks the access.
        self.0[key].with_mut(|is_registered| unsafe { *is_registered = false });
        Ok(())
    }
}

fn watched(pool: &DmaPool) -> Arc<Registration<Watched>> {
    Arc::new(pool.attach(Watched([(); 2].map(|()| UnsafeCell::new(false)))).unwrap())
}

/// Gets a buffer if there is one, and checks that its region is registered.
fn use_a_buffer(device: &Registration<Watched>) {
    if let Ok(buf) = device.pool().get(1) {
        let key = device.key(&buf).unwrap();
        // SAFETY: loom checks the access.
        assert!(device.registrar().0[key].with(|is_registered| unsafe { *is_registered }));
    }
}

#[test]
fn growth_against_key_lookup() {
    explore(1, 2, |pool| {
        let (device, _first) = (watched(&pool), pool.get(1).unwrap());
        let other = Arc::clone(&device);
        let getting = spawn(move || use_a_buffer(&other));
        use_a_buffer(&device);
        getting.join().unwrap();
    });
}

#[test]
fn a_trim_against_a_get() {
    explore(1, 2, |pool| {
        let (device, _first) = (watched(&pool), pool.get(1).unwrap());
        let getting = spawn(move || (0..2).for_each(|_| use_a_buffer(&device)));
        pool.trim();
        getting.join().unwrap();
    });
}

#[test]
fn a_trim_against_a_waiter() {
    explore(1, 2, |pool| {
        // The waiter must either get the second region, or grow the pool again.
        let [_first, second] = [(); 2].map(|()| pool.get(1).unwrap());
        let other = pool.clone();
        let trimming = spawn(move || (drop(second), other.trim()));
        pool.get_timeout(1, Duration::MAX).unwrap();
        trimming.join().unwrap();
    });
}

#[test]
fn a_batch_against_a_flush() {
    explore(2, 2, |pool| {
        let other = pool.clone();
        let cycling = spawn(move || (0..2).for_each(|_| drop(other.get_bulk(1, 2))));
        pool.get_timeout(2 * ALIGNMENT, Duration::MAX).unwrap();
        cycling.join().unwrap();
        assert!(pool.stats().in_use == 0 && pool.get(2 * ALIGNMENT).is_ok());
    });
}

#[test]
fn a_helper_grows_the_pool_for_each_waiter() {
    explore(1, 3, |pool| {
        // The last request may come just as the helper ends, and nothing is dropped until all are served.
        drop([(); 3].map(|()| pool.get_async(1).block_for(Duration::MAX).unwrap()));
    });
}

#[test]
fn a_get_finds_the_room_that_a_helper_has_made() {
    explore(2, 4, |pool| {
        let (_first, mut future) = (pool.get(2 * ALIGNMENT).unwrap(), pool.get_async(1));
        let _poll = Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop()));
        pool.get(1).unwrap();
    });
}
