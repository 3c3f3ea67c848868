//! rdma_cm: an identifier with an event channel of its own.
#![allow(unsafe_code, reason = "calls librdmacm")]

use std::fmt::Display;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, ptr};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::abi::{self, Cm, ConnParam};
use super::completion_fd::{is_readable, sleep};
use super::error::{check, made};
use super::library::{Libraries, name_of, never_block};
use super::raw::Raw;
use super::{Error, ErrorKind};

/// A copy of an event, which has been acknowledged already.
pub(super) struct Event {
    pub kind: u32,
    pub status: i32,
    pub data: Vec<u8>,
    /// `own_reads` limits this side's outstanding READs, and `peers_reads` limits the peer's.
    pub own_reads: u8,
    pub peers_reads: u8,
    /// The new identifier of a connection request, unless it could not be set up.
    pub child: Option<Result<Id, Error>>,
}

pub(super) struct Id {
    pub libraries: &'static Libraries,
    pub raw: Raw<abi::CmId>,
    channel: Raw<abi::EventChannel>,
}

impl Id {
    fn with_channel(libraries: &'static Libraries) -> Result<Self, Error> {
        libraries.check_process()?;
        // SAFETY: the call takes nothing.
        let channel = made(
            unsafe { (libraries.cm.create_channel)() },
            "open /dev/infiniband/rdma_cm, which the module rdma_ucm provides",
        )?;
        let id = Self { libraries, raw: Raw(ptr::null_mut()), channel };
        never_block(id.as_fd()).map(|()| id)
    }

    pub fn new() -> Result<Self, Error> {
        let mut id = Self::with_channel(Libraries::get()?)?;
        // SAFETY: the channel and the output are live.
        let code = unsafe {
            (id.calls().create_id)(id.channel.0, &raw mut id.raw.0, ptr::null_mut(), abi::RDMA_PS_TCP)
        };
        check(code, "create an RDMA identifier").map(|()| id)
    }

    /// Moves a new identifier off its listener's channel, so that it can outlive that.
    ///
    /// # Safety
    ///
    /// The caller owns it, and its event has been acknowledged.
    unsafe fn adopt(libraries: &'static Libraries, raw: *mut abi::CmId) -> Result<Self, Error> {
        // SAFETY: the caller owns the identifier, and has acknowledged its event.
        unsafe {
            let moved = Self::with_channel(libraries).and_then(|mut id| {
                check((libraries.cm.migrate_id)(raw, id.channel.0), "take a connection request")?;
                id.raw = Raw(raw);
                Ok(id)
            });
            moved.inspect_err(|_| _ = (libraries.cm.destroy_id)(raw))
        }
    }

