//! Ends the helpers with the program's last thread.
//!
//! After `pthread_exit` in `main`, the C library ends the process when no thread is left. A helper counts as one, and
//! takes no signal, so it would keep the process for as long as it has anything to watch.

use super::{explicit, heap, helper};
use crate::sys::{file, process, thread};

/// The threads that have used a heap and have yet to exit. One may count twice.
fn users() -> usize {
    heap().map_or(0, |heap| heap.caches.owners.get()) + explicit::numbers::holders()
}

fn helpers() -> usize {
    usize::from(helper::THREAD.may_be_running()) + usize::from(explicit::helper::THREAD.may_be_running())
}

/// For a user that is exiting. If it may be the program's last thread, the helpers end before it does. The program's
/// exit handlers then run on a thread of its own.
pub(super) fn end_helpers_if_last() {
    if users() == 0 && helpers() > 0 && (thread::is_main() || process::has_main_thread_exited() == Some(true))
    {
        super::trim(false);
    }
}

/// For a helper, at each tick: whether it may be all that keeps the process. That covers a last thread that has never
/// allocated, or that has run no exit hook.
pub(super) fn has_outlived_the_program() -> bool {
    match process::has_main_thread_exited() {
        Some(false) => false,
        // The kernel still counts the main thread.
        Some(true) => users() == 0 || file::thread_count().is_some_and(|count| count <= 1 + helpers()),
        // Ending too early costs little, since the next slow call starts a helper again.
        None => users() == 0,
    }
}
