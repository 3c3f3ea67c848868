//! The `malloc` that ours has replaced: glibc's, or that of a tool such as heaptrack.
#![allow(unsafe_code, reason = "calls functions that the loader has found")]

use core::ffi::{CStr, c_void};
use core::mem::transmute;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::{report, thread_word};

thread_word! {
    /// Not zero inside `dlsym`, which before glibc 2.34 asks for memory, and does without.
    IsLookingUp
}

fn look_up(slot: &AtomicPtr<c_void>, name: &CStr) -> *mut c_void {
    if slot.load(Relaxed).is_null() && IsLookingUp::get() == 0 {
        IsLookingUp::set(1);
        // SAFETY: the name is a C string.
        let found = super::errno::preserving(|| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }).0;
        IsLookingUp::set(0);
        if found.is_null() {
            report::abort(format_args!(
                "a static program has no other malloc to use: unset MEGABLOCK_SYSTEM"
            ));
        }
        slot.store(found, Relaxed);
    }
    slot.load(Relaxed)
}

macro_rules! next {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*) -> $result:ty | $otherwise:expr;)*) => {$(
        /// # Safety
        ///
        /// As for the C function.
        #[cold]
        pub(crate) unsafe fn $name($($argument: $type),*) -> $result {
            static NEXT: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the symbol has this type, and the caller's promise.
            unsafe {
                transmute::<*mut c_void, Option<Function>>(look_up(&NEXT, $symbol))
                    .map_or($otherwise, |function| function($($argument),*))
            }
        }
    )*};
}

next! {
    malloc = c"malloc"(size: usize) -> *mut u8 | ptr::null_mut();
    calloc = c"calloc"(count: usize, size: usize) -> *mut u8 | ptr::null_mut();
    memalign = c"memalign"(align: usize, size: usize) -> *mut u8 | ptr::null_mut();
    realloc = c"realloc"(object: *mut u8, size: usize) -> *mut u8 | ptr::null_mut();
    free = c"free"(object: *mut u8) -> () | ();
    usable_size = c"malloc_usable_size"(object: *const u8) -> usize | 0;
}
