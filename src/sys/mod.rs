//! System calls and kernel facts. Nothing here allocates, and every wrapper leaves `errno` as it
//! found it, because a drop may run between a caller's failed call and its look at `errno`.
//! None is a cancellation point.

pub(crate) mod cgroup;
pub(crate) mod errno;
pub(crate) mod file;
mod invariant;
mod kernel;
mod linux;
pub(crate) mod loader;
pub(crate) mod memory;
mod names;
#[cfg(feature = "malloc")]
pub(crate) mod next_malloc;
pub(crate) mod numa;
pub(crate) mod process;
pub(crate) mod report;
pub(crate) mod residency;
#[cfg(feature = "malloc")]
pub(crate) mod saved_stderr;
pub(crate) mod scheduling;
pub(crate) mod smaps;
pub(crate) mod thp;
pub(crate) mod thread;
mod thread_word;
mod windows;

pub(crate) use errno::Errno;
pub(crate) use invariant::{OrAbort, invariant};
pub(crate) use kernel::{Access, Extent, Kernel};
pub(crate) use linux::Linux;
pub(crate) use thread_word::thread_word;

pub(crate) use crate::backing::{Backing, FallbackCause};
