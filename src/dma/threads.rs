//! Names a thread's cache in every pool, by the thread's [number](crate::sys::thread_numbers).

#[cfg(loom)]
pub(super) use model::*;
#[cfg(not(loom))]
pub(super) use real::*;

/// The number of a thread that has none: it is new or exiting, or its number is beyond the caches of a pool.
pub(super) const NO_NUMBER: usize = 0;

/// A thread's number, plus `NUMBERS` for each fork that led to this process. A cache is opened for one
/// id, so to a forked child every cache of its parent's is closed.
#[derive(Clone, Copy)]
pub(super) struct ThreadId(pub usize);

impl ThreadId {
    #[inline(always)]
    pub fn number(self) -> usize {
        self.0 % NUMBERS
    }
}

/// Whether this is the calling thread's number.
pub(super) fn is_own(number: usize) -> bool {
    number == id().number()
}

#[cfg(not(loom))]
mod real {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::{NO_NUMBER, ThreadId};
    pub(crate) use crate::sys::thread_numbers::is_unheld;
    use crate::sys::{ThreadWord, thread_numbers};

    pub const NUMBERS: usize = 256;

    static FORKS: AtomicUsize = AtomicUsize::new(0);

    fn set_number(number: usize) {
        ThreadWord::PoolThreadId.set(forks() * NUMBERS + number);
    }

    #[inline(always)]
    pub fn id() -> ThreadId {
        ThreadId(ThreadWord::PoolThreadId.get())
    }

    /// The thread's id, after trying once to get a number. It is not inlined, for the sake of fibers that move.
    #[inline(never)]
    pub fn claim_id() -> ThreadId {
        let number = thread_numbers::current_or_new();
        set_number(if number < NUMBERS { number } else { NO_NUMBER });
        id()
    }

    /// How many forks led to this process.
    #[inline]
    pub fn forks() -> usize {
        FORKS.load(Relaxed)
    }

    /// Runs in a forked child, which has only the calling thread.
    pub fn after_fork() {
        let own = id().number();
        FORKS.fetch_add(1, Relaxed);
        set_number(own);
    }
}

#[cfg(loom)]
mod model {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::ThreadId;

    pub const NUMBERS: usize = 5;

    loom::lazy_static!(static ref NEXT: AtomicUsize = AtomicUsize::new(1););
    loom::thread_local!(static ID: ThreadId = ThreadId(NEXT.fetch_add(1, Relaxed)));

    pub fn id() -> ThreadId {
        ID.with(|id| *id)
    }

    pub fn claim_id() -> ThreadId {
        id()
    }

    pub fn is_unheld(_: usize) -> bool {
        false
    }

    pub fn forks() -> usize {
        0
    }

    pub fn after_fork() {}
}
