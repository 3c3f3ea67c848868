//! A protection domain, and single registrations in it.
#![allow(unsafe_code, reason = "registers memory")]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::abi;
use super::device::Device;
use super::error::{check, made};
use super::ordering::Ordering;
use super::raw::Raw;
use super::{Error, ErrorKind, RemoteBuf};
use crate::stats::Size;

pub(super) struct Pd {
    pub device: Device,
    pub raw: Raw<abi::Pd>,
    pub ordering: Ordering,
}

impl Pd {
    pub fn new(device: Device, ordering: Ordering) -> Result<Self, Error> {
        let ordering = if device.libraries.optional_access.is_ok() { ordering } else { Ordering::Strict };
        // SAFETY: the device is open.
        let raw = unsafe { (device.libraries.verbs.alloc_pd)(device.context.0) };
        Ok(Self { raw: made(raw, format_args!("open {}", device.info.name))?, device, ordering })
    }

    fn check_size(&self, len: usize) -> Result<(), Error> {
        self.device.libraries.check_process()?;
        let (name, most) = (&self.device.info.name, self.device.info.max_region_size);
        if (1..=most).contains(&(len as u64)) {
            return Ok(());
        }
        let problem =
            format_args!("{name} takes from 1 to {most}; for a pool, set region_size to at most that");
        Err(Error::invalid(format_args!("register {len} bytes"), problem))
    }

    /// # Safety
    ///
    /// The range stays mapped until it is deregistered, and may take what `access` allows.
    pub unsafe fn register(&self, address: u64, len: usize, access: u32) -> Result<Raw<abi::Mr>, Error> {
        self.check_size(len)?;
        let (libraries, is_relaxed) = (self.device.libraries, access & abi::IBV_ACCESS_RELAXED_ORDERING != 0);
        // SAFETY: the caller keeps the range mapped until it is deregistered, and it may take what `access` allows.
        let raw = unsafe {
            match &libraries.optional_access {
                Ok(calls) if is_relaxed => (calls.reg_mr)(self.raw.0, address, len, address, access),
                _ => (libraries.verbs.reg_mr)(self.raw.0, address, len, access),
            }
        };
        made(raw, format_args!("register {}", Size(len))).map_err(|error| {
            let fix = "if the card's firmware has no strictly ordered keys, choose relaxed_ordering(true)";
            let may_help =
                error.kind() != ErrorKind::Limit && self.ordering != Ordering::Relaxed && !is_relaxed;
            if may_help { error.advising(fix) } else { error }
        })
    }

    /// # Safety
    ///
    /// It is a registration of this domain, and after success it is not used again.
    pub unsafe fn deregister(&self, mr: Raw<abi::Mr>) -> Result<(), Error> {
        self.device.libraries.check_process()?;
        // SAFETY: the caller passes a registration of this domain, and does not use it after success.
        check(unsafe { (self.device.libraries.verbs.dereg_mr)(mr.0) }, "deregister memory")
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if !self.device.libraries.is_forked() {
            // SAFETY: all that was made in the domain kept it alive.
            unsafe { (self.device.libraries.verbs.dealloc_pd)(self.raw.0) };
        }
    }
}

/// A registration of one exact range.
pub(crate) struct Mr {
    pd: Arc<Pd>,
    raw: Option<Raw<abi::Mr>>,
    pub(super) local_key: u32,
    pub remote: RemoteBuf,
}

impl Mr {
    fn adopt(pd: &Arc<Pd>, raw: Raw<abi::Mr>, address: u64, len: usize) -> Self {
        // SAFETY: it was just made.
        let abi::Mr { lkey, rkey, .. } = unsafe { *raw.0 };
        Self {
            pd: Arc::clone(pd),
            raw: Some(raw),
            local_key: lkey,
            remote: RemoteBuf::new(address, len as u64, rkey),
        }
    }

    /// # Safety
    ///
    /// Until [`close`](Self::close) has succeeded the range stays mapped, and any peer of the domain
    /// may do to it what `access` allows.
    pub(super) unsafe fn new(
        pd: &Arc<Pd>,
        address: u64,
        len: usize,
        access: u32,
        ordering: Ordering,
    ) -> Result<Self, Error> {
        // SAFETY: the caller keeps the range mapped until `close` succeeds, and lets peers do what `access` allows.
        let raw = unsafe { pd.register(address, len, ordering.apply(access)) }?;
        Ok(Self::adopt(pd, raw, address, len))
    }

    /// `None` once it has been closed.
    pub(super) fn raw(&self) -> Option<Raw<abi::Mr>> {
        self.raw
    }

    /// The kernel keeps a dma-buf alive for as long as it is registered. Addresses are its offsets.
    pub(super) fn of_dma_buf(
        pd: &Arc<Pd>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: u32,
    ) -> Result<Self, Error> {
        pd.check_size(len)?;
        let access = pd.ordering.apply(access);
        let action = format_args!("register a dma-buf with {}", pd.device.info.name);
        let calls = pd
            .device
            .libraries
            .dma_bufs
            .as_ref()
            .map_err(|problem| Error::new(ErrorKind::Unsupported, action, problem))?;
        let register = calls.reg_mr;
        #[cfg(megablock_pretend)]
        let register = pd.device.register_dma_buf.unwrap_or(register);
        // SAFETY: the descriptor is open, and the kernel checks the range.
        let raw = unsafe { register(pd.raw.0, offset, len, offset, fd.as_raw_fd(), access) };
        let raw = made(raw, action);
        let explain = |error: Error| match error.kind() {
            ErrorKind::Unsupported => {
                error.advising("it needs Linux 5.12 and a card such as mlx5, else copy through a pinned pool")
            }
            _ => error,
        };
        Ok(Self::adopt(pd, raw.map_err(explain)?, offset, len))
    }

    /// After success the device can no longer touch the range.
    pub fn close(&mut self) -> Result<(), Error> {
        // SAFETY: it is ours, and is forgotten on success.
        self.raw.map_or(Ok(()), |raw| unsafe { self.pd.deregister(raw) }).map(|()| self.raw = None)
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        let _ = self.close();
    }
}
