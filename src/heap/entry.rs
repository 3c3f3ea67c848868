//! The four calls of an allocator. Each inlines a few instructions and leaves the rest to a slow
//! path, which is `extern "C"` so that callers need no unwinding code around it.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]
#![allow(improper_ctypes_definitions, reason = "only Rust calls the slow paths")]

use core::alloc::Layout;
use core::ptr;
use std::alloc::{GlobalAlloc, System};

use super::cache::Bins;
use super::class::Class;
use super::large::Contents;
use super::slow::{self, ThreadHeap};
#[cfg(debug_assertions)]
use super::{Heap, checks, marks};
use crate::sys::{Extent, OrAbort, assume};

/// How a thread finds its heap and its cache.
///
/// # Safety
///
/// The heap is always the same. The cache is that heap's.
/// `bins` and `bins_inline` give that cache's bins, or bins that are never opened. After the first `thread_heap`,
/// `uses_system` does not change.
pub(crate) unsafe trait Caller: Copy {
    /// This may keep a thread-local's address, so only functions that are never inlined into the program may call it.
    /// A fiber cannot move to another thread inside one of those.
    fn bins(&self) -> &Bins;

    /// The bins, unless finding them takes a call. The slow paths then ask `bins`.
    #[inline(always)]
    fn bins_inline(&self) -> Option<&Bins> {
        Some(self.bins())
    }

    /// Sets up whatever is missing. `None` means that there is no memory even for that, or `uses_system`.
    fn thread_heap(&self) -> Option<ThreadHeap<'_>>;

    /// The heap, if it has started.
    #[cfg(debug_assertions)]
    fn heap(&self) -> Option<&Heap> {
        self.thread_heap().map(|context| context.heap)
    }

    /// Whether all calls go to the system allocator. Then the bins are never opened, so only slow paths ask.
    fn uses_system(self) -> bool {
        false
    }

    #[inline(always)]
    fn alloc(self, layout: Layout) -> *mut u8 {
        if let Some(class) = Class::of_common(layout)
            && let Some(bins) = self.bins_inline()
            // SAFETY: the bins are this thread's.
            && let Some(object) = unsafe { bins.pop(class, layout.size()) }
        {
            // SAFETY: the object was just taken, and none has the address zero. That lets the caller drop its null check.
            unsafe {
                assume!(object != 0);
                #[cfg(debug_assertions)]
                marks::unmark(object);
            }
            return object as *mut u8;
        }
        let object = alloc_slowly(self, layout);
        #[cfg(debug_assertions)]
        if object != 0 && Class::of(layout).is_some() && !self.uses_system() {
            // SAFETY: the small object was just taken.
            unsafe { marks::unmark(object) };
        }
        object as *mut u8
    }

    /// For C: `alloc` or `alloc_zeroed` with no inline part. A pop may have failed for this allocation already.
    #[inline]
    fn alloc_after_miss(self, layout: Layout, is_zeroed: bool) -> *mut u8 {
        if is_zeroed && Class::of(layout).is_none() {
            return alloc_large(self, layout, Contents::Zeroes) as *mut u8;
        }
        let object = alloc_slowly(self, layout);
        if is_zeroed && object != 0 {
            // SAFETY: the object was just taken, and is this long.
            unsafe { (object as *mut u8).write_bytes(0, layout.size()) };
        }
        object as *mut u8
    }

