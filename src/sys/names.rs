//! Names mappings, so that `/proc/PID/maps` and `megablock inspect` tell them from the program's others.
//!
//! That needs Linux 5.17 and `CONFIG_ANON_VMA_NAME`. A name stays with its mapping through `mremap`,
//! `madvise` and `fork`, and neighbours merge only if their names are equal.
#![allow(unsafe_code, reason = "a system call")]

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::syscall::syscall;
use super::{Errno, Extent};

pub(super) const HEAP: &CStr = c"megablock heap";
#[cfg(feature = "dma")]
pub(super) const POOL: &CStr = c"megablock pool";
pub(super) const METADATA: &CStr = c"megablock metadata";

static IS_STOPPED: AtomicBool = AtomicBool::new(false);

/// Makes `set` do nothing from now on, in the whole process.
pub(super) fn stop() {
    IS_STOPPED.store(true, Relaxed);
}

/// Names anonymous memory. That excludes hugetlb, which the kernel keeps in a file.
pub(super) fn set(extent: Extent, name: &CStr) {
    if IS_STOPPED.load(Relaxed) {
        return;
    }
    let request = libc::PR_SET_VMA_ANON_NAME as usize;
    // SAFETY: the name is a live C string, which the kernel copies. No contents change.
    match unsafe { syscall!(SYS_prctl, libc::PR_SET_VMA, request, extent.addr, extent.len, name.as_ptr()) } {
        // A shortage of kernel memory or of mappings may pass.
        Ok(_) | Err(Errno(libc::ENOMEM | libc::EAGAIN)) => {}
        // A kernel without the feature answers EINVAL, and a seccomp filter whatever it likes.
        Err(_) => stop(),
    }
}
