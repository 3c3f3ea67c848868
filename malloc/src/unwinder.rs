//! Finds the unwinder when it is needed, so that the shared library does not load `libgcc_s` into every process.
//!
//! That would add a twentieth to the time of `ls`. Only a failed `new` unwinds through this library, and the C++ library has
//! loaded an unwinder by then. `build.rs` has the linker send the shared library's calls here. A static one is not affected.

use core::ffi::CStr;

use megablock::__malloc as heap;

include!("unwinder_names.rs");

/// Each function takes up to three words, and gives at most one.
type Function = unsafe extern "C-unwind" fn(usize, usize, usize) -> usize;

#[cold]
fn find(name: &CStr) -> Function {
    let loaded = || heap::find_image(|image| image.address_of(name));
    let address = loaded().or_else(|| {
        // A panic in the profiler may be the first to unwind. It holds no lock of the heap's.
        // SAFETY: the name is a C string, and the library has no harmful constructor.
        unsafe { libc::dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_NOW) };
        loaded()
    });
    let Some(address) = address else { heap::abort(format_args!("cannot unwind: install libgcc_s.so.1")) };
    // SAFETY: the address is that of one of the unwinder's functions, which ignore spare arguments in registers.
    unsafe { core::mem::transmute::<usize, Function>(address) }
}

macro_rules! stand_ins {
    ($($name:ident),*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("__wrap_", stringify!($name)))]
            unsafe extern "C-unwind" fn stand_in(first: usize, second: usize, third: usize) -> usize {
                const NAME: &CStr = match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                };
                // SAFETY: the arguments are those of a caller of this function.
                unsafe { find(NAME)(first, second, third) }
            }
        };
    )*};
}

with_unwinder_names!(stand_ins);