    #[inline(always)]
    fn alloc_zeroed(self, layout: Layout) -> *mut u8 {
        if Class::of(layout).is_none() {
            return alloc_large(self, layout, Contents::Zeroes) as *mut u8;
        }
        let object = self.alloc(layout);
        if !object.is_null() {
            // SAFETY: the object was just taken, and is this long.
            unsafe { object.write_bytes(0, layout.size()) };
        }
        object
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::dealloc`.
    #[inline(always)]
    unsafe fn dealloc(self, object: *mut u8, layout: Layout) {
        let object = object as usize;
        let class = Class::of_common(layout);
        #[cfg(debug_assertions)]
        if let Some(heap) = self.heap() {
            // SAFETY: the caller gives up the object.
            unsafe { checks::check_and_mark(heap, object, layout, class) };
        }
        // SAFETY: the bins are this thread's, and the caller gives up the object.
        unsafe {
            if let Some(class) = class
                && let Some(bins) = self.bins_inline()
                && bins.push(class, object)
            {
                return;
            }
            dealloc_slowly(self, object, layout);
        }
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::realloc`.
    #[inline]
    unsafe fn realloc(self, object: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that this is a valid layout.
        let new = unsafe { Layout::from_size_align_unchecked(size, old.align()) };
        // SAFETY: the caller holds the object, whose layout is `old`. A new object is apart from it.
        unsafe {
            if let Some(old_class) = Class::of_common(old)
                && let Some(new_class) = Class::of_common(new)
                && old_class.index() != new_class.index()
            {
                #[cfg(debug_assertions)]
                if let Some(heap) = self.heap() {
                    checks::check_lent(heap, object as usize, old, Some(old_class));
                }
                return move_to(self, object, old, self.alloc(new), size);
            }
            realloc_otherwise(self, object, old, new)
        }
    }
}

/// Copies an object to `moved`, which has `size` bytes, and frees it. If `moved` is null, the object stays.
///
/// # Safety
///
/// The caller holds both objects, and the old one has the layout `old`.
#[inline(always)]
unsafe fn move_to(caller: impl Caller, object: *mut u8, old: Layout, moved: *mut u8, size: usize) -> *mut u8 {
    if moved as usize != 0 {
        // SAFETY: both objects are the caller's, they are apart, and the old is given up.
        unsafe {
            ptr::copy_nonoverlapping(object, moved, if size < old.size() { size } else { old.size() });
            caller.dealloc(object, old);
        }
    }
    moved
}

/// `realloc` for any layouts.
///
/// # Safety
///
/// As for `GlobalAlloc::realloc`, and the layouts have one alignment.
#[inline(never)]
unsafe extern "C" fn realloc_otherwise(
    caller: impl Caller,
    object: *mut u8,
    old: Layout,
    new: Layout,
) -> *mut u8 {
    #[cfg(debug_assertions)]
    if let Some(heap) = caller.heap() {
        checks::check_lent(heap, object as usize, old, Class::of(old));
    }
    let size = new.size();
    // SAFETY: the caller holds the object, whose layout is `old`, and is resizing it.
    unsafe {
        let moved = match (Class::of(old), Class::of(new)) {
            (None, None) => return resize_large(caller, object as usize, old, size) as *mut u8,
            (Some(old), Some(new)) if old == new && !caller.uses_system() => return object,
            (_, Some(_)) => caller.alloc(new),
            (Some(_), None) => {
                let contents = Contents::grown_from(Extent::new(object as usize, old.size()), size);
                alloc_large(caller, new, contents) as *mut u8
            }
        };
        move_to(caller, object, old, moved, size)
    }
}

#[cold]
#[inline(never)]
extern "C" fn alloc_slowly(caller: impl Caller, layout: Layout) -> usize {
    /// Not inlined, so that the common path needs no stack frame.
    #[inline(never)]
    extern "C" fn after_finding_bins(caller: impl Caller, layout: Layout) -> usize {
        alloc_with(caller, caller.bins(), layout)
    }
    match caller.bins_inline() {
        Some(bins) => alloc_with(caller, bins, layout),
        None => after_finding_bins(caller, layout),
    }
}

/// `bins` are the caller's.
#[inline(always)]
fn alloc_with(caller: impl Caller, bins: &Bins, layout: Layout) -> usize {
    let Some(class) = Class::of(layout) else { return alloc_large(caller, layout, Contents::Any) };
    // SAFETY: the bins are this thread's.
    unsafe { bins.pop_again(class, layout.size()) }.unwrap_or_else(|| refill(caller, class, layout))
}

/// The owner of an object for which there is no heap.
fn system(caller: impl Caller) -> System {
    caller.uses_system().then_some(System).or_abort("the heap that gave an object out exists")
}

/// For an allocation that has found no heap.
#[cold]
fn alloc_without_heap(caller: impl Caller, layout: Layout, is_zeroed: bool) -> usize {
    if !caller.uses_system() || layout.size() == 0 {
        return 0;
    }
    // SAFETY: the size is not zero.
    unsafe { if is_zeroed { System.alloc_zeroed(layout) } else { System.alloc(layout) } }.expose_provenance()
}

#[inline(never)]
extern "C" fn refill(caller: impl Caller, class: Class, layout: Layout) -> usize {
    let Some(context) = caller.thread_heap() else {
        return alloc_without_heap(caller, layout, false);
    };
    slow::refill(context, class, layout.size())
}

#[inline(never)]
pub(super) extern "C" fn alloc_large(caller: impl Caller, layout: Layout, contents: Contents) -> usize {
    let Some(context) = caller.thread_heap() else {
        return alloc_without_heap(caller, layout, contents == Contents::Zeroes);
    };
    slow::alloc_large(context, layout, contents)
}

/// # Safety
///
/// As for `GlobalAlloc::dealloc`.
#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn dealloc_slowly(caller: impl Caller, object: usize, layout: Layout) {
    /// Not inlined, so that the common path needs no stack frame.
    #[inline(never)]
    unsafe extern "C" fn after_finding_bins(caller: impl Caller, object: usize, layout: Layout) {
        // SAFETY: the bins are the caller's, which gives up the object.
        unsafe { dealloc_with(caller, caller.bins(), object, layout) }
    }
    // SAFETY: the bins are the caller's, which gives up the object.
    unsafe {
        match caller.bins_inline() {
            Some(bins) => dealloc_with(caller, bins, object, layout),
            None => after_finding_bins(caller, object, layout),
        }
    }
}

/// # Safety
///
/// As for `GlobalAlloc::dealloc`, and `bins` are the caller's.
#[inline(always)]
unsafe fn dealloc_with(caller: impl Caller, bins: &Bins, object: usize, layout: Layout) {
    // SAFETY: the bins are this thread's, and the caller gives up the object.
    unsafe {
        if !Class::of(layout).is_some_and(|class| bins.push(class, object)) {
            dealloc_past_bins(caller, object, layout);
        }
    }
}

/// Not inlined, so that the common path through the caller needs no stack frame.
///
/// # Safety
///
/// As for `GlobalAlloc::dealloc`.
#[inline(never)]
unsafe extern "C" fn dealloc_past_bins(caller: impl Caller, object: usize, layout: Layout) {
    // SAFETY: the caller gives up the object, which has this layout and, with no heap, is the system's.
    unsafe {
        match caller.thread_heap() {
            Some(context) => slow::dealloc(context, object, layout),
            None => system(caller).dealloc(object as *mut u8, layout),
        }
    }
}

/// # Safety
///
/// As for `GlobalAlloc::realloc`. Neither size has a class.
#[inline(never)]
pub(super) unsafe extern "C" fn resize_large(
    caller: impl Caller,
    object: usize,
    old: Layout,
    size: usize,
) -> usize {
    // SAFETY: the caller holds the object, which has the layout `old` and, with no heap, is the system's.
    unsafe {
        match caller.thread_heap() {
            Some(context) => slow::resize_large(context, object, old, size),
            None => system(caller).realloc(object as *mut u8, old, size) as usize,
        }
    }
}
