//! Symbols as the linker or the loader has resolved them, and so the process's own `malloc`.
//!
//! That need not be this library's: a program may have one built in, a tool may wrap it, and a plug-in comes after
//! glibc. Our other functions may win all the same, such as `new`. They must then use that `malloc` too.

/// The address that a symbol has for this library, or with `weak`, null if it has none. A call by name could be bound
/// to our own definition by the compiler, and stable Rust has weak references only in assembly.
macro_rules! address {
    (weak $name:literal) => {
        $crate::linked::address!(@after concat!(".weak ", $name), $name)
    };
    ($name:literal) => {
        $crate::linked::address!(@after "", $name)
    };
    (@after $directive:expr, $name:literal) => {{
        let address: *const u8;
        #[allow(unused_unsafe, reason = "the caller may be in such a block")]
        // SAFETY: it reads an entry of the global offset table.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            core::arch::asm!(
                $directive,
                concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            core::arch::asm!(
                $directive,
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}

pub(crate) use address;

macro_rules! of_the_process {
    ($($name:ident = $symbol:literal($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        /// # Safety
        ///
        /// As for the C function.
        #[inline(always)]
        pub(crate) unsafe fn $name($($argument: $type),*) $(-> $result)? {
            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            // SAFETY: every definition of the symbol has this type, and the caller meets its needs.
            unsafe { core::mem::transmute::<*const u8, Function>(address!($symbol))($($argument),*) }
        }
    )*};
}

of_the_process! {
    malloc = "malloc"(size: usize) -> *mut u8;
    calloc = "calloc"(count: usize, size: usize) -> *mut u8;
    aligned_alloc = "aligned_alloc"(align: usize, size: usize) -> *mut u8;
    realloc = "realloc"(object: *mut u8, size: usize) -> *mut u8;
    free = "free"(object: *mut u8);
    usable_size = "malloc_usable_size"(object: *const u8) -> usize;
}

/// `align` is a power of two. The result is null only for want of memory.
pub(crate) fn alloc(size: usize, align: usize) -> *mut u8 {
    // The standard lets `aligned_alloc` demand a multiple of the alignment.
    let padded = size.max(1).checked_next_multiple_of(align).unwrap_or(usize::MAX);
    // SAFETY: these take any size.
    unsafe { if align <= megablock::__malloc::ALIGN { malloc(padded) } else { aligned_alloc(align, padded) } }
}

/// Whether the process's `malloc` is this library's, with nothing in between. A program that is not position-independent
/// and takes the address of `malloc` puts a stub in between. Our callers then still work, by way of that stub.
#[inline(always)]
pub(crate) fn is_our_malloc() -> bool {
    address!("malloc") == &raw const crate::fast_path::__start_megablock_malloc
}

#[cfg(all(feature = "cxx", panic = "unwind"))]
#[inline(always)]
pub(crate) fn is_our_free() -> bool {
    address!("free") == &raw const crate::fast_path::__start_megablock_free
}
