//! Connecting and accepting without blocking.
//!
//! Name lookup, registering the pool and creating a queue pair all block. So a thread takes the blocking path.

use std::fmt;
use std::net::ToSocketAddrs;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::completion_fd::is_readable;
use super::library::Libraries;
use super::{Connection, Endpoint, Error, ErrorKind};
use crate::dma::DmaBuf;
use crate::failure::catch_panic;
use crate::sync::blocking::{Mutex, spawn_or_run};

struct Shared {
    result: Mutex<Option<Result<Connection, Error>>>,
    done: EventFd,
    cancelled: EventFd,
}

/// A connection that is being made. Its descriptor becomes readable when [`poll`](Self::poll) has the result.
/// Dropping it gives the attempt up without waiting, and its buffers then return to the pool.
#[must_use = "dropping it gives the attempt up"]
pub struct Connecting {
    shared: Arc<Shared>,
    is_taken: bool,
}

impl Connecting {
    pub(super) fn start(
        attempt: impl FnOnce(BorrowedFd<'_>) -> Result<Connection, Error> + Send + 'static,
    ) -> Result<Self, Error> {
        Libraries::get()?;
        let eventfd = || {
            EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
                .map_err(|errno| Error::os("start a connection", errno))
        };
        let shared = Arc::new(Shared { result: Mutex::new(None), done: eventfd()?, cancelled: eventfd()? });
        let connecting = Self { shared: Arc::clone(&shared), is_taken: false };
        spawn_or_run("megablock-cm", move || {
            let panicked = || Err(Error::new(ErrorKind::Other, "make a connection", "the attempt panicked"));
            let result = catch_panic(|| attempt(shared.cancelled.as_fd())).unwrap_or_else(panicked);
            // Both happen under the lock, so that whoever takes the result finds the signal to clear.
            let mut slot = shared.result.lock();
            if !is_readable(shared.cancelled.as_fd()) {
                *slot = Some(result);
                _ = shared.done.write(1);
            }
        });
        Ok(connecting)
    }

    /// Takes the result, if it is ready and has not been taken.
    pub fn poll(&mut self) -> Option<Result<Connection, Error>> {
        if self.is_taken {
            return None;
        }
        let result = match Libraries::get() {
            Ok(_) => self.shared.result.lock().take().inspect(|_| _ = self.shared.done.read()),
            Err(error) => Some(Err(error)),
        };
        result.inspect(|_| self.is_taken = true)
    }

    #[cfg(feature = "tokio")]
    pub(super) async fn finish(&mut self) -> Result<Connection, Error> {
        if self.is_taken {
            return Err(Error::invalid("wait for a connection", "`poll` has taken it already"));
        }
        loop {
            if let Some(result) = self.poll() {
                return result;
            }
            crate::event_loop::driver::readable(&*self)
                .await
                .map_err(|error| Error::os("wait for a connection", error))?;
        }
    }
}

impl AsFd for Connecting {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.done.as_fd()
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        // A forked child shares the descriptor, and must not cancel its parent's attempt.
        if Libraries::get().is_ok() {
            _ = self.shared.cancelled.write(1);
            let untaken = self.shared.result.lock().take();
            if let Some(Ok(connection)) = untaken {
                spawn_or_run("megablock-cm", move || drop(connection));
            }
        }
    }
}

impl Endpoint {
    /// Begins what [`connect_receiving`](Self::connect_receiving) does, for an event loop.
    ///
    /// # Errors
    ///
    /// If no descriptor is left. The attempt's own error comes from [`Connecting::poll`].
    pub fn start_connect(
        &self,
        address: impl ToSocketAddrs + Send + 'static,
        greeting: &[u8],
        receives: impl IntoIterator<Item = DmaBuf>,
    ) -> Result<Connecting, Error> {
        let (endpoint, greeting, receives) = (self.clone(), greeting.to_vec(), Vec::from_iter(receives));
        Connecting::start(move |cancel| endpoint.connect_unless(Some(cancel), address, &greeting, receives))
    }

    /// [`connect`](Self::connect) for tokio. Dropping the future gives the attempt up.
    ///
    /// # Errors
    ///
    /// As for `connect`.
    #[cfg(feature = "tokio")]
    pub async fn connect_async(
        &self,
        address: impl ToSocketAddrs + Send + 'static,
        greeting: &[u8],
    ) -> Result<Connection, Error> {
        self.start_connect(address, greeting, [])?.await
    }
}

/// On tokio, it can be awaited.
#[cfg(feature = "tokio")]
impl IntoFuture for Connecting {
    type Output = Result<Connection, Error>;
    type IntoFuture = std::pin::Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move { self.finish().await })
    }
}
