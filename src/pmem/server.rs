//! A server, and its settings.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use super::acceptor::{Acceptor, Shared, spawn};
use super::{Error, ErrorKind, Target};
use crate::dma::{DmaPool, Generation};
use crate::rdma::{self, Endpoint, EndpointBuilder};

const BYTES_PER_CLIENT: usize = 2 << 20;

type Filter = Arc<dyn Fn(IpAddr) -> bool + Send + Sync>;
type Reporter = Arc<dyn Fn(Option<SocketAddr>, &Error) + Send + Sync>;

/// The settings of a [`Server`].
#[derive(Clone)]
#[must_use]
pub struct ServerBuilder {
    pub(super) is_ddio_off: bool,
    pub(super) allows_software_device: bool,
    pub(super) max_clients: usize,
    rdma: EndpointBuilder,
    pub(super) allows: Filter,
    pub(super) report: Reporter,
}

impl Default for ServerBuilder {
    fn default() -> Self {
        let (allows, report): (Filter, Reporter) = (Arc::new(|_| true), Arc::new(|_, _| {}));
        Self {
            is_ddio_off: false,
            allows_software_device: false,
            max_clients: 64,
            rdma: Endpoint::builder(),
            allows,
            report,
        }
    }
}

impl ServerBuilder {
    /// Declares that DDIO is off for the RDMA card, which offers [`WriteRead`](super::Method::WriteRead). Nothing can
    /// check it, and if it is untrue, that method's writes are acknowledged before they are durable.
    pub fn ddio_off(self, is_ddio_off: bool) -> Self {
        Self { is_ddio_off, ..self }
    }

    /// For tests and benchmarks: offers `WriteRead` on a software device too, where it is never
    /// durable. Its clients are told so.
    pub fn allow_software_write_read(self, allows_software_device: bool) -> Self {
        Self { allows_software_device, ..self }
    }

    /// The most clients at once, up to 4096. The default is 64. Each takes a thread and pins up to 2 MiB.
    pub fn max_clients(self, max_clients: usize) -> Self {
        Self { max_clients, ..self }
    }

    /// Takes only the peers that `allows` passes. A peer can forge its address.
    pub fn allow_peers(self, allows: impl Fn(IpAddr) -> bool + Send + Sync + 'static) -> Self {
        Self { allows: Arc::new(allows), ..self }
    }

    /// Sets a callback that is told why a peer was rejected or its connection failed. It is not called
    /// when a peer just disconnects.
    pub fn on_error(self, report: impl Fn(Option<SocketAddr>, &Error) + Send + Sync + 'static) -> Self {
        Self { report: Arc::new(report), ..self }
    }

    /// The connections' settings, such as their traffic class.
    pub fn rdma(self, rdma: EndpointBuilder) -> Self {
        Self { rdma, ..self }
    }

    /// Listens, and serves on threads of its own.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or the address cannot be listened on.
    pub fn start(&self, target: Target, address: impl ToSocketAddrs) -> Result<Server, Error> {
        if !(1..=4096).contains(&self.max_clients) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("serve {} clients", self.max_clients),
                "choose from 1 to 4096",
            ));
        }
        let pool = DmaPool::builder()
            .capacity(BYTES_PER_CLIENT)
            .max_capacity(self.max_clients * BYTES_PER_CLIENT)
            .lock(false)
            .build()?;
        let listener = self.rdma.build(&pool)?.listen(address)?;
        let shared = Arc::new(Shared {
            target,
            settings: self.clone(),
            is_stopping: AtomicBool::new(false),
            clients: AtomicUsize::new(0),
            sessions_started: 0.into(),
        });
        let (address, acceptor) = (listener.local_addr(), Acceptor::new(Arc::clone(&shared), pool));
        let thread = spawn(move || acceptor.serve(listener))?;
        Ok(Server { shared, address, thread: Some(thread), generation: Generation::current() })
    }
}

/// Serves a [`Target`] to several clients at once. Dropping it ends their connections, and waits for that.
#[must_use = "dropping it stops the server"]
pub struct Server {
    shared: Arc<Shared>,
    address: SocketAddr,
    thread: Option<JoinHandle<Result<(), Error>>>,
    generation: Generation,
}

impl Server {
    /// The default settings: RPC only, for up to 64 clients from anywhere.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// The address and the port that it listens on.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The target.
    #[must_use]
    pub fn target(&self) -> &Target {
        &self.shared.target
    }

    /// How many clients it has now.
    #[must_use]
    pub fn clients(&self) -> usize {
        self.shared.clients.load(Relaxed)
    }

    /// Blocks for as long as the server can go on, and returns what stopped it, such as the device's removal.
    #[must_use]
    pub fn wait(mut self) -> Error {
        self.join().and_then(Result::err).unwrap_or_else(|| {
            Error::told(ErrorKind::Rdma(rdma::ErrorKind::Other), "the server's thread has ended")
        })
    }

    fn join(&mut self) -> Option<Result<(), Error>> {
        // A forked child has no such thread.
        let thread = std::mem::ManuallyDrop::new(self.thread.take()?);
        (!self.generation.is_inherited()).then(|| std::mem::ManuallyDrop::into_inner(thread).join().ok())?
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
        self.join();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).field("target", self.target()).finish()
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder")
            .field("ddio_off", &self.is_ddio_off)
            .field("max_clients", &self.max_clients)
            .finish_non_exhaustive()
    }
}
