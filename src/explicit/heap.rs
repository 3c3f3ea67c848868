//! A heap that the program names, beside whatever its global allocator is.
#![allow(unsafe_code, reason = "implements GlobalAlloc")]

use core::alloc::{GlobalAlloc, Layout};
use core::{fmt, ptr};

use super::{HeapBuilder, HeapError};
use crate::heap::Caller;
use crate::process::explicit::{Handle, Instance};
use crate::stats::{Counters, Stats};

/// A heap with its own pages, nodes, limit and figures. It runs the same code as the global heap, and works
/// whatever the program's global allocator is.
///
/// With the feature `allocator-api2`, `Heap` and `&Heap` are allocators for that crate's `Vec` and `Box`, and
/// for hashbrown. Without it, [`GlobalAlloc`] has the raw calls.
///
/// ```
/// # #[cfg(feature = "allocator-api2")] {
/// use megablock::{Backing, Heap};
///
/// let heap = Heap::builder().pages(Backing::Huge2M).limit(64 << 20).build()?;
/// let mut table = allocator_api2::vec::Vec::<u64, _>::new_in(heap.clone());
/// table.extend(0..1_000_000);
///
/// assert!(table.try_reserve(10_000_000).is_err());
/// assert!(heap.counters().in_use >= 8_000_000);
/// # }
/// # Ok::<(), megablock::HeapError>(())
/// ```
///
/// A clone is another handle on the same heap. It is one word, and costs an atomic operation to make and another
/// to drop, which a reference avoids. Any thread may free any object. When the last handle goes, so does all of
/// the heap's memory, with any objects that are left in it. Only a small heap that is empty may be kept for the next
/// one with the same settings, until [`trim`](crate::trim).
///
/// A forked child has a copy of each heap. A `Heap` cannot be the global allocator, and profiles do not sample it.
#[derive(Clone)]
#[doc(alias = "arena", alias = "mi_heap_t")]
pub struct Heap(Handle);

// No call unwinds, so a panic leaves nothing half done.
impl std::panic::UnwindSafe for Heap {}
impl std::panic::RefUnwindSafe for Heap {}

impl HeapBuilder<Heap> {
    /// Makes the heap. It takes no pages yet, unless it has a reserve or requires its backing.
    ///
    /// # Errors
    ///
    /// If a setting is beyond its limits, or the nodes, the reserve or a required backing cannot be had.
    pub fn build(&self) -> Result<Heap, HeapError> {
        self.build_handle(true).map(Heap)
    }
}

impl Heap {
    /// The default settings are the global heap's: THPs once it has outgrown 4 MiB, on each thread's own node.
    pub fn builder() -> HeapBuilder {
        HeapBuilder::default()
    }

    /// Like [`counters`](crate::counters()), for this heap.
    #[must_use]
    pub fn counters(&self) -> Counters {
        self.0.counters()
    }

    /// Like [`stats`](crate::stats()), for this heap.
    #[must_use]
    pub fn stats(&self) -> Stats {
        self.0.stats()
    }

    /// Gives every free hugepage back to the kernel now, and returns how many bytes that was. That happens by
    /// itself within about two seconds. A reserve stays.
    pub fn trim(&self) -> usize {
        self.0.trim(false)
    }

    /// Like [`trim`](Self::trim), and also gives back each free small page of a partly used THP, unless THPs
    /// are required.
    pub fn trim_splitting_hugepages(&self) {
        self.0.trim(self.0.spec.may_use_small_pages);
    }

    /// Why the latest allocation that failed did so, on any thread. An allocator's own error cannot say.
    #[must_use]
    pub fn last_failure(&self) -> Option<HeapError> {
        self.0.last_failure().map(|(bytes, cause)| HeapError::of_failure(&self.0, bytes, cause))
    }
}

/// Runs a call that makes an object with the layout `new`, in place of one with `old`.
#[inline(always)]
fn replace(instance: &Instance, old: Option<Layout>, new: Layout, call: impl FnOnce() -> *mut u8) -> *mut u8 {
    if instance.meter.is_some() {
        replace_metered(instance, old, new, call)
    } else {
        noted(instance, new, call())
    }
}

#[inline(always)]
fn noted(instance: &Instance, layout: Layout, object: *mut u8) -> *mut u8 {
    if object.is_null() {
        instance.note_failure(layout.size(), false);
    }
    object
}

/// Not inlined, so that the code for the thread's recent heap is short enough to be.
#[cold]
#[inline(never)]
fn switch_and_alloc(instance: &Instance, layout: Layout) -> *mut u8 {
    instance.make_recent();
    replace(instance, None, layout, || instance.alloc(layout))
}

/// # Safety
///
/// As for `GlobalAlloc::dealloc`.
#[cold]
#[inline(never)]
unsafe fn switch_and_dealloc(instance: &Instance, object: *mut u8, layout: Layout) {
    instance.make_recent();
    instance.meter.inspect(|meter| meter.note_freed(layout));
    // SAFETY: the caller gives up the object, which came from this heap with this layout.
    unsafe { instance.dealloc(object, layout) };
}

#[cold]
#[inline(never)]
fn replace_metered(
    instance: &Instance,
    old: Option<Layout>,
    new: Layout,
    call: impl FnOnce() -> *mut u8,
) -> *mut u8 {
    let object = instance.meter.and_then(|meter| meter.replace(old, new, call));
    if object.is_none_or(<*mut u8>::is_null) {
        instance.note_failure(new.size(), object.is_none());
    }
    object.unwrap_or(ptr::null_mut())
}

// SAFETY: the heap lends each object, with the size and alignment asked for, to one caller at a time, and never
// unwinds.
unsafe impl GlobalAlloc for Heap {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let instance = &*self.0;
        match instance.if_recent() {
            Some(caller) => noted(instance, layout, caller.alloc(layout)),
            None => switch_and_alloc(instance, layout),
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        replace(&self.0, None, layout, move || self.0.alloc_zeroed(layout))
    }

    #[inline(always)]
    unsafe fn dealloc(&self, object: *mut u8, layout: Layout) {
        let instance = &*self.0;
        // SAFETY: the caller gives up the object, which came from this heap with this layout.
        unsafe {
            match instance.if_recent() {
                Some(caller) => caller.dealloc(object, layout),
                None => switch_and_dealloc(instance, object, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, object: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller holds the object, which is this heap's with this layout, and the new layout is valid.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, layout.align());
            replace(&self.0, Some(layout), new, move || self.0.realloc(object, layout, size))
        }
    }
}

/// Handles are equal if they are on the same heap, so that each may free the other's objects.
impl PartialEq for Heap {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq::<Instance>(&*self.0, &*other.0)
    }
}

impl Eq for Heap {}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("Heap", &self.0, f)
    }
}

pub(super) fn describe(name: &str, instance: &Instance, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (spec, in_use) = (instance.spec, instance.counters().in_use);
    let mut fields = f.debug_struct(name);
    fields
        .field("pages", &spec.backing)
        .field("limit", &spec.limit)
        .field("in_use", &in_use)
        .finish_non_exhaustive()
}
