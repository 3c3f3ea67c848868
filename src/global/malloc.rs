//! The global heap as the package `megablock-malloc` calls it. This is no part of the API.
//!
//! The functions with `cached` in their names are the fast paths. Where they fail, the plain one does the rest.
//! None unwinds, and only the `malloc` behind `MEGABLOCK_SYSTEM` changes `errno`.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]

use crate::heap::ByAddress;
use crate::process::c_caller::{CCaller, Source, forwards};
pub use crate::sys::elf::find_image;
use crate::sys::{errno, next_malloc, report};

type Taking = CCaller<false>;
type Freeing = CCaller<true>;

/// The alignment of every object.
pub const ALIGN: usize = crate::heap::C_ALIGN;

#[inline(always)]
#[must_use]
pub fn alloc_cached(size: usize) -> Option<*mut u8> {
    CCaller::<false>.alloc_cached(size)
}

/// For sizes and alignments that `alloc_cached` leaves out.
#[inline(always)]
#[must_use]
pub fn alloc_cached_again(size: usize, align: usize) -> Option<*mut u8> {
    CCaller::<false>.alloc_cached_again(size, align)
}

/// `align` is a power of two. It returns null if there is no memory.
#[inline(always)]
#[must_use]
pub fn alloc(size: usize, align: usize) -> *mut u8 {
    match forwards() {
        // SAFETY: these take any size, and any power of two.
        true if align <= ALIGN => unsafe { next_malloc::malloc(size) },
        // SAFETY: `memalign` takes any size, and any power of two.
        true => unsafe { next_malloc::memalign(align, size) },
        false => take(size, align, false),
    }
}

#[inline(always)]
fn take(size: usize, align: usize, is_zeroed: bool) -> *mut u8 {
    Taking::take(|caller, source| match source {
        Source::Heap => caller.alloc_findable(size, align, is_zeroed),
        Source::Apart => caller.alloc_apart(size, align),
    })
}

#[inline(always)]
#[must_use]
pub fn alloc_zeroed(size: usize) -> *mut u8 {
    if forwards() {
        // SAFETY: it takes any size.
        return unsafe { next_malloc::calloc(1, size) };
    }
    take(size, ALIGN, true)
}

/// # Safety
///
/// As for `free`, except that the object may be null.
#[inline(always)]
pub unsafe fn free_cached(object: *mut u8) -> bool {
    // SAFETY: the caller gives up the object, or passes null.
    unsafe { CCaller::<true>.free_cached(object) }
}

/// For an object that lies far from the last.
///
/// # Safety
///
/// As for `free`.
#[inline(always)]
pub unsafe fn free_cached_again(object: *mut u8) -> bool {
    // SAFETY: the caller holds the object, and nothing uses it again.
    unsafe { CCaller::<true>.free_cached_again(object) }
}

/// If the object moves, `free` must free the old one.
///
/// # Safety
///
/// As for `resize`.
#[inline(always)]
pub unsafe fn resize_cached(object: *mut u8, size: usize, free: impl FnOnce()) -> Option<*mut u8> {
    // SAFETY: the caller holds the object, and after success uses only the result.
    unsafe { CCaller::<false>.resize_cached(object, size, free) }
}

/// # Safety
///
/// The caller holds the object, and nothing uses it again.
#[inline(always)]
pub unsafe fn free(object: *mut u8) {
    // SAFETY: the caller holds the object, and nothing uses it again.
    unsafe {
        if forwards() {
            errno::preserving(|| next_malloc::free(object));
        } else {
            Freeing::enter(|caller| caller.free(object));
        }
    }
}

/// # Safety
///
/// The caller holds the object, and after success uses only the address that this returns.
#[inline(always)]
#[must_use]
pub unsafe fn resize(object: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller holds the object, and after success uses only the result.
    unsafe {
        if forwards() {
            return next_malloc::realloc(object, size);
        }
        Taking::take(|caller, source| match source {
            Source::Heap => caller.resize(object, size),
            Source::Apart => caller.resize_apart(object, size),
        })
    }
}

/// # Safety
///
/// The caller holds the object.
#[inline(always)]
#[must_use]
pub unsafe fn usable_size(object: *const u8) -> usize {
    #[inline(never)]
    unsafe extern "C" fn slowly(object: *const u8) -> usize {
        if forwards() {
            // SAFETY: the caller holds the object, which came from the next `malloc` since calls are forwarded.
            return unsafe { next_malloc::usable_size(object) };
        }
        crate::heap::usable_size(crate::process::heap(), object)
    }
    // SAFETY: the caller holds the object.
    CCaller::<false>
        .cached_class(object as usize)
        .map_or_else(|| unsafe { slowly(object) }, |class| class.size())
}

/// The least that `usable_size` gives for a new object, unless there can be none. `align` is a power of two.
#[must_use]
pub fn size_taken(size: usize, align: usize) -> Option<usize> {
    if forwards() { Some(size) } else { crate::heap::size_taken(size, align) }
}

/// Lets the fast paths work, and keeps the loader's `malloc` out of the slow ones.
///
/// # Safety
///
/// The thread-local data of the library or program that has this crate lies at a fixed offset in every thread.
pub unsafe fn fix_thread_words() {
    // SAFETY: the caller vouches for the offset.
    unsafe { crate::process::fix_thread_words() };
}

/// Starts the heap, and makes the C library's symbols of these names lead to this library's, if that serves the process.
///
/// # Safety
///
/// This library's functions of these names can stand in for the C library's, and none of those has a live object.
pub unsafe fn redirect_libc(names: &[&core::ffi::CStr]) {
    if !forwards() {
        // SAFETY: the caller vouches for the functions.
        errno::preserving(|| unsafe { crate::sys::redirect::redirect_libc(names) });
    }
}

/// Registers the heap's fork hooks, unless that has been done. They must be the first of the process.
pub fn register_fork_hooks() {
    crate::process::fork::register();
}

/// For a thread that has just made another with `pthread_create`: starts the helper, if the settings want one.
pub fn note_new_thread() {
    crate::process::helper::note_new_thread();
}

/// For a constructor: starts the helper, if the program has several threads already or always wants one.
pub fn note_loaded() {
    crate::process::helper::start_if_wanted();
}

/// Prints a line, and ends the process.
pub fn abort(message: core::fmt::Arguments<'_>) -> ! {
    report::abort(message)
}

/// A linker takes from a static library only what something refers to.
pub fn keep_linked() {
    #[cfg(feature = "profile")]
    crate::profile::keep_linked();
}
