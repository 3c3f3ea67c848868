//! Takes connection requests, and accepts or rejects each.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::cm::Id;
use super::endpoint::first_of;
use super::{Connecting, Connection, Domain, Endpoint, Error, Request, abi};
use crate::dma::DmaBuf;

const MAX_REPLY: usize = 196;
const MAX_REASON: usize = 148;

/// Listens for connections. Its descriptor is readable while a request waits.
///
/// ```no_run
/// # use megablock::rdma::{Access, Endpoint, RemoteBuf, Request};
/// # let pool = megablock::dma::DmaPool::builder().lock(false).build()?;
/// let mut listener = Endpoint::new(&pool)?.listen("192.0.2.1:7471")?;
/// let mut connection = listener.accept(|_peer| Ok(()))?;
/// let grant = connection.grant(pool.get_zeroed(4096)?, Access::Write)?;
///
/// let mut message = pool.get(RemoteBuf::ENCODED_LEN)?;
/// message.copy_from_slice(&grant.descriptor().to_bytes());
/// connection.push(Request::send(message));
/// connection.wait().ok_or("idle")?.result?;
/// // Once the peer has said that it is done:
/// let written = grant.revoke()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Listener {
    id: Id,
    endpoint: Endpoint,
    /// The peer that a dropped `accept_async` had begun to accept.
    #[cfg(feature = "tokio")]
    accepting: Option<Connecting>,
}

/// A peer that asks to connect. Dropping this rejects it.
#[must_use = "dropping it rejects the peer"]
pub struct Incoming {
    /// `None` once it has been answered.
    id: Option<Id>,
    peer: SocketAddr,
    greeting: Vec<u8>,
    reads: [u8; 2],
    endpoint: Endpoint,
}

impl Endpoint {
    /// Listens on an address of an RDMA interface, or with `0.0.0.0` or `[::]` on all of them.
    /// RDMA has its own port numbers, apart from TCP's. With 0 the kernel picks one.
    ///
    /// # Errors
    ///
    /// If no RDMA device has the address, the port is taken, or the pool cannot be registered.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener, Error> {
        first_of(address, |address| {
            let id = self.new_id()?;
            id.listen(address)?;
            if !id.fields().verbs.is_null() {
                self.domain_of(&id)?;
            }
            Ok(Listener {
                id,
                endpoint: self.clone(),
                #[cfg(feature = "tokio")]
                accepting: None,
            })
        })
    }
}

impl Listener {
    /// The address and the port that it listens on.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0]
    }

    /// Waits for a request. It gives `None` after `timeout`, which may be zero.
    ///
    /// # Errors
    ///
    /// If the device is gone, or no descriptor is left for that request. The next call may succeed.
    pub fn incoming(&mut self, timeout: Duration) -> Result<Option<Incoming>, Error> {
        let start = Instant::now();
        while let Some(event) = self.id.wait_for_event(timeout.saturating_sub(start.elapsed()), None)? {
            if event.kind == abi::RDMA_CM_EVENT_DEVICE_REMOVAL {
                return Err(self.id.explain(&event, "go on listening"));
            } else if let Some(id) = event.child.transpose()? {
                let (peer, reads, endpoint) =
                    (id.addresses()[1], [event.own_reads, event.peers_reads], self.endpoint.clone());
                return Ok(Some(Incoming { id: Some(id), peer, greeting: event.data, reads, endpoint }));
            }
        }
        Ok(None)
    }

    /// Waits for a peer that `hook` allows, and accepts it. The others get the hook's reason.
    ///
    /// # Errors
    ///
    /// As for [`incoming`](Self::incoming) and [`Incoming::accept`].
    pub fn accept(
        &mut self,
        mut hook: impl FnMut(&Incoming) -> Result<(), String>,
    ) -> Result<Connection, Error> {
        loop {
            let Some(incoming) = self.incoming(Duration::MAX)? else { continue };
            match hook(&incoming) {
                Ok(()) => return incoming.accept(&[], []),
                Err(reason) => incoming.reject(&reason),
            }
        }
    }
}

