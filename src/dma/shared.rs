//! The state that a pool's handles and buffers share, and the path of a drop.
//!
//! Locks are taken in this order: `shared_registrations`, `attachments`, `central`.
#![allow(unsafe_code, reason = "buffers refer to their pool without counting references")]

use std::sync::Arc;
use std::task::Waker;

use super::cache::Caches;
use super::central::Central;
use super::fork::Generation;
use super::memory::Supplier;
use super::piece::{ALIGNMENT, Piece};
use super::plan::Plan;
use super::region::Region;
use super::registrar::Attached;
use super::stats::PoolStats;
use super::table::RegionTable;
use crate::sync::blocking::{Mutex, MutexGuard};

/// What changes a pool's set of regions. Its lock is held across system calls and registrars' code, so
/// gets and drops do not take it.
#[derive(Default)]
pub(super) struct Attachments {
    pub registrars: Vec<(u64, Arc<dyn Attached>)>,
    pub next_id: u64,
    /// How many regions the pool was built with. They are never trimmed.
    pub first_regions: usize,
}

#[cfg(feature = "storage")]
type ByType = std::collections::BTreeMap<std::any::TypeId, std::sync::Weak<dyn std::any::Any + Send + Sync>>;

/// Wakes on drop, so that one waker's panic does not keep the others asleep.
pub(super) struct WakeOnDrop(Option<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

/// The fields that are only read lie on other cache lines than the reference counts and the locks.
#[repr(C, align(128))]
pub(super) struct Shared {
    pub generation: Generation,
    pub regions: RegionTable<Arc<Region>>,
    pub supplier: Box<dyn Supplier>,
    pub plan: Plan,
    pub caches: Caches,
    pub central: Mutex<Central>,
    pub attachments: Mutex<Attachments>,
    #[cfg(feature = "storage")]
    pub shared_registrations: Mutex<ByType>,
}

impl Shared {
    pub fn new(supplier: Box<dyn Supplier>, plan: Plan) -> Self {
        Self {
            generation: Generation::current(),
            regions: RegionTable::new(plan.max_regions()),
            supplier,
            plan,
            caches: Caches::new(),
            central: Mutex::new(Central::new(plan.packing_reuses)),
            attachments: Mutex::default(),
            #[cfg(feature = "storage")]
            shared_registrations: Mutex::default(),
        }
    }

    /// Takes a buffer's blocks back. The pool may be freed before this returns.
    ///
    /// # Safety
    ///
    /// The pointer is from the pool's `Arc`. The caller holds the piece, which is of this pool and has this
    /// many blocks, and does not use it again.
    #[inline(always)]
    pub unsafe fn give(this: *const Self, piece: Piece, blocks: usize) {
        // SAFETY: the caller gives up the piece, which is this pool's and keeps the pool alive.
        unsafe {
            if !Caches::push::<true>(&raw const (*this).caches, piece, blocks) {
                Self::give_slowly(this, piece, blocks);
            }
        }
    }

    /// # Safety
    ///
    /// As for `give`.
    #[cold]
    #[inline(never)]
    unsafe fn give_slowly(this: *const Self, piece: Piece, blocks: usize) {
        // SAFETY: as in `give`. An inherited pool is never freed.
        let shared = unsafe {
            if (*this).generation.is_inherited()
                || Caches::push::<false>(&raw const (*this).caches, piece, blocks)
            {
                return;
            }
            Arc::increment_strong_count(this);
            Arc::from_raw(this)
        };
        let mut central = shared.central.lock();
        central.give(&shared.caches, piece, blocks);
        if central.free.is_all_free() {
            central.keep_alive = None;
        }
        Self::serve_and_unlock(central);
    }

    /// Serves waiters, and wakes them only after unlocking, because a waker may call into the pool.
    pub fn serve_and_unlock(central: MutexGuard<'_, Central>) {
        drop(Self::serve(central));
    }

    /// Serves waiters and unlocks. Dropping the result wakes them.
    pub fn serve(mut central: MutexGuard<'_, Central>) -> Vec<WakeOnDrop> {
        central.serve_waiters().into_iter().map(|waker| WakeOnDrop(Some(waker))).collect()
    }

    pub fn stats(&self) -> PoolStats {
        let mut central = self.central.lock();
        central.visit_caches(&self.caches, |_, _| ());
        let capacity = central.free.capacity() * ALIGNMENT;
        let bytes = |blocks: isize, most: usize| (blocks.max(0) as usize).min(most) * ALIGNMENT;
        PoolStats {
            capacity,
            max_capacity: self.plan.max_capacity.max(capacity),
            in_use: bytes(central.lent, central.free.capacity()),
            high_water: bytes(central.most_lent, central.free.peak_capacity()),
            waiting: central.waiters.len(),
            is_locked: self.plan.is_locked,
            registrars: central.registrars.iter().map(|(_, name)| name.clone()).collect(),
            regions: central.free.regions().map(|region| region.stats()).collect(),
            growth_failure: central.growth_failure.as_ref().map(|failure| failure.text.clone()),
        }
    }
}
