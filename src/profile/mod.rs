//! Sampled heap profiles, in pprof's format.
//!
//! ```
//! # #[global_allocator]
//! # static ALLOC: megablock::Megablock = megablock::Megablock::new();
//! megablock::profile::start()?;
//! let cache: Vec<String> = (0..1_000_000).map(|number| number.to_string()).collect();
//!
//! let mut file = Vec::new();
//! megablock::profile::dump(&mut file)?; // for `go tool pprof -top FILE`
//! # drop(cache);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! With `MEGABLOCK_PROFILE=FILE`, a program needs none of these calls: it is sampled from its start, and
//! writes the file when it exits.
//!
//! A profile has four figures for each call stack: the objects and bytes that are live (`inuse_objects`
//! and `inuse_space`), and those that were ever allocated (`alloc_objects` and `alloc_space`). They are
//! unbiased estimates of the sizes that the program asked for while sampling was on.

// Each file uses only those before it: `fallible`, `chain`, `modules`, `sites`, `stack_bounds`, `unwind`, `gaps`,
// `hooks`, `symbols`, `leaf`, `proto`, `encode`, this one, `environment`.
//
// The tables have no locks, so a thread that stalls, or that a fork leaves behind, holds up no sample.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("megablock's feature `profile` needs x86-64 or aarch64; turn it off on this target");

mod chain;
mod encode;
mod environment;
mod fallible;
mod gaps;
mod hooks;
mod leaf;
mod modules;
mod proto;
mod sites;
mod stack_bounds;
mod symbols;
mod unwind;

use std::io::{self, ErrorKind, Write};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[cfg(feature = "malloc")]
pub(crate) use environment::keep_linked;

use crate::heap::Heap;
use crate::process;
use crate::stats::Size;

/// The mean number of bytes between samples, unless another is chosen.
pub const DEFAULT_INTERVAL: usize = 512 << 10;

/// A small object takes at least 4 KiB as a sample, so the shortest interval may double the heap.
const INTERVALS: RangeInclusive<usize> = 4 << 10..=1 << 40;

/// The interval of the latest start, or zero before the first.
static LAST_INTERVAL: AtomicUsize = AtomicUsize::new(0);

/// Starts to sample on every thread, once in [`DEFAULT_INTERVAL`] bytes on average, or as
/// `MEGABLOCK_PROFILE_INTERVAL` says. What earlier starts have recorded stays in the profile.
///
/// # Errors
///
/// If [`Megablock`](crate::Megablock) is not the global allocator, or has handed over to the system's.
#[doc(alias = "prof.active", alias = "HeapProfilerStart")]
pub fn start() -> io::Result<()> {
    start_with_interval(environment::interval())
}

/// Like [`start`], with this mean number of bytes between samples. It also changes a running profile's.
///
/// # Errors
///
/// As for [`start`], and if the interval is not from 4 KiB to 1 TiB.
#[doc(alias = "lg_prof_sample", alias = "MemProfileRate")]
pub fn start_with_interval(bytes: usize) -> io::Result<()> {
    if !INTERVALS.contains(&bytes) {
        let message = format!("cannot sample every {}: choose an interval from 4 KiB to 1 TiB", Size(bytes));
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    let heap = installed_heap()?;
    // The main thread's stack is found by reading a file, which a sandbox may forbid later.
    process::unprofiled(|| (modules::register_program(), unwind::current_site()));
    heap.profiled.set_interval(&hooks::HOOKS, bytes).ok_or(ErrorKind::OutOfMemory)?;
    LAST_INTERVAL.store(bytes, Relaxed);
    Ok(())
}

/// Takes no more samples. Those that are live are still followed until they are freed, and [`dump`] still works.
pub fn stop() {
    process::heap().and_then(|heap| heap.profiled.set_interval(&hooks::HOOKS, 0));
}

/// Whether samples are being taken.
#[must_use]
pub fn is_running() -> bool {
    process::heap().is_some_and(|heap| heap.profiled.interval() != 0)
}

/// Writes the profile as gzipped pprof, with mappings, build ids and function names. Where the program has
/// debug information, it also has files, lines and inlined functions.
///
/// Other threads go on meanwhile. It reads the program's symbols each time, so it may block for a while.
///
/// # Errors
///
/// If sampling was never started, or if the writer fails.
#[doc(alias = "prof.dump", alias = "WriteHeapProfile")]
pub fn dump(mut writer: impl Write) -> io::Result<()> {
    installed_heap()?;
    let interval = LAST_INTERVAL.load(Relaxed);
    if interval == 0 {
        return Err(io::Error::other(
            "there is no heap profile yet: call megablock::profile::start(), or set MEGABLOCK_PROFILE",
        ));
    }
    writer.write_all(&process::unprofiled(|| encode::gzipped(interval))?)?;
    writer.flush()
}

fn installed_heap() -> io::Result<&'static Heap> {
    // The heap starts at the first allocation.
    drop(std::hint::black_box(Box::new(0u8)));
    process::heap().ok_or_else(|| {
        let message = if process::uses_system() {
            "cannot profile the heap while the system allocator has every call: unset MEGABLOCK_SYSTEM"
        } else {
            "cannot profile a heap that is unused: install `Megablock` with #[global_allocator]"
        };
        io::Error::new(ErrorKind::Unsupported, message)
    })
}
