//! The rest of glibc's allocator. Left to glibc, these would report on a heap that is unused, or take objects from
//! it. In a static program they would also bring a second `malloc` with them.

use core::ffi::c_int;
use std::io::Write;

use crate::c;

/// The heap keeps no room at an end, so there is no padding to leave.
#[unsafe(no_mangle)]
pub extern "C" fn malloc_trim(_padding: usize) -> c_int {
    let before = megablock::counters().released;
    megablock::trim_splitting_hugepages();
    (megablock::counters().released > before).into()
}

/// All memory counts as the arena's, since the heap maps no object by itself.
#[unsafe(no_mangle)]
pub extern "C" fn mallinfo2() -> libc::mallinfo2 {
    let counters = megablock::counters();
    libc::mallinfo2 {
        arena: counters.resident,
        uordblks: counters.in_use,
        fordblks: counters.cached,
        keepcost: counters.cached,
        ordblks: 0,
        smblks: 0,
        hblks: 0,
        hblkhd: 0,
        usmblks: 0,
        fsmblks: 0,
    }
}

/// The figures wrap at 4 GiB, as glibc's do.
#[unsafe(no_mangle)]
pub extern "C" fn mallinfo() -> libc::mallinfo {
    let libc::mallinfo2 { arena, uordblks, fordblks, keepcost, .. } = mallinfo2();
    let [arena, uordblks, fordblks, keepcost] =
        [arena, uordblks, fordblks, keepcost].map(|bytes| bytes as c_int);
    libc::mallinfo {
        arena,
        uordblks,
        fordblks,
        keepcost,
        ordblks: 0,
        smblks: 0,
        hblks: 0,
        hblkhd: 0,
        usmblks: 0,
        fsmblks: 0,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn malloc_stats() {
    let _ = std::io::stderr().write_all(format!("{}\n", megablock::stats()).as_bytes());
}

/// The totals at the end of glibc's report.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_info(options: c_int, stream: *mut libc::FILE) -> c_int {
    if options != 0 {
        return libc::EINVAL;
    }
    let counters = megablock::counters();
    let format = c"<malloc version=\"1\">
<total type=\"rest\" count=\"0\" size=\"%zu\"/>
<system type=\"current\" size=\"%zu\"/>
<system type=\"max\" size=\"%zu\"/>
</malloc>
";
    // SAFETY: the caller passes an open stream, and the arguments are those of the format.
    unsafe {
        libc::fprintf(stream, format.as_ptr(), counters.cached, counters.resident, counters.peak_resident)
    }
    .min(0)
}

/// The parameters tune parts that this heap does not have. Programs treat a refusal as an error.
#[unsafe(no_mangle)]
pub extern "C" fn mallopt(_parameter: c_int, _value: c_int) -> c_int {
    1
}

/// A program that wraps `malloc` reaches glibc's by the names with `__libc_`. Old ones call `cfree`.
macro_rules! aliases {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            #[allow(unused_unsafe, reason = "only some take an object")]
            // SAFETY: an alias that frees or resizes gets null or an object that its caller gives up.
            unsafe { $call }
        }
    )*};
}

aliases! {
    __libc_malloc(size: usize) -> *mut u8 = c::own_malloc(size);
    __libc_calloc(count: usize, size: usize) -> *mut u8 = c::own_calloc(count, size);
    __libc_realloc(object: *mut u8, size: usize) -> *mut u8 = c::own_realloc(object, size);
    __libc_free(object: *mut u8) = c::own_free(object);
    __libc_memalign(align: usize, size: usize) -> *mut u8 = c::own_memalign(align, size);
    __libc_valloc(size: usize) -> *mut u8 = c::valloc(size);
    __libc_pvalloc(size: usize) -> *mut u8 = c::pvalloc(size);
    cfree(object: *mut u8) = c::own_free(object);
}
