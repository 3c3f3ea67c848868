//! The thread-local words that an allocation may touch.
//!
//! In a shared library, `thread_local!` calls `__tls_get_addr`, which is slow and may call `malloc`. So with the
//! feature `malloc`, the words lie at a fixed offset from the thread pointer: the initial-exec model, which stable
//! Rust has only in assembly.

/// Declares a type whose `get` and `set` reach one word for each thread. The word starts as null, or as the
/// address of a static. It has no destructor, so it works while a thread exits. The name is unique in the crate.
#[cfg(not(all(feature = "malloc", any(target_arch = "x86_64", target_arch = "aarch64"))))]
macro_rules! thread_word {
    ($(#[$doc:meta])* $name:ident $(= &$first:path)?) => {
        $(#[$doc])*
        struct $name;

        impl $name {
            #[inline(always)]
            fn with<R>(act: impl FnOnce(&core::cell::Cell<*const ()>) -> R) -> R {
                const FIRST: *const () = [$((&raw const $first).cast::<()>(),)? core::ptr::null()][0];
                std::thread_local!(static WORD: core::cell::Cell<*const ()> = const { core::cell::Cell::new(FIRST) });
                WORD.with(act)
            }

            #[inline(always)]
            fn get() -> usize {
                Self::with(|word| word.get().expose_provenance())
            }

            #[inline(always)]
            fn set(value: usize) {
                Self::with(|word| word.set(core::ptr::with_exposed_provenance(value)));
            }
        }
    };
}

#[cfg(all(feature = "malloc", any(target_arch = "x86_64", target_arch = "aarch64")))]
macro_rules! thread_word {
    (@symbol $name:ident) => { concat!("megablock_thread_", stringify!($name)) };
    ($(#[$doc:meta])* $name:ident $(= &$first:path)?) => {
        core::arch::global_asm!(
            ".pushsection .tdata,\"awT\",@progbits",
            ".balign 8",
            concat!(".globl ", thread_word!(@symbol $name)),
            concat!(".hidden ", thread_word!(@symbol $name)),
            concat!(".type ", thread_word!(@symbol $name), ",@tls_object"),
            concat!(thread_word!(@symbol $name), ": .quad 0" $(, "+{} /* ", stringify!($first), " */")?),
            ".popsection"
            $(, sym $first)?
        );

        $(#[$doc])*
        struct $name;

        impl $name {
            #[inline(always)]
            fn get() -> usize {
                let word;
                // SAFETY: it reads the calling thread's copy of the word above.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    core::arch::asm!(
                        concat!("mov {0}, qword ptr [rip + ", thread_word!(@symbol $name), "@GOTTPOFF]"),
                        "mov {0}, qword ptr fs:[{0}]",
                        out(reg) word,
                        options(pure, readonly, nostack, preserves_flags),
                    );
                    #[cfg(target_arch = "aarch64")]
                    core::arch::asm!(
                        concat!("adrp {0}, :gottprel:", thread_word!(@symbol $name)),
                        concat!("ldr {0}, [{0}, :gottprel_lo12:", thread_word!(@symbol $name), "]"),
                        "mrs {1}, tpidr_el0",
                        "ldr {0}, [{1}, {0}]",
                        out(reg) word,
                        out(reg) _,
                        options(pure, readonly, nostack, preserves_flags),
                    );
                }
                word
            }

            #[inline(always)]
            fn set(value: usize) {
                // SAFETY: it writes the calling thread's copy of the word above, to which there is no reference.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    core::arch::asm!(
                        concat!("mov {0}, qword ptr [rip + ", thread_word!(@symbol $name), "@GOTTPOFF]"),
                        "mov qword ptr fs:[{0}], {1}",
                        out(reg) _,
                        in(reg) value,
                        options(nostack, preserves_flags),
                    );
                    #[cfg(target_arch = "aarch64")]
                    core::arch::asm!(
                        concat!("adrp {0}, :gottprel:", thread_word!(@symbol $name)),
                        concat!("ldr {0}, [{0}, :gottprel_lo12:", thread_word!(@symbol $name), "]"),
                        "mrs {1}, tpidr_el0",
                        "str {2}, [{1}, {0}]",
                        out(reg) _,
                        out(reg) _,
                        in(reg) value,
                        options(nostack, preserves_flags),
                    );
                }
            }
        }
    };
}

pub(crate) use thread_word;
