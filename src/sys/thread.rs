//! Threads without `std`: futexes, clocks, exit hooks and a process-wide fence.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize};

use super::errno::preserving;
use super::libc_own;
use super::syscall::syscall;

const MEMBARRIER_PRIVATE_EXPEDITED: c_int = 1 << 3;
const MEMBARRIER_REGISTER_PRIVATE_EXPEDITED: c_int = 1 << 4;

fn futex(word: &AtomicU32, operation: c_int, value: u32, timeout_us: Option<u64>) {
    let timeout = timeout_us
        .map(|us| libc::timespec { tv_sec: (us / 1_000_000) as _, tv_nsec: (us % 1_000_000 * 1000) as _ });
    let (operation, timeout) =
        (operation | libc::FUTEX_PRIVATE_FLAG, timeout.as_ref().map_or(ptr::null(), ptr::from_ref));
    // SAFETY: the word and the timeout are live, and neither operation writes to them.
    let _ = unsafe { syscall!(SYS_futex, word.as_ptr(), operation, value, timeout) };
}

/// Sleeps while `word` holds `expected`. May return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout_ms: Option<u64>) {
    futex(word, libc::FUTEX_WAIT, expected, timeout_ms.map(|ms| ms * 1000));
}

pub(crate) fn futex_wake_one(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1, None);
}

#[cfg(feature = "malloc")]
pub(crate) fn futex_wake_all(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX.cast_unsigned(), None);
}

/// Returns the mask before. Unlike `pthread_sigmask`, this reaches the C library's own signals too.
pub(crate) fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both sets are live, and have the stated size.
    let _ = unsafe {
        syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const mask, &raw mut before, size_of_val(&mask))
    };
    before
}

/// Unlike `nanosleep`, this is no cancellation point.
pub(crate) fn sleep_us(us: u64) {
    futex(&AtomicU32::new(0), libc::FUTEX_WAIT, 0, Some(us));
}

/// Makes every running thread of the process execute a full fence, if the kernel will.
pub(crate) fn fence_all() -> bool {
    let membarrier = |command: c_int| {
        // SAFETY: the call touches no memory.
        unsafe { syscall!(SYS_membarrier, command) }.is_ok()
    };
    membarrier(MEMBARRIER_PRIVATE_EXPEDITED)
        || (membarrier(MEMBARRIER_REGISTER_PRIVATE_EXPEDITED) && membarrier(MEMBARRIER_PRIVATE_EXPEDITED))
}

fn read_clock_us(clock: libc::clockid_t) -> u64 {
    let now = libc_own::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

pub(crate) fn now_ms() -> u64 {
    read_clock_us(libc::CLOCK_MONOTONIC_COARSE) / 1000
}

pub(crate) fn now_us() -> u64 {
    read_clock_us(libc::CLOCK_MONOTONIC)
}

pub(crate) fn current_cpu() -> Option<usize> {
    libc_own::sched_getcpu().ok()
}

/// The kernel's id of the calling thread.
pub(crate) fn id() -> u32 {
    // SAFETY: the call has no preconditions, and does not fail.
    unsafe { syscall!(SYS_gettid) }.unwrap_or(0) as u32
}

/// In a forked child, the main thread is the one that has forked.
pub(crate) fn is_main() -> bool {
    has_always_been_alone() || id() == super::process::id().cast_unsigned()
}

/// Whether glibc knows that the process has never made a thread. That takes no system call. It is false where that is unknown.
pub(crate) fn has_always_been_alone() -> bool {
    #[allow(unused_mut, reason = "other targets have no flag")]
    let mut flag = 0usize;
    // The reference is weak, since glibc has had the flag only from 2.32. Stable Rust has that only in assembly.
    // SAFETY: it reads an entry of the global offset table.
    #[cfg(all(target_env = "gnu", target_arch = "x86_64"))]
    unsafe {
        core::arch::asm!(
            ".weak __libc_single_threaded",
            "mov {0}, qword ptr [rip + __libc_single_threaded@GOTPCREL]",
            inout(reg) flag,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    // SAFETY: the address is null or that of glibc's byte, which changes only while the process has one thread.
    unsafe { (flag as *const AtomicU8).as_ref() }.is_some_and(|flag| flag.load(Relaxed) != 0)
}

/// Whether the kernel still counts a thread as one of this process's. It does so for a moment even
/// after `pthread_join` has returned.
pub(crate) fn exists(id: u32) -> bool {
    // SAFETY: signal zero is only a check, and nothing is sent.
    unsafe { syscall!(SYS_tgkill, super::process::id(), id, 0) }.is_ok()
}

/// A function that runs when a thread that has armed it exits, after its `thread_local!` drops.
pub(crate) struct ExitHook {
    /// One more than the key, or zero until the first thread arms the hook.
    key: AtomicUsize,
    on_exit: extern "C" fn(*mut c_void),
}

impl ExitHook {
    pub const fn new(on_exit: extern "C" fn(*mut c_void)) -> Self {
        Self { key: AtomicUsize::new(0), on_exit }
    }

    /// The C library may allocate for this, so the caller holds no lock.
    pub fn arm(&self) -> bool {
        let key = self.key.load(Acquire).checked_sub(1).or_else(|| self.create_key());
        let Some(key) = key else { return false };
        // SAFETY: a key that was stored is never deleted, and the value is never read through.
        preserving(|| unsafe { libc::pthread_setspecific(key as _, ptr::dangling()) }).0 == 0
    }

    fn create_key(&self) -> Option<usize> {
        let mut key = 0;
        // SAFETY: the output is live, and the destructor is a safe function.
        if unsafe { libc::pthread_key_create(&raw mut key, Some(self.on_exit)) } != 0 {
            return None;
        }
        match self.key.compare_exchange(0, key as usize + 1, AcqRel, Acquire) {
            Ok(_) => Some(key as usize),
            Err(stored) => {
                // SAFETY: another thread has come first, so no thread has used this key.
                unsafe { libc::pthread_key_delete(key) };
                Some(stored - 1)
            }
        }
    }
}
