//! The client: it offers a buffer on each connection, and waits until the server is done with them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use megablock::rdma::{Access, Connection, DcTarget, Endpoint, Error, ErrorKind, Grant, Request};

use super::common::{Common, Outcome, message};
use super::wire::{LEN, MAX_MESSAGE, Notice, Offer, greeting};
use crate::output::Failure;
use crate::pattern;

/// The longest that the other connections go unheard while the client sleeps on the first.
const MAX_SLEEP: Duration = Duration::from_millis(100);
const RECEIVES: usize = 12;

struct Offering {
    _grant: Grant,
    connection: Connection,
    heard: Instant,
}

struct Client<'a> {
    common: &'a Common<'a>,
    endpoint: Endpoint,
    target: Option<DcTarget>,
}

impl Client<'_> {
    fn open(&mut self, server: &[SocketAddr], index: usize) -> Result<Offering, Error> {
        let (pool, dc) = (self.endpoint.pool(), self.common.dc);
        let mut connection = self.endpoint.connect(server, &greeting(dc.is_some()))?;
        if let (Some(path), None) = (dc, &self.target) {
            self.target = Some(DcTarget::new(&connection, path)?);
        }
        let (mut buf, seed) =
            (pool.get(LEN)?, std::process::id().wrapping_mul(4099).wrapping_add(index as u32));
        pattern::fill(&mut buf, Offer::pattern_offset(seed));
        // DC needs a grant on the domain: a memory window would work only on this connection.
        let grant = if dc.is_some() {
            connection.domain().grant(buf, Access::Read)
        } else {
            connection.grant(buf, Access::Read)
        }?;
        let offer =
            Offer { buffer: grant.descriptor(), seed, target: self.target.as_ref().map(DcTarget::address) };
        (0..RECEIVES)
            .try_for_each(|_| pool.get(MAX_MESSAGE).map(|buf| connection.push(Request::receive(buf))))?;
        connection.push(message(pool, &offer.to_bytes())?);
        connection.submit();
        (self.common.log)(1, &format!("connection {index} is open to {}", connection.peer_addr()));
        Ok(Offering { _grant: grant, connection, heard: Instant::now() })
    }
}

impl Offering {
    /// Waits up to `sleep` for a message. Gives the bytes that the server has read, once it is done.
    fn listen(&mut self, sleep: Duration, peer_timeout: Duration) -> Result<Option<u64>, Failure> {
        let server = self.connection.peer_addr();
        let mut first = self.connection.wait_timeout(sleep);
        while let Some(completion) = first.take().or_else(|| self.connection.take_ready()) {
            // Ignore sends. One may fail because the server has left, with its final notice still to be
            // read.
            if !completion.is_receive {
                continue;
            }
            let mut buf = completion.into_buffer()?;
            match Notice::parse(&buf)
                .ok_or_else(|| format!("{server} sent a message that is not of rdma-fc"))?
            {
                Notice::Alive => self.heard = Instant::now(),
                Notice::Done { bytes } => return Ok(Some(bytes)),
                Notice::Failed(reason) => return Err(format!("{server} has given up: {reason}").into()),
            }
            buf.set_len(MAX_MESSAGE)?;
            self.connection.push(Request::receive(buf));
        }
        self.connection.submit();
        if self.heard.elapsed() > peer_timeout {
            Err(format!("{server} has been silent for {peer_timeout:?}").into())
        } else {
            Ok(None)
        }
    }
}

/// Says why the connections from this one on were not opened, or gives up on the run.
fn why_unopened(error: Error, has_run: bool) -> Result<String, Error> {
    match error.kind() {
        // A short run can end before the server has seen the request, so the error may be any.
        _ if has_run => Ok("the server has finished with the connections that it had; raise -n there".into()),
        // A full server rejects us and runs with the connections that it has.
        ErrorKind::Rejected => Ok(error.to_string()),
        // The server would wait for this connection for ever.
        _ => Err(error),
    }
}

/// Fails only if the server does not get its connections. Otherwise each has its own outcome.
pub fn offer(common: &Common<'_>, server: &[SocketAddr]) -> Result<Vec<Outcome>, Error> {
    let (mut client, start) =
        (Client { common, endpoint: common.endpoint(1)?, target: None }, Instant::now());
    let (mut open, mut outcomes, mut listened) = (Vec::new(), Vec::new(), start);
    let mut has_run = false;
    while outcomes.len() < common.connections || !open.is_empty() {
        let mut failure = None;
        // Pause to serve the open connections, or they could time out while the rest are being opened.
        while outcomes.len() < common.connections && listened.elapsed() < common.peer_timeout / 8 {
            match client.open(server, outcomes.len()) {
                Ok(offering) => {
                    outcomes
                        .push(Outcome { peer: Some(offering.connection.peer_addr()), ..Outcome::default() });
                    open.push((outcomes.len() - 1, offering));
                }
                Err(error) if outcomes.is_empty() => return Err(error),
                Err(error) => {
                    failure = Some(error);
                    break;
                }
            }
        }
        let are_all_open = outcomes.len() == common.connections;
        let mut sleep = if are_all_open { MAX_SLEEP.min(common.peer_timeout / 8) } else { Duration::ZERO };
        open.retain_mut(|(index, offering)| {
            let Some(end) = offering.listen(std::mem::take(&mut sleep), common.peer_timeout).transpose()
            else {
                return true;
            };
            has_run |= end.is_ok();
            let outcome = &mut outcomes[*index];
            (outcome.time, outcome.bytes, outcome.error) =
                (start.elapsed(), *end.as_ref().unwrap_or(&0), end.err().map(|error| error.to_string()));
            false
        });
        if let Some(error) = failure {
            let reason = why_unopened(error, has_run)?;
            outcomes.resize_with(common.connections, || Outcome {
                error: Some(reason.clone()),
                ..Outcome::default()
            });
        }
        listened = Instant::now();
    }
    Ok(outcomes)
}
