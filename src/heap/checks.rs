//! In debug builds, catches a double free or a wrong `Layout`, and aborts with a message.
//!
//! The page map knows each object's size, and a small object carries a mark while it is free. A
//! wrong size passes if it rounds to the same class or length.
#![allow(unsafe_code, reason = "marks free objects")]

use core::alloc::Layout;

use super::class::Class;
use super::large::blocks_of;
use super::page_map::PageMap;
use super::profiled::Profiled;
use super::{Heap, marks};
use crate::sys::report::abort;

/// Aborts unless the object is lent out with this layout. A `class` is the layout's, and makes the check quick.
#[inline(always)]
pub(super) fn check_lent(heap: &Heap, object: usize, layout: Layout, class: Option<Class>) {
    let page_map = &heap.shared.page_map;
    if let Some(class) = class
        && let Some(span) = page_map.span_around(object)
        && span.has_lent_as(class, object)
        // SAFETY: a span has the object, so it is mapped.
        && !unsafe { marks::is_marked_free(object) }
    {
        return;
    }
    check_any(page_map, &heap.profiled, object, layout);
}

/// `check_lent` for a free, which also marks a small object.
///
/// # Safety
///
/// The caller is giving up the object.
#[inline(always)]
pub(super) unsafe fn check_and_mark(heap: &Heap, object: usize, layout: Layout, class: Option<Class>) {
    let class = if let Some(class) = class { Some(class) } else { Class::of(layout) };
    check_lent(heap, object, layout, class);
    if let Some(_) = class {
        // SAFETY: the object is small, and the caller has no use for its contents.
        unsafe { marks::mark_free(object) };
    }
}

#[inline(never)]
fn check_any(page_map: &PageMap, profiled: &Profiled, object: usize, layout: Layout) {
    let found = page_map.object_at(object).map(|found| (found.is_small, found.size));
    let is_lent = match Class::of(layout) {
        Some(class) => {
            found == Some(profiled.size_of_small(object, class).map_or((true, class.size()), |size| (false, size)))
                // SAFETY: the page map shows that this is an object of ours, so it is mapped.
                && !unsafe { marks::is_marked_free(object) }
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
