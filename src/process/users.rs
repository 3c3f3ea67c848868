//! Counts the *users*: the threads that have used a heap, and whose exit hook has yet to run.
//!
//! The count needs no system call. It misses threads that never allocate, and keeps those that exit without hooks.

use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::ThreadWord;
use crate::sys::thread::ExitHook;

static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The thread's word holds one of the values below.
const ENROLMENT: ThreadWord = ThreadWord::Enrolment;
const NEW: usize = 0;
const ENROLLED: usize = 1;
/// The thread is exiting, or could not arrange to hear of its exit.
const BARRED: usize = 2;

/// Makes a new thread a user, and says whether the calling thread is one. The hook must call `leave`.
pub(super) fn enrol(hook: &ExitHook) -> bool {
    if ENROLMENT.get() == NEW {
        // Arming the hook may call `malloc`, which may lead back here.
        ENROLMENT.set(BARRED);
        if hook.arm() {
            ENROLMENT.set(ENROLLED);
            COUNT.fetch_add(1, Relaxed);
        }
    }
    is_enrolled()
}

fn is_enrolled() -> bool {
    ENROLMENT.get() == ENROLLED
}

pub(super) fn leave() {
    ENROLMENT.set(BARRED);
    COUNT.fetch_sub(1, Relaxed);
}

pub(super) fn count() -> usize {
    COUNT.load(Relaxed)
}

/// The users other than the calling thread.
pub(super) fn others() -> usize {
    count().saturating_sub(is_enrolled().into())
}

/// For a forked child.
pub(super) fn forget_others() {
    COUNT.store(is_enrolled().into(), Relaxed);
}
