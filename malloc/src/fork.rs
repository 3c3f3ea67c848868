//! Puts the heap's fork hooks before all others.
//!
//! The first hooks take their locks last and drop them first, so all others may allocate, and may wait for threads
//! that do. But other libraries' constructors run before this one's. So this stands in for the function behind
//! `pthread_atfork`.

use core::ffi::{c_int, c_void};
use core::mem::transmute;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

type Hook = Option<unsafe extern "C" fn()>;
type Register = unsafe extern "C" fn(Hook, Hook, Hook, *mut c_void) -> c_int;

// It is weak, so that a static program can have glibc's. Stable Rust has weak symbols only in assembly.
core::arch::global_asm!(".weak __register_atfork", ".set __register_atfork, {}", sym register);

/// A shared library exports only what rustc lists for the linker, and the linker reads this name as a pattern.
#[unsafe(export_name = "__register_atfor[k]")]
static EXPORTED: u8 = 0;

/// A linker takes from a static library only what something refers to.
pub(crate) fn keep_linked() {
    core::hint::black_box(register as Register);
}

unsafe extern "C" fn register(before: Hook, parent: Hook, child: Hook, library: *mut c_void) -> c_int {
    megablock::__malloc::register_fork_hooks();
    // The first call looks it up, at the latest in our constructor. Later the loader's lock could deadlock.
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(core::ptr::null_mut());
    // SAFETY: the name is a C string, glibc's function has this type, and the arguments are the caller's.
    unsafe {
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(libc::dlsym(libc::RTLD_NEXT, c"__register_atfork".as_ptr()), Relaxed);
        }
        transmute::<*mut c_void, Option<Register>>(NEXT.load(Relaxed))
            .map_or(libc::ENOSYS, |next| next(before, parent, child, library))
    }
}
