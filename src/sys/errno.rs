//! Error numbers, and calls that leave the thread's `errno` untouched.
#![allow(unsafe_code, reason = "reads and restores errno")]

/// The error number of a failed system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub i32);

/// Runs `call` and returns its result beside the `errno` that it left, which is then restored.
pub(crate) fn preserving<T>(call: impl FnOnce() -> T) -> (T, Errno) {
    // SAFETY: the function has no preconditions.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: the location is this thread's own and lives as long as the thread.
    let saved = unsafe { errno.read() };
    let result = call();
    // SAFETY: the location is this thread's own and lives as long as the thread.
    (result, Errno(unsafe { errno.replace(saved) }))
}

/// Runs a call that returns -1 on failure.
pub(super) fn checked(call: impl FnOnce() -> isize) -> Result<usize, Errno> {
    match preserving(call) {
        (-1, errno) => Err(errno),
        (value, _) => Ok(value as usize),
    }
}
