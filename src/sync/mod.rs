//! The one switch between real and loom primitives, and the locks and counts built on it.
//!
//! Whatever orders memory between threads comes from here. Counters, hints and fields that a lock
//! guards use `core`'s atomics directly.

#[cfg(feature = "dma")]
pub(crate) mod blocking;
mod count;
mod duty;
mod lock;
pub(crate) mod observer;
mod switch;
pub(crate) mod urgent_fork;

pub(crate) use count::{COUNT_SHARDS, ShardedCount};
pub(crate) use duty::{Duty, Job, Next};
pub(crate) use lock::{Guard, HeldLocks, Mutex, RETRY_MS, SlowGuard, SlowMutex, Wait};
#[cfg(feature = "dma")]
pub(crate) use switch::UnsafeCell;
pub(crate) use switch::{AtomicPtr, AtomicU32, AtomicUsize, Ordering, fence, light_fence};
