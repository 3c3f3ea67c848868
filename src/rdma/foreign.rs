//! Memory of another device, such as a GPU, registered by dma-buf.

use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::mr::Mr;
use super::{Access, Domain, Error, Grant, RemoteBuf, abi};
use crate::failure::catch_panic;

struct Registered {
    mr: Mr,
    fd: OwnedFd,
    domain: Domain,
    _owner: Owner,
}

/// Catches a panic in the owner's drop. A request may hold the last clone, and a panic must not unwind
/// through its queue pair.
struct Owner(Option<Box<dyn Send + Sync>>);

impl Drop for Owner {
    fn drop(&mut self) {
        catch_panic(|| drop(self.0.take()));
    }
}

/// A range of another device's memory, for [`Request::read_foreign`](super::Request::read_foreign), its twin,
/// and [`Reader::push_foreign`](super::Reader::push_foreign). Clones and slices share one registration. It has not run on real hardware.
#[derive(Clone)]
pub struct ForeignBuf {
    registered: Arc<Registered>,
    range: RemoteBuf,
}

impl Domain {
    /// Registers the first `len` bytes of a dma-buf. `owner` is kept until they are deregistered.
    /// A panic in its drop goes no further.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](super::ErrorKind::Unsupported) if the device, the kernel or the library cannot.
    pub fn register_dma_buf(
        &self,
        fd: OwnedFd,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<ForeignBuf, Error> {
        self.register_dma_buf_at(fd, 0, len, owner)
    }

    /// Like [`register_dma_buf`](Self::register_dma_buf), for the `len` bytes from `offset`.
    ///
    /// # Errors
    ///
    /// As for `register_dma_buf`.
    pub fn register_dma_buf_at(
        &self,
        fd: OwnedFd,
        offset: u64,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<ForeignBuf, Error> {
        let mr = Mr::of_dma_buf(self.pd(), fd.as_fd(), offset, len, abi::IBV_ACCESS_LOCAL_WRITE)?;
        let range = mr.remote;
        Ok(ForeignBuf {
            registered: Arc::new(Registered {
                mr,
                fd,
                domain: self.clone(),
                _owner: Owner(Some(Box::new(owner))),
            }),
            range,
        })
    }

    /// Registers GPU memory, whose address and length are whole pages.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](super::ErrorKind::Unsupported) if the GPU or this device cannot.
    #[cfg(feature = "gpu")]
    pub fn register_gpu(&self, buf: &crate::gpu::DeviceBuf) -> Result<ForeignBuf, Error> {
        let export = export(buf)?;
        self.register_dma_buf_at(export.fd, export.offset, buf.len(), buf.clone())
    }
}

#[cfg(feature = "gpu")]
pub(super) fn export(buf: &crate::gpu::DeviceBuf) -> Result<crate::gpu::DmaBufExport, Error> {
    buf.export().map_err(|error| match error.kind() {
        crate::gpu::ErrorKind::InvalidInput => error.into(),
        _ => Error::wrapping(super::ErrorKind::Unsupported, error),
    })
}

impl ForeignBuf {
    /// The length in bytes.
    #[must_use]
    pub fn len(&self) -> usize {
        self.range.len() as usize
    }

    /// Whether the length is zero.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of this memory.
    ///
    /// # Errors
    ///
    /// If the range is backwards or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let [start, end] = [range.start_bound(), range.end_bound()].map(|bound| bound.map(|&at| at as u64));
        Ok(Self { range: self.range.slice((start, end))?, registered: Arc::clone(&self.registered) })
    }

    /// As [`Domain::grant`].
    ///
    /// # Errors
    ///
    /// If the device refuses.
    pub fn grant(&self, access: Access) -> Result<Grant<Self>, Error> {
        Ok(Grant::of_registration(self.register_again(access), self.clone())?)
    }

    /// Drops this clone, and returns the registration if it was the last.
    #[cfg(feature = "tokio")]
    pub(super) fn into_last(self) -> Option<impl Send> {
        Arc::into_inner(self.registered)
    }

    pub(super) fn register_again(&self, access: Access) -> Result<Mr, Error> {
        let Registered { fd, domain, .. } = &*self.registered;
        Mr::of_dma_buf(
            domain.pd(),
            fd.as_fd(),
            self.range.address(),
            self.len(),
            access.flags_for_registration(),
        )
    }

    pub(super) fn sge(&self, domain: &Domain) -> Result<abi::Sge, Error> {
        if !Arc::ptr_eq(domain.pd(), self.registered.domain.pd()) {
            return Err(Error::invalid(
                "use a dma-buf",
                "it is registered in another domain than the connection's",
            ));
        }
        Ok(abi::Sge {
            addr: self.range.address(),
            length: self.len().try_into().unwrap_or(u32::MAX),
            lkey: self.registered.mr.local_key,
        })
    }
}

impl fmt::Debug for ForeignBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ForeignBuf({} bytes at {})", self.len(), self.range.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owners_panic_does_not_unwind_into_the_caller() {
        struct Panics;
        impl Drop for Panics {
            fn drop(&mut self) {
                std::panic::panic_any(Self);
            }
        }
        assert!(
            std::panic::catch_unwind(|| drop(Owner(Some(Box::new(Panics)))))
                .map_err(std::mem::forget)
                .is_ok()
        );
    }
}
