//! A stack of the heap's own, for the rare work that needs more than a coroutine or a small thread can spare.
//!
//! Signals are blocked meanwhile. A collector that stops threads with a signal scans from their stack pointer, and
//! must not find it here.
#![allow(unsafe_code, reason = "switches stacks, and starts a bare thread")]

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::syscall::syscall;
use super::{Access, Backing, Errno, Extent, memory, thread};

/// In bytes. That is room for reading a file, which takes up to 8 KiB, and for the frame of a sandbox's signal.
const SHORT: usize = 32 << 10;
/// In bytes. That is room for `pthread_create` with a tool's hook around it and a profile's sample inside it.
const LONG: usize = 128 << 10;

#[repr(align(16))]
struct Room(UnsafeCell<MaybeUninit<[u8; SHORT]>>);

// SAFETY: only the thread that has set `IS_TAKEN` uses the bytes.
unsafe impl Sync for Room {}

/// Any thread that finds this taken maps a stack for the occasion. It is short, since `mlockall` counts it.
static FIRST: Room = Room(UnsafeCell::new(MaybeUninit::uninit()));
static IS_TAKEN: AtomicBool = AtomicBool::new(false);
/// The kernel's id of the last bare thread, or zero.
static LAST_THREAD: AtomicU32 = AtomicU32::new(0);

type Work<'a> = &'a mut dyn FnMut();

unsafe extern "C" fn call(work: *mut Work<'_>) {
    // SAFETY: the closure's owner waits until this has returned.
    unsafe { (*work)() }
}

pub(super) struct SideStack {
    extent: Extent,
    /// The thread's signal mask before.
    mask: u64,
}

impl SideStack {
    /// For the heap's own code.
    pub fn take() -> Option<Self> {
        if IS_TAKEN.swap(true, Acquire) {
            return Self::mapped();
        }
        Some(Self::on(Extent::new(FIRST.0.get() as usize, SHORT)))
    }

    /// A longer one, for calls into other code.
    pub fn mapped() -> Option<Self> {
        let addr = memory::map(0, LONG, 1, Backing::Small, Access::Now).ok()?;
        Some(Self::on(Extent::new(addr, LONG)))
    }

    fn on(extent: Extent) -> Self {
        // A sandbox may answer a system call with SIGSYS, which kills if it is blocked.
        Self { extent, mask: thread::set_signal_mask(!(1 << (libc::SIGSYS - 1))) }
    }

    /// Runs `work` on the calling thread. A panic in it aborts.
    pub fn run<R>(self, work: impl FnOnce() -> R) -> Option<R> {
        let (mut work, mut result) = (Some(work), None);
        let mut erased: Work<'_> = &mut || result = work.take().map(|work| work());
        // SAFETY: the stack is this value's, and the closure outlives the call.
        unsafe { arch::call_on(&raw mut erased, call, self.extent.end()) };
        result
    }

    /// Runs `work` on a thread that the C library does not know of, and waits for it.
    ///
    /// That thread uses the caller's thread-local data, while the caller waits. `work` must not allocate, take a
    /// lock of the C library's, or ask it which thread this is.
    pub fn run_on_bare_thread<R>(self, work: impl FnOnce() -> R) -> Option<R> {
        let (mut work, mut result) = (Some(work), None);
        let mut erased: Work<'_> = &mut || result = work.take().map(|work| work());
        // The kernel sets this word before the thread starts, and clears it when the thread has left its stack.
        let id = AtomicU32::new(0);
        // SAFETY: the stack is this value's. Signals are blocked, so nothing ends the wait below before the thread
        // has done with the closure and the word.
        let started = unsafe { arch::clone(&raw mut erased, self.extent.end(), &id) };
        LAST_THREAD.store(started.ok()? as u32, Relaxed);
        while let running @ 1.. = id.load(Acquire) {
            // SAFETY: the word is live. The kernel's wake-up is not private, so neither is this wait.
            let _ = unsafe { syscall!(SYS_futex, id.as_ptr(), libc::FUTEX_WAIT, running) };
        }
        result
    }
}

impl Drop for SideStack {
    fn drop(&mut self) {
        if self.extent.addr == FIRST.0.get() as usize {
            IS_TAKEN.store(false, Release);
        } else {
            // SAFETY: `mapped` has mapped the stack, and nothing runs on it now.
            let _ = unsafe { memory::unmap(self.extent) };
        }
        thread::set_signal_mask(self.mask);
    }
}

/// For a forked child, which lacks any thread that had the stack.
pub(crate) fn forget_other_threads() {
    IS_TAKEN.store(false, Relaxed);
}

/// Whether the kernel still counts the last bare thread, as it does for a moment after its work.
pub(crate) fn has_bare_thread() -> bool {
    let id = LAST_THREAD.load(Relaxed);
    if id != 0 && !thread::exists(id) {
        // Another thread could get the same id.
        let _ = LAST_THREAD.compare_exchange(id, 0, Relaxed, Relaxed);
    }
    LAST_THREAD.load(Relaxed) != 0
}

