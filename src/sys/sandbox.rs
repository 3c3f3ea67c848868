//! Says which system calls the heap may make once it has started.
//!
//! A program may confine itself at any time to the calls that glibc's `malloc` needs, and the heap cannot ask whether
//! it has. So a process with no helper thread gets only those calls, and keeps the facts that it read at its start.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

static HAS_HELPER: AtomicBool = AtomicBool::new(false);

/// Records that the helper thread has started or ended.
pub(crate) fn set_has_helper(has_helper: bool) {
    HAS_HELPER.store(has_helper, Relaxed);
}

/// Whether the heap may read files, and ask for limits and priorities.
pub(super) fn allows_queries() -> bool {
    HAS_HELPER.load(Relaxed)
}
