//! The parts of the C++ library that a failed `new` needs. This library does not link to one, so that a C program
//! loads none, and so that libstdc++ and libc++ both work.

use core::ffi::{CStr, c_void};
use core::mem::transmute;

/// A function of the C++ library.
struct Symbol {
    name: &'static CStr,
    /// Where the linker or the loader has found it, or null.
    linked: *const c_void,
}

/// Finds a function, first through a weak reference, which stable Rust has only in assembly. The caller vouches
/// for its type.
macro_rules! function {
    ($name:literal as $type:ty) => {{
        let linked;
        // SAFETY: it reads an entry of the global offset table.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) linked,
                options(pure, nomem, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) linked,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        let name = CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()).unwrap_or_default();
        let found = Symbol { name, linked }.find();
        // SAFETY: the address is null, or that of a function of this type.
        unsafe { transmute::<*const c_void, Option<$type>>(found) }
    }};
}

impl Symbol {
    /// A C program such as Python loads the C++ library late, and for one extension alone.
    fn find(self) -> *const c_void {
        // SAFETY: the names are C strings. The handle is never closed, so the function stays loaded.
        let look_in = |library: &CStr| unsafe {
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            (!handle.is_null()).then(|| libc::dlsym(handle, self.name.as_ptr()).cast_const())
        };
        if !self.linked.is_null() {
            return self.linked;
        }
        [c"libstdc++.so.6", c"libc++.so.1"].into_iter().find_map(look_in).unwrap_or(self.linked)
    }
}

pub type Handler = extern "C-unwind" fn();

pub fn new_handler() -> Option<Handler> {
    function!("_ZSt15get_new_handlerv" as extern "C" fn() -> Option<Handler>)?()
}

pub fn throw_bad_alloc() -> ! {
    match function!("_ZSt17__throw_bad_allocv" as extern "C-unwind" fn() -> !) {
        Some(throw) => throw(),
        None => megablock::__malloc::abort(format_args!(
            "`new` has no memory, and no C++ library to throw std::bad_alloc with; link a static one with \
             -u _ZSt17__throw_bad_allocv"
        )),
    }
}

/// Ends an exception that was caught.
///
/// # Safety
///
/// The unwinder has just handed the exception over.
pub unsafe extern "C" fn discard(exception: *mut c_void) {
    let begin = function!("__cxa_begin_catch" as unsafe extern "C" fn(*mut c_void) -> *mut c_void);
    if let Some((begin, end)) = begin.zip(function!("__cxa_end_catch" as unsafe extern "C" fn())) {
        // SAFETY: the caller's promise.
        unsafe {
            begin(exception);
            end();
        }
    }
}
