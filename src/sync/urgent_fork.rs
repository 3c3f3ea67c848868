//! A fork from a signal handler that has interrupted the heap on the same thread.
//!
//! glibc allows that in a program with one thread, and crash reporters do it. Such a fork is *urgent*: it cannot wait
//! for the heap's locks, since the interrupted call may hold one. It need not either, since that call goes on in both
//! processes. Only the helper threads must be out of the heap, so a tick gives up its waits and the next is put off.
//!
//! Other threads of the program may hold locks meanwhile. The child must then not allocate, as with glibc's `malloc`.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::sys::ThreadWord;

static UNDER_WAY: AtomicU32 = AtomicU32::new(0);

/// Notes that the thread begins something for which a fork would wait: holding a lock or a pass of the fork gate, or a
/// change in two steps.
#[inline]
pub(crate) fn add_blocker() {
    ThreadWord::ForkBlockers.add(1);
}

#[inline]
pub(crate) fn remove_blocker() {
    ThreadWord::ForkBlockers.add(-1);
}

/// For code that the heap never calls: whether it runs in a signal handler that has interrupted the heap on this thread.
pub(crate) fn has_interrupted_the_heap() -> bool {
    ThreadWord::ForkBlockers.get() != 0
}

/// At the start of a fork: says whether it is urgent. If so, it is under way until `end`.
pub(crate) fn begin() -> bool {
    let is_urgent = has_interrupted_the_heap();
    if is_urgent {
        ThreadWord::UrgentForks.add(1);
        UNDER_WAY.fetch_add(1, SeqCst);
    }
    is_urgent
}

/// At the end of a fork: says whether it was urgent.
pub(crate) fn end() -> bool {
    let was_urgent = ThreadWord::UrgentForks.get() != 0;
    if was_urgent {
        ThreadWord::UrgentForks.add(-1);
        UNDER_WAY.fetch_sub(1, SeqCst);
    }
    was_urgent
}

/// For a forked child, in which no other thread's fork will end.
pub(crate) fn forget_other_threads() {
    UNDER_WAY.store(ThreadWord::UrgentForks.get() as u32, SeqCst);
}

pub(crate) fn is_under_way() -> bool {
    UNDER_WAY.load(SeqCst) != 0
}
