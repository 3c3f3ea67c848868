//! Waiting for room: as a future, and by blocking on that future.
#![allow(unsafe_code, reason = "turns a granted piece into a buffer")]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::buf::DmaBuf;
use super::central::Waiter;
use super::error::Error;
use super::growth::Retry;
use super::piece::{Piece, blocks_in};
use super::pool::DmaPool;
use super::shared::Shared;
use crate::sync::blocking::{Condvar, Mutex};

impl DmaPool {
    /// Like [`get`](Self::get), and waits for room, in line with [`get_async`](Self::get_async).
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], or at once [`Error::InvalidLength`].
    pub fn get_timeout(&self, len: usize, timeout: Duration) -> Result<DmaBuf, Error> {
        match self.shared().caches.pop::<false>(blocks_in(len)) {
            // SAFETY: the piece was just taken, for this length.
            Some(piece) => Ok(unsafe { DmaBuf::new(self.shared(), piece, len) }),
            None => self.get_growing_in_poll(len).block_for(timeout),
        }
    }

    /// A future that waits for room. It needs no particular runtime, and may be dropped at any time.
    ///
    /// Requests are served in the order in which they began to wait, so small ones cannot starve a
    /// large one. While any waits, `get` fails. If the pool can grow it does, on a helper thread, so the
    /// poll does not block. If growing fails, the request waits, and [`stats`](Self::stats) has the reason.
    pub fn get_async(&self, len: usize) -> GetFuture {
        GetFuture { pool: self.clone(), len, ticket: None, may_block: false }
    }

    /// For a caller that blocks anyway, and so needs no helper.
    pub(crate) fn get_growing_in_poll(&self, len: usize) -> GetFuture {
        GetFuture { pool: self.clone(), len, ticket: None, may_block: true }
    }
}

/// The future of [`DmaPool::get_async`]. Dropping it gives up its place in line.
#[derive(Debug)]
#[must_use = "a future does nothing until it is polled"]
pub struct GetFuture {
    pool: DmaPool,
    len: usize,
    /// Set while the request is among the pool's waiters or its grants.
    ticket: Option<u64>,
    may_block: bool,
}

impl GetFuture {
    /// Wakers are cloned and dropped with no lock held, since that runs the program's code.
    fn take_or_join_line(&mut self, blocks: usize, waker: &Waker) -> Option<Piece> {
        let shared = self.pool.shared();
        loop {
            let grow = || self.may_block.then(|| shared.take_or_grow(self.len, Retry::Always).ok())?;
            if let Some(piece) = shared.caches.pop::<false>(blocks).or_else(grow) {
                return Some(piece);
            }
            let waker = waker.clone();
            let mut central = shared.central.lock();
            // Try again under the lock. A failed attempt also closes the caches, so every later drop
            // sees this waiter.
            if let Some(piece) = central.take(&shared.caches, blocks) {
                return Some(piece);
            }
            // A caller that blocks has tried to grow, but a trim may have made room for that meanwhile.
            let may_grow = shared.may_grow(&central, blocks);
            if !self.may_block || central.growth_failure.is_some() || !may_grow {
                self.ticket = Some(central.join_line(Waiter { blocks, waker }));
                if may_grow && !self.may_block {
                    self.pool.grow_for_waiters(central);
                }
                return None;
            }
        }
    }

    fn take_granted(&mut self, ticket: u64, waker: &Waker) -> Option<Piece> {
        let mut waker = waker.clone();
        let mut central = self.pool.shared().central.lock();
        if let Some(waiter) = central.waiters.get_mut(&ticket) {
            std::mem::swap(&mut waiter.waker, &mut waker);
        }
        central.granted.remove(&ticket).inspect(|_| self.ticket = None)
    }

    pub(super) fn block_for(mut self, timeout: Duration) -> Result<DmaBuf, Error> {
        let (start, parker) = (Instant::now(), Arc::new(Parker::default()));
        let waker = Waker::from(Arc::clone(&parker));
        loop {
            if let Poll::Ready(result) = Pin::new(&mut self).poll(&mut Context::from_waker(&waker)) {
                return result;
            }
            match timeout.saturating_sub(start.elapsed()) {
                Duration::ZERO => return Err(Error::TimedOut { len: self.len, timeout }),
                left => parker.park(left),
            }
        }
    }
}

impl Future for GetFuture {
    type Output = Result<DmaBuf, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let blocks = self.pool.blocks_for(self.len)?;
        let piece = match self.ticket {
            None => self.take_or_join_line(blocks, context.waker()),
            Some(ticket) => self.take_granted(ticket, context.waker()),
        };
        match piece {
            // SAFETY: the piece was just taken, for this length.
            Some(piece) => Poll::Ready(Ok(unsafe { DmaBuf::new(self.pool.shared(), piece, self.len) })),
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
            central.give(&shared.caches, piece, blocks_in(self.len));
        }
        // This request may have been what held the others up.
        Shared::serve_and_unlock(central);
    }
}

/// Unlike `thread::park`, this works while a thread exits, and takes no wake-up that is meant for the caller.
#[derive(Default)]
struct Parker {
    is_woken: Mutex<bool>,
    woken: Condvar,
}

impl Parker {
    /// Blocks until the waker is woken or the time is over. It may return early.
    fn park(&self, timeout: Duration) {
        let mut is_woken = self.is_woken.lock();
        if !*is_woken {
            is_woken = self.woken.wait(is_woken, timeout);
        }
        *is_woken = false;
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        *self.is_woken.lock() = true;
        self.woken.notify_one();
    }
}
