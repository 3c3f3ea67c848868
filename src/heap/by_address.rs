//! The calls of C's allocator, which knows an object by its address alone. Objects have no header: the class
//! map has a small one's size, and the page map a large one's.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]

use core::alloc::Layout;
use core::ptr;

use super::Heap;
use super::blocks::{BLOCK, Blocks};
use super::cache::Bins;
#[cfg(debug_assertions)]
use super::checks;
use super::class::{C_ALIGN, Class, MAX_SMALL};
use super::entry::{Caller, Contents, alloc_large, dealloc_large, resize_large};
use crate::meta::MBLOCK;
use crate::sys::report::abort;
use crate::tuning::{MAX_ORGANIC_GROWTH, REALLOC_SLACK_DIVISOR, REMAPPABLE};

/// Every object's address is a multiple of this, even if Rust has asked for it.
const MIN_ALIGN: usize = 8;

#[derive(Clone, Copy)]
enum Object {
    Small(Class),
    /// It may be a small object that is over-aligned or profiled.
    Large(Blocks),
}

impl Object {
    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::Small(class) => class.size(),
            Self::Large(blocks) => blocks.len() * BLOCK,
        }
    }

    /// Whether it stays as it is when it is asked to have this size.
    #[inline(always)]
    fn suits(self, size: usize) -> bool {
        let most_spare = match self {
            Self::Small(class) => (class.size() / 2).max(C_ALIGN),
            Self::Large(_) => self.size() / REALLOC_SLACK_DIVISOR,
        };
        self.size().checked_sub(size).is_some_and(|spare| spare < most_spare)
    }
}

fn layout_of(class: Class) -> Layout {
    // SAFETY: the size is small, and the alignment a power of two.
    unsafe { Layout::from_size_align_unchecked(class.size(), MIN_ALIGN) }
}

/// # Safety
///
/// As for `Bins::class_at`.
#[inline(always)]
unsafe fn class_in(bins: &Bins, object: usize) -> Option<Class> {
    // SAFETY: the caller's promise.
    if object.is_multiple_of(MIN_ALIGN) { unsafe { bins.class_at(object) } } else { None }
}

#[cold]
fn not_ours(call: &str, addr: usize) -> ! {
    abort(format_args!(
        "{call}({addr:#x}): no object starts there; it was freed already, points inside an object, or is \
         from another allocator"
    ))
}

/// Finds an object, or ends the process. `call` is for the message.
#[inline]
fn find(heap: Option<&Heap>, call: &str, addr: usize) -> Object {
    let found = heap.filter(|_| addr.is_multiple_of(MIN_ALIGN)).and_then(|heap| {
        let page_map = &heap.shared.page_map;
        let class = page_map.classes()?.at(addr);
        class.map(Object::Small).or_else(|| page_map.large_at(addr).map(Object::Large))
    });
    found.unwrap_or_else(|| not_ours(call, addr))
}

/// An object whose length the page map lacks could never be freed. Only one that covers an MBlock can be such.
#[inline]
fn can_record(caller: impl Caller, size: usize) -> bool {
    size <= MBLOCK / 2
        || caller.context().is_some_and(|(heap, _)| {
            let keep_spare = || heap.shared.page_map.keep_spare().is_some();
            keep_spare() || (heap.scavenger.make_room_for(MBLOCK) && keep_spare())
        })
}

/// The bytes that the holder of an object may use.
#[inline]
pub(crate) fn usable_size(heap: Option<&Heap>, object: *const u8) -> usize {
    find(heap, "malloc_usable_size", object as usize).size()
}

/// For a caller of the global heap, whose calls do not go to the system allocator.
pub(crate) trait ByAddress: Caller {
    /// The fast path of `malloc`.
    #[inline(always)]
    fn alloc_cached(self, size: usize) -> Option<*mut u8> {
        let class = Class::of_tiny_for_c(size)?;
        // SAFETY: the bins are this thread's.
        let object = unsafe { self.bins().pop(class, size) }?;
        // SAFETY: no object has the address zero, and this one was just taken.
        unsafe {
            core::hint::assert_unchecked(object != 0);
            #[cfg(debug_assertions)]
            checks::note_lent(object, layout_of(class));
        }
        Some(object as *mut u8)
    }

    /// The fast path for any size and alignment that has a class. `alloc_cached` may have failed before it.
    #[inline(always)]
    fn alloc_cached_again(self, size: usize, align: usize) -> Option<*mut u8> {
        let class = Class::of(Layout::from_size_align(size, align.max(C_ALIGN)).ok()?)?;
        // SAFETY: the bins are this thread's, and the object is then the caller's.
        unsafe {
            let object = self.bins().pop_again(class, size)?;
            #[cfg(debug_assertions)]
            checks::note_lent(object, layout_of(class));
            Some(object as *mut u8)
        }
    }

