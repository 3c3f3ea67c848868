//! Messages to standard error, built on the stack.
#![allow(unsafe_code, reason = "system calls")]

use core::fmt::{self, Write};

use super::Errno;
use super::errno::checked;
use crate::text::Line;

pub(crate) fn write_stderr(bytes: &[u8]) {
    write(libc::STDERR_FILENO, bytes);
}

fn write(descriptor: libc::c_int, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the bytes are readable for their length.
        match checked(|| unsafe { libc::syscall(libc::SYS_write, descriptor, start, len) } as isize) {
            Err(Errno(libc::EINTR)) => {}
            Ok(0) | Err(_) => return,
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
        }
    }
}

/// Prints one line.
pub(crate) fn warn(message: fmt::Arguments<'_>) {
    let mut line = Line::new();
    let _ = write!(line, "megablock: {message}");
    line.end_line();
    write_stderr(line.as_bytes());
}

/// Prints one line and ends the process without unwinding.
#[cold]
pub(crate) fn abort(message: fmt::Arguments<'_>) -> ! {
    warn(message);
    // SAFETY: the call has no preconditions.
    unsafe { libc::abort() }
}

/// A copy of standard error. Many C programs close theirs as they exit.
#[cfg(feature = "malloc")]
pub(crate) struct SavedStderr {
    descriptor: libc::c_int,
    file: (u64, u64),
}

#[cfg(feature = "malloc")]
impl SavedStderr {
    /// The device and the inode.
    fn file_of(descriptor: libc::c_int) -> Option<(u64, u64)> {
        // SAFETY: the record may be zeroed, and is live.
        unsafe {
            let mut status: libc::stat = core::mem::zeroed();
            checked(|| libc::fstat(descriptor, &raw mut status) as isize).ok()?;
            Some((status.st_dev, status.st_ino))
        }
    }

    pub fn new() -> Option<Self> {
        /// Shells give out the descriptors below this.
        const LOWEST: libc::c_int = 200;
        // SAFETY: the call takes no pointer.
        let copy =
            checked(|| unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, LOWEST) } as isize);
        let descriptor = copy.ok()? as libc::c_int;
        Some(Self { descriptor, file: Self::file_of(descriptor)? })
    }

    /// Writes only if standard error is closed, and the program has not put another file in the copy's place.
    pub fn write_if_closed(&self, bytes: &[u8]) {
        if Self::file_of(libc::STDERR_FILENO).is_none() && Self::file_of(self.descriptor) == Some(self.file) {
            write(self.descriptor, bytes);
        }
    }
}
