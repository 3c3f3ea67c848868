//! `try { return new; } catch (...) { return nullptr; }`, which Rust cannot say.
//!
//! The frame is written in assembly, and names `personality` as the function that the unwinder asks about it.

use core::ffi::{c_int, c_void};

const SEARCH_PHASE: c_int = 1;
const FORCE_UNWIND: c_int = 8;
const HANDLER_FOUND: c_int = 6;
const INSTALL_CONTEXT: c_int = 7;
const CONTINUE_UNWIND: c_int = 8;

unsafe extern "C" {
    fn _Unwind_GetLanguageSpecificData(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> *mut usize;
    fn _Unwind_SetIP(frame: *mut c_void, address: usize);
}

/// Catches all but a thread's cancellation. The frame's "language-specific data" is the address at which it goes on,
/// with the exception on top of its stack. Setting a register instead would abort in a program with a static libgcc,
/// whose unwinder is another copy than the one that this calls.
///
/// # Safety
///
/// Only the unwinder calls this, for a frame of `or_null`.
pub unsafe extern "C" fn personality(
    _: c_int,
    actions: c_int,
    _: u64,
    exception: usize,
    frame: *mut c_void,
) -> c_int {
    if actions & FORCE_UNWIND != 0 {
        return CONTINUE_UNWIND;
    } else if actions & SEARCH_PHASE != 0 {
        return HANDLER_FOUND;
    }
    // SAFETY: the unwinder passes a frame of `or_null`, which keeps the top of its stack for the exception.
    unsafe {
        _Unwind_GetCFA(frame).write(exception);
        _Unwind_SetIP(frame, _Unwind_GetLanguageSpecificData(frame));
    }
    INSTALL_CONTEXT
}

/// Exports a call of another operator, or of the program's replacement of that, which gives null if it throws.
macro_rules! or_null {
    ($($name:ident = $symbol:literal => $target:literal;)*) => {$(
        #[unsafe(export_name = $symbol)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            // 0x1b says that an address is four bytes, relative to their own place.
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(
                ".cfi_startproc",
                ".cfi_personality 0x1b, {personality}",
                concat!(".cfi_lsda 0x1b, .Lcaught", $symbol),
                "push rax",
                ".cfi_adjust_cfa_offset 8",
                concat!("call qword ptr [rip + ", $target, "@GOTPCREL]"),
                "2: pop rcx",
                ".cfi_adjust_cfa_offset -8",
                "ret",
                ".cfi_adjust_cfa_offset 8",
                concat!(".Lcaught", $symbol, ": mov rdi, [rsp]"),
                "call {discard}",
                "xor eax, eax",
                "jmp 2b",
                ".cfi_endproc",
                personality = sym $crate::cxx::catch::personality,
                discard = sym $crate::cxx::runtime::discard,
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(
                ".cfi_startproc",
                ".cfi_personality 0x1b, {personality}",
                concat!(".cfi_lsda 0x1b, .Lcaught", $symbol),
                "sub sp, sp, 32",
                ".cfi_def_cfa_offset 32",
                "stp x29, x30, [sp, 16]",
                ".cfi_offset x29, -16",
                ".cfi_offset x30, -8",
                "add x29, sp, 16",
                concat!("bl ", $target),
                "b 2f",
                concat!(".Lcaught", $symbol, ": ldr x0, [sp]"),
                "bl {discard}",
                "mov x0, xzr",
                "2: ldp x29, x30, [sp, 16]",
                "add sp, sp, 32",
                ".cfi_def_cfa_offset 0",
                ".cfi_restore x29",
                ".cfi_restore x30",
                "ret",
                ".cfi_endproc",
                personality = sym $crate::cxx::catch::personality,
                discard = sym $crate::cxx::runtime::discard,
            );
        }
    )*};
}

pub(super) use or_null;
