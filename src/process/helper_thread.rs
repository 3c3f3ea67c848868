//! A helper thread as the kernel sees it: starts it, lets it sleep between ticks, and ends it on demand.

use core::ffi::{CStr, c_void};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::load::origin;
use crate::sync::urgent_fork;
use crate::sys::thread::{self, futex_wait, futex_wake_one};
use crate::tuning::{HELPER_EXIT_MS, TICK_MS};

const NONE: u32 = 0;
const STARTING: u32 = u32::MAX;

pub(super) struct HelperThread {
    /// The kernel's id of the newest thread, which may have ended, or one of the values above.
    id: AtomicU32,
    /// Not zero while the thread is told to quit.
    quit: AtomicU32,
    /// Set while the thread may be inside a heap.
    is_working: AtomicBool,
}

impl HelperThread {
    pub const fn new() -> Self {
        Self { id: AtomicU32::new(NONE), quit: AtomicU32::new(0), is_working: AtomicBool::new(false) }
    }

    /// Says whether the thread has started. `run` must call `settle_in` first.
    pub fn spawn(&self, run: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
        let before = self.id.swap(STARTING, Relaxed);
        let has_started = origin().is_some_and(|origin| origin.scheduling.spawn(run));
        if !has_started {
            self.id.store(before, Relaxed);
        }
        has_started
    }

    pub fn settle_in(&self, name: &CStr) {
        self.id.store(thread::id(), Relaxed);
        origin().inspect(|origin| origin.scheduling.settle_in(name));
    }

    /// Returns false if the thread must quit instead.
    pub fn wait_for_tick(&self) -> bool {
        futex_wait(&self.quit, 0, Some(TICK_MS));
        self.quit.load(Relaxed) == 0
    }

    /// Runs a tick, unless a signal handler is forking. Says whether another must follow.
    pub fn work(&self, tick: impl FnOnce() -> bool) -> bool {
        // Either this thread sees the fork, or the fork sees the flag.
        self.is_working.store(true, SeqCst);
        let has_more = urgent_fork::is_under_way() || tick();
        self.is_working.store(false, SeqCst);
        has_more
    }

    /// For an urgent fork that is under way: waits until the thread is out of the heaps.
    ///
    /// The helper's last trim may wait for the interrupted call. The fork then goes on after a while rather than hang,
    /// and its child must not allocate.
    pub fn wait_until_paused(&self) {
        wait_while(|| self.is_working.load(SeqCst));
    }

    /// A hint.
    pub fn may_be_running(&self) -> bool {
        match self.id.load(Relaxed) {
            NONE => false,
            id => id == STARTING || thread::exists(id),
        }
    }

    /// Ends the thread, and waits until the kernel no longer counts it as one of the process's.
    pub fn stop(&self) {
        if self.id.load(Relaxed) == NONE {
            return;
        }
        self.quit.store(1, Relaxed);
        futex_wake_one(&self.quit);
        wait_while(|| self.may_be_running());
        self.forget();
    }

    /// For when there is no thread, as in a forked child.
    pub fn forget(&self) {
        self.id.store(NONE, Relaxed);
        self.quit.store(0, Relaxed);
        self.is_working.store(false, Relaxed);
    }
}

/// The wait has an end, since the id of a thread that ended long ago may be another's now.
pub(super) fn wait_while(condition: impl Fn() -> bool) {
    let deadline_ms = thread::now_ms() + HELPER_EXIT_MS;
    while condition() && thread::now_ms() < deadline_ms {
        thread::sleep_us(50);
    }
}
