//! How far up the calling thread's stack can be read.
#![allow(unsafe_code, reason = "asks the C library about the thread")]

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::process::is_in_c_call;
use crate::sys::{ThreadWord, file, memory, process, smaps, thread, thread_pointer};

/// The thread pointer of the thread on the program's first stack, if the constructor ran there, or zero.
static FIRST_THREAD: AtomicUsize = AtomicUsize::new(0);

pub(super) fn on_load() {
    if thread::is_main() {
        FIRST_THREAD.store(thread_pointer(), Relaxed);
    }
}

/// The end of the thread's stack. Of another stack, such as a fiber's, only one page is known to be there.
#[inline]
pub(super) fn readable_end(stack_pointer: u64) -> u64 {
    // The end is zero until the stack has been looked for.
    if ThreadWord::StackEnd.get() == 0 {
        let stack = own_stack().unwrap_or(1..1);
        ThreadWord::StackStart.set(stack.start);
        ThreadWord::StackEnd.set(stack.end);
    }
    let (start, end) = (ThreadWord::StackStart.get() as u64, ThreadWord::StackEnd.get() as u64);
    if (start..end).contains(&stack_pointer) {
        end
    } else {
        stack_pointer.next_multiple_of(memory::page_size() as u64)
    }
}

#[cold]
fn own_stack() -> Option<Range<usize>> {
    // A thread that has forked is the child's main thread, and keeps its own stack.
    let is_first = match FIRST_THREAD.load(Relaxed) {
        0 => thread::is_main(),
        first => first == thread_pointer(),
    };
    if is_first {
        first_stack()
    } else if is_in_c_call() {
        // The call may come from `pthread_getattr_np`, which allocates with the thread's lock held.
        stack_below_descriptor()
    } else {
        stack_of_pthread()
    }
}

/// For this stack `pthread_getattr_np` would open a file among the program's descriptors.
fn first_stack() -> Option<Range<usize>> {
    // The kernel has put these bytes on it.
    let inside = process::auxiliary_value(libc::AT_RANDOM);
    let (mut end_below, mut end) = (0, None);
    let visit = |extent: crate::sys::Extent| {
        if extent.end() <= inside {
            end_below = extent.end();
        } else if extent.addr <= inside {
            end = Some(extent.end());
        }
    };
    file::privately(|files| smaps::for_each_extent(files, visit))?;
    let most = process::limit_of(libc::RLIMIT_STACK as usize).unwrap_or(usize::MAX);
    Some(end_below.max(end?.saturating_sub(most))..end?)
}

/// glibc keeps a thread's descriptor at the top of its stack, in the same mapping.
fn stack_below_descriptor() -> Option<Range<usize>> {
    // SAFETY: the call has no preconditions.
    let descriptor = unsafe { libc::pthread_self() } as usize;
    let mut stack = None;
    let visit = |extent: crate::sys::Extent| {
        if (extent.addr..extent.end()).contains(&descriptor) {
            stack = Some(extent.addr..descriptor);
        }
    };
    file::privately(|files| smaps::for_each_extent(files, visit))?;
    stack
}

fn stack_of_pthread() -> Option<Range<usize>> {
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the outputs are live, and the attributes are used only once they have been filled in.
    unsafe {
        let mut attributes = std::mem::zeroed();
        (libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0).then_some(())?;
        libc::pthread_attr_getstack(&raw const attributes, &raw mut start, &raw mut len);
        libc::pthread_attr_destroy(&raw mut attributes);
    }
    Some(start as usize..start as usize + len)
}
