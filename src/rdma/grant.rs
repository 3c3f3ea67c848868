//! Lets a peer reach one buffer, and takes that right back before the buffer is used again.
#![allow(unsafe_code, reason = "opens memory to a peer")]

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::mr::Mr;
use super::window::Window;
use super::{Access, Domain, Error, RemoteBuf};
use crate::dma::{Buffer, DmaBuf};

enum Key {
    /// With the registration that it is bound to, unless that is the region's.
    Window(Arc<Window>, Option<Mr>),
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
    pub(super) fn of_window(
        window: Arc<Window>,
        below: Option<Mr>,
        descriptor: RemoteBuf,
        buffer: B,
    ) -> Self {
        Self { key: Key::Window(window, below), descriptor, buffer: ManuallyDrop::new(Some(buffer)) }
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
            Key::Window(window, below) => {
                window.close().and_then(|()| below.as_mut().map_or(Ok(()), Mr::close))
            }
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

impl<B: fmt::Debug> std::error::Error for Refused<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

/// Lets `?` turn a `Refused`, boxed or not, into an error type. That drops what was handed back.
macro_rules! from_refused {
    ($($error:ty),*) => {$(
        impl<B> From<crate::rdma::Refused<B>> for $error {
            fn from(refused: crate::rdma::Refused<B>) -> Self {
                refused.error.into()
            }
        }

        impl<B> From<Box<crate::rdma::Refused<B>>> for $error {
            fn from(refused: Box<crate::rdma::Refused<B>>) -> Self {
                refused.error.into()
            }
        }
    )*};
}

pub(crate) use from_refused;

from_refused!(Error, std::io::Error);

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
    pub(super) unsafe fn grant_any<B: Buffer>(&self, buf: B, access: Access) -> Result<Grant<B>, Refused<B>> {
        // SAFETY: the caller's buffer may take what `access` allows, and the grant holds it until this is closed.
        Grant::of_registration(unsafe { self.register(buf.as_ptr() as u64, buf.len(), access) }, buf)
    }
}
