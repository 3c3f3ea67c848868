//! How devices learn of a pool's regions, and how a buffer finds its key.
#![allow(unsafe_code, reason = "reads a table that crossbeam-epoch protects")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crossbeam_epoch::{self as epoch, Atomic, Owned};

use super::{Buffer, DmaPool, Error, Region, RegistrarError};

/// Whatever must know a region before a device may use it.
///
/// Each region is registered once, before any buffer in it is lent or when the registrar is
/// attached, and is deregistered once, before it is unmapped. Calls for one pool never overlap, and
/// come from whichever thread grows it. They must not attach to that pool, detach, or make it grow.
///
/// ```
/// use megablock::dma::{DmaPool, Region, Registrar, RegistrarError};
///
/// struct MyDevice;
///
/// impl Registrar for MyDevice {
///     type Key = usize;
///
///     fn register(&self, region: &Region) -> Result<usize, RegistrarError> {
///         // Tell the device of `region.as_ptr()` and `region.size()` here.
///         Ok(region.index())
///     }
///
///     fn deregister(&self, _: &Region, _key: usize) -> Result<(), RegistrarError> {
///         Ok(())
///     }
/// }
///
/// let pool = DmaPool::builder().capacity(2 << 20).build()?;
/// let device = pool.attach(MyDevice)?;
/// assert_eq!(device.key(&pool.get(4096)?), Some(0));
/// # Ok::<(), megablock::dma::Error>(())
/// ```
pub trait Registrar: Send + Sync + 'static {
    /// What the device calls a region.
    type Key: Copy + Send + Sync + 'static;

    /// A name for errors and statistics.
    fn name(&self) -> &str {
        std::any::type_name::<Self>()
    }

    /// Makes a region known to the device.
    ///
    /// # Errors
    ///
    /// If the device refuses. The pool then undoes the attachment or the growth.
    fn register(&self, region: &Region) -> Result<Self::Key, RegistrarError>;

    /// Makes the device forget a region.
    ///
    /// # Errors
    ///
    /// If the device may still know the region. The pool then never unmaps it.
    fn deregister(&self, region: &Region, key: Self::Key) -> Result<(), RegistrarError>;
}

/// A registrar and its keys. The pool's `attachments` lock is held during these calls.
pub(super) trait Attached: Send + Sync {
    /// Regions come in the order of their indices.
    fn add(&self, region: &Region) -> Result<(), Error>;

    fn remove(&self, region: &Region);
}

struct Keyed<R: Registrar> {
    registrar: R,
    /// The keys, indexed by region. The table is replaced whole, so readers need no lock.
    keys: Atomic<Vec<R::Key>>,
}

impl<R: Registrar> Keyed<R> {
    #[inline]
    fn key(&self, index: usize) -> Option<R::Key> {
        let pin = epoch::pin();
        // SAFETY: a table is destroyed only after every thread that was pinned has let go.
        unsafe { self.keys.load(Acquire, &pin).as_ref() }?.get(index).copied()
    }
}

impl<R: Registrar> Attached for Keyed<R> {
    fn add(&self, region: &Region) -> Result<(), Error> {
        let refused = |source| Error::Registration { registrar: self.registrar.name().into(), source };
        let (key, pin) = (self.registrar.register(region).map_err(refused)?, epoch::pin());
        // SAFETY: only this thread replaces tables now, and the old one is unreachable afterwards.
        unsafe {
            // An undone growth leaves a stale key at the end, which no buffer can ask for.
            let old = self.keys.load(Acquire, &pin).deref();
            let keys = old.iter().copied().take(region.index()).chain([key]).collect();
            pin.defer_destroy(self.keys.swap(Owned::new(keys), AcqRel, &pin));
        }
        Ok(())
    }

    fn remove(&self, region: &Region) {
        // Set the flag first, so that the region stays mapped if the registrar panics.
        let had_to_stay = region.must_stay_mapped.swap(true, Relaxed);
        if self.key(region.index()).is_some_and(|key| self.registrar.deregister(region, key).is_ok()) {
            region.must_stay_mapped.store(had_to_stay, Relaxed);
        }
    }
}

impl<R: Registrar> Drop for Keyed<R> {
    fn drop(&mut self) {
        // SAFETY: the table is never null, and nothing else can reach it now.
        drop(unsafe { std::mem::replace(&mut self.keys, Atomic::null()).into_owned() });
    }
}

/// Deregisters its region when it is dropped, so also after an error or a panic.
struct Registered<'a>(&'a dyn Attached, &'a Region);

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        self.0.remove(self.1);
    }
}

/// Registrations that are undone unless they are kept.
#[derive(Default)]
pub(super) struct Undo<'a>(Vec<Registered<'a>>);

impl<'a> Undo<'a> {
    pub fn register(&mut self, registrar: &'a dyn Attached, region: &'a Region) -> Result<(), Error> {
        registrar.add(region).map(|()| self.0.push(Registered(registrar, region)))
    }

    pub fn keep(self) {
        self.0.into_iter().for_each(std::mem::forget);
    }
}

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
        let keyed = Arc::new(Keyed { registrar, keys: Atomic::new(Vec::new()) });
        let mut attachments = shared.attachments.lock();
        let (regions, mut undo) = (shared.central.lock().regions.clone(), Undo::default());
        regions.iter().try_for_each(|region| undo.register(&*keyed, region))?;
        undo.keep();
        attachments.next_id += 1;
        let id = attachments.next_id;
        attachments.registrars.push((id, keyed.clone()));
        shared.central.lock().registrars.push((id, name));
        Ok(Registration { keyed: ManuallyDrop::new(keyed), id, pool: self.clone() })
    }
}

impl<R: Registrar> Registration<R> {
    /// The key of a buffer's region, in constant time and with no lock. It is `None` for a buffer
    /// of another pool.
    #[inline]
    pub fn key(&self, buffer: &impl Buffer) -> Option<R::Key> {
        let region = buffer.region();
        std::ptr::eq(region.pool.as_ptr(), Arc::as_ptr(self.pool.shared()))
            .then(|| self.keyed.key(region.index()))?
    }

    #[cfg(all(test, loom))]
    pub(super) fn key_of_region(&self, index: usize) -> Option<R::Key> {
        self.keyed.key(index)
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
            central.regions.clone()
        };
        drop(Undo(regions.iter().map(|region| Registered(&*keyed, region)).collect()));
    }
}
