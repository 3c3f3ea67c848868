//! A helper thread as the kernel sees it: starts it, lets it sleep between ticks, and ends it on demand.

use core::ffi::{CStr, c_void};
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::load::origin;
use crate::sys::thread::{self, futex_wait, futex_wake_one};
use crate::tuning::{HELPER_EXIT_MS, TICK_MS};

const NONE: u32 = 0;
const STARTING: u32 = u32::MAX;

pub(super) struct HelperThread {
    /// The kernel's id of the newest thread, which may have ended, or one of the values above.
    id: AtomicU32,
    /// Not zero while the thread is told to quit.
    quit: AtomicU32,
}

impl HelperThread {
    pub const fn new() -> Self {
        Self { id: AtomicU32::new(NONE), quit: AtomicU32::new(0) }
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

    /// Ends the thread, and waits until the kernel no longer counts it as one of the process's.
    pub fn stop(&self) {
        let id = || self.id.load(Relaxed);
        if id() == NONE {
            return;
        }
        self.quit.store(1, Relaxed);
        futex_wake_one(&self.quit);
        // The wait has an end, since the id of a helper that ended long ago may be another thread's now.
        let deadline_ms = thread::now_ms() + HELPER_EXIT_MS;
        while (id() == STARTING || thread::exists(id())) && thread::now_ms() < deadline_ms {
            thread::sleep_us(50);
        }
        self.forget();
    }

    /// For when there is no thread, as in a forked child.
    pub fn forget(&self) {
        self.id.store(NONE, Relaxed);
        self.quit.store(0, Relaxed);
    }
}
