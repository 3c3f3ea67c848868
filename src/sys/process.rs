//! The process's environment and limits, and its hooks for exit and fork.
#![allow(unsafe_code, reason = "calls into the C library")]

use core::ffi::CStr;
#[cfg(feature = "malloc")]
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::errno::preserving;
use super::syscall::syscall;

unsafe extern "C" {
    static mut environ: *const *const libc::c_char;
    // A preloaded library replaces the usual name, and not glibc's reserved one.
    #[cfg_attr(target_env = "gnu", link_name = "__getauxval")]
    safe fn getauxval(kind: libc::c_ulong) -> libc::c_ulong;
}

/// One of the values that the kernel gave the program at its start, or zero.
pub(crate) fn auxiliary_value(kind: libc::c_ulong) -> usize {
    preserving(|| getauxval(kind)).0 as usize
}

/// A set-user-ID program reads no variables, since its caller is not to be trusted with how much
/// memory it takes or which files it writes.
fn trusts_environment() -> bool {
    auxiliary_value(libc::AT_SECURE) == 0
}

/// The variables that the program was started with, for as long as the C library has yet to set `environ`.
#[cfg(feature = "malloc")]
static EARLY_ENVIRONMENT: AtomicUsize = AtomicUsize::new(0);

/// For an allocation that comes before this library's constructor, and perhaps before the C library's.
#[cfg(feature = "malloc")]
pub(crate) fn find_environment_early() {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    // SAFETY: only in a program with a dynamic loader does code run before `environ` is set. The loader has then
    // noted the start of the stack, which holds the count of arguments, the arguments, a null and the variables.
    unsafe {
        unsafe extern "C" {
            static __libc_stack_end: *const usize;
        }
        if environ.is_null() {
            EARLY_ENVIRONMENT.store(__libc_stack_end.add(*__libc_stack_end + 2) as usize, Relaxed);
        }
    }
}

/// Calls `visit` with the name and the value of each variable, until it gives an answer.
fn find_in_environment<T>(mut visit: impl FnMut(&[u8], &[u8]) -> Option<T>) -> Option<T> {
    // SAFETY: the list is null, or C strings up to a null. Whoever changes the environment must, by the
    // contract of `set_var`, know that no other thread reads it.
    unsafe {
        let entry = environ;
        #[cfg(feature = "malloc")]
        let entry = if entry.is_null() { EARLY_ENVIRONMENT.load(Relaxed) as *const _ } else { entry };
        (trusts_environment() && !entry.is_null()).then_some(())?;
        (0..).map(|index| *entry.add(index)).take_while(|text| !text.is_null()).find_map(|text| {
            let mut parts = CStr::from_ptr(text).to_bytes().splitn(2, |&byte| byte == b'=');
            visit(parts.next()?, parts.next()?)
        })
    }
}

/// Calls `visit` with the name of each variable.
pub(crate) fn for_each_env_name(mut visit: impl FnMut(&[u8])) {
    find_in_environment(|name, _| {
        visit(name);
        None::<()>
    });
}

/// Calls `read` with a variable's value. A program such as bash has a `getenv` of its own, which may allocate.
pub(crate) fn with_env<T>(wanted: &CStr, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
    let mut read = Some(read);
    find_in_environment(|name, value| read.take_if(|_| name == wanted.to_bytes()).map(|read| read(value)))
}

/// The id of the process, and so of its main thread.
pub(crate) fn id() -> libc::pid_t {
    // SAFETY: the call has no preconditions.
    unsafe { syscall!(SYS_getpid) }.unwrap_or(0) as libc::pid_t
}

/// Whether the calling thread has a seccomp filter.
pub(super) fn is_filtered() -> bool {
    // SAFETY: this request only reads a flag.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_SECCOMP) == Ok(libc::SECCOMP_MODE_FILTER as usize) }
}

/// The soft limit of a resource, if it has one.
pub(crate) fn limit_of(resource: usize) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call only writes to `limit`, which is live.
    let _ = unsafe { syscall!(SYS_prlimit64, 0, resource, 0, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as usize)
}

/// The lower of `ulimit -v` and `ulimit -d`. Both count addresses that have no pages.
pub(super) fn address_limit() -> Option<usize> {
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(|resource| limit_of(resource as usize)).min()
}

#[cfg(any(feature = "profile", feature = "rdma", feature = "storage"))]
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
