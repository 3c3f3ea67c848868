//! Runs one client's session over its connection.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::acceptor::Shared;
use super::link::restored;
use super::mapping::Mapping;
use super::session::Session;
use super::wire::{CREDITS, MAX_MESSAGE, Message};
use super::{Error, ErrorKind};
use crate::dma::DmaBuf;
use crate::rdma::{Connection, Request};

/// How soon a thread notices that the server is stopping.
pub(super) const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most requests that one answer covers. Answering after half of the credits lets the client send
/// more while the rest are stored.
const BATCH: usize = CREDITS / 2;
const FAILURE_SEND_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Worker {
    pub connection: Connection,
    /// The buffers for answers that are not being sent.
    pub spare: Vec<DmaBuf>,
    pub inbox: VecDeque<DmaBuf>,
}

impl Worker {
    /// Serves until the client goes or the server stops.
    pub fn run(&mut self, shared: &Shared) -> Result<(), Error> {
        let (mut session, mut seen) = (Session::new(&shared.target.mapping), 0);
        *shared.sessions_started.write() += 1;
        while !shared.is_stopping.load(Relaxed) {
            self.collect(if self.inbox.is_empty() || self.spare.is_empty() {
                STOP_POLL_INTERVAL
            } else {
                Duration::ZERO
            })?;
            let Some(buf) = self.spare.pop_if(|_| !self.inbox.is_empty()) else { continue };
            let (mut buf, sessions_started) = (restored(buf, MAX_MESSAGE), shared.sessions_started.read());
            // If a session has started, check that this client is still connected. The new client may
            // be its replacement, whose writes this client's remaining requests must not overwrite.
            if std::mem::replace(&mut seen, *sessions_started) != *sessions_started {
                self.connection.prepare_to_sleep();
                self.connection.failure().cloned().map_or(Ok(()), Err)?;
            }
            match self.handle_batch(&mut session).and_then(|()| session.answer(&mut buf)) {
                Ok(len) => self.connection.push(Request::send(restored(buf, len))),
                Err(error) => {
                    drop(sessions_started);
                    self.send_failure(buf, &error);
                    return Err(error);
                }
            }
            // The receives are posted before the answer that hands their credits back.
            self.connection.submit();
        }
        Ok(())
    }

    fn collect(&mut self, timeout: Duration) -> Result<(), Error> {
        let mut next =
            if timeout.is_zero() { self.connection.poll() } else { self.connection.wait_timeout(timeout) };
        while let Some(completion) = next {
            if completion.is_receive {
                self.inbox.push_back(completion.into_buffer()?)
            } else {
                self.spare.push(completion.into_buffer()?)
            }
            next = self.connection.take_ready();
        }
        Ok(())
    }

    fn handle_batch(&mut self, session: &mut Session<'_, Mapping>) -> Result<(), Error> {
        for _ in 0..BATCH {
            let Some(request) = self.inbox.pop_front_if(|_| !session.must_answer()) else { break };
            session.handle(&request)?;
            self.connection.push(Request::receive(restored(request, MAX_MESSAGE)));
        }
        Ok(())
    }

    /// Sends the error to the client and waits for the send, which disconnecting would cancel.
    fn send_failure(&mut self, mut buf: DmaBuf, error: &Error) {
        let reason = error.to_string();
        let len =
            Message::Failed { is_storage: error.kind() == ErrorKind::Storage, reason: reason.as_bytes() }
                .write_to(&mut buf);
        self.connection.push(Request::send(restored(buf, len)).tag(1));
        let start = Instant::now();
        while self
            .connection
            .wait_timeout(FAILURE_SEND_TIMEOUT.saturating_sub(start.elapsed()))
            .is_some_and(|done| done.tag != 1)
        {}
    }
}
