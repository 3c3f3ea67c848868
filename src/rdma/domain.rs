//! A protection domain that knows every region of a pool.
#![allow(unsafe_code, reason = "registers regions")]

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::device::Device;
use super::mr::{Mr, Pd};
use super::ordering::Ordering;
use super::raw::Raw;
use super::{Access, DeviceInfo, Error, abi};
use crate::dma::{
    Buffer, DmaPool, ErrorCopier, Region, Registrar, RegistrarError, Registration, clone_error,
};

struct Regions(Arc<Pd>);

#[derive(Clone, Copy)]
pub(super) struct RegionKey {
    pub local: u32,
    pub mr: Raw<abi::Mr>,
}

impl Registrar for Regions {
    type Key = RegionKey;

    fn name(&self) -> &str {
        &self.0.device.info.name
    }

    fn register(&self, region: &Region) -> Result<RegionKey, RegistrarError> {
        let windows = if self.0.device.info.has_windows { abi::IBV_ACCESS_MW_BIND } else { 0 };
        // SAFETY: the pool deregisters the region before it unmaps it, and no peer gets any right to it.
        unsafe {
            let mr = self.0.register(
                region.as_ptr() as u64,
                region.size(),
                self.0.ordering.apply(abi::IBV_ACCESS_LOCAL_WRITE | windows),
            )?;
            Ok(RegionKey { local: (*mr.0).lkey, mr })
        }
    }

    fn error_copier(&self) -> Option<ErrorCopier> {
        Some(clone_error::<Error>)
    }

    fn deregister(&self, _: &Region, key: RegionKey) -> Result<(), RegistrarError> {
        // SAFETY: the pool does this once, and every operation kept the registration alive.
        Ok(unsafe { self.0.deregister(key.mr) }?)
    }
}

/// One device's protection domain, with each of a pool's regions registered once. Clones share it.
///
/// The regions are for local use only. A peer needs a [`Grant`](super::Grant).
#[derive(Clone)]
pub struct Domain(Arc<Registration<Regions>>);

fn of_another_pool() -> Error {
    Error::invalid("use a buffer", "it is of another pool than the endpoint's; take it from that one")
}

impl Domain {
    pub(super) fn new(device: Device, ordering: Ordering, pool: &DmaPool) -> Result<Self, Error> {
        Ok(Self(Arc::new(pool.attach(Regions(Arc::new(Pd::new(device, ordering)?)))?)))
    }

    /// Registers one exact range.
    ///
    /// # Safety
    ///
    /// As for [`Mr::new`].
    pub(super) unsafe fn register(&self, address: u64, len: usize, access: Access) -> Result<Mr, Error> {
        // SAFETY: the caller keeps the range mapped until it is closed, and lets peers do what `access` allows.
        unsafe { Mr::new(self.pd(), address, len, access.flags_for_registration(), self.pd().ordering) }
    }

    /// Opens a range to READs and WRITEs such that, whatever the settings, a READ flushes earlier WRITEs.
    ///
    /// # Safety
    ///
    /// As for [`Mr::new`].
    #[cfg(feature = "pmem")]
    pub(crate) unsafe fn register_strictly_ordered(&self, address: u64, len: usize) -> Result<Mr, Error> {
        // SAFETY: the caller keeps the range mapped until it is closed, and lets peers read and write it.
        unsafe {
            Mr::new(self.pd(), address, len, Access::ReadWrite.flags_for_registration(), Ordering::Strict)
        }
    }

    #[inline]
    pub(super) fn pd(&self) -> &Arc<Pd> {
        &self.0.registrar().0
    }

    #[inline]
    pub(super) fn key(&self, buffer: &impl Buffer) -> Result<RegionKey, Error> {
        self.0.key(buffer).ok_or_else(of_another_pool)
    }

    #[cfg(feature = "bytes")]
    pub(super) fn key_of_bytes(&self, bytes: &[u8]) -> Result<RegionKey, Error> {
        self.0.key_of_bytes(bytes).ok_or_else(of_another_pool)
    }

    /// The device.
    #[must_use]
    pub fn device(&self) -> &DeviceInfo {
        &self.pd().device.info
    }

    /// Whether the pool is registered with [relaxed ordering](super::EndpointBuilder::relaxed_ordering).
    #[must_use]
    pub fn has_relaxed_ordering(&self) -> bool {
        self.pd().ordering != Ordering::Strict
    }

    /// The pool.
    #[must_use]
    pub fn pool(&self) -> &DmaPool {
        self.0.pool()
    }

    /// A buffer's `lkey`, for a queue pair of your own. It takes no lock and no system call, and is
    /// `None` for a buffer of another pool.
    #[must_use]
    #[inline]
    pub fn local_key(&self, buffer: &impl Buffer) -> Option<u32> {
        self.0.key(buffer).map(|key| key.local)
    }

    /// The `struct ibv_pd *`, for a queue pair of your own. Destroy that before this.
    #[must_use]
    pub fn as_raw(&self) -> *mut c_void {
        self.pd().raw.0
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.device().name).finish()
    }
}
