//! The allocation functions of C and POSIX. Where the standards leave a choice, they do as glibc does.

use core::ffi::c_int;
use core::ptr::null_mut;

use megablock::__malloc::{self as heap, ALIGN, Origin};

use crate::linked;
use crate::origin::{self, fast_path, stubs};
use crate::start::ensure_started;

// The C library calls these four.
fast_path!(
    "megablock_malloc",
    #[unsafe(no_mangle)]
    pub extern "C" fn malloc(size: usize) -> *mut u8 {
        match heap::alloc_cached(size) {
            Some(object) => object,
            // SAFETY: the stub goes on to a safe function.
            None => unsafe { malloc_missed(size) },
        }
    }
);
fast_path!(
    "megablock_free",
    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn free(object: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            if !heap::free_cached(object) && !object.is_null() {
                free_missed(object);
            }
        }
    }
);
stubs! {
    #[unsafe(no_mangle)]
    fn calloc(count: usize, size: usize) -> *mut u8 = calloc_from, "rdx", "x2";
    #[unsafe(no_mangle)]
    fn realloc(object: *mut u8, size: usize) -> *mut u8 = realloc_from, "rdx", "x2";
    fn malloc_missed(size: usize) -> *mut u8 = malloc_again, "rsi", "x1";
    fn free_missed(object: *mut u8) = free_again, "rsi", "x1";
}

#[cold]
fn fail(error: c_int) -> *mut u8 {
    // Any program that has `malloc` has this function, and here these cost nothing.
    heap::keep_linked();
    #[cfg(not(target_feature = "crt-static"))]
    crate::fork::keep_linked();
    // SAFETY: the location is this thread's own.
    unsafe { libc::__errno_location().write(error) };
    null_mut()
}

#[inline(always)]
fn or_no_memory(object: *mut u8) -> *mut u8 {
    if object.is_null() { fail(libc::ENOMEM) } else { object }
}

#[inline(always)]
pub(crate) fn malloc_from(size: usize, origin: Origin) -> *mut u8 {
    heap::alloc_cached(size).unwrap_or_else(|| malloc_again(size, origin))
}

#[inline(never)]
extern "C" fn malloc_again(size: usize, origin: Origin) -> *mut u8 {
    heap::alloc_cached_again(size, ALIGN).unwrap_or_else(|| alloc_slowly(size, origin, ALIGN))
}

#[inline(never)]
extern "C" fn alloc_slowly(size: usize, origin: Origin, align: usize) -> *mut u8 {
    ensure_started();
    or_no_memory(heap::alloc(size, align, origin::of_malloc(origin)))
}

pub(crate) extern "C" fn calloc_from(count: usize, size: usize, origin: Origin) -> *mut u8 {
    #[inline(never)]
    extern "C" fn slowly(size: usize, origin: Origin) -> *mut u8 {
        ensure_started();
        or_no_memory(heap::alloc_zeroed(size, origin))
    }
    // No heap has room for the largest size, so an overflow fails as that does.
    let size = count.saturating_mul(size);
    match heap::alloc_cached(size) {
        // SAFETY: the object was just taken, and is this long.
        Some(object) => unsafe { libc::memset(object.cast(), 0, size) }.cast(),
        None => slowly(size, origin),
    }
}

/// # Safety
///
/// As for `realloc`.
pub(crate) unsafe extern "C" fn realloc_from(object: *mut u8, size: usize, origin: Origin) -> *mut u8 {
    #[inline(never)]
    unsafe extern "C" fn slowly(object: *mut u8, size: usize, origin: Origin) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_no_memory(unsafe { heap::resize(object, size, origin) })
    }
    if object.is_null() {
        return malloc_from(size, origin);
    }
    // SAFETY: the caller's promise.
    unsafe {
        if size == 0 {
            free_from(object, origin);
            return null_mut();
        }
        heap::resize_cached(object, size, || free_from(object, origin))
            .unwrap_or_else(|| slowly(object, size, origin))
    }
}

/// # Safety
///
/// As for `free`.
#[inline(always)]
pub(crate) unsafe fn free_from(object: *mut u8, origin: Origin) {
    // SAFETY: the caller's promise.
    unsafe {
        if !heap::free_cached(object) && !object.is_null() {
            free_again(object, origin);
        }
    }
}

/// # Safety
///
/// As for `free`, and the object is not null.
#[inline(never)]
unsafe extern "C" fn free_again(object: *mut u8, origin: Origin) {
    #[inline(never)]
    unsafe extern "C" fn slowly(object: *mut u8, origin: Origin) {
        // SAFETY: the caller's promise.
        unsafe { heap::free(object, origin::of_free(origin)) }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if !heap::free_cached_again(object) {
            slowly(object, origin);
        }
    }
}

/// An alignment that is no power of two is rounded up to one.
pub(crate) fn memalign_from(align: usize, size: usize, origin: Origin) -> *mut u8 {
    match align.checked_next_power_of_two() {
        Some(..=ALIGN) => malloc_from(size, origin),
        Some(align) => {
            heap::alloc_cached_again(size, align).unwrap_or_else(|| alloc_slowly(size, origin, align))
        }
        None => fail(libc::EINVAL),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn memalign(align: usize, size: usize) -> *mut u8 {
    memalign_from(align, size, Origin::PROGRAM)
}

/// This refuses a bad alignment, as the standard and glibc from 2.38 do.
#[unsafe(no_mangle)]
pub extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    if align.is_power_of_two() { memalign_from(align, size, Origin::PROGRAM) } else { fail(libc::EINVAL) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<*mut u8>() {
        return libc::EINVAL;
    }
    let object = memalign_from(align, size, Origin::PROGRAM);
    if object.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller passes a place for the result.
    unsafe { result.write(object) };
    0
}

fn page_size() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[unsafe(no_mangle)]
pub extern "C" fn valloc(size: usize) -> *mut u8 {
    memalign_from(page_size(), size, Origin::PROGRAM)
}

#[unsafe(no_mangle)]
pub extern "C" fn pvalloc(size: usize) -> *mut u8 {
    valloc(size.max(1).checked_next_multiple_of(page_size()).unwrap_or(usize::MAX))
}

/// Like glibc's, this goes to the program's `realloc` if it has one. So do the sized frees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(object: *mut u8, count: usize, size: usize) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { linked::realloc(object, count.saturating_mul(size)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(object: *const u8) -> usize {
    // SAFETY: the caller's promise.
    if object.is_null() { 0 } else { unsafe { heap::usable_size(object) } }
}

// These ignore the size. So a wrong one, which glibc lets pass, cannot corrupt the heap.

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_sized(object: *mut u8, _size: usize) {
    // SAFETY: the caller's promise.
    unsafe { linked::free(object) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_aligned_sized(object: *mut u8, _align: usize, _size: usize) {
    // SAFETY: the caller's promise.
    unsafe { linked::free(object) }
}
