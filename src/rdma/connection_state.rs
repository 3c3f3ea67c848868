//! What a connection does between its program's calls: when it posts, and how it finds that its peer is gone.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::completion_fd::sleep;
use super::queue_pair::QueuePair;
use super::request::{Memory, Owner, Verb};
use super::{Completion, EndpointBuilder, Error, ErrorKind, RemoteBuf, Request, abi};
use crate::dma::Buffers;
use crate::pending::{Work, print_untaken};

/// How often polling checks rdma_cm's events, which costs a system call.
const EVENT_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct State {
    pub pair: QueuePair,
    settings: Arc<EndpointBuilder>,
    /// What ended the connection. The `Connection` lends it out without the lock.
    pub failure: Arc<OnceLock<Error>>,
    /// Whether the peer has confirmed the connection. Sends wait until then.
    is_established: bool,
    /// Whether a SEND or a WRITE that has failed is printed, once nobody is left to take its completion. It is cleared
    /// when the program has ended the connection, or has heard that it has ended.
    pub prints_loss: bool,
    last_check: Instant,
    progress: Progress,
    /// When a check last found that `progress` had changed. The timeout and the keepalive count from here.
    progress_changed_at: Instant,
}

/// The state that a check compares with the previous check's, to tell whether the connection is stalled.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Progress {
    finished_sends: u64,
    is_awaiting_peer: bool,
    is_established: bool,
}

impl State {
    pub fn new(pair: QueuePair, settings: Arc<EndpointBuilder>) -> Self {
        let now = Instant::now();
        Self {
            pair,
            settings,
            failure: Arc::default(),
            is_established: false,
            prints_loss: true,
            last_check: now,
            progress: Progress::default(),
            progress_changed_at: now,
        }
    }

    pub fn open(&mut self, may_read: bool, is_established: bool) {
        (self.pair.limits.may_read, self.is_established) = (may_read, is_established);
        if !self.pair.cq.domain.device().is_iwarp {
            self.pair.shorten_receive_retries();
        } else if is_established {
            // On iWARP the side that connected must send first.
            self.probe();
            self.post();
        }
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.pair.id.addresses()[1]
    }

    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.pair.cq.as_fd(), self.pair.id.as_fd()]
    }

    /// As [`Connection::pending`](super::Connection::pending).
    pub fn pending(&self) -> usize {
        self.pair.done.unfinished + self.pair.done.users.len()
    }

    pub fn push(&mut self, request: Request) {
        let failure = self.failure.get().cloned().or_else(|| self.pair.id.libraries.check_process().err());
        self.pair.push(request, failure);
    }

    pub fn post(&mut self) {
        self.attempt(|this| this.pair.post(this.is_established));
    }

    /// Hands the program its oldest completion.
    pub fn take_completion(&mut self) -> Option<Completion> {
        let completion = self.pair.done.users.pop_front()?;
        if let Err(error) = &completion.result {
            self.pair.done.losses -= usize::from(completion.loss().is_some());
            self.prints_loss &= self.failure.get().is_none_or(|failure| failure.kind() != error.kind());
        }
        Some(completion)
    }

    /// The number of sends that must finish before all of the program's SENDs and WRITEs have.
    pub fn sends_left(&self) -> usize {
        self.pair.end_of_writes.saturating_sub(self.pair.send_counts().finished) as usize
    }

    pub fn disconnect(&mut self) {
        self.prints_loss = false;
        self.attempt(|this| Err(this.error(ErrorKind::Disconnected, "this side has closed the connection")));
    }

    fn error(&self, kind: ErrorKind, problem: impl fmt::Display) -> Error {
        Error::new(kind, format_args!("go on with {}", self.peer_addr()), problem)
    }

    /// Runs a step, unless the connection has ended. Its failure ends the connection.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if self.failure.get().is_none()
            && let Err(error) = self.pair.id.libraries.check_process().and_then(|()| step(self))
        {
            self.pair.close(&error);
            self.failure.get_or_init(|| error);
        }
    }

    /// Collects what is done, and posts what has room.
    pub fn drive(&mut self) {
        self.attempt(|this| {
            this.pair.post(this.is_established)?;
            let before = this.pair.send_counts();
            this.pair.reap()?;
            // While sends keep finishing there is no need to read the clock.
            if this.pair.send_counts() == before
                && this.last_check.elapsed() >= EVENT_POLL_INTERVAL.min(this.settings.tick())
            {
                this.check_events_and_timeouts()?;
            }
            this.pair.post(this.is_established)
        });
    }

    /// Arms the completion queue, so that the next completion or event makes one of the descriptors readable.
    pub fn prepare_to_sleep(&mut self) {
        self.attempt(|this| {
            this.pair.cq.arm()?;
            this.pair.reap()?;
            this.check_events_and_timeouts()?;
            this.pair.post(this.is_established)
        });
    }

    /// Handles rdma_cm's events, fails a stalled connection, and sends a keepalive on an idle one.
    fn check_events_and_timeouts(&mut self) -> Result<(), Error> {
        // The clock comes first, so that a pause of this thread's is not held against a peer that answered during it.
        self.last_check = Instant::now();
        if self.last_check.saturating_duration_since(self.progress_changed_at) >= self.settings.timeout {
            self.pair.reap()?;
        }
        while let Some(event) = self.pair.id.next_event()? {
            match event.kind {
                abi::RDMA_CM_EVENT_ESTABLISHED => self.is_established = true,
                abi::RDMA_CM_EVENT_ADDR_CHANGE => {}
                _ => {
                    return Err(self
                        .pair
                        .id
                        .explain(&event, format_args!("go on with {}", self.peer_addr())));
                }
            }
        }
        let sends = self.pair.send_counts();
        let progress = Progress {
            finished_sends: sends.finished,
            is_awaiting_peer: sends.pending > 0 || !self.is_established,
            is_established: self.is_established,
        };
        if progress != self.progress {
            self.progress = progress;
            self.progress_changed_at = Instant::now();
        }
        let (is_busy, age) =
            (progress.is_awaiting_peer, self.last_check.saturating_duration_since(self.progress_changed_at));
        if is_busy && age >= self.settings.timeout {
            return Err(self.error(
                ErrorKind::TimedOut,
                format_args!("the peer has not answered in {:?}", self.settings.timeout),
            ));
        } else if !is_busy && self.settings.keepalive.is_some_and(|keepalive| age >= keepalive) {
            self.probe();
        }
        Ok(())
    }

    /// Pushes an empty WRITE, which needs no key and which the peer's program never sees.
    fn probe(&mut self) {
        self.push(Request::new(
            Verb::Write(RemoteBuf::new(0, 0, 0)),
            Memory::Pool(Buffers::None),
            Owner::Connection,
        ));
    }
}

impl Work for State {
    const NAME: &'static str = "an RDMA connection";

    fn left(&self) -> usize {
        self.sends_left() + usize::from(self.prints_loss && self.pair.done.losses > 0)
    }

    /// The connection's timeout bounds the wait for a peer that is silent.
    fn advance(&mut self) {
        self.drive();
        self.prepare_to_sleep();
        if self.sends_left() > 0 {
            sleep(self.fds(), self.settings.tick());
        } else if let Some(error) = self.pair.done.users.iter().find_map(Completion::loss)
            && std::mem::take(&mut self.prints_loss)
            // A forked child's requests are its parent's.
            && !self.pair.id.libraries.is_forked()
        {
            print_untaken(error);
        }
    }
}
