//! jemalloc's calls that give or take an object.
//!
//! Programs that are linked with jemalloc mix these with `malloc` and `free`, so both must be one allocator. The flags
//! that choose an arena or a thread cache are ignored. `mallctl` is left to jemalloc, since the requests that packaged
//! programs make of it pass no object.
//!
//! Some libraries call these whenever a weak reference finds them. So they use the process's `malloc`, whichever
//! that is.

use core::ffi::c_int;

use megablock::__malloc::{self as heap, ALIGN};

use crate::linked;

#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Flags(c_int);

impl Flags {
    /// `MALLOCX_LG_ALIGN` or `MALLOCX_ALIGN`.
    fn align(self) -> usize {
        1 << (self.0 & 0x3f)
    }

    /// `MALLOCX_ZERO`.
    fn wants_zeroes(self) -> bool {
        self.0 & 0x40 != 0
    }
}

/// jemalloc zeroes all usable bytes, so that an object that grows later has zeroes throughout.
///
/// # Safety
///
/// The object is null, or the caller holds it and has no use for its bytes from `start`.
unsafe fn zero_from(object: *mut u8, start: usize) {
    if !object.is_null() {
        // SAFETY: the bytes are the object's usable ones.
        unsafe {
            let end = linked::usable_size(object);
            object.add(start.min(end)).write_bytes(0, end.saturating_sub(start));
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn mallocx(size: usize, flags: Flags) -> *mut u8 {
    if !flags.wants_zeroes() {
        return linked::alloc(size, flags.align());
    }
    // SAFETY: `calloc` takes any size, and the object is new.
    unsafe {
        let (object, zeroed) = if flags.align() <= ALIGN {
            let size = size.max(flags.align());
            (linked::calloc(1, size), size)
        } else {
            (linked::alloc(size, flags.align()), 0)
        };
        zero_from(object, zeroed);
        object
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rallocx(object: *mut u8, size: usize, flags: Flags) -> *mut u8 {
    // SAFETY: the caller holds the object, and after success uses only the result.
    unsafe {
        let had = linked::usable_size(object);
        let resized = if flags.align() <= ALIGN {
            linked::realloc(object, size.max(flags.align()))
        } else {
            realloc_aligned(object, had, size, flags.align())
        };
        if flags.wants_zeroes() {
            zero_from(resized, had);
        }
        resized
    }
}

/// # Safety
///
/// As for `realloc`. The object has `had` usable bytes.
unsafe fn realloc_aligned(object: *mut u8, had: usize, size: usize, align: usize) -> *mut u8 {
    if object.addr().is_multiple_of(align) && size <= had && had <= size.max(align).saturating_mul(2) {
        return object;
    }
    let moved = linked::alloc(size, align);
    if !moved.is_null() {
        // SAFETY: both objects are the caller's, apart, and at least this long.
        unsafe {
            moved.copy_from_nonoverlapping(object, had.min(linked::usable_size(moved)));
            linked::free(object);
        }
    }
    moved
}

/// This never resizes. The result is the usable size, from which the caller sees whether that is enough.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xallocx(object: *mut u8, _size: usize, _extra: usize, _flags: Flags) -> usize {
    // SAFETY: the caller holds the object.
    unsafe { linked::usable_size(object) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sallocx(object: *const u8, _flags: Flags) -> usize {
    // SAFETY: the caller holds the object.
    unsafe { linked::usable_size(object) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dallocx(object: *mut u8, _flags: Flags) {
    // SAFETY: the caller gives up the object.
    unsafe { linked::free(object) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn sdallocx(object: *mut u8, _size: usize, _flags: Flags) {
    // SAFETY: the caller gives up the object.
    unsafe { linked::free(object) }
}

/// The least usable size that `mallocx` would give, or zero if the size is too large.
#[unsafe(no_mangle)]
pub extern "C" fn nallocx(size: usize, flags: Flags) -> usize {
    if !linked::is_our_malloc() {
        return size;
    }
    crate::start::ensure_started();
    let padded = size.checked_next_multiple_of(flags.align());
    padded.and_then(|size| heap::size_taken(size, flags.align())).unwrap_or(0)
}
