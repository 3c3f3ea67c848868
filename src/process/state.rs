//! What the process holds: the global heap, its settings, and what was true when this crate was loaded.

use core::time::Duration;
use std::sync::OnceLock;

use crate::heap::Heap;
use crate::meta::{Flag, Link};
use crate::settings::{Background, Settings};
use crate::sync::SlowMutex;
use crate::sys::Linux;
use crate::sys::scheduling::Scheduling;

pub(super) static HEAP: Link<Heap> = Link::new();
pub(super) static STARTING: SlowMutex<Changes> = SlowMutex::new(Changes { limit: None, release_delay: None });
pub(super) static USES_SYSTEM: Flag = Flag::new(false);
/// Whether a call has come through `malloc`.
pub(super) static SERVES_C: Flag = Flag::new(false);
/// It is unset only while earlier constructors run.
pub(super) static AT_LOAD: OnceLock<AtLoad> = OnceLock::new();

// These are only set with `STARTING` held, so nothing waits on them, in a forked child or elsewhere.
pub(super) static KERNEL: OnceLock<Linux> = OnceLock::new();
pub(super) static SETTINGS: OnceLock<Settings> = OnceLock::new();
/// The same for explicit heaps, where the global heap has not started.
pub(super) static WITHOUT_GLOBAL_HEAP: OnceLock<(Settings, Linux)> = OnceLock::new();

/// The process as it was before the program changed anything.
pub(super) struct AtLoad {
    pub scheduling: Scheduling,
    /// Whether this crate is part of the program itself, rather than of a shared library.
    pub is_in_the_program: bool,
}

/// Settings that the running program has changed. `None` leaves one as the heap started.
pub(super) struct Changes {
    pub limit: Option<usize>,
    pub release_delay: Option<Duration>,
}

impl Changes {
    pub fn apply(&self, heap: &Heap, settings: &Settings) {
        heap.scavenger.set_limit(self.limit.or(settings.limit));
        heap.scavenger.set_delay(self.release_delay.or(settings.release_delay));
    }
}

/// The global heap, if anything was ever allocated from it.
#[inline(always)]
pub(crate) fn heap() -> Option<&'static Heap> {
    HEAP.get()
}

/// Whether the first allocation has handed all calls to the system allocator.
#[inline]
pub(crate) fn uses_system() -> bool {
    USES_SYSTEM.get()
}

/// When the process has a helper. That is never until a heap has read the settings.
pub(super) fn background() -> Background {
    let settings = SETTINGS.get().or_else(|| WITHOUT_GLOBAL_HEAP.get().map(|(settings, _)| settings));
    settings.map_or(Background::Never, |settings| settings.background)
}

/// Runs `work`, which may take the dynamic loader's lock. A child that was forked meanwhile would find that taken for
/// good, so this holds `fork` off, and gives up if one is under way.
#[cfg(feature = "profile")]
pub(crate) fn unless_forking<R>(work: impl FnOnce() -> R) -> Option<R> {
    let _no_fork = STARTING.try_lock(crate::sync::Wait::Ms(crate::sync::RETRY_MS))?;
    Some(work())
}