/// The flags of `pthread_create`. Sandboxes and emulators may accept no others.
const THREAD_FLAGS: c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

type Entry = unsafe extern "C" fn(*mut Work<'_>);

/// Each function requires that `top` is the aligned end of an unused stack, and that `work` stays live.
#[cfg(target_arch = "x86_64")]
mod arch {
    use super::{AtomicU32, Entry, Errno, THREAD_FLAGS, Work, call};
    use crate::sys::{syscall, thread_word};

    #[unsafe(naked)]
    pub unsafe extern "C" fn call_on(work: *mut Work<'_>, entry: Entry, top: usize) {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "push rbp",
            ".cfi_def_cfa_offset 16",
            ".cfi_offset rbp, -16",
            "mov rbp, rsp",
            ".cfi_def_cfa_register rbp",
            "mov rsp, rdx",
            "call rsi",
            "leave",
            ".cfi_def_cfa rsp, 8",
            "ret",
            ".cfi_endproc",
        );
    }

    pub unsafe fn clone(work: *mut Work<'_>, top: usize, id: &AtomicU32) -> Result<usize, Errno> {
        let result;
        // SAFETY: the new thread runs on its own stack, and exits without leaving this block.
        unsafe {
            core::arch::asm!(
                "syscall",
                "test rax, rax",
                "jnz 2f",
                "xor ebp, ebp",
                "mov rdi, r12",
                "call r13",
                "xor edi, edi",
                "mov eax, {exit}",
                "syscall",
                "ud2",
                "2:",
                exit = const libc::SYS_exit,
                inlateout("rax") libc::SYS_clone as isize => result,
                in("rdi") THREAD_FLAGS as usize, in("rsi") top, in("rdx") id.as_ptr(), in("r10") id.as_ptr(),
                in("r8") thread_word::thread_pointer(), in("r12") work, in("r13") call as Entry,
                out("rcx") _, out("r11") _,
                options(nostack),
            );
        }
        syscall::decode(result)
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use super::{AtomicU32, Entry, Errno, THREAD_FLAGS, Work, call};
    use crate::sys::{syscall, thread_word};

    #[unsafe(naked)]
    pub unsafe extern "C" fn call_on(work: *mut Work<'_>, entry: Entry, top: usize) {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, -16]!",
            ".cfi_def_cfa_offset 16",
            ".cfi_offset x29, -16",
            ".cfi_offset x30, -8",
            "mov x29, sp",
            ".cfi_def_cfa_register x29",
            "mov sp, x2",
            "blr x1",
            "mov sp, x29",
            "ldp x29, x30, [sp], 16",
            ".cfi_def_cfa sp, 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "ret",
            ".cfi_endproc",
        );
    }

    pub unsafe fn clone(work: *mut Work<'_>, top: usize, id: &AtomicU32) -> Result<usize, Errno> {
        let result;
        // SAFETY: the new thread runs on its own stack, and exits without leaving this block.
        unsafe {
            core::arch::asm!(
                "svc 0",
                "cbnz x0, 2f",
                "mov x29, xzr",
                "mov x0, x9",
                "blr x10",
                "mov x0, xzr",
                "mov x8, {exit}",
                "svc 0",
                "udf 0",
                "2:",
                exit = const libc::SYS_exit,
                in("x8") libc::SYS_clone,
                inlateout("x0") THREAD_FLAGS as isize => result,
                in("x1") top, in("x2") id.as_ptr(), in("x3") thread_word::thread_pointer(), in("x4") id.as_ptr(),
                in("x9") work, in("x10") call as Entry,
                options(nostack),
            );
        }
        syscall::decode(result)
    }
}

/// On other CPUs the calling thread stays on its own stack.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use core::ffi::{c_int, c_void};

    use super::{AtomicU32, Entry, Errno, THREAD_FLAGS, Work, call};

    pub unsafe fn call_on(work: *mut Work<'_>, entry: Entry, _top: usize) {
        // SAFETY: the closure is live.
        unsafe { entry(work) }
    }

    pub unsafe fn clone(work: *mut Work<'_>, top: usize, id: &AtomicU32) -> Result<usize, Errno> {
        extern "C" fn start(work: *mut c_void) -> c_int {
            // SAFETY: `clone` below passes the closure, which is live.
            unsafe { call(work.cast()) };
            0
        }
        let (flags, id) = (THREAD_FLAGS & !libc::CLONE_SETTLS, id.as_ptr());
        // SAFETY: the new thread runs on its own stack, and the word outlives it.
        let clone = || unsafe { libc::clone(start, top as *mut c_void, flags, work.cast(), id, 0usize, id) };
        crate::sys::errno::checked(|| clone() as isize)
    }
}
