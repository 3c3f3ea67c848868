//! Lets a peer reach one buffer, and takes that right back before the buffer is used again.
#![allow(unsafe_code, reason = "opens memory to a peer")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use parking_lot::Mutex;

use super::error::{check, made};
use super::library::Raw;
use super::mr::Mr;
use super::{Connection, Domain, Error, RemoteBuf, abi};
use crate::dma::{Buffer, DmaBuf};

/// What a peer may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// READ.
    Read,
    /// WRITE.
    Write,
    /// Both.
    ReadWrite,
}

impl Access {
    const fn flags(self) -> u32 {
        match self {
            Self::Read => abi::IBV_ACCESS_REMOTE_READ,
            Self::Write => abi::IBV_ACCESS_REMOTE_WRITE,
            Self::ReadWrite => abi::IBV_ACCESS_REMOTE_READ | abi::IBV_ACCESS_REMOTE_WRITE,
        }
    }

    pub(super) const fn flags_for_registration(self) -> u32 {
        self.flags() | if matches!(self, Self::Read) { 0 } else { abi::IBV_ACCESS_LOCAL_WRITE }
    }
}

/// A type 2 memory window. Its grant or its connection closes it, whichever ends first.
pub(super) struct Window {
    domain: Domain,
    raw: Mutex<Option<Raw<abi::Mw>>>,
}

impl Window {
    pub fn close(&self) -> Result<(), Error> {
        let device = &self.domain.pd().device;
        device.libraries.check_process()?;
        let mut raw = self.raw.lock();
        // SAFETY: it is ours, and is forgotten on success.
        let code = raw.zip(device.table().dealloc_mw).map_or(0, |(raw, dealloc)| unsafe { dealloc(raw.0) });
        check(code, "close a memory window").map(|()| *raw = None)
    }
}

enum Key {
    Window(Arc<Window>),
    Registration(Mr),
}

/// A buffer that a peer can reach. Nothing else can until the grant is revoked, as a drop also does.
/// Forgetting it leaks the buffer.
#[must_use = "dropping it revokes the access"]
pub struct Grant<B = DmaBuf> {
    key: Key,
    descriptor: RemoteBuf,
    /// `None` once it has been given back. It is never dropped while the peer may reach it.
    buffer: ManuallyDrop<Option<B>>,
}

/// A call that failed, with the buffer or the connection that it was given.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused<B = DmaBuf> {
    /// The reason for the failure.
    pub error: Error,
    /// `None` only if the device failed in a way that may have left the buffer open.
    pub buffer: Option<B>,
}

impl<B> Grant<B> {
    fn new(key: Key, descriptor: RemoteBuf, buffer: B) -> Self {
        Self { key, descriptor, buffer: ManuallyDrop::new(Some(buffer)) }
    }

    pub(super) fn of_registration(mr: Result<Mr, Error>, buffer: B) -> Result<Self, Refused<B>> {
        match mr {
            Ok(mr) => Ok(Self {
                descriptor: mr.remote,
                key: Key::Registration(mr),
                buffer: ManuallyDrop::new(Some(buffer)),
            }),
            Err(error) => Err(Refused { error, buffer: Some(buffer) }),
        }
    }

    /// What to send to the peer.
    #[must_use]
    pub fn descriptor(&self) -> RemoteBuf {
        self.descriptor
    }

    fn close(&mut self) -> Result<Option<B>, Error> {
        match &mut self.key {
            Key::Window(window) => window.close(),
            Key::Registration(mr) => mr.close(),
        }?;
        Ok(self.buffer.take())
    }

    /// Ends the peer's access, and gives the buffer back. A peer that is still using it gets an
    /// error, which ends its connection.
    ///
    /// # Errors
    ///
    /// If the device refuses. The buffer is then leaked.
    pub fn revoke(mut self) -> Result<B, Error> {
        self.close().map(|buffer| buffer.expect("only this and the drop take the buffer"))
    }
}

impl<B> Drop for Grant<B> {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl<B> fmt::Debug for Grant<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Grant").field(&self.descriptor).finish()
    }
}

impl<B> fmt::Display for Refused<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B: fmt::Debug> std::error::Error for Refused<B> {}

