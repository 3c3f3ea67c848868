//! The acceptor: it answers each client's handshake, and starts a worker thread for the client.
#![allow(unsafe_code, reason = "registers the target")]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use super::durability::Doubt;
use super::handover::{Mailbox, Mailboxes, Predecessors};
use super::wire::{CHUNK, CREDITS, HandshakeReply, HandshakeRequest, MAX_MESSAGE};
use super::worker::{STOP_POLL_INTERVAL, Shared, Worker};
use super::{Error, ErrorKind, Method, TargetKind};
use crate::dma::{DmaBuf, DmaPool};
use crate::rdma::{self, Access, Domain, Grant, Incoming, Listener, Mr, RemoteBuf};

const ANSWER_BUFFERS: usize = 8;

pub(super) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    let spawned = thread::Builder::new().name("megablock-pmem".into()).spawn(work);
    spawned.map_err(|error| {
        Error::new(ErrorKind::Rdma(rdma::ErrorKind::Limit), "start a thread", &error).caused_by(error)
    })
}

/// Counts one client against `max_clients` until it is dropped.
struct ClientSlot(Arc<Shared>);

impl Drop for ClientSlot {
    fn drop(&mut self) {
        self.0.clients.fetch_sub(1, Relaxed);
    }
}

/// The listening thread's state.
pub(super) struct Acceptor {
    shared: Arc<Shared>,
    pool: DmaPool,
    /// The target's registration on each device that has needed one.
    registrations: Vec<(String, Mr)>,
    workers: Vec<JoinHandle<()>>,
    mailboxes: Mailboxes,
}

/// The handshake reply and the memory that are set aside for a new client.
struct ClientResources {
    reply: HandshakeReply,
    bufs: Vec<DmaBuf>,
    scratch: Option<Grant>,
    mailbox: Arc<Mailbox>,
    predecessors: Predecessors,
}

fn refusal(reason: impl fmt::Display) -> Error {
    Error::told(ErrorKind::Rdma(rdma::ErrorKind::Rejected), reason)
}

impl Acceptor {
    pub fn new(shared: Arc<Shared>, pool: DmaPool) -> Self {
        Self { shared, pool, registrations: Vec::new(), workers: Vec::new(), mailboxes: Mailboxes::default() }
    }

    pub fn serve(mut self, mut listener: Listener) -> Result<(), Error> {
        while !self.shared.is_stopping.load(Relaxed) {
            self.workers.retain(|worker| !worker.is_finished());
            match listener.incoming(STOP_POLL_INTERVAL) {
                Ok(None) => {}
                Ok(Some(incoming)) => {
                    let peer = incoming.peer_addr();
                    self.admit(incoming)
                        .unwrap_or_else(|error| (self.shared.settings.report)(Some(peer), &error));
                }
                Err(error) if error.kind() == rdma::ErrorKind::NoDevice => return Err(error.into()),
                Err(error) => (self.shared.settings.report)(None, &error.into()),
            }
        }
        Ok(())
    }

    fn register_target(&mut self, domain: &Domain) -> Result<RemoteBuf, Error> {
        let (Shared { target, settings, .. }, device) = (&*self.shared, domain.device());
        let never = |reason| Err(refusal(format_args!("write-read is not offered: {reason}; use rpc")));
        if !settings.is_ddio_off {
            return never("the operator has not declared that DDIO is off");
        } else if target.kind() != TargetKind::DevDax {
            return never("only a devdax target can be registered");
        } else if device.is_software && !settings.allows_software_device {
            return never("on a software RDMA device it is never durable");
        } else if let Some((_, mr)) = self.registrations.iter().find(|(name, _)| *name == device.name) {
            return Ok(mr.remote);
        }
        // SAFETY: no reference points into the target, and the drop keeps it mapped until this has closed.
        let mr =
            unsafe { domain.register_strictly_ordered(target.mapping.start as u64, target.size() as usize) }?;
        let remote = mr.remote;
        self.registrations.push((device.name.clone(), mr));
        Ok(remote)
    }

    fn reserve_resources(&mut self, incoming: &Incoming) -> Result<ClientResources, Error> {
        let settings = &self.shared.settings;
        if !(settings.allows)(incoming.peer_addr().ip().to_canonical()) {
            return Err(refusal("this address is not among the allowed peers"));
        }
        let request = HandshakeRequest::parse(incoming.greeting()).map_err(refusal)?;
        if self.shared.clients.load(Relaxed) >= settings.max_clients {
            return Err(refusal(format_args!("it has its most clients, {}", settings.max_clients)));
        }
        let (domain, target) = (incoming.domain()?, &self.shared.target);
        let mut reply = HandshakeReply {
            size: target.size(),
            doubt: target.doubt.clone(),
            memory: RemoteBuf::new(0, 0, 0),
        };
        let scratch = (request == HandshakeRequest::Scratch)
            .then(|| domain.grant(self.pool.get(CHUNK)?, Access::Write).map_err(rdma::Error::from))
            .transpose()?;
        reply.memory = scratch.as_ref().map_or(reply.memory, Grant::descriptor);
        if request == HandshakeRequest::Store(Method::WriteRead) {
            reply.memory = self.register_target(&domain)?;
            if domain.device().is_software {
                reply.doubt =
                    Doubt::volatile("a software RDMA device leaves one-sided writes in the CPU's cache");
            }
        }
        let bufs =
            (0..CREDITS + ANSWER_BUFFERS).map(|_| self.pool.get(MAX_MESSAGE)).collect::<Result<_, _>>()?;
        let (mailbox, predecessors) =
            self.mailboxes.join().map_err(|errno| rdma::Error::os("take a client", errno))?;
        if request == HandshakeRequest::Store(Method::WriteRead) {
            // This client can write as soon as it is accepted. The wait is short, since devdax has no disk.
            predecessors.wait();
        }
        Ok(ClientResources { reply, bufs, scratch, mailbox, predecessors })
    }

    fn admit(&mut self, incoming: Incoming) -> Result<(), Error> {
        let ClientResources { reply, bufs: mut spare, scratch, mailbox, predecessors } =
            match self.reserve_resources(&incoming) {
                Ok(resources) => resources,
                Err(error) => {
                    incoming.reject(&error.to_string());
                    return Err(error);
                }
            };
        let (peer, connection) =
            (incoming.peer_addr(), incoming.accept(&reply.to_bytes(), spare.drain(..CREDITS))?);
        self.shared.clients.fetch_add(1, Relaxed);
        let (slot, mut worker) =
            (ClientSlot(Arc::clone(&self.shared)), Worker::new(connection, spare, mailbox));
        self.workers.push(spawn(move || {
            let (slot, left) = (slot, ErrorKind::Rdma(rdma::ErrorKind::Disconnected));
            predecessors.wait();
            let ended = worker.run(&slot.0);
            drop((worker, scratch));
            ended
                .err()
                .iter()
                .filter(|error| error.kind() != left)
                .for_each(|error| (slot.0.settings.report)(Some(peer), error));
        })?);
        Ok(())
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Relaxed);
        self.workers.drain(..).for_each(|worker| _ = worker.join());
        if self.registrations.iter_mut().any(|(_, mr)| mr.close().is_err()) {
            std::mem::forget(Arc::clone(&self.shared));
        }
    }
}
