//! Attaches a registrar to a pool, and finds a buffer's key.
#![allow(unsafe_code, reason = "reads a table of keys with no lock")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::buf::Buffer;
use super::error::Error;
use super::pool::DmaPool;
use super::registrar::{Keyed, Registrar, deregister_all, register_all};
use super::table::RegionTable;

/// A registrar's attachment to a pool. Dropping it deregisters every region, so keep it for as long
/// as the device may use a buffer.
#[must_use = "dropping it deregisters the pool"]
pub struct Registration<R: Registrar> {
    keyed: ManuallyDrop<Arc<Keyed<R>>>,
    id: u64,
    pool: DmaPool,
}

impl DmaPool {
    /// Registers every region with `registrar`, now and as the pool grows.
    ///
    /// # Errors
    ///
    /// If the registrar refuses a region. Those that it had accepted are then deregistered.
    pub fn attach<R: Registrar>(&self, registrar: R) -> Result<Registration<R>, Error> {
        if self.is_inert() {
            return Err(Error::Forked);
        }
        let (shared, name) = (self.shared(), registrar.name().to_owned());
        let keyed = Arc::new(Keyed { registrar, keys: RegionTable::new(self.max_regions()) });
        let mut attachments = shared.attachments.lock();
        let regions = Vec::from_iter(shared.central.lock().free.regions().cloned());
        // SAFETY: the lock is held, and keys are read through the registration, which does not exist yet.
        unsafe { register_all(regions.iter().map(|region| (&*keyed as _, &**region))) }?;
        attachments.next_id += 1;
        let id = attachments.next_id;
        attachments.registrars.push((id, keyed.clone()));
        shared.central.lock().registrars.push((id, name));
        Ok(Registration { keyed: ManuallyDrop::new(keyed), id, pool: self.clone() })
    }

    /// The pool's one registration of this type, which is attached if nobody holds one now.
    #[cfg(feature = "storage")]
    pub(crate) fn attach_shared<R: Registrar + Default>(&self) -> Result<Arc<Registration<R>>, Error> {
        if self.is_inert() {
            return Err(Error::Forked);
        }
        let mut all = self.shared().shared_registrations.lock();
        let slot =
            all.entry(std::any::TypeId::of::<R>()).or_insert_with(|| std::sync::Weak::<()>::new() as _);
        if let Some(found) = slot.upgrade().and_then(|found| found.downcast().ok()) {
            return Ok(found);
        }
        self.attach(R::default()).map(Arc::new).inspect(|new| *slot = Arc::downgrade(new) as _)
    }
}

impl<R: Registrar> Registration<R> {
    /// The key of a buffer's region, in constant time and with no lock. It is `None` for a buffer
    /// of another pool.
    #[inline]
    pub fn key(&self, buffer: &impl Buffer) -> Option<R::Key> {
        let region = buffer.region();
        let is_ours = region.pool == Arc::as_ptr(self.pool.shared()).addr();
        // SAFETY: the caller has a buffer of that region.
        is_ours.then(|| unsafe { self.keyed.keys.get(region.index()) }.copied())?
    }

    /// Like `key`, for bytes whose buffer is not at hand. It searches the regions, under the pool's lock.
    #[cfg(all(feature = "bytes", feature = "rdma", not(loom)))]
    pub(crate) fn key_of_bytes(&self, bytes: &[u8]) -> Option<R::Key> {
        let (first, central) = (bytes.first()?, self.pool.shared().central.lock());
        let holds = |region: &&Arc<super::Region>| {
            std::ptr::from_ref(first).addr().wrapping_sub(region.as_ptr().addr()) < region.size()
        };
        let index = central.free.regions().find(holds)?.index();
        // SAFETY: a slice of a region can only be had through a buffer of that region.
        unsafe { self.keyed.keys.get(index) }.copied()
    }

    /// The registrar that was attached.
    pub fn registrar(&self) -> &R {
        &self.keyed.registrar
    }

    /// The pool that it is attached to.
    pub fn pool(&self) -> &DmaPool {
        &self.pool
    }
}

impl<R: Registrar> fmt::Debug for Registration<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.registrar().name()).finish()
    }
}

impl<R: Registrar> Drop for Registration<R> {
    fn drop(&mut self) {
        // A forked child shares the parent's devices, so even the registrar's drop could do harm.
        if self.pool.is_inert() {
            return;
        }
        // SAFETY: the field is not used again.
        let (keyed, shared) = (unsafe { ManuallyDrop::take(&mut self.keyed) }, self.pool.shared());
        let mut attachments = shared.attachments.lock();
        attachments.registrars.retain(|(id, _)| *id != self.id);
        let regions = {
            let mut central = shared.central.lock();
            central.registrars.retain(|(id, _)| *id != self.id);
            // This registrar may have been what kept the pool from growing.
            central.growth_failure = None;
            Vec::from_iter(central.free.regions().cloned())
        };
        // SAFETY: the lock is held, and keys are read only through this registration.
        unsafe { deregister_all(regions.iter().map(|region| (&*keyed as _, &**region))) };
    }
}
