//! `Allocator` for [`Heap`]. The standard library's trait has the same methods, so only the import differs.
//!
//! A block is exactly as long as was asked, so it comes back with the layout that a sized free needs.
#![allow(unsafe_code, reason = "implements Allocator")]

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator};

use super::Heap;

type Block = Result<NonNull<[u8]>, AllocError>;

/// The block that `take` gives, or one that takes no memory if the layout is empty.
#[inline(always)]
fn block(layout: Layout, take: impl FnOnce() -> *mut u8) -> Block {
    let start = if layout.size() == 0 { ptr::without_provenance_mut(layout.align()) } else { take() };
    NonNull::new(ptr::slice_from_raw_parts_mut(start, layout.size())).ok_or(AllocError)
}

/// # Safety
///
/// The object is the heap's, with the layout `old`. After success nothing uses its old address.
#[inline]
unsafe fn resize(heap: &Heap, object: NonNull<u8>, old: Layout, new: Layout) -> Block {
    // SAFETY: the caller holds the object, which came from this heap with the layout `old`.
    // The new block is apart from the old, and both hold what is copied.
    unsafe {
        if old.size() > 0 && new.size() > 0 && old.align() == new.align() {
            return block(new, || heap.realloc(object.as_ptr(), old, new.size()));
        }
        let moved = heap.allocate(new)?;
        object.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
        heap.deallocate(object, old);
        Ok(moved)
    }
}

// SAFETY: a block stays valid until it is freed or the last handle has gone, and all handles are on one heap.
unsafe impl Allocator for Heap {
    #[inline(always)]
    fn allocate(&self, layout: Layout) -> Block {
        // SAFETY: `block` calls this only if the size is not zero.
        block(layout, || unsafe { self.alloc(layout) })
    }

    #[inline]
    fn allocate_zeroed(&self, layout: Layout) -> Block {
        // SAFETY: as in `allocate`.
        block(layout, || unsafe { self.alloc_zeroed(layout) })
    }

    #[inline(always)]
    unsafe fn deallocate(&self, object: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: the caller gives up the object, which came from this heap with this layout.
            unsafe { self.dealloc(object.as_ptr(), layout) };
        }
    }

    #[inline]
    unsafe fn grow(&self, object: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // SAFETY: the caller holds the object, which is this heap's with the layout `old`, until this succeeds.
        unsafe { resize(self, object, old, new) }
    }

    unsafe fn grow_zeroed(&self, object: NonNull<u8>, old: Layout, new: Layout) -> Block {
        if old.size() == 0 {
            return self.allocate_zeroed(new);
        }
        // SAFETY: the caller holds the object, which is this heap's with the layout `old`, and `new` is no smaller.
        unsafe {
            let grown = resize(self, object, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    #[inline]
    unsafe fn shrink(&self, object: NonNull<u8>, old: Layout, new: Layout) -> Block {
        // SAFETY: the caller holds the object, which is this heap's with the layout `old`, until this succeeds.
        unsafe { resize(self, object, old, new) }
    }
}
