//! A connection that a reader lends out.

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::dma::DmaBuf;
use crate::rdma::completion_fd::CompletionFd;
use crate::rdma::{Access, Completion, Connection, Error, Grant, Refused, Request};

/// A [`Reader`](super::Reader)'s connection, for messages and grants. It cannot be swapped for
/// another, since the reader may have READs on it.
#[derive(Debug)]
pub struct PeerConnection<'a>(pub(super) &'a mut Connection, pub(super) Option<&'a CompletionFd>);

macro_rules! forward {
    ($($(#[$mark:meta])? $name:ident($($argument:ident: $type:ty),*) $(-> $answer:ty)?;)*) => {$(
        #[doc = concat!("As [`Connection::", stringify!($name), "`].")]
        $(#[$mark])?
        pub fn $name(&mut self, $($argument: $type),*) $(-> $answer)? {
            let answer = self.0.$name($($argument),*);
            self.wake_reader();
            answer
        }
    )*};
}

impl PeerConnection<'_> {
    forward! {
        push(request: Request);
        submit();
        #[must_use] poll() -> Option<Completion>;
        #[must_use] take_ready() -> Option<Completion>;
        #[must_use] wait() -> Option<Completion>;
        #[must_use] wait_timeout(timeout: Duration) -> Option<Completion>;
        grant(buf: DmaBuf, access: Access) -> Result<Grant, Refused>;
        disconnect();
    }

    /// As [`Connection::completion_fd`].
    pub fn completion_fd(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.0.completion_fd()
    }

    /// A call may have taken the event that would have made the reader's descriptor readable.
    fn wake_reader(&self) {
        self.1.filter(|_| self.0.has_reader_completions()).map(CompletionFd::wake);
    }
}

impl Deref for PeerConnection<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0
    }
}
