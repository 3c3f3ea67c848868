//! A static's address without a load, for the fast paths.
#![allow(unsafe_code, reason = "names a relocation in assembly")]

/// A reference to a static of the given type.
///
/// Code that is inlined into another crate loads the address from the global offset table, and each `malloc` would wait
/// for that. A linker replaces the load with arithmetic where it can, but only for a relocation that rustc does not use.
#[cfg(target_arch = "x86_64")]
macro_rules! nearby {
    ($name:path: $type:ty) => {{
        let _: &$type = &$name;
        let address: *const $type;
        // SAFETY: the relocation makes this the static's address, whether the linker keeps the load or not.
        unsafe {
            core::arch::asm!(
                "mov {0}, qword ptr [rip]",
                ".reloc . - 4, R_X86_64_REX_GOTPCRELX, {1} - 4",
                out(reg) address,
                sym $name,
                options(pure, nomem, nostack, preserves_flags),
            );
            &*address
        }
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! nearby {
    ($name:path: $type:ty) => {
        &$name
    };
}

pub(crate) use nearby;
