//! Puts the heap's fork hooks before all others.
//!
//! The first hooks take their locks last and drop them first, so all others may allocate, and may wait for threads
//! that do. But other libraries' constructors run before this one's. So this stands in for the function behind
//! `pthread_atfork`.

use core::ffi::{c_int, c_void};
use core::mem::transmute;

type Hook = Option<unsafe extern "C" fn()>;
type Register = unsafe extern "C" fn(Hook, Hook, Hook, *mut c_void) -> c_int;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn __register_atfork(
    before: Hook,
    parent: Hook,
    child: Hook,
    library: *mut c_void,
) -> c_int {
    megablock::__malloc::register_fork_hooks();
    // SAFETY: the name is a C string, glibc's function has this type, and the arguments are the caller's.
    unsafe {
        let next = libc::dlsym(libc::RTLD_NEXT, c"__register_atfork".as_ptr());
        transmute::<*mut c_void, Option<Register>>(next)
            .map_or(libc::ENOSYS, |next| next(before, parent, child, library))
    }
}
