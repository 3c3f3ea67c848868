//! The server: it gathers its clients, reads from them all, and tells each how that went.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use megablock::dma::DmaBuf;
use megablock::rdma::{
    self, Connection, Endpoint, Error, ErrorKind, Listener, PeerConnection, PeerId, Reader,
};

use super::common::{Common, Outcome, message};
use super::wire::{LEN, MAX_MESSAGE, Notice, Offer, check_greeting};
use crate::output::Failure;
use crate::pattern;

/// How often the server looks for the offer of a client that it has accepted.
const OFFER_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How often the server sends heartbeats, and rejects late clients during the run.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const MAX_BUFFERS: usize = 16;

pub struct Serving<'a> {
    pub addresses: &'a [SocketAddr],
    pub iterations: u64,
    pub max_read_size: usize,
    pub max_outstanding_reads: usize,
    pub verifies: bool,
    /// How long to wait for the clients.
    pub wait: Duration,
}

/// A client that has been accepted and has not yet sent its `Offer`.
struct Handshaking {
    connection: Connection,
    accepted_at: Instant,
}

struct Client {
    id: PeerId,
    offer: Offer,
    pushed: u64,
    outcome: Outcome,
}

struct Server<'a> {
    common: &'a Common<'a>,
    serving: &'a Serving<'a>,
    endpoint: Endpoint,
    listener: Listener,
    reader: Reader,
    handshaking: Vec<Handshaking>,
    clients: Vec<Client>,
    last_heartbeat: Instant,
}

pub fn serve(common: &Common<'_>, serving: &Serving<'_>) -> Result<Vec<Outcome>, Failure> {
    // Each connection gets one buffer more than its share of the window, so the window stays full.
    let share = serving
        .max_read_size
        .min(LEN)
        .saturating_mul(serving.max_outstanding_reads.div_ceil(common.connections));
    let buffers = (share.div_ceil(LEN) + 1).min(MAX_BUFFERS);
    let endpoint = common.endpoint(buffers)?;
    // Whatever would fail for every client should fail before any comes. Each trial has an endpoint
    // of its own, so that its registration does not stay charged.
    let mut trials = rdma::devices()?.into_iter().map(|device| {
        let domain = common.endpoint.build(endpoint.pool())?.domain(&device.name)?;
        common.dc.map_or(Ok(()), |_| domain.check_dc())
    });
    trials.next().expect("there is a device").or_else(|error| trials.find_map(Result::ok).ok_or(error))?;
    let listener = endpoint.listen(serving.addresses)?;
    (common.log)(
        0,
        &format!("listening on {} for {} connection(s)", listener.local_addr(), common.connections),
    );
    let reader = Reader::builder()
        .max_read_size(serving.max_read_size)
        .max_outstanding_reads(serving.max_outstanding_reads)
        .build()?;
    let (handshaking, clients, last_heartbeat) = (Vec::new(), Vec::new(), Instant::now());
    let mut server = Server {
        common,
        serving,
        endpoint: endpoint.clone(),
        listener,
        reader,
        handshaking,
        clients,
        last_heartbeat,
    };
    let ran = server.wait_for_clients().and_then(|()| Ok(server.measure(buffers)?));
    server.send_results(ran.as_ref().err());
    ran.map(|()| server.clients.into_iter().map(|client| client.outcome).collect())
}

