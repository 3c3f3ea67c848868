//! What must happen at the first allocation, which may come before any constructor.

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use megablock::__malloc as heap;

use crate::linked::address;

/// glibc's functions that give or take an object, and those that a program calls through `dlsym` on glibc's handle.
const REPLACED: &[&CStr] = &[
    c"malloc",
    c"calloc",
    c"realloc",
    c"free",
    c"free_sized",
    c"free_aligned_sized",
    c"memalign",
    c"aligned_alloc",
    c"posix_memalign",
    c"valloc",
    c"pvalloc",
    c"malloc_usable_size",
    c"malloc_trim",
    c"mallinfo",
    c"mallinfo2",
    c"cfree",
    c"__libc_malloc",
    c"__libc_calloc",
    c"__libc_realloc",
    c"__libc_free",
    c"__libc_memalign",
    c"__libc_valloc",
    c"__libc_pvalloc",
];

static HAS_STARTED: AtomicBool = AtomicBool::new(false);

/// Each slow path that can make a first object calls this. `dlopen` always takes one, before it binds any symbol.
#[inline(always)]
pub(crate) fn ensure_started() {
    if !HAS_STARTED.load(Relaxed) {
        start();
    }
}

#[cold]
#[inline(never)]
fn start() {
    if HAS_STARTED.swap(true, Relaxed) {
        return;
    }
    demand_fixed_thread_data();
    // A linker takes from a static library only the files that something refers to, and a plug-in may call these.
    core::hint::black_box([address!("malloc_trim"), address!("mallocx")]);
    // SAFETY: the heap is linked into the same file as this crate, whose thread-local data has a fixed offset. This
    // library defines each of the functions as glibc does. Where it comes before glibc, every allocation so far has come
    // here, so glibc's own functions have no live object.
    unsafe {
        heap::fix_thread_words();
        heap::redirect_libc(REPLACED);
    }
}

core::arch::global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".globl megablock_malloc_thread_byte",
    ".hidden megablock_malloc_thread_byte",
    ".type megablock_malloc_thread_byte,@tls_object",
    "megablock_malloc_thread_byte: .zero 1",
    ".popsection",
);

/// Refers to a thread-local byte by the initial-exec model, which stable Rust has only in assembly. The loader then
/// gives all of this file's thread-local data a fixed offset from the thread pointer, or refuses to load it.
fn demand_fixed_thread_data() {
    // SAFETY: it reads an entry of the global offset table.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::asm!(
            "mov {0}, qword ptr [rip + megablock_malloc_thread_byte@GOTTPOFF]",
            out(reg) _,
            options(nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        core::arch::asm!(
            "adrp {0}, :gottprel:megablock_malloc_thread_byte",
            "ldr {0}, [{0}, :gottprel_lo12:megablock_malloc_thread_byte]",
            out(reg) _,
            options(nomem, nostack, preserves_flags),
        );
    }
}
