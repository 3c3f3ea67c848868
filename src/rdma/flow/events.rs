//! One descriptor for all that a reader waits for, for event loops.
//!
//! A completion queue that has been armed once stays armed or readable until the next arming. So a poll needs to
//! arm only those that are new or readable, whatever the number of peers.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::transport::Transport;
use crate::rdma::completion_fd::{CompletionFd, NO_KEY};

/// How soon to look again at what no descriptor signals.
pub(super) const MOMENT: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_secs(1);

pub(super) struct Events {
    /// When every connection must next check its timeout and its keepalive.
    next_tick: Instant,
    is_all_watched: bool,
}

impl Events {
    pub fn new() -> Self {
        Self { next_tick: Instant::now(), is_all_watched: true }
    }

    /// Collects from and arms the connections that need it, and keeps the descriptor's set up to date.
    pub fn attend(&mut self, fd: &CompletionFd, transport: &mut Transport) {
        let (now, ready) = (Instant::now(), fd.ready_keys(2 * transport.peers().count()));
        let is_tick = now >= self.next_tick;
        if is_tick {
            self.next_tick = now + LONGEST_TICK;
        }
        self.is_all_watched = true;
        for peer in transport.peers_mut() {
            let key = peer.id.slot as u64;
            if peer.connection.failure().is_none()
                && (is_tick || !peer.is_watched || ready.binary_search(&key).is_ok())
            {
                peer.connection.prepare_to_sleep();
                peer.connection.submit();
                self.next_tick = self.next_tick.min(now + peer.connection.tick());
            }
            if peer.connection.failure().is_some() {
                // Nothing reads a failed connection's descriptors, so they may stay readable.
                if std::mem::take(&mut peer.is_watched) {
                    fd.unwatch(peer.connection.fds());
                }
            } else if !peer.is_watched {
                peer.is_watched = fd.watch(peer.connection.fds(), key).is_ok();
                self.is_all_watched &= peer.is_watched;
            }
        }
        transport.arm_dc();
    }

    /// Leaves the descriptor unreadable until there is work, on a connection or on one of `others`, or for `longest`.
    pub fn rest<'a>(
        &self,
        fd: &CompletionFd,
        transport: &'a Transport,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        longest: Duration,
    ) {
        let is_all_watched = fd.watch(others.chain(transport.dc_fd()), NO_KEY).is_ok() && self.is_all_watched;
        let longest = if is_all_watched { longest } else { MOMENT };
        fd.fire_after(self.next_tick.saturating_duration_since(Instant::now()).min(longest));
    }
}
