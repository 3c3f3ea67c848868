//! A reliable connection: when it posts, how it waits, and how it finds that its peer is gone.

use std::ffi::c_void;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::cm::Id;
use super::completion_fd::{CompletionFd, sleep};
use super::queue_pair::QueuePair;
use super::request::{Memory, Owner, Verb};
use super::window::Window;
use super::{Completion, Domain, EndpointBuilder, Error, ErrorKind, RemoteBuf, Request, abi};
use crate::dma::Buffers;

/// How often polling checks rdma_cm's events, which costs a system call.
const EVENT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A reliable connection to one peer.
///
/// Each request gives one completion. Receives finish in order, and so do the others, except that an
/// invalid request fails at once. Any other failure ends the connection, and fails all that is left,
/// of which some may have taken effect. A request owns its buffers until the device is done with
/// them. Dropping the connection stops the device first, and forgetting it leaks them.
pub struct Connection {
    pair: QueuePair,
    settings: Arc<EndpointBuilder>,
    greeting: Vec<u8>,
    failure: Option<Error>,
    /// Whether the peer has confirmed the connection. Sends wait until then.
    is_established: bool,
    completion_fd: OnceLock<CompletionFd>,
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

impl Connection {
    pub(super) fn new(id: Id, domain: &Domain, settings: Arc<EndpointBuilder>) -> Result<Self, Error> {
        let (pair, now) = (QueuePair::new(id, domain, settings.depth)?, Instant::now());
        Ok(Self {
            pair,
            settings,
            greeting: Vec::new(),
            failure: None,
            is_established: false,
            completion_fd: OnceLock::new(),
            last_check: now,
            progress: Progress::default(),
            progress_changed_at: now,
        })
    }

    pub(super) fn id(&self) -> &Id {
        &self.pair.id
    }

    pub(super) fn open(&mut self, greeting: Vec<u8>, may_read: bool, is_established: bool) {
        (self.greeting, self.pair.limits.may_read, self.is_established) =
            (greeting, may_read, is_established);
        if !self.domain().device().is_iwarp {
            self.pair.shorten_receive_retries();
        } else if is_established {
            // On iWARP the side that connected must send first.
            self.probe();
            self.submit();
        }
    }

    /// The domain of the device that the connection runs on.
    #[must_use]
    pub fn domain(&self) -> &Domain {
        &self.pair.cq.domain
    }

    /// The peer's address.
    #[must_use]
    pub fn peer_addr(&self) -> SocketAddr {
        self.id().addresses()[1]
    }

    /// This side's address.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.id().addresses()[0]
    }

    /// The peer's greeting or reply. It may be padded with zeroes.
    #[must_use]
    pub fn greeting(&self) -> &[u8] {
        &self.greeting
    }

    /// The most bytes in one request.
    #[must_use]
    pub fn max_message(&self) -> usize {
        self.pair.limits.message
    }

    /// The `struct ibv_qp *`, for queries. It is null once the connection has ended.
    #[must_use]
    pub fn as_raw(&self) -> *mut c_void {
        self.pair.as_raw().cast()
    }

