//! The process's environment and limits, and its hooks for exit and fork.
#![allow(unsafe_code, reason = "calls into the C library")]

use core::ffi::CStr;

use super::errno::preserving;

unsafe extern "C" {
    static mut environ: *const *const libc::c_char;
}

/// A set-user-ID program reads no variables, since its caller is not to be trusted with how much
/// memory it takes or which files it writes.
fn trusts_environment() -> bool {
    // SAFETY: the call has no preconditions.
    preserving(|| unsafe { libc::getauxval(libc::AT_SECURE) }).0 == 0
}

/// Calls `visit` with the name of each variable.
pub(crate) fn for_each_env_name(mut visit: impl FnMut(&[u8])) {
    // SAFETY: the list is null, or C strings up to a null. It stays so for the reason in `with_env`.
    unsafe {
        let mut entry = if trusts_environment() { environ } else { core::ptr::null() };
        while !entry.is_null() && !(*entry).is_null() {
            CStr::from_ptr(*entry).to_bytes().split(|&byte| byte == b'=').take(1).for_each(&mut visit);
            entry = entry.add(1);
        }
    }
}

/// Calls `read` with a variable's value.
pub(crate) fn with_env<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    if !trusts_environment() {
        return None;
    }
    // SAFETY: the name is a live C string. Whoever changes the environment must, by the contract
    // of `set_var`, know that no other thread reads it.
    let value = unsafe { libc::getenv(name.as_ptr()) };
    // SAFETY: a value that is not null is a C string, and stays one for the same reason.
    (!value.is_null()).then(|| read(unsafe { CStr::from_ptr(value) }.to_bytes()))
}

/// The id of the process, and so of its main thread.
pub(super) fn id() -> libc::pid_t {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getpid() }
}

/// Whether the calling thread has a seccomp filter.
pub(super) fn is_filtered() -> bool {
    // SAFETY: this request only reads a flag.
    preserving(|| unsafe { libc::prctl(libc::PR_GET_SECCOMP) }).0 == libc::SECCOMP_MODE_FILTER as i32
}

/// Whether `ulimit -v` or `ulimit -d` is in force. Both count addresses that have no pages.
pub(super) fn has_address_limit() -> bool {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().any(|resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call only writes to `limit`, which is live.
        preserving(|| unsafe { libc::getrlimit(resource, &raw mut limit) });
        limit.rlim_cur != libc::RLIM_INFINITY
    })
}

pub(crate) fn at_exit(run: extern "C" fn()) {
    // SAFETY: the hook is a safe function.
    preserving(|| unsafe { libc::atexit(run) });
}

/// # Safety
///
/// The hooks must be sound when `before` is followed on the same thread by one of the others.
pub(crate) unsafe fn at_fork(
    before: unsafe extern "C" fn(),
    parent: unsafe extern "C" fn(),
    child: unsafe extern "C" fn(),
) {
    // SAFETY: the C library calls the hooks in that order.
    preserving(|| unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) });
}