impl Server<'_> {
    /// Waits up to `sleep` for the first.
    fn accept_connections(&mut self, mut sleep: Duration) -> Result<(), Error> {
        while let Some(incoming) = self.listener.incoming(std::mem::take(&mut sleep))? {
            let (peer, room) = (incoming.peer_addr(), self.common.connections);
            let has_room = if self.clients.len() + self.handshaking.len() < room {
                Ok(())
            } else {
                Err(format!("it has its {room} connection(s); raise -n"))
            };
            let problem = match check_greeting(incoming.greeting(), self.common.dc.is_some()).and(has_room) {
                Ok(()) => match incoming.accept(&[], [self.endpoint.pool().get(MAX_MESSAGE)?]) {
                    Ok(connection) => {
                        self.handshaking.push(Handshaking { connection, accepted_at: Instant::now() });
                        continue;
                    }
                    Err(error) if error.kind() == ErrorKind::Limit => return Err(error),
                    Err(error) => error.to_string(),
                },
                Err(reason) => {
                    incoming.reject(&reason);
                    reason
                }
            };
            (self.common.log)(0, &format!("rejected {peer}: {problem}"));
        }
        Ok(())
    }

    /// The server is full by now, and a failure here must not end the run.
    fn reject_late_clients(&mut self) {
        self.accept_connections(Duration::ZERO)
            .unwrap_or_else(|error| (self.common.log)(0, &error.to_string()));
    }

    fn receive_offers(&mut self) {
        for Handshaking { mut connection, accepted_at } in std::mem::take(&mut self.handshaking) {
            let peer = connection.peer_addr();
            let offer = match connection.poll().map(|completion| completion.into_buffer()) {
                None if accepted_at.elapsed() < self.common.peer_timeout => {
                    self.handshaking.push(Handshaking { connection, accepted_at });
                    continue;
                }
                None => Err("it has sent no offer".into()),
                Some(Err(error)) => Err(error.to_string()),
                Some(Ok(buf)) => Offer::parse(&buf, self.common.dc.is_some())
                    .ok_or_else(|| "its offer is malformed".into()),
            };
            let admitted = offer.and_then(|offer| match offer.target.zip(self.common.dc) {
                Some((target, path)) => self
                    .reader
                    .add_dc(connection, target, path)
                    .map(|id| (id, offer))
                    .map_err(|error| error.to_string()),
                None => Ok((self.reader.add(connection), offer)),
            });
            match admitted {
                Ok((id, offer)) => {
                    (self.common.log)(1, &format!("connection {} is from {peer}", self.clients.len()));
                    (self.common.log)(2, &format!("it offers {:x?}", offer.buffer));
                    self.clients.push(Client {
                        id,
                        offer,
                        pushed: 0,
                        outcome: Outcome { peer: Some(peer), ..Outcome::default() },
                    });
                }
                Err(problem) => (self.common.log)(0, &format!("rejected {peer}: {problem}")),
            }
        }
    }

    fn connection(&mut self, index: usize) -> PeerConnection<'_> {
        self.reader.connection(self.clients[index].id).expect("no client is removed")
    }

    fn notify(&mut self, index: usize, notice: &Notice) -> Result<(), Error> {
        let request = message(self.endpoint.pool(), &notice.to_bytes())?;
        self.connection(index).push(request);
        self.connection(index).submit();
        Ok(())
    }

    fn period(&self) -> Duration {
        HEARTBEAT_INTERVAL.min(self.common.peer_timeout / 8)
    }

    fn send_heartbeats(&mut self) -> Result<(), Error> {
        self.last_heartbeat = Instant::now();
        for index in 0..self.clients.len() {
            while self.connection(index).poll().is_some() {}
            if self.connection(index).pending() == 0 {
                self.notify(index, &Notice::Alive)?;
            }
        }
        Ok(())
    }

    fn wait_for_clients(&mut self) -> Result<(), Failure> {
        let start = Instant::now();
        loop {
            self.accept_connections(if self.handshaking.is_empty() {
                self.period()
            } else {
                OFFER_POLL_INTERVAL
            })?;
            self.receive_offers();
            if self.clients.len() == self.common.connections {
                return Ok(());
            } else if start.elapsed() >= self.serving.wait {
                let (came, wanted, wait) = (self.clients.len(), self.common.connections, self.serving.wait);
                return Err(format!(
                    "cannot gather the connections: only {came} of {wanted} came in {wait:?}"
                )
                .into());
            } else if self.last_heartbeat.elapsed() >= self.period() {
                self.send_heartbeats()?;
                (0..self.clients.len())
                    .find_map(|index| self.connection(index).failure().cloned())
                    .map_or(Ok(()), Err)?;
            }
        }
    }

    fn push(&mut self, index: usize, mut buf: DmaBuf) {
        let client = &mut self.clients[index];
        if client.pushed < self.serving.iterations && client.outcome.error.is_none() {
            if self.serving.verifies {
                // Clear the buffer, or the previous iteration's bytes would pass the check.
                buf.fill(0);
            }
            client.pushed += 1;
            self.reader.push(client.id, buf, client.offer.buffer, index as u64);
        }
    }

    fn measure(&mut self, buffers: usize) -> Result<(), Error> {
        for index in (0..buffers * self.clients.len()).map(|number| number % self.common.connections) {
            self.push(index, self.endpoint.pool().get(LEN)?);
        }
        let (start, mut has_a_winner) = (Instant::now(), false);
        while self.reader.pending() > 0 {
            if self.last_heartbeat.elapsed() >= self.period() {
                self.send_heartbeats()?;
                self.reject_late_clients();
            }
            let Some(done) = self.reader.wait_timeout(self.period()) else { continue };
            let (index, buf) = (done.tag as usize, done.buffers.into_one());
            let Client { offer, outcome, .. } = &mut self.clients[index];
            let offset = Offer::pattern_offset(offer.seed);
            let wrong = || pattern::first_mismatch(buf.as_ref().filter(|_| self.serving.verifies)?, offset);
            match done.result.map(|bytes| (bytes, wrong())) {
                _ if outcome.error.is_some() => continue,
                Ok((bytes, None)) => outcome.bytes += bytes as u64,
                Ok((_, Some(at))) => {
                    outcome.error =
                        Some(format!("byte {} of iteration {} is wrong", at - offset, outcome.bytes >> 20))
                }
                Err(error) => outcome.error = Some(error.to_string()),
            }
            outcome.time = start.elapsed();
            if outcome.bytes >> 20 == self.serving.iterations && !std::mem::replace(&mut has_a_winner, true) {
                self.clients.iter_mut().for_each(|client| {
                    client.outcome.bytes_at_first_finish = self.reader.bytes_read(client.id)
                });
            }
            buf.into_iter().for_each(|buf| self.push(index, buf));
        }
        // A run may be shorter than the period, and closing the listener would give them no reason.
        self.reject_late_clients();
        Ok(())
    }

    fn send_results(&mut self, error: Option<&Failure>) {
        for index in 0..self.clients.len() {
            let outcome = &self.clients[index].outcome;
            let reason = outcome.error.clone().or(error.map(ToString::to_string));
            let _ = self.notify(index, &reason.map_or(Notice::Done { bytes: outcome.bytes }, Notice::Failed));
        }
        let start = Instant::now();
        for index in 0..self.clients.len() {
            let peer_timeout = self.common.peer_timeout;
            while self.connection(index).wait_timeout(peer_timeout.saturating_sub(start.elapsed())).is_some()
            {
            }
        }
    }
}
