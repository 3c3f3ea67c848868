//! `throw std::bad_alloc()`, by the Itanium C++ ABI.
//!
//! A static libstdc++ brings only what the program refers to. A program that catches has the functions that throw, but
//! lacks the class unless it names that. So this can also describe the class itself.

use core::ffi::c_char;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::runtime::{function, symbol};

/// An object points this many words into its class's virtual table, behind an offset and the type's record.
const TABLE_HEAD: usize = 2;

struct Class {
    type_info: usize,
    table: usize,
}

fn of_the_library() -> Option<Class> {
    Some(Class { type_info: symbol!("_ZTISt9bad_alloc")?, table: symbol!("_ZTVSt9bad_alloc")? })
}

fn described_here() -> Option<Class> {
    static TYPE_INFO: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; _];
    static TABLE: [AtomicUsize; TABLE_HEAD + 3] = [const { AtomicUsize::new(0) }; _];
    extern "C" fn destroy(_this: usize) {}
    extern "C" fn what(_this: usize) -> *const c_char {
        c"std::bad_alloc".as_ptr()
    }
    // Every thread writes the same values.
    let fill = |slots: &[AtomicUsize], words: &[usize]| {
        for (slot, &word) in slots.iter().zip(words) {
            slot.store(word, Relaxed);
        }
        slots.as_ptr().expose_provenance()
    };
    let with_one_base =
        symbol!("_ZTVN10__cxxabiv120__si_class_type_infoE")? + TABLE_HEAD * size_of::<usize>();
    let name = c"St9bad_alloc".as_ptr().expose_provenance();
    let type_info = fill(&TYPE_INFO, &[with_one_base, name, symbol!("_ZTISt9exception")?]);
    let [destroy, what] = [destroy as *const (), what as *const ()].map(<*const ()>::expose_provenance);
    Some(Class { type_info, table: fill(&TABLE, &[0, type_info, destroy, destroy, what]) })
}

/// Returns only if the process has no C++ library that can be found.
fn try_throw() -> Option<()> {
    let class = of_the_library().or_else(described_here)?;
    let allocate = function!("__cxa_allocate_exception" as extern "C" fn(usize) -> *mut usize)?;
    let throw = function!("__cxa_throw" as unsafe extern "C-unwind" fn(*mut usize, usize, usize) -> !)?;
    let exception = allocate(size_of::<usize>());
    // SAFETY: the allocation never returns null. The object is one pointer to its table, and needs no destructor.
    unsafe {
        exception.write(class.table + TABLE_HEAD * size_of::<usize>());
        throw(exception, class.type_info, 0)
    }
}

pub fn throw() -> ! {
    try_throw();
    // A library may hide the symbols of the libstdc++ that it contains. That one still catches what another throws.
    // SAFETY: the name is a C string.
    unsafe { libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY) };
    try_throw();
    megablock::__malloc::abort(format_args!(
        "`new` has no memory, and no C++ library to throw std::bad_alloc with"
    ))
}
