//! The thread-local words that an allocation may touch.
//!
//! A compiler takes the address of a thread-local to stay the same throughout a function. That is wrong for a fiber
//! that moves to another thread, which would go on using its old thread's cache. So no such address is ever inlined.
//! A word is reached in one of two ways:
//!
//! - In the program itself, and in the `malloc` library, it lies at a fixed offset from the thread pointer. Once that
//!   offset is known, assembly reads the word inline, and reads the thread pointer afresh each time.
//! - In any other shared library, a function that is never inlined asks the loader. So such a library takes none of
//!   the room at fixed offsets, of which the loader has enough for only a few.
#![allow(unsafe_code, reason = "reads words through the thread pointer")]

use core::cell::Cell;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::LocalKey;

use super::{Plain, nearby};

/// `N` words for each thread. They have no destructor, so they work while a thread exits.
pub(crate) struct ThreadWords<const N: usize> {
    /// The distance from the thread pointer, which may wrap around, or zero unless it is fixed and known.
    offset: AtomicUsize,
    key: &'static LocalKey<[Cell<*const ()>; N]>,
}

impl<const N: usize> ThreadWords<N> {
    /// The key has a `const` initialiser, and nothing else writes to it.
    pub const fn new(key: &'static LocalKey<[Cell<*const ()>; N]>) -> Self {
        Self { offset: AtomicUsize::new(0), key }
    }

    /// From now on the words are read inline.
    ///
    /// # Safety
    ///
    /// This crate's thread-local data lies at the same offset in every thread.
    #[inline(never)]
    pub unsafe fn fix_offset(&self) {
        if arch::HAS_THREAD_POINTER {
            let addr = self.key.with(|words| words.as_ptr().expose_provenance());
            self.offset.store(addr.wrapping_sub(thread_pointer()), Relaxed);
        }
    }

    /// A word's distance from the thread pointer, if that is fixed and known.
    #[inline(always)]
    pub fn offset_of(&self, index: usize) -> Option<usize> {
        let offset = self.offset.read();
        if offset != 0 && index < N { Some(offset.wrapping_add(index * size_of::<usize>())) } else { None }
    }

    /// A word, unless reading it would take a call. A fast path then leaves the work to its slow path.
    #[inline(always)]
    pub fn get_inline(&self, index: usize) -> Option<usize> {
        let Some(offset) = self.offset_of(index) else { return None };
        // SAFETY: a word lies at this offset in every thread.
        Some(unsafe { arch::read(offset) })
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> usize {
        if let Some(word) = self.get_inline(index) { word } else { self.get_by_loader(index) }
    }

    #[inline(always)]
    pub fn set(&self, index: usize, value: usize) {
        match self.offset_of(index) {
            // SAFETY: a word lies at this offset in every thread, and no reference to it outlives a call.
            Some(offset) => unsafe { arch::write(offset, value) },
            None => self.set_by_loader(index, value),
        }
    }

    #[inline(never)]
    extern "C" fn get_by_loader(&self, index: usize) -> usize {
        self.key.with(|words| words[index % N].get().expose_provenance())
    }

    #[inline(never)]
    extern "C" fn set_by_loader(&self, index: usize, value: usize) {
        self.key.with(|words| words[index % N].set(ptr::with_exposed_provenance(value)));
    }
}

/// The words that start as zero. They share one block, so that their offset is learnt once: asking the loader later
/// could call `malloc`. The module that uses a word says what it holds.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "some are for features")]
pub(crate) enum ThreadWord {
    Cache,
    ForkBlockers,
    UrgentForks,
    IsInCCall,
    UncachedFrees,
    Enrolment,
    HasMadeFirstCall,
    IsBackground,
    IsLookingUp,
    Number,
    HasAskedForNumber,
    RecentHeap,
    RecentBins,
    PoolThreadId,
    PoolRegionHolds,
    RandomState,
    StackStart,
    StackEnd,
}

const COUNT: usize = ThreadWord::StackEnd as usize + 1;

std::thread_local!(static KEY: [Cell<*const ()>; COUNT] = const { [const { Cell::new(ptr::null()) }; _] });
static WORDS: ThreadWords<COUNT> = ThreadWords::new(&KEY);

impl ThreadWord {
    /// # Safety
    ///
    /// As for `ThreadWords::fix_offset`.
    pub unsafe fn fix_offset() {
        // SAFETY: the caller vouches that the offset is the same in every thread.
        unsafe { WORDS.fix_offset() };
    }

