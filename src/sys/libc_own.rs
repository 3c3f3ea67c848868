//! The few calls that go through the C library's own code, past any library that has replaced it.
//!
//! The clocks and the CPU's number need no system call there. And UCX, Open MPI and libfabric patch that code of
//! `munmap`, `madvise` and `mremap`, to learn when memory that they have registered loses its pages. They would
//! otherwise send stale data. glibc's `malloc` runs the same patches under its locks, so those do not allocate.
//!
//! Until the constructor has found a function, its system call stands in. Before glibc 2.31, some of them crash
//! if they are called that early.
#![allow(unsafe_code, reason = "calls into the C library")]

use core::ffi::{CStr, c_int, c_void};
use core::mem::transmute;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::errno::checked;
use super::syscall::syscall;
use super::{Errno, Extent, elf};

/// The address of a function, or zero.
struct Function(AtomicUsize);

impl Function {
    fn get(&self) -> Option<usize> {
        Some(self.0.load(Relaxed)).filter(|&addr| addr != 0)
    }
}

static CLOCK_GETTIME: Function = Function(AtomicUsize::new(0));
static SCHED_GETCPU: Function = Function(AtomicUsize::new(0));
static MUNMAP: Function = Function(AtomicUsize::new(0));
static MADVISE: Function = Function(AtomicUsize::new(0));
static MREMAP: Function = Function(AtomicUsize::new(0));

/// Only a constructor may call this.
pub(crate) fn find_functions() {
    let all: [(&Function, &CStr, *const ()); _] = [
        (&CLOCK_GETTIME, c"clock_gettime", libc::clock_gettime as _),
        (&SCHED_GETCPU, c"sched_getcpu", libc::sched_getcpu as _),
        (&MUNMAP, c"munmap", libc::munmap as _),
        (&MADVISE, c"madvise", libc::madvise as _),
        (&MREMAP, c"mremap", libc::mremap as _),
    ];
    let in_glibc =
        elf::find_image(|image| image.is_glibc().then(|| all.map(|(_, name, _)| image.address_of(name))));
    for (index, (function, _, linked)) in all.into_iter().enumerate() {
        // Nothing is preloaded into a static program, and on musl a hook's `malloc` is not this heap.
        let addr = in_glibc.map_or(linked as usize, |found| found[index].unwrap_or(0));
        function.0.store(addr, Relaxed);
    }
}

/// A clock that cannot be read gives zero.
pub(super) fn clock_gettime(clock: libc::clockid_t) -> libc::timespec {
    type Call = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> c_int;
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the function has this type, and the output is live.
    let _ = unsafe {
        match CLOCK_GETTIME.get() {
            Some(addr) => checked(|| transmute::<usize, Call>(addr)(clock, &raw mut now) as isize),
            None => syscall!(SYS_clock_gettime, clock, &raw mut now),
        }
    };
    now
}

pub(super) fn sched_getcpu() -> Result<usize, Errno> {
    type Call = unsafe extern "C" fn() -> c_int;
    let mut cpu = 0u32;
    // SAFETY: the function has this type, and the output is live.
    unsafe {
        match SCHED_GETCPU.get() {
            Some(addr) => checked(|| transmute::<usize, Call>(addr)() as isize),
            None => syscall!(SYS_getcpu, &raw mut cpu).map(|_| cpu as usize),
        }
    }
}

/// # Safety
///
/// The caller owns the range, and nothing uses it again.
pub(super) unsafe fn munmap(Extent { addr, len }: Extent) -> Result<usize, Errno> {
    type Call = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
    // SAFETY: the function has this type, and the caller gives up the range.
    unsafe {
        match MUNMAP.get() {
            Some(code) => checked(|| transmute::<usize, Call>(code)(addr as _, len) as isize),
            None => syscall!(SYS_munmap, addr, len),
        }
    }
}

/// # Safety
///
/// If the advice destroys contents, the caller owns the range and has no use for them.
pub(super) unsafe fn madvise(Extent { addr, len }: Extent, advice: c_int) -> Result<usize, Errno> {
    type Call = unsafe extern "C" fn(*mut c_void, usize, c_int) -> c_int;
    // SAFETY: the function has this type, and the caller vouches for the advice.
    unsafe {
        match MADVISE.get() {
            Some(code) => checked(|| transmute::<usize, Call>(code)(addr as _, len, advice) as isize),
            None => syscall!(SYS_madvise, addr, len, advice),
        }
    }
}

/// # Safety
///
/// The caller owns the old range and, with `MREMAP_FIXED`, the target. If the range moves, nothing uses its old
/// addresses again.
pub(super) unsafe fn mremap(old: Extent, len: usize, flags: c_int, target: usize) -> Result<usize, Errno> {
    type Call = unsafe extern "C" fn(*mut c_void, usize, usize, c_int, ...) -> *mut c_void;
    // SAFETY: the function has this type, and the caller owns both ranges.
    unsafe {
        match MREMAP.get() {
            Some(code) => checked(|| {
                transmute::<usize, Call>(code)(old.addr as _, old.len, len, flags, target) as isize
            }),
            None => syscall!(SYS_mremap, old.addr, old.len, len, flags, target),
        }
    }
}