impl<B> From<Refused<B>> for Error {
    fn from(refused: Refused<B>) -> Self {
        refused.error
    }
}

impl Domain {
    /// Opens a buffer's bytes to every peer of this domain that learns the descriptor, by a
    /// registration of that range alone. That counts against the locked-memory limit.
    ///
    /// # Errors
    ///
    /// If the buffer is empty, or the limit or the device refuses.
    pub fn grant(&self, buf: DmaBuf, access: Access) -> Result<Grant, Refused> {
        // SAFETY: a `DmaBuf` is its owner's alone.
        unsafe { self.grant_any(buf, access) }
    }

    /// Like [`grant`](Self::grant) with [`Access::Read`], also for a shared buffer.
    ///
    /// # Errors
    ///
    /// As for `grant`.
    pub fn grant_read<B: Buffer>(&self, buf: B) -> Result<Grant<B>, Refused<B>> {
        // SAFETY: nobody can write a buffer that is shared, or that the grant has.
        unsafe { self.grant_any(buf, Access::Read) }
    }

    /// # Safety
    ///
    /// The buffer may take what `access` allows.
    unsafe fn grant_any<B: Buffer>(&self, buf: B, access: Access) -> Result<Grant<B>, Refused<B>> {
        // SAFETY: the caller's promise, and the grant holds the buffer until it has closed this.
        Grant::of_registration(unsafe { Mr::new(self, buf.as_ptr() as u64, buf.len(), access) }, buf)
    }
}

impl Connection {
    /// Opens a buffer's bytes to the peer, and no byte beside them.
    ///
    /// Where the device [has windows](super::DeviceInfo::has_windows), the descriptor works on this
    /// connection alone, and the call waits for the operations that were pushed before it. Elsewhere
    /// this is [`Domain::grant`].
    ///
    /// # Errors
    ///
    /// If the buffer is empty or of another pool, or the device or the connection fails.
    pub fn grant(&mut self, buf: DmaBuf, access: Access) -> Result<Grant, Refused> {
        // SAFETY: a `DmaBuf` is its owner's alone.
        unsafe { self.grant_any(buf, access) }
    }

    /// Like [`grant`](Self::grant) with [`Access::Read`], also for a shared buffer.
    ///
    /// # Errors
    ///
    /// As for `grant`.
    pub fn grant_read<B: Buffer>(&mut self, buf: B) -> Result<Grant<B>, Refused<B>> {
        // SAFETY: nobody can write a buffer that is shared, or that the grant has.
        unsafe { self.grant_any(buf, Access::Read) }
    }

    /// # Safety
    ///
    /// The buffer may take what `access` allows.
    unsafe fn grant_any<B: Buffer>(&mut self, buf: B, access: Access) -> Result<Grant<B>, Refused<B>> {
        let domain = self.domain().clone();
        let region = match domain.pd().device.libraries.check_process().and_then(|()| domain.key(&buf)) {
            Ok(region) => region,
            Err(error) => return Err(Refused { error, buffer: Some(buf) }),
        };
        let alloc =
            domain.pd().device.table().alloc_mw.filter(|_| domain.device().has_windows && !buf.is_empty());
        // SAFETY: the domain is live.
        let Some(raw) =
            alloc.and_then(|alloc| made(unsafe { alloc(domain.as_raw(), abi::IBV_MW_TYPE_2) }, "").ok())
        else {
            // SAFETY: the caller's promise.
            return unsafe { domain.grant_any(buf, access) };
        };
        // SAFETY: it was just made.
        let unbound = unsafe { (*raw.0).rkey };
        // The low byte of a key is ours to choose.
        let descriptor = RemoteBuf::new(
            buf.as_ptr() as u64,
            buf.len() as u64,
            unbound & !0xff | unbound.wrapping_add(1) & 0xff,
        );
        let window = Arc::new(Window { domain, raw: Mutex::new(Some(raw)) });
        let grant = Grant::new(Key::Window(Arc::clone(&window)), descriptor, buf);
        match self.bind(
            &window,
            super::request::Bind { mw: raw, mr: region.mr, range: descriptor, access: access.flags() },
        ) {
            Ok(()) => Ok(grant),
            Err(error) => Err(Refused { error, buffer: grant.revoke().ok() }),
        }
    }
}