    fn calls(&self) -> &'static Cm {
        &self.libraries.cm
    }

    /// Returns a copy of the identifier's fields. The library changes them only during our own calls.
    pub fn fields(&self) -> abi::CmId {
        // SAFETY: the identifier is live.
        unsafe { *self.raw.0 }
    }

    pub fn addresses(&self) -> [SocketAddr; 2] {
        [self.fields().local, self.fields().peer].map(|stored| {
            // SAFETY: it is a whole `sockaddr_storage`.
            let any = unsafe { SockaddrStorage::from_raw((&raw const stored).cast(), None) };
            let known = any.and_then(|any| {
                any.as_sockaddr_in().map(|v4| (*v4).into()).or(any.as_sockaddr_in6().map(|v6| (*v6).into()))
            });
            known.unwrap_or(([0; 4], 0).into())
        })
    }

    pub fn set_option(&self, option: u32, value: u8) -> Result<(), Error> {
        // SAFETY: the identifier and the byte are live.
        let code = unsafe {
            (self.calls().set_option)(self.raw.0, abi::RDMA_OPTION_ID, option, &raw const value, 1)
        };
        check(code, "set the traffic class or the acknowledgement timeout")
    }

    pub fn listen(&self, address: SocketAddr) -> Result<(), Error> {
        const BACKLOG: i32 = 1024;
        let (stored, action) = (SockaddrStorage::from(address), format_args!("listen on {address}"));
        // SAFETY: the identifier and the address are live.
        check(unsafe { (self.calls().bind)(self.raw.0, stored.as_ptr()) }, action)?;
        if !address.ip().is_unspecified() && self.fields().verbs.is_null() {
            return Err(Error::os(action, io::Error::from_raw_os_error(libc::ENODEV)));
        }
        // SAFETY: the identifier is live.
        check(unsafe { (self.calls().listen)(self.raw.0, BACKLOG) }, action)
    }

    pub fn resolve(
        &self,
        local: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
        cancel: Option<BorrowedFd<'_>>,
    ) -> Result<(), Error> {
        let (from, to, action) =
            (local.map(SockaddrStorage::from), SockaddrStorage::from(peer), format_args!("reach {peer}"));
        let (from, millis) = (
            from.as_ref().map_or(ptr::null(), SockaddrLike::as_ptr),
            timeout.as_millis().clamp(1, i32::MAX as u128) as i32,
        );
        // Wait a little longer than the kernel does, so that its own timeout error is the one reported.
        let event_timeout = timeout + Duration::from_secs(2);
        // SAFETY: the identifier and the addresses are live.
        check(unsafe { (self.calls().resolve_addr)(self.raw.0, from, to.as_ptr(), millis) }, action)?;
        self.expect(abi::RDMA_CM_EVENT_ADDR_RESOLVED, event_timeout, cancel, action)?;
        // SAFETY: the identifier is live.
        check(unsafe { (self.calls().resolve_route)(self.raw.0, millis) }, action)?;
        self.expect(abi::RDMA_CM_EVENT_ROUTE_RESOLVED, event_timeout, cancel, action).map(drop)
    }

    /// Connects or accepts. `data` has at most 255 bytes.
    pub fn connect_or_accept(
        &self,
        is_accepting: bool,
        settings: ConnParam,
        data: &[u8],
    ) -> Result<(), Error> {
        let settings =
            ConnParam { private_data: data.as_ptr(), private_data_len: data.len() as u8, ..settings };
        let call = if is_accepting { self.calls().accept } else { self.calls().connect };
        // SAFETY: the identifier and the data are live.
        check(
            unsafe { call(self.raw.0, &raw const settings) },
            format_args!("connect with {}", self.addresses()[1]),
        )
    }

    pub fn reject(&self, reason: &[u8]) {
        // SAFETY: the identifier is live, and the reason has at least that length.
        (!self.libraries.is_forked())
            .then(|| unsafe { (self.calls().reject)(self.raw.0, reason.as_ptr(), reason.len() as u8) });
    }

    pub fn disconnect(&self) {
        // SAFETY: the identifier is live.
        unsafe { (self.calls().disconnect)(self.raw.0) };
    }

    pub fn next_event(&self) -> Result<Option<Event>, Error> {
        self.libraries.check_process()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel and the output are live.
        if unsafe { (self.calls().get_event)(self.channel.0, &raw mut raw) } != 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::WouldBlock {
                Ok(None)
            } else {
                Err(Error::os("read an RDMA event", error))
            };
        }
        // SAFETY: the event and its data are live until it is acknowledged. A request's identifier is ours.
        unsafe {
            let abi::CmEvent { id, event: kind, status, conn, .. } = *raw;
            let data = (!conn.private_data.is_null()).then(|| {
                std::slice::from_raw_parts(conn.private_data, conn.private_data_len.into()).to_vec()
            });
            (self.calls().ack_event)(raw);
            let child = (kind == abi::RDMA_CM_EVENT_CONNECT_REQUEST).then(|| Self::adopt(self.libraries, id));
            let (own_reads, peers_reads) = (conn.initiator_depth, conn.responder_resources);
            Ok(Some(Event { kind, status, data: data.unwrap_or_default(), own_reads, peers_reads, child }))
        }
    }

    /// It also gives `None` once `cancel` is readable.
    pub fn wait_for_event(
        &self,
        timeout: Duration,
        cancel: Option<BorrowedFd<'_>>,
    ) -> Result<Option<Event>, Error> {
        let start = Instant::now();
        loop {
            let (event, left) = (self.next_event()?, timeout.saturating_sub(start.elapsed()));
            if event.is_some() || left.is_zero() || cancel.is_some_and(is_readable) {
                return Ok(event);
            }
            sleep(cancel.into_iter().chain([self.as_fd()]), left);
        }
    }

    pub fn expect(
        &self,
        kind: u32,
        timeout: Duration,
        cancel: Option<BorrowedFd<'_>>,
        action: impl Display,
    ) -> Result<Event, Error> {
        match self.wait_for_event(timeout, cancel)? {
            Some(event) if event.kind == kind => Ok(event),
            Some(event) => Err(self.explain(&event, action)),
            None => {
                Err(Error::new(ErrorKind::TimedOut, action, format_args!("no answer came in {timeout:?}")))
            }
        }
    }

    /// The error of an event that ends a connection, or the attempt at one.
    pub fn explain(&self, event: &Event, action: impl Display) -> Error {
        const NO_LISTENER: i32 = 8;
        /// The peer's kernel also sends this, with no data, for a request that is destroyed unanswered.
        const CONSUMER_REJECT: i32 = 28;
        let said = event.data.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii();
        let (kind, problem) = match (event.kind, event.status) {
            (abi::RDMA_CM_EVENT_DISCONNECTED, _) => {
                (ErrorKind::Disconnected, "the peer has closed the connection or died".into())
            }
            (abi::RDMA_CM_EVENT_DEVICE_REMOVAL, _) => (ErrorKind::NoDevice, "the device was removed".into()),
            (abi::RDMA_CM_EVENT_REJECTED, _) if event.data.first().is_some_and(|&byte| byte != 0) => {
                (ErrorKind::Rejected, format!("the peer refuses: {said}"))
            }
            (abi::RDMA_CM_EVENT_REJECTED, status)
                if status == NO_LISTENER || status == -libc::ECONNREFUSED =>
            {
                (ErrorKind::Unreachable, "nothing listens there; start the server, or check the port".into())
            }
            (abi::RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT) => (
                ErrorKind::Rejected,
                "the peer refuses without a reason; it may have stopped listening or reached a limit, so see its log".into(),
            ),
            (abi::RDMA_CM_EVENT_REJECTED, status) => {
                (ErrorKind::Rejected, format!("the peer refuses, with code {status}"))
            }
            (kind, status) => {
                let (name, cause) = (
                    name_of(kind, self.calls().event_text),
                    io::Error::from_raw_os_error(status.saturating_abs()),
                );
                (
                    ErrorKind::Unreachable,
                    format!(
                        "{name}, {cause}; check that the peer is up, and {}",
                        super::error::USE_AN_RDMA_ADDRESS
                    ),
                )
            }
        };
        Error::new(kind, action, problem)
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is open for as long as this lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0).fd) }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        if !self.libraries.is_forked() {
            // SAFETY: both are ours, and every event has been acknowledged.
            unsafe {
                (!self.raw.0.is_null()).then(|| (self.calls().destroy_id)(self.raw.0));
                (self.calls().destroy_channel)(self.channel.0);
            }
        }
    }
}
