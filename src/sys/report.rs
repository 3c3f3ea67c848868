//! Messages to standard error, built on the stack.
#![allow(unsafe_code, reason = "system calls")]

use core::fmt::{self, Write};

use super::Errno;
use super::errno::checked;

const CAPACITY: usize = 256;

/// A short text. What does not fit is dropped.
pub(crate) struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
}

pub(crate) type Line = Text<CAPACITY>;

impl<const N: usize> Text<N> {
    pub const fn new() -> Self {
        Self { bytes: [0; N], len: 0 }
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    pub fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(self.len) {
            *slot = byte;
            self.len += 1;
        }
    }
}

impl<const N: usize> Write for Text<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| self.push(byte));
        Ok(())
    }
}

pub(crate) fn write_stderr(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let (start, len) = (bytes.as_ptr(), bytes.len());
        // SAFETY: the bytes are readable for their length.
        match checked(|| unsafe { libc::syscall(libc::SYS_write, libc::STDERR_FILENO, start, len) } as isize)
        {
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
    line.len = line.len.min(CAPACITY - 1);
    line.push(b'\n');
    write_stderr(line.as_bytes());
}

/// Prints one line and ends the process without unwinding.
#[cold]
pub(crate) fn abort(message: fmt::Arguments<'_>) -> ! {
    warn(message);
    // SAFETY: the call has no preconditions.
    unsafe { libc::abort() }
}
