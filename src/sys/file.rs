//! Reads the kernel's small text files with buffers on the stack.
//!
//! The calls are raw, since the C library's wrappers are cancellation points.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{CStr, c_int};
use core::fmt::{self, Write};

use super::Errno;
use super::errno::checked;
use crate::text::Text;

/// Room for the deep cgroup paths of container runtimes. A longer path counts as missing.
const MAX_PATH: usize = 1024;

/// A file that is open for reading.
pub(crate) struct File(c_int);

impl File {
    pub fn open(path: &CStr) -> Result<Self, Errno> {
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the path is a live C string.
        checked(|| unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) } as isize)
            .map(|descriptor| Self(descriptor as c_int))
    }

    pub fn read(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        loop {
            // SAFETY: the buffer is writable for its length.
            match checked(|| unsafe { libc::syscall(libc::SYS_read, self.0, start, len) } as isize) {
                Err(Errno(libc::EINTR)) => {}
                result => return result,
            }
        }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<usize, Errno> {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the buffer is writable for its length.
        checked(|| unsafe { libc::syscall(libc::SYS_pread64, self.0, start, len, offset) } as isize)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours and is not used again.
        let _ = checked(|| unsafe { libc::syscall(libc::SYS_close, self.0) } as isize);
    }
}

/// The start of a short file in `/sys` or `/proc`, without surrounding white space.
pub(crate) fn read_line<'a>(path: fmt::Arguments<'_>, buffer: &'a mut [u8]) -> Option<&'a str> {
    let mut text = Text::<MAX_PATH>::new();
    write!(text, "{path}\0").ok()?;
    let path = CStr::from_bytes_with_nul(text.as_bytes()).ok()?;
    let len = File::open(path).ok()?.read(buffer).ok()?;
    core::str::from_utf8(buffer.get(..len)?).ok().map(str::trim)
}
