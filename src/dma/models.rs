//! loom models of the shipped pool. `docs/testing.md` has the command.
#![allow(unsafe_code, reason = "lets loom watch a table's contents")]

use std::sync::Arc;
use std::time::Duration;

use loom::cell::UnsafeCell;

use super::{ALIGNMENT, DmaPool, Region, Registrar, RegistrarError};
use crate::testing::pool_rig::Rig;
use crate::testing::spawn;

/// Explores `scenario` on a pool with these sizes in blocks, and checks that it is unmapped once.
fn explore(region: usize, max: usize, scenario: fn(DmaPool)) {
    let mut model = loom::model::Builder::new();
    (model.max_branches, model.preemption_bound) = (100_000, Some(2));
    let run = move || {
        let rig = Rig::default();
        scenario(rig.pool(region, region, max));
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

/// Registering writes a region's cell. A reader that finds the key reads it, so loom reports a
/// table that is published without ordering.
struct Watched([UnsafeCell<bool>; 2]);

// SAFETY: loom checks each access.
unsafe impl Sync for Watched {}

impl Registrar for Watched {
    type Key = usize;

    fn register(&self, region: &Region) -> Result<usize, RegistrarError> {
        // SAFETY: as above.
        self.0[region.index()].with_mut(|is_registered| unsafe { *is_registered = true });
        Ok(region.index())
    }

    fn deregister(&self, _: &Region, _: usize) -> Result<(), RegistrarError> {
        Ok(())
    }
}

#[test]
fn growth_against_key_lookup() {
    explore(1, 2, |pool| {
        let device = Arc::new(pool.attach(Watched([(); 2].map(|()| UnsafeCell::new(false)))).unwrap());
        let (first, other) = (pool.get(1).unwrap(), Arc::clone(&device));
        let looking = spawn(move || {
            if let Some(key) = other.key_of_region(1) {
                // SAFETY: as above.
                assert!(other.registrar().0[key].with(|is_registered| unsafe { *is_registered }));
            }
            assert_eq!(other.key(&first), Some(0));
            first
        });
        assert_eq!(device.key(&pool.get(1).unwrap()), Some(1));
        looking.join().unwrap();
    });
}
