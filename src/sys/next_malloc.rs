//! The `malloc` that ours has replaced: glibc's, or that of a tool such as heaptrack.
#![allow(unsafe_code, reason = "calls functions that the loader has found")]

use core::ffi::{CStr, c_void};
use core::mem::transmute;
use core::ptr;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::{ThreadWord, report};

const NAMES: [&CStr; 6] = [c"malloc", c"calloc", c"memalign", c"realloc", c"free", c"malloc_usable_size"];
static FOUND: [AtomicPtr<c_void>; NAMES.len()] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// The first call finds them all. A later `dlsym` could come from inside `dlerror`, and would free its message.
fn look_up(index: usize) -> *mut c_void {
    if FOUND[index].load(Relaxed).is_null() && ThreadWord::IsLookingUp.get() == 0 {
        // Before glibc 2.34 `dlsym` asks for memory, and does without.
        ThreadWord::IsLookingUp.set(1);
        for (name, slot) in NAMES.into_iter().zip(&FOUND) {
            // SAFETY: the name is a C string.
            let found = super::errno::preserving(|| unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }).0;
            if found.is_null() {
                report::abort(format_args!(
                    "a static program has no other malloc to use: unset MEGABLOCK_SYSTEM"
                ));
            }
            slot.store(found, Relaxed);
        }
        ThreadWord::IsLookingUp.set(0);
    }
    FOUND[index].load(Relaxed)
}

macro_rules! next {
    ($($index:literal: $name:ident($($argument:ident: $type:ty),*) -> $result:ty | $otherwise:expr;)*) => {$(
        /// # Safety
        ///
        /// As for the C function.
        #[cold]
        pub(crate) unsafe fn $name($($argument: $type),*) -> $result {
            type Function = unsafe extern "C" fn($($type),*) -> $result;
            // SAFETY: the symbol has this type, and the caller holds any object that it passes, from this `malloc`.
            unsafe {
                transmute::<*mut c_void, Option<Function>>(look_up($index))
                    .map_or($otherwise, |function| function($($argument),*))
            }
        }
    )*};
}

next! {
    0: malloc(size: usize) -> *mut u8 | ptr::null_mut();
    1: calloc(count: usize, size: usize) -> *mut u8 | ptr::null_mut();
    2: memalign(align: usize, size: usize) -> *mut u8 | ptr::null_mut();
    3: realloc(object: *mut u8, size: usize) -> *mut u8 | ptr::null_mut();
    4: free(object: *mut u8) -> () | ();
    5: usable_size(object: *const u8) -> usize | 0;
}
