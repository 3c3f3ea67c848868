//! Messages to standard error, built on the stack.
#![allow(unsafe_code, reason = "system calls")]

use core::fmt::{self, Write};

use super::Errno;
use super::syscall::syscall;
use crate::base::text::Line;

pub(crate) fn write_stderr(bytes: &[u8]) {
    write(libc::STDERR_FILENO, bytes);
}

pub(super) fn write(descriptor: libc::c_int, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the bytes are readable for their length.
        match unsafe { syscall!(SYS_write, descriptor, start, len) } {
            Err(Errno(libc::EINTR)) => {}
            Ok(0) | Err(_) => return,
            Ok(written) => bytes = bytes.get(written..).unwrap_or_default(),
        }
    }
}

/// Prints one line.
#[inline(never)]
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
