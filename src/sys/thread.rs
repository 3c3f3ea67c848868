//! Threads without `std`: futexes, clocks, exit hooks and a process-wide fence.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::AtomicU32;

use super::errno::{checked, preserving};

const MEMBARRIER_PRIVATE_EXPEDITED: c_int = 1 << 3;
const MEMBARRIER_REGISTER_PRIVATE_EXPEDITED: c_int = 1 << 4;

fn futex(word: &AtomicU32, operation: c_int, value: u32, timeout_us: Option<u64>) {
    let timeout = timeout_us
        .map(|us| libc::timespec { tv_sec: (us / 1_000_000) as _, tv_nsec: (us % 1_000_000 * 1000) as _ });
    let (operation, timeout) =
        (operation | libc::FUTEX_PRIVATE_FLAG, timeout.as_ref().map_or(ptr::null(), ptr::from_ref));
    // SAFETY: the word and the timeout are live, and neither operation writes to them.
    preserving(|| unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, timeout) });
}

/// Sleeps while `word` holds `expected`. May return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout_ms: Option<u64>) {
    futex(word, libc::FUTEX_WAIT, expected, timeout_ms.map(|ms| ms * 1000));
}

pub(crate) fn futex_wake_one(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1, None);
}

/// Unlike `nanosleep`, this is no cancellation point.
pub(crate) fn sleep_us(us: u64) {
    futex(&AtomicU32::new(0), libc::FUTEX_WAIT, 0, Some(us));
}

/// Makes every running thread of the process execute a full fence, if the kernel will.
pub(crate) fn fence_all() -> bool {
    let membarrier = |command: c_int| {
        // SAFETY: the call touches no memory.
        checked(|| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } as isize).is_ok()
    };
    membarrier(MEMBARRIER_PRIVATE_EXPEDITED)
        || (membarrier(MEMBARRIER_REGISTER_PRIVATE_EXPEDITED) && membarrier(MEMBARRIER_PRIVATE_EXPEDITED))
}

fn read_clock_us(clock: libc::clockid_t) -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the output is live. The monotonic clocks always exist, so `errno` is not set.
    unsafe { libc::clock_gettime(clock, &raw mut now) };
    now.tv_sec as u64 * 1_000_000 + now.tv_nsec as u64 / 1000
}

pub(crate) fn now_ms() -> u64 {
    read_clock_us(libc::CLOCK_MONOTONIC_COARSE) / 1000
}

pub(crate) fn now_us() -> u64 {
    read_clock_us(libc::CLOCK_MONOTONIC)
}

/// How long the threads of the process other than the calling one have run.
pub(super) fn others_cpu_us() -> u64 {
    let [all, own] =
        preserving(|| [libc::CLOCK_PROCESS_CPUTIME_ID, libc::CLOCK_THREAD_CPUTIME_ID].map(read_clock_us)).0;
    all.saturating_sub(own)
}

pub(crate) fn current_cpu() -> Option<usize> {
    // SAFETY: the call has no preconditions.
    checked(|| unsafe { libc::sched_getcpu() } as isize).ok()
}

/// The kernel's id of the calling thread.
pub(crate) fn id() -> u32 {
    // SAFETY: the call has no preconditions, and does not fail.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Whether the kernel still counts a thread as one of this process's. It does so for a moment even
/// after `pthread_join` has returned.
pub(crate) fn exists(id: u32) -> bool {
    // SAFETY: signal zero is only a check, and nothing is sent.
    checked(|| unsafe { libc::syscall(libc::SYS_tgkill, super::process::id(), id, 0) } as isize).is_ok()
}

/// A function that runs when a thread that has armed it exits, after its `thread_local!` drops.
#[derive(Clone, Copy)]
pub(crate) struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    pub fn new(on_exit: extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: the output is live, and the destructor is a safe function.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(on_exit)) } == 0).then_some(Self(key))
    }

    pub fn arm(self) -> bool {
        // SAFETY: the key is never deleted, and the value is never read through.
        preserving(|| unsafe { libc::pthread_setspecific(self.0, ptr::dangling()) }).0 == 0
    }
}
