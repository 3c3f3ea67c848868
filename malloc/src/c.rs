//! The allocation functions of C and POSIX. Where the standards leave a choice, they do as glibc does.

use core::ffi::c_int;
use core::ptr::null_mut;

use megablock::__malloc::{self as heap, ALIGN};

use crate::fast_path::fast_path;
use crate::linked;
use crate::start::ensure_started;

fast_path!(
    "megablock_malloc",
    #[unsafe(no_mangle)]
    pub extern "C" fn malloc(size: usize) -> *mut u8 {
        own_malloc(size)
    }
);
fast_path!(
    "megablock_free",
    #[unsafe(no_mangle)]
    pub unsafe extern "C" fn free(object: *mut u8) {
        // SAFETY: the caller gives up the object.
        unsafe { own_free(object) }
    }
);

#[unsafe(no_mangle)]
pub extern "C" fn calloc(count: usize, size: usize) -> *mut u8 {
    own_calloc(count, size)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn realloc(object: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller holds the object, and after success uses only the result.
    unsafe { own_realloc(object, size) }
}

// The functions whose names start with `own` are this library's, even where the process has another `malloc`.

#[cold]
fn fail(error: c_int) -> *mut u8 {
    // Any program that has `malloc` has this function, and here these cost nothing.
    heap::keep_linked();
    crate::threads::keep_linked();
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
pub(crate) fn own_malloc(size: usize) -> *mut u8 {
    heap::alloc_cached(size).unwrap_or_else(|| malloc_again(size))
}

#[inline(never)]
extern "C" fn malloc_again(size: usize) -> *mut u8 {
    heap::alloc_cached_again(size, ALIGN).unwrap_or_else(|| alloc_slowly(size, ALIGN))
}

#[inline(never)]
extern "C" fn alloc_slowly(size: usize, align: usize) -> *mut u8 {
    ensure_started();
    or_no_memory(heap::alloc(size, align))
}

#[inline(always)]
pub(crate) fn own_calloc(count: usize, size: usize) -> *mut u8 {
    #[inline(never)]
    extern "C" fn slowly(size: usize) -> *mut u8 {
        if let Some(object) = heap::alloc_cached_again(size, ALIGN) {
            // SAFETY: the object was just taken, and is this long.
            return unsafe { libc::memset(object.cast(), 0, size) }.cast();
        }
        ensure_started();
        or_no_memory(heap::alloc_zeroed(size))
    }
    // No heap has room for the largest size, so an overflow fails as that does.
    let size = count.saturating_mul(size);
    match heap::alloc_cached(size) {
        // SAFETY: the object was just taken, and is this long.
        Some(object) => unsafe { libc::memset(object.cast(), 0, size) }.cast(),
        None => slowly(size),
    }
}

/// # Safety
///
/// As for `realloc`.
#[inline(always)]
pub(crate) unsafe fn own_realloc(object: *mut u8, size: usize) -> *mut u8 {
    #[inline(never)]
    unsafe extern "C" fn slowly(object: *mut u8, size: usize) -> *mut u8 {
        // SAFETY: the caller holds the object, and after success uses only the result.
        or_no_memory(unsafe { heap::resize(object, size) })
    }
    if object.is_null() {
        return own_malloc(size);
    }
    // SAFETY: the caller holds the object, which is not null here, and gives it up unless a resize fails.
    unsafe {
        if size == 0 {
            own_free(object);
            return null_mut();
        }
        heap::resize_cached(object, size, || own_free(object)).unwrap_or_else(|| slowly(object, size))
    }
}

/// # Safety
///
/// As for `free`.
#[inline(always)]
pub(crate) unsafe fn own_free(object: *mut u8) {
    // SAFETY: the caller gives up the object, or passes null.
    unsafe {
        if !heap::free_cached(object) && !object.is_null() {
            free_again(object);
        }
    }
}

/// # Safety
///
/// As for `free`, and the object is not null.
#[inline(never)]
unsafe extern "C" fn free_again(object: *mut u8) {
    #[inline(never)]
    unsafe extern "C" fn slowly(object: *mut u8) {
        // SAFETY: the caller gives up the object, which is not null.
        unsafe { heap::free(object) }
    }
    // SAFETY: the caller gives up the object, which is not null.
    unsafe {
        if !heap::free_cached_again(object) {
            slowly(object);
        }
    }
}

/// An alignment that is no power of two is rounded up to one.
pub(crate) fn own_memalign(align: usize, size: usize) -> *mut u8 {
    match align.checked_next_power_of_two() {
        Some(..=ALIGN) => own_malloc(size),
        Some(align) => heap::alloc_cached_again(size, align).unwrap_or_else(|| alloc_slowly(size, align)),
        None => fail(libc::EINVAL),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn memalign(align: usize, size: usize) -> *mut u8 {
    own_memalign(align, size)
}

/// This refuses a bad alignment, as the standard and glibc from 2.38 do.
#[unsafe(no_mangle)]
pub extern "C" fn aligned_alloc(align: usize, size: usize) -> *mut u8 {
    if align.is_power_of_two() { own_memalign(align, size) } else { fail(libc::EINVAL) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> c_int {
    if !align.is_power_of_two() || align < size_of::<*mut u8>() {
        return libc::EINVAL;
    }
    let object = own_memalign(align, size);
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
    own_memalign(page_size(), size)
}

#[unsafe(no_mangle)]
pub extern "C" fn pvalloc(size: usize) -> *mut u8 {
    valloc(size.max(1).checked_next_multiple_of(page_size()).unwrap_or(usize::MAX))
}

/// Like glibc's, this goes to the program's `realloc` if it has one. So do the sized frees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn reallocarray(object: *mut u8, count: usize, size: usize) -> *mut u8 {
    // SAFETY: the caller holds the object or passes null, and after success uses only the result.
    unsafe { linked::realloc(object, count.saturating_mul(size)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn malloc_usable_size(object: *const u8) -> usize {
    // SAFETY: the caller holds the object, unless it is null.
    if object.is_null() { 0 } else { unsafe { heap::usable_size(object) } }
}

// These ignore the size. So a wrong one, which glibc lets pass, cannot corrupt the heap.

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_sized(object: *mut u8, _size: usize) {
    // SAFETY: the caller gives up the object, which is null or came from the process's `malloc`.
    unsafe { linked::free(object) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn free_aligned_sized(object: *mut u8, _align: usize, _size: usize) {
    // SAFETY: the caller gives up the object, which is null or came from the process's `malloc`.
    unsafe { linked::free(object) }
}
