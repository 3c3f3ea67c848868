//! Grows a pool on a helper thread, for requests that wait as futures and so must not block.
//!
//! Such a request joins the line first, and growth serves it as a drop would. A pool has at most one helper,
//! which ends once no waiter can be helped.

use super::central::{Central, Grower};
use super::error::Error;
use super::pool::DmaPool;
use crate::failure::catch_panic;
use crate::sync::blocking::{MutexGuard, spawn_or_run};

impl DmaPool {
    /// Makes sure that an attempt to grow begins after now.
    pub(super) fn grow_for_waiters(&self, mut central: MutexGuard<'_, Central>) {
        let was_absent = std::mem::replace(&mut central.grower, Grower::Asked) == Grower::Absent;
        drop(central);
        if was_absent {
            let pool = self.clone();
            spawn_or_run("megablock-grow", move || pool.serve_as_grower());
        }
    }

    fn serve_as_grower(&self) {
        let (shared, mut has_grown) = (self.shared(), false);
        loop {
            let mut central = shared.central.lock();
            let is_due = has_grown || central.grower == Grower::Asked;
            let mut wanted = central.waiters.values().map(|waiter| waiter.blocks);
            let Some(blocks) = wanted.find(|&blocks| is_due && shared.may_grow(&central, blocks)) else {
                central.grower = Grower::Absent;
                return;
            };
            central.grower = Grower::Growing;
            let (capacity, failure) = (central.free.capacity(), central.growth_failure.clone());
            drop(central);
            // A registrar or a waker may panic, and later requests must still find a helper.
            let grown = catch_panic(|| shared.grow(capacity, blocks, failure.as_deref()).is_ok());
            has_grown = grown.unwrap_or_else(|| shared.central.lock().free.capacity() > capacity);
            if grown.is_none() && !has_grown {
                let (registrar, source) = ("a device".into(), "its registrar panicked".into());
                shared.note_growth(Some(&Error::Registration { registrar, source, copier: None }), None);
            }
        }
    }
}
