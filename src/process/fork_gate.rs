//! Keeps a C call that needs memory from waiting for ever for a fork.
//!
//! glibc's `fork` takes locks of its own after all hooks have run, such as that of `popen`. A thread that holds one
//! may allocate, while the forking thread has the heap's locks. So a slow path first passes this gate. A fork closes
//! it, and waits for the calls that have passed. A call that finds it closed holds nothing yet, so it can give up.
//!
//! A free needs no gate, since it only tries for locks. Nor do Rust's calls, which glibc never makes.
#![allow(unsafe_code, reason = "takes a lock of the C library's")]

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use super::{state, users};
use crate::meta::Flag;
use crate::sync::urgent_fork;
use crate::sys::{ThreadWord, thread};

/// A C call waits twice this long, in milliseconds, for a fork to end, and then takes memory apart from the heap.
/// Nearly every fork is over by then, unless it waits for a lock that the caller holds.
const FORK_WAIT_MS: u64 = 10;

const OPEN: u32 = 0;
const CLOSED: u32 = 1;

#[repr(align(128))]
struct Line(AtomicUsize);

static STATE: AtomicU32 = AtomicU32::new(OPEN);
/// The calls that have passed and have yet to return. Threads count on different cache lines.
static INSIDE: [Line; 64] = [const { Line(AtomicUsize::new(0)) }; _];
static HOLDS_STREAM_LIST: Flag = Flag::new(false);

/// While this lives, no fork holds the heap's locks.
pub(super) struct Pass(&'static AtomicUsize);

impl Pass {
    #[inline]
    pub fn try_take() -> Option<Self> {
        let line = (ThreadWord::Cache.get().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) % INSIDE.len();
        urgent_fork::add_blocker();
        // Either this thread sees the gate closed, or the fork sees the count.
        INSIDE[line].0.fetch_add(1, SeqCst);
        let pass = Self(&INSIDE[line].0);
        (STATE.load(SeqCst) == OPEN).then_some(pass)
    }

    /// For a caller that has found the gate closed: waits for a while for the fork to end.
    #[cold]
    pub fn take_soon() -> Option<Self> {
        let deadline_us = thread::now_us() + FORK_WAIT_MS * 1000;
        loop {
            thread::futex_wait(&STATE, CLOSED, Some(FORK_WAIT_MS));
            let pass = Self::try_take();
            if pass.is_some() || thread::now_us() >= deadline_us {
                return pass;
            }
        }
    }
}

impl Drop for Pass {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
        urgent_fork::remove_blocker();
    }
}

/// The lock of glibc's list of streams, which is recursive.
#[cfg(target_env = "gnu")]
mod streams {
    unsafe extern "C" {
        #[link_name = "_IO_list_lock"]
        pub fn lock();
        #[link_name = "_IO_list_unlock"]
        pub fn unlock();
        #[link_name = "_IO_list_resetlock"]
        pub fn reset();
    }
}

#[cfg(not(target_env = "gnu"))]
mod streams {
    pub unsafe fn lock() {}
    pub unsafe fn unlock() {}
    pub unsafe fn reset() {}
}

/// One forking thread at a time calls this, before it takes the heap's locks.
pub(super) fn close() {
    // `fork` also takes the list of streams, whose holder may wait for a thread that goes on allocating with a stream
    // locked. Each of those calls would wait at the gate, so that lock comes first. With one thread glibc leaves it
    // alone, and a signal handler may have interrupted its taking.
    HOLDS_STREAM_LIST.set(state::SERVES_C.get() && users::count() > 1);
    if HOLDS_STREAM_LIST.get() {
        // SAFETY: one of the functions below follows on this thread.
        unsafe { streams::lock() };
    }
    STATE.store(CLOSED, SeqCst);
    while INSIDE.iter().any(|line| line.0.load(SeqCst) != 0) {
        thread::sleep_us(20);
    }
}

pub(super) fn open_in_parent() {
    STATE.store(OPEN, SeqCst);
    thread::futex_wake_all(&STATE);
    if HOLDS_STREAM_LIST.get() {
        // SAFETY: `close` has taken the lock.
        unsafe { streams::unlock() };
    }
}

pub(super) fn open_in_child() {
    // A thread that the child lacks may have been about to turn back.
    for line in INSIDE.iter().filter(|line| line.0.load(Relaxed) != 0) {
        line.0.store(0, Relaxed);
    }
    STATE.store(OPEN, Relaxed);
    if HOLDS_STREAM_LIST.get() {
        // SAFETY: the child has no other thread.
        unsafe { streams::reset() };
    }
}
