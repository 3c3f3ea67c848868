//! Reads the kernel's small text files, without a descriptor that the program could meet.
//!
//! A program may count on getting the lowest free descriptor, and may `dup2` onto any number. A file that the heap
//! had open then would shift the one, and the heap would close the other. So the heap opens files only through
//! [`Files`], and inside an allocation, a free or the helper it gets those from [`privately`].
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{CStr, c_int};
use core::fmt::{self, Write};

use super::side_stack::SideStack;
use super::syscall::syscall;
use super::{Errno, thread};
use crate::base::text::Text;

/// Room for the deep cgroup paths of container runtimes. A longer path counts as missing.
const MAX_PATH: usize = 1024;

/// The right to open files.
pub(crate) struct Files(());

/// Runs `read` where no other thread shares its descriptors, and no signal handler runs. It must not allocate.
///
/// With one thread that is the calling one. Otherwise a thread is made for the occasion, which takes some tens of
/// microseconds. The result is `None` if that cannot be had.
pub(crate) fn privately<R>(read: impl FnOnce(&Files) -> Option<R>) -> Option<R> {
    let mut read = Some(read);
    let mut result = None;
    run_privately(&mut |files| result = read.take().and_then(|read| read(files)));
    result
}

/// It is not generic, so that a program has one copy.
#[inline(never)]
fn run_privately(read: &mut dyn FnMut(&Files)) {
    // Without `/proc` the count is unknown, but `/sys` may still be there.
    let is_alone = thread_count() == Some(1);
    let Some(stack) = SideStack::take() else { return };
    if is_alone {
        stack.run(|| read(&Files(())));
    } else {
        stack.run_on_bare_thread(|| {
            if leave_descriptor_table() {
                read(&Files(()));
            }
        });
    }
}

/// Like `privately`, for setting a heap up, which cannot do without the answer. Where no thread can be had, it takes
/// one of the program's descriptors for a moment.
pub(crate) fn for_setup<R>(read: impl Fn(&Files) -> R) -> R {
    let shared = || read(&Files::SHARED);
    // Asking the kernel for the number of threads would take a hundredth of the time of `ls`.
    if thread::has_always_been_alone() {
        return SideStack::take().and_then(|stack| stack.run(shared)).unwrap_or_else(shared);
    }
    privately(|files| Some(read(files))).or_else(|| SideStack::take()?.run(shared)).unwrap_or_else(shared)
}

/// Gives the calling thread a table of its own.
///
/// The kernel copies descriptors into it and closes the copies, as it does for `posix_spawn`. That flushes files on NFS
/// and FUSE, so callers read as rarely as they can.
fn leave_descriptor_table() -> bool {
    // SAFETY: both calls first unshare the table, so the program's descriptors stay open.
    unsafe {
        // This needs Linux 5.9, and copies only the first 64. The other call copies all, and Docker refuses it.
        syscall!(SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE).is_ok()
            || syscall!(SYS_unshare, libc::CLONE_FILES).is_ok()
    }
}

/// The status of a path, or with an empty one, of the descriptor.
pub(super) fn status(descriptor: c_int, path: &CStr) -> Result<libc::stat, Errno> {
    // SAFETY: the record is plain integers, and it and the path are live during the call.
    unsafe {
        let mut status: libc::stat = core::mem::zeroed();
        syscall!(SYS_newfstatat, descriptor, path.as_ptr(), &raw mut status, libc::AT_EMPTY_PATH)?;
        Ok(status)
    }
}

/// How many threads the process has. A main thread that has exited still counts.
#[inline(never)]
pub(crate) fn thread_count() -> Option<usize> {
    // Each thread's folder links to this one, which has two more links.
    (status(libc::AT_FDCWD, c"/proc/self/task").ok()?.st_nlink as usize).checked_sub(2)
}

impl Files {
    /// These take descriptors of the program's. That suits a call that asks for a report.
    pub const SHARED: Self = Self(());

    pub fn open(&self, path: &CStr) -> Result<File, Errno> {
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the path is a live C string.
        unsafe { syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) }
            .map(|number| File(number as c_int))
    }

    /// The start of a short file in `/sys` or `/proc`.
    pub fn read_start<'a>(&self, path: fmt::Arguments<'_>, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let mut text = Text::<MAX_PATH>::new();
        write!(text, "{path}\0").map_err(|_| Errno(libc::ENOENT))?;
        let path = CStr::from_bytes_with_nul(text.as_bytes()).map_err(|_| Errno(libc::ENOENT))?;
        let len = self.open(path)?.read(buffer)?;
        buffer.get(..len).ok_or(Errno(libc::EIO))
    }

    /// The same as text, without surrounding white space.
    pub fn read_line<'a>(&self, path: fmt::Arguments<'_>, buffer: &'a mut [u8]) -> Option<&'a str> {
        core::str::from_utf8(self.read_start(path, buffer).ok()?).ok().map(str::trim)
    }

    /// The number that is all of a file.
    pub fn read_number(&self, path: fmt::Arguments<'_>) -> Option<usize> {
        self.read_line(path, &mut [0; 32])?.parse().ok()
    }
}

/// A file that is open for reading.
pub(crate) struct File(c_int);

impl File {
    pub fn read(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: the buffer is writable for its length.
        unsafe { syscall!(SYS_read, self.0, buffer.as_mut_ptr(), buffer.len()) }
    }

    /// Calls `visit` with each name in a folder, for as long as that returns true.
    pub fn for_each_name(&self, mut visit: impl FnMut(&CStr) -> bool) -> Option<()> {
        /// Where an entry has its length, and its name.
        const LEN_AT: usize = 16;
        const NAME_AT: usize = 19;
        let mut buffer = [0u8; 512];
        loop {
            // SAFETY: the buffer is writable for its length.
            let len = unsafe { syscall!(SYS_getdents64, self.0, buffer.as_mut_ptr(), buffer.len()) }.ok()?;
            if len == 0 {
                return Some(());
            }
            let mut entries = buffer.get(..len)?;
            while !entries.is_empty() {
                let len = u16::from_ne_bytes(*entries.get(LEN_AT..)?.first_chunk()?);
                let (entry, rest) = entries.split_at_checked(len.into())?;
                if !visit(CStr::from_bytes_until_nul(entry.get(NAME_AT..)?).ok()?) {
                    return Some(());
                }
                entries = rest;
            }
        }
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: usize) -> Result<usize, Errno> {
        // SAFETY: the buffer is writable for its length.
        unsafe { syscall!(SYS_pread64, self.0, buffer.as_mut_ptr(), buffer.len(), offset) }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours and is not used again.
        let _ = unsafe { syscall!(SYS_close, self.0) };
    }
}
