//! System calls and kernel facts. Nothing here allocates, and every wrapper leaves `errno` as it
//! found it, because a drop may run between a caller's failed call and its look at `errno`.
//! None is a cancellation point. What runs under a lock calls nothing that a preloaded library can replace.

pub(crate) mod census;
pub(crate) mod cgroup;
pub(crate) mod elf;
pub(crate) mod errno;
pub(crate) mod file;
mod fork_canary;
mod invariant;
mod kernel;
pub(crate) mod libc_own;
mod linux;
pub(crate) mod loader;
pub(crate) mod memory;
mod names;
mod nearby;
#[cfg(feature = "malloc")]
pub(crate) mod next_malloc;
pub(crate) mod numa;
mod plain;
pub(crate) mod process;
mod ration;
#[cfg(feature = "malloc")]
pub(crate) mod redirect;
mod remap;
pub(crate) mod report;
pub(crate) mod residency;
pub(crate) mod sandbox;
#[cfg(feature = "malloc")]
pub(crate) mod saved_stderr;
pub(crate) mod scheduling;
pub(crate) mod side_stack;
pub(crate) mod smaps;
mod syscall;
pub(crate) mod thp;
pub(crate) mod thread;
pub(crate) mod thread_numbers;
mod thread_word;
mod windows;

pub(crate) use errno::Errno;
pub(crate) use invariant::{OrAbort, assume, invariant};
pub(crate) use kernel::{Access, Extent, Kernel};
pub(crate) use linux::Linux;
pub(crate) use nearby::nearby;
#[cfg(feature = "profile")]
pub(crate) use thread_word::thread_pointer;
pub(crate) use thread_word::{ThreadWord, ThreadWords};

pub(crate) use crate::base::backing::{Backing, FallbackCause};
pub(crate) use plain::Plain;
