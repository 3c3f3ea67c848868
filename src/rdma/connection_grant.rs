//! Grants that work on one connection alone, by a memory window.
#![allow(unsafe_code, reason = "opens memory to a peer")]

use std::sync::Arc;

use super::error::made;
use super::mr::Mr;
use super::ordering::Ordering;
use super::request::{Bind, Memory, Owner, Verb};
use super::window::Window;
use super::{Access, Connection, Error, Grant, Refused, RemoteBuf, Request, abi};
use crate::dma::{Buffer, Buffers, DmaBuf};

/// A grant whose window may have yet to be bound. Keep it until the request is done or the connection has ended.
pub(super) struct Unbound<B> {
    grant: Grant<B>,
    request: Option<Request>,
}

impl<B> Unbound<B> {
    pub fn take_request(&mut self) -> Option<Request> {
        self.request.take()
    }

    pub fn finish(self, bound: Result<(), Error>) -> Result<Grant<B>, Refused<B>> {
        match bound {
            Ok(()) => Ok(self.grant),
            Err(error) => Err(Refused { error, buffer: self.grant.revoke().ok() }),
        }
    }
}

impl Connection {
    /// Opens a buffer's bytes to the peer, and no byte beside them.
    ///
    /// Where the device [has windows](super::DeviceInfo::has_windows), the descriptor works on this
    /// connection alone, and the call waits for the operations that were pushed before it. Elsewhere
    /// this is [`Domain::grant`](super::Domain::grant).
    ///
    /// # Errors
    ///
    /// If the buffer is empty or of another pool, or the device or the connection fails.
    pub fn grant(&mut self, buf: DmaBuf, access: Access) -> Result<Grant, Refused> {
        self.begin_grant(buf, access).and_then(|unbound| self.complete_grant(unbound))
    }

    /// Like [`grant`](Self::grant) with [`Access::Read`], also for a shared buffer.
    ///
    /// # Errors
    ///
    /// As for `grant`.
    pub fn grant_read<B: Buffer>(&mut self, buf: B) -> Result<Grant<B>, Refused<B>> {
        self.begin_grant_read(buf).and_then(|unbound| self.complete_grant(unbound))
    }

    fn complete_grant<B>(&mut self, mut unbound: Unbound<B>) -> Result<Grant<B>, Refused<B>> {
        let bound = unbound.take_request().map_or(Ok(()), |bind| self.bind(bind));
        unbound.finish(bound)
    }

    pub(super) fn begin_grant(&mut self, buf: DmaBuf, access: Access) -> Result<Unbound<DmaBuf>, Refused> {
        // SAFETY: a `DmaBuf` is its owner's alone.
        unsafe { self.begin_any(buf, access) }
    }

    pub(super) fn begin_grant_read<B: Buffer>(&mut self, buf: B) -> Result<Unbound<B>, Refused<B>> {
        // SAFETY: nobody can write a buffer that is shared, or that the grant has.
        unsafe { self.begin_any(buf, Access::Read) }
    }

    /// # Safety
    ///
    /// The buffer may take what `access` allows.
    unsafe fn begin_any<B: Buffer>(&mut self, buf: B, access: Access) -> Result<Unbound<B>, Refused<B>> {
        let domain = self.domain().clone();
        let region = match domain.pd().device.libraries.check_process().and_then(|()| domain.key(&buf)) {
            Ok(region) => region,
            Err(error) => return Err(Refused { error, buffer: Some(buf) }),
        };
        let alloc =
            domain.pd().device.table().alloc_mw.filter(|_| domain.device().has_windows && !buf.is_empty());
        // A window has the ordering of the registration below it, so it may need a strict one of its own.
        let below =
            (alloc.is_some() && domain.pd().ordering == Ordering::RelaxedLocally && access != Access::Read)
                .then(|| {
                    let rights = abi::IBV_ACCESS_LOCAL_WRITE | abi::IBV_ACCESS_MW_BIND;
                    // SAFETY: no peer gets any right to it, and the grant holds the buffer until it has closed this.
                    unsafe { Mr::new(domain.pd(), buf.as_ptr() as u64, buf.len(), rights, Ordering::Strict) }
                });
        let below = match below.transpose() {
            Ok(below) => below,
            Err(error) => return Err(Refused { error, buffer: Some(buf) }),
        };
        // SAFETY: the domain is live.
        let Some(raw) =
            alloc.and_then(|alloc| made(unsafe { alloc(domain.as_raw(), abi::IBV_MW_TYPE_2) }, "").ok())
        else {
            drop(below);
            // SAFETY: the caller passes a buffer that may take what `access` allows.
            return unsafe { domain.grant_any(buf, access) }.map(|grant| Unbound { grant, request: None });
        };
        // SAFETY: it was just made.
        let unbound = unsafe { (*raw.0).rkey };
        // The low byte of a key is ours to choose.
        let descriptor = RemoteBuf::new(
            buf.as_ptr() as u64,
            buf.len() as u64,
            unbound & !0xff | unbound.wrapping_add(1) & 0xff,
        );
        let window = Arc::new(Window::new(domain, raw));
        let mr = below.as_ref().and_then(Mr::raw).unwrap_or(region.mr);
        self.add_window(&window);
        let bind = Verb::Bind(Bind { mw: raw, mr, range: descriptor, access: access.flags() });
        let request = Request::new(bind, Memory::Pool(Buffers::None), Owner::User).signal();
        Ok(Unbound { grant: Grant::of_window(window, below, descriptor, buf), request: Some(request) })
    }
}
