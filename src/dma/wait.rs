//! Waiting for room: as a future, and by blocking on that future.
#![allow(unsafe_code, reason = "turns a granted piece into a buffer")]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::central::Waiter;
use super::pool::Shared;
use super::region::Piece;
use super::switch::{Condvar, Mutex};
use super::{ALIGNMENT, DmaBuf, DmaPool, Error};

/// The future of [`DmaPool::get_async`]. Dropping it gives up its place in line.
#[derive(Debug)]
#[must_use = "a future does nothing until it is polled"]
pub struct GetFuture {
    pool: DmaPool,
    len: usize,
    /// Set while the request is among the pool's waiters or its grants.
    ticket: Option<u64>,
}

impl GetFuture {
    pub(super) fn new(pool: DmaPool, len: usize) -> Self {
        Self { pool, len, ticket: None }
    }

    /// Wakers are cloned and dropped with no lock held, since that runs the program's code.
    fn take_or_wait(&mut self, blocks: usize, waker: &Waker) -> Option<Piece> {
        let shared = self.pool.shared();
        if self.ticket.is_none()
            && let Some(piece) =
                self.pool.take_cached(self.len).or_else(|| shared.take_or_grow(blocks).ok()?)
        {
            return Some(piece);
        }
        let mut waker = waker.clone();
        let mut central = shared.central.lock();
        let Some(ticket) = self.ticket else {
            // Try again under the lock. A failed attempt also closes the caches, so every later drop
            // sees this waiter.
            let piece = central.take(&shared.caches, blocks);
            if piece.is_none() {
                let ticket = central.next_ticket;
                central.next_ticket += 1;
                central.waiters.insert(ticket, Waiter { blocks, waker });
                self.ticket = Some(ticket);
            }
            return piece;
        };
        if let Some(waiter) = central.waiters.get_mut(&ticket) {
            std::mem::swap(&mut waiter.waker, &mut waker);
        }
        central.granted.remove(&ticket).inspect(|_| self.ticket = None)
    }

    pub(super) fn block_for(mut self, timeout: Duration) -> Result<DmaBuf, Error> {
        let deadline = Instant::now().checked_add(timeout);
        let bell = Arc::new(Bell { has_rung: Mutex::new(false), ringing: Condvar::new() });
        let waker = Waker::from(Arc::clone(&bell));
        loop {
            if let Poll::Ready(result) = Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                return result;
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(Error::TimedOut { len: self.len, timeout });
            }
            bell.wait(deadline);
        }
    }
}

impl Future for GetFuture {
    type Output = Result<DmaBuf, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let blocks = self.pool.blocks_for(self.len)?;
        match self.take_or_wait(blocks, context.waker()) {
            // SAFETY: the piece was just taken, for this length.
            Some(piece) => Poll::Ready(Ok(unsafe { DmaBuf::new(piece, self.len) })),
            None => Poll::Pending,
        }
    }
}

impl Drop for GetFuture {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.filter(|_| !self.pool.is_inert()) else { return };
        let shared = self.pool.shared();
        let mut central = shared.central.lock();
        let _waiter = central.waiters.remove(&ticket);
        if let Some(piece) = central.granted.remove(&ticket) {
            central.give(&shared.caches, piece, self.len.div_ceil(ALIGNMENT));
        }
        // This request may have been what held the others up.
        Shared::serve_and_unlock(central);
    }
}

struct Bell {
    has_rung: Mutex<bool>,
    ringing: Condvar,
}

impl Bell {
    /// Blocks until the waker is woken or the deadline passes. It may return early.
    fn wait(&self, deadline: Option<Instant>) {
        let mut has_rung = self.has_rung.lock();
        match deadline {
            _ if *has_rung => {}
            Some(deadline) => _ = self.ringing.wait_until(&mut has_rung, deadline),
            None => self.ringing.wait(&mut has_rung),
        }
        *has_rung = false;
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.has_rung.lock() = true;
        self.ringing.notify_one();
    }
}