    /// The rest of `malloc`, and all of its relatives. `align` is a power of two. A size of zero gets an object too.
    #[inline]
    fn alloc_findable(self, size: usize, align: usize, is_zeroed: bool) -> *mut u8 {
        match Layout::from_size_align(size.max(1), align.max(C_ALIGN)) {
            Ok(layout) if can_record(self, size) => self.alloc_after_miss(layout, is_zeroed),
            _ => ptr::null_mut(),
        }
    }

    /// The fast path of `free`. It says whether it has freed the object.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[inline(always)]
    unsafe fn free_cached(self, object: *mut u8) -> bool {
        let (bins, object) = (self.bins(), object as usize);
        // SAFETY: the bins are this thread's, and the caller gives up the object.
        unsafe {
            let Some(class) = class_in(bins, object) else { return false };
            #[cfg(debug_assertions)]
            if let Some((heap, _)) = self.context() {
                checks::check_lent(&heap.shared.page_map, &heap.profiled, object, layout_of(class));
                checks::note_returned(object, layout_of(class));
            }
            let is_freed = bins.push_seen(class, object);
            #[cfg(debug_assertions)]
            if !is_freed {
                checks::note_lent(object, layout_of(class));
            }
            is_freed
        }
    }

    /// `free_cached` for an object that may lie far from the last one.
    ///
    /// # Safety
    ///
    /// As for `free`.
    #[inline(always)]
    unsafe fn free_cached_again(self, object: *mut u8) -> bool {
        // SAFETY: the bins are this thread's, and the caller's promise.
        unsafe {
            self.bins().look_at(object as usize);
            self.free_cached(object)
        }
    }

    #[inline(always)]
    fn cached_class(self, object: usize) -> Option<Class> {
        // SAFETY: the bins are this thread's.
        unsafe { class_in(self.bins(), object) }
    }

    /// The fast path of `realloc`. If the object moves, `free` must free the old one.
    ///
    /// # Safety
    ///
    /// As for `resize`.
    #[inline(always)]
    unsafe fn resize_cached(self, object: *mut u8, size: usize, free: impl FnOnce()) -> Option<*mut u8> {
        let class = self.cached_class(object as usize)?;
        if Object::Small(class).suits(size) {
            return Some(object);
        }
        let moved = self.alloc_cached(size)?;
        // SAFETY: both objects are the caller's, apart, and at least this long.
        unsafe { ptr::copy_nonoverlapping(object, moved, class.size().min(size)) };
        free();
        Some(moved)
    }

    /// # Safety
    ///
    /// The caller holds the object, and nothing uses it again. Only some other addresses are caught.
    #[inline]
    unsafe fn free(self, object: *mut u8) {
        let context = self.context();
        // SAFETY: the caller's promise, the size is the object's, and the cache is this thread's.
        unsafe {
            match (find(context.map(|(heap, _)| heap), "free", object as usize), context) {
                (Object::Small(class), _) => self.dealloc(object, layout_of(class)),
                (found @ Object::Large(blocks), Some((heap, cache))) => {
                    let class = Class::of_size(found.size());
                    if !class.is_some_and(|class| heap.profiled.free_small(blocks.addr(), class)) {
                        dealloc_large(heap, cache, blocks);
                    }
                    heap.scavenger.poll();
                }
                (Object::Large(_), None) => not_ours("free", object as usize),
            }
        }
    }

    /// Keeps all usable bytes that fit the new size. After a failure the object is as it was.
    ///
    /// # Safety
    ///
    /// As for `free`, except that the object lives on at the address that this returns.
    #[inline]
    unsafe fn resize(self, object: *mut u8, size: usize) -> *mut u8 {
        let found = find(self.context().map(|(heap, _)| heap), "realloc", object as usize);
        let had = found.size();
        if found.suits(size) {
            return object;
        }
        let is_creeping = size > had && (MAX_SMALL..REMAPPABLE).contains(&had);
        let size = if is_creeping { size.max(had + had / REALLOC_SLACK_DIVISOR) } else { size };
        let Some(new) = Layout::from_size_align(size.max(1), C_ALIGN).ok().filter(|_| can_record(self, size))
        else {
            return ptr::null_mut();
        };
        // SAFETY: the caller's promise. `had` is the object's size, and the new object is apart from it.
        unsafe {
            let moved = match (had > MAX_SMALL, size > MAX_SMALL) {
                (true, true) => {
                    let old = Layout::from_size_align_unchecked(had, C_ALIGN);
                    resize_large(self, object as usize, old, size) as *mut u8
                }
                (false, true) if size <= MAX_ORGANIC_GROWTH * had => {
                    alloc_large(self, new, Contents::Grown) as *mut u8
                }
                _ => self.alloc_after_miss(new, false),
            };
            if moved.is_null() {
                // Programs count on a shrink never failing.
                return if size <= had { object } else { moved };
            }
            if had.min(size) <= MAX_SMALL {
                ptr::copy_nonoverlapping(object, moved, had.min(size));
                if !self.free_cached_again(object) {
                    self.free(object);
                }
            }
            moved
        }
    }
}

impl<T: Caller> ByAddress for T {}
