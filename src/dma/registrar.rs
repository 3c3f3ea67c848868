//! How devices learn of a pool's regions.
#![allow(unsafe_code, reason = "changes a table of keys that is read with no lock")]

use std::sync::atomic::Ordering::Relaxed;

use super::error::{Error, ErrorCopier, RegistrarError};
use super::region::Region;
use super::table::RegionTable;

/// Whatever must know a region before a device may use it.
///
/// Each region is registered once, before any buffer in it is lent or when the registrar is
/// attached, and is deregistered once, before it is unmapped. Calls for one pool never overlap, and
/// come from whichever thread grows or trims it. They must not attach to that pool, detach, trim it or
/// make it grow.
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

    /// A function that copies an error of `register`. With one, a pool whose growth keeps failing repeats
    /// the error for a moment instead of trying again, which makes its refusals cheap. A clone of the pool's
    /// error uses it too.
    fn error_copier(&self) -> Option<ErrorCopier> {
        None
    }
}

/// A registrar and its keys.
///
/// `add` and `remove` need the pool's `attachments` lock, and nobody must be able to ask for the region's key.
pub(super) trait Attached: Send + Sync {
    unsafe fn add(&self, region: &Region) -> Result<(), Error>;

    unsafe fn remove(&self, region: &Region);
}

pub(super) struct Keyed<R: Registrar> {
    pub registrar: R,
    pub keys: RegionTable<R::Key>,
}

impl<R: Registrar> Attached for Keyed<R> {
    unsafe fn add(&self, region: &Region) -> Result<(), Error> {
        let refused = |source| Error::Registration {
            registrar: self.registrar.name().into(),
            source,
            copier: self.registrar.error_copier(),
        };
        let key = self.registrar.register(region).map_err(refused)?;
        // SAFETY: the caller holds the `attachments` lock, and nobody can ask for the region's key.
        unsafe { self.keys.replace(region.index(), Some(key)) };
        Ok(())
    }

    unsafe fn remove(&self, region: &Region) {
        // Set the flag first, so that the region stays mapped if the registrar panics.
        let had_to_stay = region.must_stay_mapped.swap(true, Relaxed);
        // SAFETY: the caller holds the `attachments` lock, and nobody can ask for the region's key.
        let key = unsafe { self.keys.replace(region.index(), None) };
        if key.is_some_and(|key| self.registrar.deregister(region, key).is_ok()) {
            region.must_stay_mapped.store(had_to_stay, Relaxed);
        }
    }
}

/// Deregisters its region when it is dropped, so also after an error or a panic.
struct Registered<'a>(&'a dyn Attached, &'a Region);

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        // SAFETY: the callers of the two functions below hold the `attachments` lock, and nobody can ask for the keys.
        unsafe { self.0.remove(self.1) };
    }
}

/// A registrar and a region.
type Pair<'a> = (&'a dyn Attached, &'a Region);

/// Registers each pair. After an error or a panic, none is registered.
///
/// # Safety
///
/// As for [`Attached`].
pub(super) unsafe fn register_all<'a>(pairs: impl Iterator<Item = Pair<'a>>) -> Result<(), Error> {
    let mut undo = Vec::new();
    for (registrar, region) in pairs {
        // SAFETY: the caller holds the `attachments` lock, and nobody can ask for these regions' keys.
        unsafe { registrar.add(region) }?;
        undo.push(Registered(registrar, region));
    }
    undo.into_iter().for_each(std::mem::forget);
    Ok(())
}

/// Deregisters each pair, even if a registrar panics.
///
/// # Safety
///
/// As for [`Attached`].
pub(super) unsafe fn deregister_all<'a>(pairs: impl Iterator<Item = Pair<'a>>) {
    drop(Vec::from_iter(pairs.map(|(registrar, region)| Registered(registrar, region))));
}
