//! Sleeping on descriptors, and one descriptor that stands for all of a connection's.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use smallvec::SmallVec;

/// Sleeps until a descriptor is readable, the time is up, or a signal comes.
pub(crate) fn sleep<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>, timeout: Duration) {
    let mut fds: SmallVec<[PollFd<'_>; 16]> =
        fds.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = ppoll(&mut fds, Some(timeout.min(Duration::from_secs(3600)).into()), None);
}

/// An epoll descriptor that is readable when any of the connection's descriptors is, and at each tick.
pub(super) struct CompletionFd {
    epoll: Epoll,
    timer: TimerFd,
    tick: Duration,
}

impl CompletionFd {
    /// The descriptor starts readable, so that the caller collects any earlier completions.
    pub fn new(fds: [BorrowedFd<'_>; 2], tick: Duration) -> nix::Result<Self> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK)?;
        let completion_fd = Self { epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, timer, tick };
        for fd in fds.into_iter().chain([completion_fd.timer.as_fd()]) {
            completion_fd.epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        completion_fd.wake();
        Ok(completion_fd)
    }

    fn fire_after(&self, time: Duration) {
        let _ = self.timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty());
    }

    pub fn wake(&self) {
        self.fire_after(Duration::from_nanos(1));
    }

    /// Makes the timer unreadable until the next tick.
    pub fn rest(&self) {
        self.fire_after(self.tick);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}