#[cfg(feature = "tokio")]
impl Listener {
    /// [`incoming`](Self::incoming) for tokio. Answer with [`Incoming::start_accept`], whose result can be awaited.
    /// Dropping the future loses no request.
    ///
    /// # Errors
    ///
    /// As for `incoming`.
    pub async fn incoming_async(&mut self) -> Result<Incoming, Error> {
        loop {
            if let Some(incoming) = self.incoming(Duration::ZERO)? {
                return Ok(incoming);
            }
            crate::event_loop::driver::readable(self.as_fd())
                .await
                .map_err(|error| Error::os("wait for a peer", error))?;
        }
    }

    /// [`accept`](Self::accept) for tokio. If the future is dropped, the next call gives the peer that it had taken.
    ///
    /// # Errors
    ///
    /// As for `accept`.
    pub async fn accept_async(
        &mut self,
        mut hook: impl FnMut(&Incoming) -> Result<(), String>,
    ) -> Result<Connection, Error> {
        loop {
            if let Some(accepting) = &mut self.accepting {
                let result = accepting.finish().await;
                self.accepting = None;
                return result;
            }
            let incoming = self.incoming_async().await?;
            match hook(&incoming) {
                Ok(()) => self.accepting = Some(incoming.start_accept(&[], [])?),
                Err(reason) => incoming.reject(&reason),
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.id.as_fd()
    }
}

impl Incoming {
    /// The address that the peer claims.
    #[must_use]
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// What the peer gave to `connect`. It may be padded with zeroes.
    #[must_use]
    pub fn greeting(&self) -> &[u8] {
        &self.greeting
    }

    /// The domain that the connection would have, for a grant that goes into the reply.
    ///
    /// # Errors
    ///
    /// If the pool cannot be registered on that device.
    pub fn domain(&self) -> Result<Domain, Error> {
        self.endpoint.domain_of(self.id.as_ref().expect("only an answer takes it"))
    }

    /// Turns the peer down. Its error shows the first 148 bytes of the reason.
    pub fn reject(mut self, reason: &str) {
        self.id.take().inspect(|id| id.reject(&reason.as_bytes()[..reason.len().min(MAX_REASON)]));
    }

    /// Accepts with a reply of up to 196 bytes, and does not wait for the peer. Each of `receives`
    /// is pushed as a receive first, so that no early message has to be sent again.
    ///
    /// # Errors
    ///
    /// If the reply is too long, a limit is reached, or the peer has given up.
    pub fn accept(
        mut self,
        reply: &[u8],
        receives: impl IntoIterator<Item = DmaBuf>,
    ) -> Result<Connection, Error> {
        if reply.len() > MAX_REPLY {
            return Err(Error::invalid(format_args!("reply with {} bytes", reply.len()), "the most is 196"));
        }
        let mut connection =
            self.endpoint.new_connection(self.id.take().expect("only an answer takes it"))?;
        receives.into_iter().for_each(|buf| connection.push(Request::receive(buf)));
        connection.submit();
        let answer = self.endpoint.handshake(connection.domain(), self.reads);
        connection.with_id(|id| id.connect_or_accept(true, answer, reply))?;
        connection.open(std::mem::take(&mut self.greeting), answer.initiator_depth > 0, false);
        Ok(connection)
    }

    /// Begins what [`accept`](Self::accept) does, for an event loop. That does not wait for the peer, but it
    /// creates a queue pair, and may register the pool.
    ///
    /// # Errors
    ///
    /// If no descriptor is left. The peer is then rejected.
    pub fn start_accept(
        self,
        reply: &[u8],
        receives: impl IntoIterator<Item = DmaBuf>,
    ) -> Result<Connecting, Error> {
        let (reply, receives) = (reply.to_vec(), Vec::from_iter(receives));
        Connecting::start(move |_| self.accept(&reply, receives))
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.id.take().inspect(|id| id.reject(b"it was not accepted"));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.peer).finish()
    }
}
