//! C++'s `new` and `delete`, by their mangled names.
//!
//! A program may replace only the plain forms, and the standard then has the array, sized and nothrow forms call
//! those. So only four operators reach the heap themselves. Where the process has another `malloc`, they call that.

mod bad_alloc;
mod catch;
mod runtime;

use megablock::__malloc::{self as heap, ALIGN};

use crate::c::own_free;
use crate::fast_path::fast_path;
use crate::linked;
use crate::start::ensure_started;

/// Asks the `new_handler` for room until there is some, and throws if there is no handler.
#[cold]
#[inline(never)]
extern "C-unwind" fn new_slowly(size: usize, align: usize) -> *mut u8 {
    loop {
        let object = if linked::is_our_malloc() {
            ensure_started();
            heap::alloc(size, align)
        } else {
            linked::alloc(size, align)
        };
        if !object.is_null() {
            return object;
        }
        runtime::new_handler().unwrap_or_else(|| bad_alloc::throw())();
    }
}

#[inline(never)]
extern "C-unwind" fn new_again(size: usize, align: usize) -> *mut u8 {
    let cached = if linked::is_our_malloc() { heap::alloc_cached_again(size, align) } else { None };
    cached.unwrap_or_else(|| new_slowly(size, align))
}

fast_path!(
    "megablock_new",
    #[unsafe(export_name = "_Znwm")]
    pub extern "C-unwind" fn new(size: usize) -> *mut u8 {
        if !linked::is_our_malloc() {
            return new_slowly(size, ALIGN);
        }
        heap::alloc_cached(size).unwrap_or_else(|| new_again(size, ALIGN))
    }
);

#[unsafe(export_name = "_ZnwmSt11align_val_t")]
pub extern "C-unwind" fn new_aligned(size: usize, align: usize) -> *mut u8 {
    if align.is_power_of_two() { new_again(size, align) } else { bad_alloc::throw() }
}

fast_path!(
    "megablock_delete",
    #[unsafe(export_name = "_ZdlPv")]
    pub unsafe extern "C" fn delete(object: *mut u8) {
        /// Cold, so that the fast path takes no branch.
        #[cold]
        #[inline(never)]
        unsafe extern "C" fn elsewhere(object: *mut u8) {
            // SAFETY: the caller gives up an object of the process's `malloc`.
            unsafe { linked::free(object) }
        }
        // SAFETY: the caller gives up an object of the process's `malloc`.
        unsafe { if linked::is_our_free() { own_free(object) } else { elsewhere(object) } }
    }
);

#[unsafe(export_name = "_ZdlPvSt11align_val_t")]
pub unsafe extern "C" fn delete_aligned(object: *mut u8) {
    // SAFETY: the caller gives up an object of the process's `malloc`.
    unsafe { linked::free(object) }
}

/// Exports a jump to another operator, or to the program's replacement of that. The arguments stay in their
/// registers, unless `$x86` or `$arm` moves one.
macro_rules! forward {
    ($($name:ident = $symbol:literal => $target:literal $(after $x86:literal, $arm:literal)?;)*) => {$(
        #[unsafe(export_name = $symbol)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(
                ".cfi_startproc",
                $($x86,)?
                concat!("jmp qword ptr [rip + ", $target, "@GOTPCREL]"),
                ".cfi_endproc"
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(".cfi_startproc", $($arm,)? concat!("b ", $target), ".cfi_endproc");
        }
    )*};
}

forward! {
    new_array = "_Znam" => "_Znwm";
    new_array_aligned = "_ZnamSt11align_val_t" => "_ZnwmSt11align_val_t";
    delete_sized = "_ZdlPvm" => "_ZdlPv";
    delete_nothrow = "_ZdlPvRKSt9nothrow_t" => "_ZdlPv";
    delete_array = "_ZdaPv" => "_ZdlPv";
    delete_array_sized = "_ZdaPvm" => "_ZdaPv";
    delete_array_nothrow = "_ZdaPvRKSt9nothrow_t" => "_ZdaPv";
    delete_sized_aligned = "_ZdlPvmSt11align_val_t" => "_ZdlPvSt11align_val_t" after "mov rsi, rdx", "mov x1, x2";
    delete_aligned_nothrow = "_ZdlPvSt11align_val_tRKSt9nothrow_t" => "_ZdlPvSt11align_val_t";
    delete_array_aligned = "_ZdaPvSt11align_val_t" => "_ZdlPvSt11align_val_t";
    delete_array_sized_aligned = "_ZdaPvmSt11align_val_t" => "_ZdaPvSt11align_val_t" after "mov rsi, rdx", "mov x1, x2";
    delete_array_aligned_nothrow = "_ZdaPvSt11align_val_tRKSt9nothrow_t" => "_ZdaPvSt11align_val_t";
}

catch::or_null! {
    new_nothrow = "_ZnwmRKSt9nothrow_t" => "_Znwm";
    new_array_nothrow = "_ZnamRKSt9nothrow_t" => "_Znam";
    new_aligned_nothrow = "_ZnwmSt11align_val_tRKSt9nothrow_t" => "_ZnwmSt11align_val_t";
    new_array_aligned_nothrow = "_ZnamSt11align_val_tRKSt9nothrow_t" => "_ZnamSt11align_val_t";
}
