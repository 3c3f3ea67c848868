//! The tag that a small object carries from C's `free` to its next `malloc`, so that a second free shows.
//!
//! It lies in the second word, as glibc's does, since a stale holder most often writes the first. A live object may
//! have the same bytes by chance, so a tag is only a reason to look whether the object really is free.
#![allow(unsafe_code, reason = "reads and writes objects")]

/// No pointer, small number or text looks like this. A copy of it in another object is no tag.
#[inline(always)]
fn tag_of(object: usize) -> usize {
    object.swap_bytes()
}

#[inline(always)]
fn word(object: usize) -> *mut usize {
    (object as *mut usize).wrapping_add(1)
}

/// # Safety
///
/// The object is mapped, and has at least two words.
#[inline(always)]
pub(super) unsafe fn is_on(object: usize) -> bool {
    // SAFETY: the word lies in the object. The program may have left it uninitialised, so the read is volatile.
    unsafe { word(object).read_volatile() == tag_of(object) }
}

/// # Safety
///
/// The caller holds the object, which has at least two words, and has no use for its contents.
#[inline(always)]
pub(super) unsafe fn put(object: usize) {
    // SAFETY: the word lies in the object. The write is volatile, since to a compiler a freed object is dead.
    unsafe { word(object).write_volatile(tag_of(object)) };
}

/// # Safety
///
/// As for `put`.
#[inline(always)]
pub(super) unsafe fn clear(object: usize) {
    // SAFETY: the word lies in the object.
    unsafe { word(object).write_volatile(0) };
}
