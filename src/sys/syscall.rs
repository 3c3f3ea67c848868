//! System calls that no other library can hook.
//!
//! A preloaded library such as faketime replaces the C library's wrappers, `syscall` among them. Its versions may
//! allocate, which would deadlock under one of the heap's locks. The instruction itself also leaves `errno` alone,
//! and is no cancellation point.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::c_long;

use super::Errno;

/// Makes the call `libc::$number`. It is as unsafe as that call.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)* $(,)?) => {
        $crate::sys::syscall::with_arguments(libc::$number, [$($argument as usize),*])
    };
}

pub(super) use syscall;

/// The kernel returns an error as a number from -4095 to -1.
const MAX_ERRNO: isize = 4095;

pub(super) fn decode(result: isize) -> Result<usize, Errno> {
    if (-MAX_ERRNO..0).contains(&result) { Err(Errno(-result as i32)) } else { Ok(result as usize) }
}

/// # Safety
///
/// The arguments meet the needs of this system call.
#[inline(always)]
pub(super) unsafe fn with_arguments<const N: usize>(
    number: c_long,
    given: [usize; N],
) -> Result<usize, Errno> {
    let mut all = [0; 6];
    all[..N].copy_from_slice(&given);
    // SAFETY: the caller vouches for the arguments, and the kernel ignores those that a call does not have.
    unsafe { enter_kernel(number, all) }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn enter_kernel(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize, Errno> {
    let result;
    // SAFETY: the caller vouches for the arguments, and the kernel changes only these registers.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack, preserves_flags),
        );
    }
    decode(result)
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
unsafe fn enter_kernel(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize, Errno> {
    let result;
    // SAFETY: the caller vouches for the arguments, and the kernel changes only the first register.
    unsafe {
        core::arch::asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a as isize => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack, preserves_flags),
        );
    }
    decode(result)
}

/// The heap is not `malloc` on other CPUs, so a hook's allocations do not come back to it.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
unsafe fn enter_kernel(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> Result<usize, Errno> {
    // SAFETY: the caller vouches for the arguments.
    super::errno::checked(|| unsafe { libc::syscall(number, a, b, c, d, e, f) } as isize)
}
