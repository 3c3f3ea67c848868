//! Sleeping on descriptors, and one descriptor that stands for all of a connection's or a reader's.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use smallvec::SmallVec;

use super::Error;

/// Sleeps until a descriptor is readable, the time is up, or a signal comes.
pub(crate) fn sleep<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) {
    let mut fds: SmallVec<[PollFd<'_>; 16]> =
        fds.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = ppoll(&mut fds, Some(timeout.min(Duration::from_secs(3600)).into()), None);
}

pub(super) fn is_readable(fd: BorrowedFd<'_>) -> bool {
    ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(Duration::ZERO.into()), None) == Ok(1)
}

/// The key of a descriptor that need not be told from others.
pub(super) const NO_KEY: u64 = u64::MAX;

/// An epoll descriptor that is readable when any that it watches is, and when its timer has fired.
#[derive(Debug)]
pub(super) struct CompletionFd {
    epoll: Epoll,
    timer: TimerFd,
}

impl CompletionFd {
    /// The descriptor starts readable, so that the caller collects any earlier completions.
    fn new<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> nix::Result<Self> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        let completion_fd = Self { epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, timer };
        completion_fd.watch(fds, NO_KEY)?;
        completion_fd.watch([completion_fd.timer.as_fd()], NO_KEY)?;
        completion_fd.wake();
        Ok(completion_fd)
    }

    pub fn get_or_make<'a, 'b>(
        cell: &'a OnceLock<Self>,
        fds: impl IntoIterator<Item = BorrowedFd<'b>>,
    ) -> Result<BorrowedFd<'a>, Error> {
        if cell.get().is_none() {
            _ = cell.set(Self::new(fds).map_err(|errno| Error::os("make a completion descriptor", errno))?);
        }
        Ok(cell.wait().epoll.0.as_fd())
    }

    /// Those that it watches already stay as they are.
    pub fn watch<'a>(&self, fds: impl IntoIterator<Item = BorrowedFd<'a>>, key: u64) -> nix::Result<()> {
        fds.into_iter().try_for_each(|fd| {
            match self.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, key)) {
                Err(Errno::EEXIST) => Ok(()),
                added => added,
            }
        })
    }

    pub fn unwatch(&self, fds: [BorrowedFd<'_>; 2]) {
        fds.into_iter().for_each(|fd| _ = self.epoll.delete(fd));
    }

    /// The keys of the readable descriptors, in order. `keyed` is how many have a key.
    pub fn ready_keys(&self, keyed: usize) -> SmallVec<[u64; 16]> {
        /// Room for the timer, the DC initiators and a stream on each GPU.
        const UNKEYED: usize = 32;
        let mut events: SmallVec<[_; 64]> = smallvec::smallvec![EpollEvent::empty(); keyed + UNKEYED];
        let count = self.epoll.wait(&mut events, 0u8).unwrap_or(0);
        let mut keys: SmallVec<_> = events[..count].iter().map(EpollEvent::data).collect();
        keys.sort_unstable();
        keys
    }

    /// Makes the timer unreadable until then.
    pub fn fire_after(&self, time: Duration) {
        // A time of zero would stop the timer.
        let _ = self
            .timer
            .set(Expiration::OneShot(time.max(Duration::from_nanos(1)).into()), TimerSetTimeFlags::empty());
    }

    pub fn wake(&self) {
        self.fire_after(Duration::ZERO);
    }
}
