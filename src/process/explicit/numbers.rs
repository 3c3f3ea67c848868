//! Gives each thread that uses an explicit heap the lowest free number, and takes it back at its exit.
//!
//! A thread's caches belong to its number. So an exit visits no heap, and a heap that is dropped visits no
//! thread. Until the number's next holder comes, a sweep treats its caches like those of any quiet thread.
//! A forked child never reuses the numbers of the threads that it lacks, which may have been inside a cache.

use core::ffi::c_void;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use super::recent;
use crate::sys::ThreadWord;
use crate::sys::thread::ExitHook;
use crate::tuning::MAX_NUMBERED_THREADS;

/// The number of every thread that has none. No cache has it.
pub(super) const NONE: usize = 0;

/// A bit for each number from one up.
static TAKEN: [AtomicU64; MAX_NUMBERED_THREADS / 64] = [const { AtomicU64::new(0) }; _];
/// The threads of this process that have a number.
static HOLDERS: AtomicUsize = AtomicUsize::new(0);
static EXIT_HOOK: ExitHook = ExitHook::new(give_back);

#[inline(always)]
pub(super) fn current() -> usize {
    ThreadWord::Number.get() % MAX_NUMBERED_THREADS
}

/// It is `NONE` for a thread that is exiting, and where all numbers were taken.
#[inline]
pub(super) fn current_or_new() -> usize {
    match current() {
        NONE => take(),
        number => number,
    }
}

#[cold]
fn take() -> usize {
    if ThreadWord::HasAskedForNumber.get() != 0 {
        return NONE;
    }
    ThreadWord::HasAskedForNumber.set(1);
    if !EXIT_HOOK.arm() {
        return NONE;
    }
    let found = TAKEN.iter().enumerate().find_map(|(index, word)| {
        // Acquire: the caches are as the number's last holder left them.
        let before = word.fetch_update(Acquire, Relaxed, |bits| Some(bits | bits.checked_add(1)?)).ok()?;
        Some(index * 64 + before.trailing_ones() as usize + 1)
    });
    // The last bit's number is out of range, so that bit stays set for good.
    ThreadWord::Number.set(found.filter(|&number| number < MAX_NUMBERED_THREADS).unwrap_or(NONE));
    HOLDERS.fetch_add(usize::from(current() != NONE), Relaxed);
    current()
}

pub(in crate::process) fn holders() -> usize {
    HOLDERS.load(Relaxed)
}

pub(in crate::process) fn has_no_other_holder() -> bool {
    HOLDERS.load(Relaxed) <= usize::from(current() != NONE)
}

/// For a forked child.
pub(in crate::process) fn forget_other_holders() {
    HOLDERS.store(usize::from(current() != NONE), Relaxed);
}

extern "C" fn give_back(_: *mut c_void) {
    recent::forget();
    if let Some(bit) = current().checked_sub(1) {
        ThreadWord::Number.set(NONE);
        TAKEN[bit / 64].fetch_and(!(1 << (bit % 64)), Release);
        HOLDERS.fetch_sub(1, Relaxed);
        crate::process::ending::end_helpers_if_last();
    }
}
