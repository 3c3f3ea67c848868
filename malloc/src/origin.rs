//! Tells the heap where a call came from, since it must start no thread from inside the C library.
//!
//! Stable Rust cannot read its return address, and a jump in front of a fast path costs up to a third of that. So
//! `malloc` and `free` end their misses with a call of a stub, which the optimiser turns into a jump. If it has not,
//! the stub finds an address inside `malloc` or `free`, and the origin counts as unknown.

use megablock::__malloc::Origin;

/// Defines `$name` as two instructions that go on to `$body`, with the return address as one more argument. The
/// registers are those of that argument.
macro_rules! stubs {
    ($($(#[$attribute:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:ident, $x86:literal, $arm:literal;)*) => {$(
        $(#[$attribute])*
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            core::arch::naked_asm!(".cfi_startproc", concat!("mov ", $x86, ", [rsp]"), "jmp {}", ".cfi_endproc", sym $body);
            #[cfg(target_arch = "aarch64")]
            core::arch::naked_asm!(".cfi_startproc", concat!("mov ", $arm, ", x30"), "b {}", ".cfi_endproc", sym $body);
        }
    )*};
}

/// Puts a fast path in a section of its own, at the start of a cache line.
macro_rules! fast_path {
    ($section:literal, $function:item) => {
        core::arch::global_asm!(
            concat!(".pushsection ", $section, ",\"ax\",@progbits"),
            ".balign 64",
            ".popsection"
        );
        #[unsafe(link_section = $section)]
        $function
    };
}

pub(crate) use {fast_path, stubs};

unsafe extern "C" {
    // The linker defines these.
    pub(crate) static __start_megablock_malloc: u8;
    static __stop_megablock_malloc: u8;
    pub(crate) static __start_megablock_free: u8;
    static __stop_megablock_free: u8;
}

#[inline(always)]
pub(crate) fn of_malloc(origin: Origin) -> Origin {
    origin.unless_within(&raw const __start_megablock_malloc..=&raw const __stop_megablock_malloc)
}

#[inline(always)]
pub(crate) fn of_free(origin: Origin) -> Origin {
    origin.unless_within(&raw const __start_megablock_free..=&raw const __stop_megablock_free)
}