    /// What ended the connection, once a poll or a wait has found that.
    #[must_use]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// The number of requests that were pushed and whose completions have not been taken.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.pair.done.unfinished + self.pair.done.users.len()
    }

    /// Adds a request to the next batch, which starts at the next `submit`, `poll` or wait.
    pub fn push(&mut self, request: Request) {
        self.pair.push(request, self.failure.clone().or_else(|| self.id().libraries.check_process().err()));
    }

    /// Posts the batch in one call, and has the device signal only its end.
    pub fn submit(&mut self) {
        self.attempt(|this| this.pair.post(this.is_established));
        self.completion_fd.get().filter(|_| !self.pair.done.users.is_empty()).map(CompletionFd::wake);
    }

    /// Like `submit`, and takes a completion if one is ready. Unless
    /// [`completion_fd`](Self::completion_fd) is in use, most calls make no system call.
    #[must_use = "the operation may have failed"]
    pub fn poll(&mut self) -> Option<Completion> {
        self.drive();
        if let Some(completion_fd) =
            self.completion_fd.get().filter(|_| self.pair.done.users.is_empty() && self.failure.is_none())
        {
            completion_fd.fire_after(self.tick());
            self.prepare_to_sleep();
        }
        self.take_ready()
    }

    /// Takes a completion that an earlier call has collected, and starts nothing.
    #[must_use = "the operation may have failed"]
    pub fn take_ready(&mut self) -> Option<Completion> {
        self.pair.done.users.pop_front()
    }

    /// Like `submit`, and sleeps until there is a completion. It gives `None` only when nothing is pending.
    #[must_use = "the operation may have failed"]
    pub fn wait(&mut self) -> Option<Completion> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like `wait`, and also gives `None` after `timeout`. The requests then go on.
    #[must_use = "the operation may have failed"]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Completion> {
        self.wait_until(timeout, |this| !this.pair.done.users.is_empty() || this.pending() == 0);
        self.take_ready()
    }

    /// A descriptor for an event loop. When it is readable, call [`poll`](Self::poll) until that gives
    /// `None`. It may be readable for nothing. Call `submit` after pushing, and stop watching it once
    /// there is a [`failure`](Self::failure).
    ///
    /// # Errors
    ///
    /// If there is no descriptor left.
    pub fn completion_fd(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.id().libraries.check_process()?;
        CompletionFd::get_or_make(&self.completion_fd, self.fds())
    }

    /// Ends the connection now. What is still pending fails, and its buffers come back.
    pub fn disconnect(&mut self) {
        self.attempt(|this| Err(this.error(ErrorKind::Disconnected, "this side has closed the connection")));
    }

    fn error(&self, kind: ErrorKind, problem: impl fmt::Display) -> Error {
        Error::new(kind, format_args!("go on with {}", self.peer_addr()), problem)
    }

    /// Runs a step, unless the connection has ended. Its failure ends the connection.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if self.failure.is_none()
            && let Err(error) = self.id().libraries.check_process().and_then(|()| step(self))
        {
            self.pair.close(&error);
            self.failure = Some(error);
        }
    }

    pub(crate) fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.pair.cq.as_fd(), self.id().as_fd()]
    }

    /// The longest that a caller may sleep before it must call `drive` again.
    pub(crate) fn tick(&self) -> Duration {
        self.settings.tick()
    }

    pub(super) fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    /// Collects what is done, and posts what has room.
    pub(super) fn drive(&mut self) {
        self.attempt(|this| {
            this.pair.post(this.is_established)?;
            let before = this.pair.send_counts();
            this.pair.reap()?;
            // While sends keep finishing there is no need to read the clock.
            if this.pair.send_counts() == before
                && this.last_check.elapsed() >= EVENT_POLL_INTERVAL.min(this.tick())
            {
                this.check_events_and_timeouts()?;
            }
            this.pair.post(this.is_established)
        });
    }

    /// Arms the completion queue, so that the next completion or event makes one of `fds` readable.
    pub(crate) fn prepare_to_sleep(&mut self) {
        self.attempt(|this| {
            this.pair.cq.arm()?;
            this.pair.reap()?;
            this.check_events_and_timeouts()?;
            this.pair.post(this.is_established)
        });
    }

    fn wait_until(&mut self, timeout: Duration, is_over: impl Fn(&Self) -> bool) {
        self.drive();
        let mut start = None;
        while !is_over(self) {
            self.prepare_to_sleep();
            let left = timeout.saturating_sub(start.get_or_insert_with(Instant::now).elapsed());
            if is_over(self) || left.is_zero() {
                break;
            }
            sleep(self.fds(), left.min(self.tick()));
            self.drive();
        }
        self.completion_fd.get().filter(|_| self.pair.done.users.len() > 1).map(CompletionFd::wake);
    }

    /// Handles rdma_cm's events, fails a stalled connection, and sends a keepalive on an idle one.
    fn check_events_and_timeouts(&mut self) -> Result<(), Error> {
        while let Some(event) = self.id().next_event()? {
            match event.kind {
                abi::RDMA_CM_EVENT_ESTABLISHED => self.is_established = true,
                abi::RDMA_CM_EVENT_ADDR_CHANGE => {}
                _ => return Err(self.id().explain(&event, format_args!("go on with {}", self.peer_addr()))),
            }
        }
        self.last_check = Instant::now();
        let sends = self.pair.send_counts();
        let progress = Progress {
            finished_sends: sends.finished,
            is_awaiting_peer: sends.pending > 0 || !self.is_established,
            is_established: self.is_established,
        };
        if progress != self.progress {
            self.progress = progress;
            self.progress_changed_at = self.last_check;
        }
        let (is_busy, age) = (progress.is_awaiting_peer, self.last_check - self.progress_changed_at);
        if is_busy && age >= self.timeout() {
            return Err(self.error(
                ErrorKind::TimedOut,
                format_args!("the peer has not answered in {:?}", self.timeout()),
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

    /// Has the end of the connection close a window.
    pub(super) fn add_window(&mut self, window: &Arc<Window>) {
        self.pair.windows.retain(|window| window.strong_count() > 0);
        self.pair.windows.push(Arc::downgrade(window));
    }

    /// Runs a window's binding, and waits until that is done or the connection has ended.
    pub(super) fn bind(&mut self, bind: Request) -> Result<(), Error> {
        self.push(bind.owned_by(Owner::Connection));
        let sends = self.pair.send_counts();
        self.wait_until(Duration::MAX, |this| {
            this.pair.send_counts().finished >= sends.finished + sends.pending as u64
        });
        self.submit();
        self.failure.clone().map_or(Ok(()), Err)
    }

    #[cfg(feature = "tokio")]
    pub(super) fn take_task_completion(&mut self) -> Option<Completion> {
        self.pair.done.tasks.pop_front()
    }

    pub(super) fn has_reader_completions(&self) -> bool {
        !self.pair.done.readers.is_empty()
    }

    pub(super) fn take_reader_completion(&mut self) -> Option<Completion> {
        self.pair.done.readers.pop_front()
    }
}

/// The descriptor of [`Connection::completion_fd`]. It panics where that would fail, so call that first to be safe.
impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        CompletionFd::get_or_make(&self.completion_fd, self.fds()).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Connection");
        fields
            .field("peer", &self.peer_addr())
            .field("pending", &self.pending())
            .field("failure", &self.failure)
            .finish()
    }
}
