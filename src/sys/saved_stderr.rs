//! A copy of standard error, since many C programs close theirs as they exit.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::c_int;
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

use super::syscall::syscall;
use super::{file, report};

/// Scripts name descriptors such as 200, and bash does not let them replace one that is closed on `exec`.
const DESCRIPTOR: c_int = 1000;

pub(crate) struct SavedStderr {
    descriptor: AtomicI32,
    file: (u64, u64),
}

/// The device and the inode.
fn file_of(descriptor: c_int) -> Option<(u64, u64)> {
    file::status(descriptor, c"").ok().map(|status| (status.st_dev, status.st_ino))
}

impl SavedStderr {
    pub fn new() -> Option<Self> {
        // SAFETY: the call takes no pointer.
        let copy = unsafe { syscall!(SYS_fcntl, libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, DESCRIPTOR) };
        let descriptor = copy.ok()? as c_int;
        Some(Self { descriptor: descriptor.into(), file: file_of(descriptor)? })
    }

    /// The program may have closed the copy, and put another file in its place.
    fn if_still_ours(&self, descriptor: c_int) -> Option<c_int> {
        (file_of(descriptor) == Some(self.file)).then_some(descriptor)
    }

    pub fn write_if_stderr_is_closed(&self, bytes: &[u8]) {
        if file_of(libc::STDERR_FILENO).is_none() {
            self.if_still_ours(self.descriptor.load(Relaxed)).inspect(|&copy| report::write(copy, bytes));
        }
    }

    pub fn close(&self) {
        if let Some(copy) = self.if_still_ours(self.descriptor.swap(-1, Relaxed)) {
            // SAFETY: the descriptor is this value's, and is not used again.
            let _ = unsafe { syscall!(SYS_close, copy) };
        }
    }
}
