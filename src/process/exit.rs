//! Prints the statistics as the process exits.
#![allow(unsafe_code, reason = "registers a destructor")]

#[cfg(feature = "malloc")]
use std::sync::OnceLock;

use crate::meta::Flag;
use crate::sync::urgent_fork;
use crate::sys::report;
#[cfg(feature = "malloc")]
use crate::sys::saved_stderr::SavedStderr;

static IS_WANTED: Flag = Flag::new(false);
#[cfg(feature = "malloc")]
static SAVED_STDERR: OnceLock<Option<SavedStderr>> = OnceLock::new();

/// `atexit` will not do: it allocates with a lock held, and may be the call that starts the heap.
#[used]
#[unsafe(link_section = ".fini_array.00200")]
static DESTRUCTOR: extern "C" fn() = on_exit;

/// The caller is starting the heap.
pub(super) fn print_stats_at_exit() {
    core::hint::black_box(&DESTRUCTOR);
    IS_WANTED.set(true);
    #[cfg(feature = "malloc")]
    SAVED_STDERR.get_or_init(|| super::state::SERVES_C.get().then(SavedStderr::new)?);
}

extern "C" fn on_exit() {
    if !IS_WANTED.get() {
        return;
    }
    if urgent_fork::has_interrupted_the_heap() {
        // Counting would wait for ever for a lock that the interrupted call holds.
        return report::warn(format_args!(
            "no statistics, since a signal handler called `exit` inside the heap"
        ));
    }
    let text = format!("{}\n", super::controls::stats());
    // The programs that a preloaded one starts print theirs too.
    #[cfg(feature = "malloc")]
    let text = match super::state::SERVES_C.get().then(std::env::current_exe) {
        Some(Ok(program)) => format!("{}, process {}\n{text}", program.display(), std::process::id()),
        _ => text,
    };
    report::write_stderr(text.as_bytes());
    #[cfg(feature = "malloc")]
    if let Some(Some(saved)) = SAVED_STDERR.get() {
        saved.write_if_stderr_is_closed(text.as_bytes());
    }
}

/// A daemon that kept the copy would keep its caller's pipe open.
#[cfg(feature = "malloc")]
pub(super) fn close_saved_stderr() {
    if let Some(Some(saved)) = SAVED_STDERR.get() {
        saved.close();
    }
}
