//! The parts of the C++ library that a failed `new` needs. This library does not link to one, so that a C program
//! loads none, and so that libstdc++ and libc++ both work.

use core::ffi::{CStr, c_void};

/// Finds a symbol, first through a weak reference. A C program such as Python loads the C++ library late, for one
/// extension alone, and perhaps as a part of that extension.
macro_rules! symbol {
    ($name:literal) => {
        $crate::cxx::runtime::or_in_any_library($crate::linked::address!(weak $name), concat!($name, "\0"))
    };
}

/// Finds a function. The caller vouches for its type.
macro_rules! function {
    ($name:literal as $type:ty) => {
        $crate::cxx::runtime::symbol!($name)
            // SAFETY: the address is that of a function of this type.
            .map(|address| unsafe { core::mem::transmute::<usize, $type>(address) })
    };
}

pub(super) use {function, symbol};

pub(super) fn or_in_any_library(linked: *const u8, name: &str) -> Option<usize> {
    if !linked.is_null() {
        return Some(linked.addr());
    }
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?;
    megablock::__malloc::find_image(|image| image.address_of(name))
}

pub type Handler = extern "C-unwind" fn();

pub fn new_handler() -> Option<Handler> {
    function!("_ZSt15get_new_handlerv" as extern "C" fn() -> Option<Handler>)?()
}

/// Ends an exception that was caught.
///
/// # Safety
///
/// The unwinder has just handed the exception over.
pub unsafe extern "C" fn discard(exception: *mut c_void) {
    let begin = function!("__cxa_begin_catch" as unsafe extern "C" fn(*mut c_void) -> *mut c_void);
    if let Some((begin, end)) = begin.zip(function!("__cxa_end_catch" as unsafe extern "C" fn())) {
        // SAFETY: the unwinder has just handed the exception over, so no catch has begun or ended it.
        unsafe {
            begin(exception);
            end();
        }
    }
}
