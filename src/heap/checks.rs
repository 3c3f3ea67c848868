//! In debug builds, catches a double free or a wrong `Layout`, and aborts with a message.
//!
//! The page map knows each object's size, and a small object carries a mark while it is free. A
//! wrong size passes if it rounds to the same class or length.
#![allow(unsafe_code, reason = "marks free objects")]

use core::alloc::Layout;

use super::class::Class;
use super::large::blocks_of;
use super::marks::free_mark;
use super::page_map::PageMap;
use super::profiled::Profiled;
use crate::sys::report::abort;

/// # Safety
///
/// The caller has just been given the object, for this layout.
pub(super) unsafe fn note_lent(object: usize, layout: Layout) {
    if object != 0 && Class::of(layout).is_some() {
        // SAFETY: every class has room for an aligned word.
        unsafe { (object as *mut usize).write_volatile(0) };
    }
}

/// Aborts unless the object is lent out with this layout.
pub(super) fn check_lent(page_map: &PageMap, profiled: &Profiled, object: usize, layout: Layout) {
    let found = page_map.object_at(object).map(|found| (found.is_small, found.size));
    let is_lent = match Class::of(layout) {
        Some(class) => {
            found == Some(profiled.size_of_small(object, class).map_or((true, class.size()), |size| (false, size)))
                // SAFETY: the page map shows that this is an object of ours, so it is mapped.
                && unsafe { (object as *const usize).read_volatile() } != free_mark(object)
        }
        None => {
            let asked = blocks_of(object, layout).bytes();
            found.is_some_and(|(is_small, size)| !is_small && page_map.may_take(asked, size))
                || page_map.is_incomplete.get()
        }
    };
    if !is_lent || !object.is_multiple_of(layout.align()) {
        abort(format_args!(
            "{object:#x} is not a live allocation of {} bytes aligned to {}: \
             a double free, a wrong Layout or a pointer from another allocator",
            layout.size(),
            layout.align()
        ));
    }
}

/// # Safety
///
/// The caller is giving up the object, which has passed `check_lent` with this layout.
pub(super) unsafe fn note_returned(object: usize, layout: Layout) {
    if Class::of(layout).is_some() {
        // SAFETY: every class has room for an aligned word.
        unsafe { (object as *mut usize).write_volatile(free_mark(object)) };
    }
}
