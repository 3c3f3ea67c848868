//! Tells the heap where a call came from, since it must start no thread from inside the C library.

/// Exports `$name` as two instructions that call `$body` with the return address as one more argument.
macro_rules! with_origin {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:ident, $x86:literal, $arm:literal;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(".cfi_startproc", concat!("mov ", $x86, ", [rsp]"), "jmp {}", ".cfi_endproc", sym $body);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(".cfi_startproc", concat!("mov ", $arm, ", x30"), "b {}", ".cfi_endproc", sym $body);
        }
    )*};
}

pub(crate) use with_origin;