    #[inline(always)]
    pub fn are_inline() -> bool {
        WORDS.offset_of(0).is_some()
    }

    /// This word and another, unless reading them would take a call.
    #[inline(always)]
    pub fn get_inline_with(self, other: Self) -> Option<[usize; 2]> {
        let first = nearby!(WORDS: ThreadWords<COUNT>).offset_of(0)?;
        // SAFETY: each word lies at this offset in every thread.
        Some(
            [self, other]
                .map(|word| unsafe { arch::read(first.wrapping_add(word as usize * size_of::<usize>())) }),
        )
    }

    #[inline(always)]
    pub fn get(self) -> usize {
        WORDS.get(self as usize)
    }

    #[inline(always)]
    pub fn set(self, value: usize) {
        WORDS.set(self as usize, value);
    }

    /// A signal handler that adds must take the same off again before it returns.
    #[inline(always)]
    pub fn add(self, amount: isize) {
        self.set(self.get().wrapping_add_signed(amount));
    }
}

pub(crate) use arch::thread_pointer;

/// `read` and `write` require that a word of this module lies at the offset. A read is not moved across a call,
/// such as a switch of fibers, since the compiler must assume that any call changes what it reads.
#[cfg(target_arch = "x86_64")]
mod arch {
    use core::arch::asm;

    pub const HAS_THREAD_POINTER: bool = true;

    #[inline(always)]
    pub fn thread_pointer() -> usize {
        // SAFETY: the ABI keeps the thread pointer in the word that it points to.
        unsafe { read(0) }
    }

    #[inline(always)]
    pub unsafe fn read(offset: usize) -> usize {
        let word;
        // SAFETY: a word lies there.
        unsafe {
            asm!("mov {}, fs:[{}]", lateout(reg) word, in(reg) offset, options(pure, readonly, nostack, preserves_flags));
        }
        word
    }

    #[inline(always)]
    pub unsafe fn write(offset: usize, word: usize) {
        // SAFETY: a word of the calling thread's lies there.
        unsafe { asm!("mov fs:[{}], {}", in(reg) offset, in(reg) word, options(nostack, preserves_flags)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    pub const HAS_THREAD_POINTER: bool = true;

    #[inline(always)]
    pub fn thread_pointer() -> usize {
        let pointer;
        // SAFETY: it reads a register. With `nomem` in place of `readonly`, the result would be reused after a call.
        unsafe {
            core::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(pure, readonly, nostack, preserves_flags));
        }
        pointer
    }

    #[inline(always)]
    pub unsafe fn read(offset: usize) -> usize {
        // SAFETY: a word lies there.
        unsafe { (thread_pointer().wrapping_add(offset) as *const usize).read() }
    }

    #[inline(always)]
    pub unsafe fn write(offset: usize, word: usize) {
        // SAFETY: a word of the calling thread's lies there.
        unsafe { (thread_pointer().wrapping_add(offset) as *mut usize).write_volatile(word) };
    }
}

/// No offset is ever fixed on other CPUs, so nothing calls these.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use crate::sys::OrAbort;

    pub const HAS_THREAD_POINTER: bool = false;

    pub fn thread_pointer() -> usize {
        None.or_abort("the CPU's thread pointer is known")
    }

    pub unsafe fn read(_: usize) -> usize {
        thread_pointer()
    }

    pub unsafe fn write(_: usize, _: usize) {
        thread_pointer();
    }
}
