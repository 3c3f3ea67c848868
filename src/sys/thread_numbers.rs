//! Gives each thread that uses an explicit heap or a pool the lowest free number, and takes it back at its exit.
//!
//! A thread's caches belong to its number. So an exit visits no heap or pool, and one of those that is dropped visits
//! no thread. The number's next holder inherits the caches, which until then are like those of any quiet thread.
//! A forked child never reuses the numbers of the threads that it lacks, which may have been inside a cache.

use core::ffi::c_void;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::thread::ExitHook;
use super::thread_word::ThreadWord;

/// All numbers are below this. A thread that finds them taken has no cache, and takes a lock in each call.
pub(crate) const COUNT: usize = 1 << 15;

/// The number of every thread that has none. No cache has it.
pub(crate) const NONE: usize = 0;

/// A bit for each number from one up.
static TAKEN: [AtomicU64; COUNT / 64] = [const { AtomicU64::new(0) }; _];
static EXIT_HOOK: ExitHook = ExitHook::new(give_back);

#[inline(always)]
pub(crate) fn current() -> usize {
    ThreadWord::Number.get() % COUNT
}

/// It is `NONE` for a thread that is exiting, and where all numbers were taken.
#[inline]
pub(crate) fn current_or_new() -> usize {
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
    ThreadWord::Number.set(found.filter(|&number| number < COUNT).unwrap_or(NONE));
    current()
}

/// Whether no thread has this number. If so, the caller sees all that its last holder did, and its next holder
/// sees all that the caller has done.
#[cfg(feature = "dma")]
pub(crate) fn is_unheld(number: usize) -> bool {
    let Some(bit) = number.checked_sub(1) else { return false };
    TAKEN[bit / 64].fetch_or(0, core::sync::atomic::Ordering::AcqRel) & 1 << (bit % 64) == 0
}

extern "C" fn give_back(_: *mut c_void) {
    // These words are short cuts to the number's caches.
    ThreadWord::RecentHeap.set(0);
    ThreadWord::PoolThreadId.set(0);
    if let Some(bit) = current().checked_sub(1) {
        ThreadWord::Number.set(NONE);
        TAKEN[bit / 64].fetch_and(!(1 << (bit % 64)), Release);
    }
}
