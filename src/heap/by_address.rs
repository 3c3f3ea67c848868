//! The calls of C's allocator, which knows an object by its address alone. Objects have no header: the class
//! map has a small one's size, and the page map a large one's.
//!
//! Each call first makes sure that a live object starts at the address, since glibc does. The fast paths see that from
//! the class map, and a tiny object's `free_tag`. Whatever they doubt goes to `find`, which asks the records.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]

use core::alloc::Layout;
use core::ptr;

use super::blocks::{BlockRange, Blocks};
use super::cache::Bins;
use super::class::{C_ALIGN, Class, MAX_SMALL, MAX_TINY};
use super::class_map::Entry;
use super::entry::{Caller, alloc_large, dealloc_slowly, resize_large};
use super::large::{Contents, blocks_of};
use super::slow::{ThreadHeap, dealloc_large, poll};
use super::{Heap, free_tag, wrong_free};
use crate::heap::tuning::{REALLOC_SLACK_DIVISOR, REMAPPABLE};
use crate::meta::MBLOCK;
use crate::sync::Wait;
use crate::sys::{Access, Backing, Extent, assume};

/// Every object's address is a multiple of this, even if Rust has asked for it.
const MIN_ALIGN: usize = 8;

#[derive(Clone, Copy)]
enum Object {
    Small(Class),
    /// It may be a small object that is over-aligned or profiled.
    Large(BlockRange),
}

impl Object {
    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::Small(class) => class.size(),
            Self::Large(blocks) => blocks.bytes(),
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

/// Makes the compiler lay the caller's branch out of line, so that the free of a tiny object runs straight through.
#[cold]
#[inline]
fn cold_path() {}

fn layout_of(class: Class) -> Layout {
    // SAFETY: the size is small, and the alignment a power of two.
    unsafe { Layout::from_size_align_unchecked(class.size(), MIN_ALIGN) }
}

/// The object that starts at an address, and a small one's entry in the class map, which is then shown. An object that
/// lies in a thread's bin counts too.
#[inline]
fn look_up_and_show(heap: &Heap, addr: usize) -> Option<(Object, Option<Entry<'_>>)> {
    let page_map = &heap.shared.page_map;
    let Some(span) = page_map.span_that_lent(addr) else {
        return Some((Object::Large(page_map.large_at(addr)?), None));
    };
    // The block's entry is hidden if its page has been released since the span was made.
    Some((Object::Small(span.class()), Some(page_map.classes()?.shown_entry(span, addr))))
}

/// Only Rust gets objects that are too small for a tag.
fn has_room_for_tag(class: Class) -> bool {
    class.size() >= C_ALIGN
}

/// Finds a live object, or ends the process. `call` is for the message.
#[inline]
fn find<'a>(caller: &'a impl Caller, call: &str, addr: usize) -> (ThreadHeap<'a>, Object, Option<Entry<'a>>) {
    let Some(context @ ThreadHeap { heap, .. }) = caller.thread_heap() else {
        wrong_free::no_object(call, addr)
    };
    let Some((object, entry)) = look_up_and_show(heap, addr) else { wrong_free::no_object(call, addr) };
    if let Object::Small(class) = object {
        // SAFETY: a span has the object, and the bins are this thread's.
        let is_suspect = unsafe {
            (has_room_for_tag(class) && free_tag::is_on(addr))
                || (!class.is_tiny() && caller.bins().may_hold(class, addr))
        };
        if is_suspect && is_free(heap, addr) {
            wrong_free::no_object(call, addr);
        }
    }
    (context, object, entry)
}

/// Takes the signs of a free object off one that C has just been given. That keeps zeroes.
///
/// # Safety
///
/// The bins are the calling thread's, and it holds the object.
#[inline(always)]
unsafe fn note_taken(bins: &Bins, class: Class, object: usize) {
    // SAFETY: the bins are this thread's, and C's objects have room for a tag.
    unsafe {
        free_tag::clear(object);
        if class.is_tiny() {
            return;
        }
        if bins.entry_at(object).is_none() {
            bins.look_at(object);
        }
        // Where the view cannot go, the bit stays set. That only sends the object's free to the slow path.
        if let Some(entry) = bins.entry_at(object) {
            entry.note_taken();
        }
    }
}

/// Puts the signs of a free object on one and caches it, if its bin has room. `entry` is that of an object that is not tiny.
///
/// # Safety
///
/// The bins are the calling thread's, and their view has just shown the object, which the caller gives up.
#[inline(always)]
unsafe fn cache_marked(bins: &Bins, class: Class, object: usize, entry: Option<Entry<'_>>) -> bool {
    // SAFETY: the view shows only accepted objects, which have room for a tag.
    unsafe {
        let Some(vacancy) = bins.vacancy(class) else { return false };
        if let Some(entry) = entry {
            entry.note_freed();
        }
        free_tag::put(object);
        vacancy.fill(object);
    }
    true
}

/// Searches every place in which a small object can be free. A correct program hardly ever gets here.
#[cold]
fn is_free(heap: &Heap, addr: usize) -> bool {
    let mut is_cached = false;
    for cache in heap.caches.iter() {
        cache.for_each_object(|object| is_cached |= object == addr);
    }
    // This finishes deferred frees.
    heap.arenas.settle(Wait::Forever);
    is_cached || heap.shared.page_map.span_that_lent(addr).is_none()
}

/// An object whose length the page map lacks could never be freed. Only one that covers an MBlock can be such.
#[inline]
fn can_record(caller: impl Caller, size: usize) -> bool {
    size <= MBLOCK / 2
        || caller.thread_heap().is_some_and(|ThreadHeap { heap, .. }| {
            let keep_spare = || heap.shared.page_map.keep_spare().is_some();
            keep_spare() || (heap.scavenger.make_room_for(MBLOCK) && keep_spare())
        })
}

/// The bytes that the holder of an object may use.
#[inline]
pub(crate) fn usable_size(heap: Option<&Heap>, object: *const u8) -> usize {
    let found = heap.and_then(|heap| look_up_and_show(heap, object as usize));
    found.unwrap_or_else(|| wrong_free::no_object("malloc_usable_size", object as usize)).0.size()
}

/// The least that `usable_size` gives for a new object of this size and alignment, unless there can be none.
pub(crate) fn size_taken(size: usize, align: usize) -> Option<usize> {
    let layout = Layout::from_size_align(size.max(1), align.max(C_ALIGN)).ok()?;
    let of_blocks = || Some(blocks_of(0, layout).bytes()).filter(|&bytes| bytes > 0);
    Class::of(layout).map(Class::size).or_else(of_blocks)
}

/// For a caller of the global heap, whose calls do not go to the system allocator.
pub(crate) trait ByAddress: Caller {
    /// The fast path of `malloc`.
    #[inline(always)]
    fn alloc_cached(self, size: usize) -> Option<*mut u8> {
        let class = Class::of_tiny_for_c(size)?;
        // SAFETY: the bins are this thread's. No object has the address zero, and this one was just taken.
        unsafe {
            let object = self.bins_inline()?.pop(class, size)?;
            assume!(object != 0);
            free_tag::clear(object);
            Some(object as *mut u8)
        }
    }

    /// The fast path for any size and alignment that has a class. `alloc_cached` may have failed before it.
    #[inline(always)]
    fn alloc_cached_again(self, size: usize, align: usize) -> Option<*mut u8> {
        let class = Class::of(Layout::from_size_align(size, align.max(C_ALIGN)).ok()?)?;
        // SAFETY: the bins are this thread's, and the object is then the caller's.
        unsafe {
            let bins = self.bins_inline()?;
            let object = bins.pop_again(class, size)?;
            note_taken(bins, class, object);
            Some(object as *mut u8)
        }
    }

    /// The rest of `malloc`, and all of its relatives. `align` is a power of two. A size of zero gets an object too.
    #[inline]
    fn alloc_findable(self, size: usize, align: usize, is_zeroed: bool) -> *mut u8 {
        let layout = Layout::from_size_align(size.max(1), align.max(C_ALIGN));
        let Some(layout) = layout.ok().filter(|_| can_record(self, size)) else { return ptr::null_mut() };
        let object = self.alloc_after_miss(layout, is_zeroed);
        if let Some(class) = Class::of(layout).filter(|_| !object.is_null()) {
            // SAFETY: the bins are this thread's, and the object was just taken.
            unsafe { note_taken(self.bins(), class, object as usize) };
        }
        object
    }

    /// Like `alloc_findable`, with no lock. The object is zeroed, and has whole MBlocks that no page heap owns.
    #[cold]
    fn alloc_apart(self, size: usize, align: usize) -> *mut u8 {
        let map = |ThreadHeap { heap, .. }: ThreadHeap<'_>| {
            let kernel = heap.shared.kernel;
            let page_map = &heap.shared.page_map;
            let len = size_taken(size, align)?.next_multiple_of(MBLOCK);
            page_map.keep_spare()?;
            let addr = kernel.map(0, len, align.max(MBLOCK), Backing::Small, Access::Now).ok()?;
            page_map.set_large(BlockRange::at(addr, Blocks::within(len)));
            Some(addr as *mut u8)
        };
        self.thread_heap().and_then(map).unwrap_or(ptr::null_mut())
    }

    /// The fast path of `free`. It says whether it has freed the object.
    ///
    /// A tiny object is taken to be live unless it has a tag, as in glibc's thread cache. For a larger one glibc notices
    /// a second free even if the program has overwritten the object, so its freed bit decides.
    ///
    /// # Safety
    ///
    /// As for `free`, or the pointer is null.
    #[inline(always)]
    unsafe fn free_cached(self, object: *mut u8) -> bool {
        let (Some(bins), object) = (self.bins_inline(), object as usize) else { return false };
        // SAFETY: the bins are this thread's, and the caller gives up the object. The class map shows only objects that
        // have room for a tag.
        unsafe {
            let Some(entry) = bins.entry_at(object) else { return false };
            let Some(class) = entry.class() else { return false };
            if !class.is_tiny() {
                cold_path();
                return !entry.may_be_freed() && cache_marked(bins, class, object, Some(entry));
            }
            if free_tag::is_on(object) {
                cold_path();
                return false;
            }
            cache_marked(bins, class, object, None)
        }
    }

    /// `free_cached` for an object that may lie far from the last one.
    ///
    /// # Safety
    ///
    /// As for `free`, or the pointer is null.
    #[inline(always)]
    unsafe fn free_cached_again(self, object: *mut u8) -> bool {
        // SAFETY: the bins are this thread's, and the caller gives up the object.
        unsafe {
            if let Some(bins) = self.bins_inline() {
                bins.look_at(object as usize);
            }
            self.free_cached(object)
        }
    }

    #[inline(always)]
    fn cached_class(self, object: usize) -> Option<Class> {
        // SAFETY: the bins are this thread's.
        unsafe { self.bins_inline()?.entry_at(object)?.class() }
    }

    /// The fast path of `realloc`. If the object moves, `free` must free the old one.
    ///
    /// # Safety
    ///
    /// As for `resize`.
    #[inline(always)]
    unsafe fn resize_cached(self, object: *mut u8, size: usize, free: impl FnOnce()) -> Option<*mut u8> {
        // SAFETY: the class map shows only objects that have room for a tag.
        let class =
            self.cached_class(object as usize).filter(|_| !unsafe { free_tag::is_on(object as usize) })?;
        if Object::Small(class).suits(size) {
            return Some(object);
        }
        let moved =
            if size <= MAX_TINY { self.alloc_cached(size)? } else { self.alloc_cached_again(size, C_ALIGN)? };
        // SAFETY: both objects are the caller's, apart, and at least this long.
        unsafe { ptr::copy_nonoverlapping(object, moved, class.size().min(size)) };
        free();
        Some(moved)
    }

    /// # Safety
    ///
    /// The caller holds the object, and nothing uses it again. Most other addresses are caught.
    #[inline]
    unsafe fn free(self, object: *mut u8) {
        let (context @ ThreadHeap { heap, .. }, found, entry) = find(&self, "free", object as usize);
        // SAFETY: the caller gives up the object, and the size is the object's.
        unsafe {
            match found {
                Object::Small(class) => {
                    if has_room_for_tag(class) {
                        free_tag::put(object as usize);
                    }
                    if let Some(entry) = entry.filter(|_| !class.is_tiny()) {
                        entry.note_freed();
                    }
                    dealloc_slowly(self, object as usize, layout_of(class));
                }
                Object::Large(blocks) => {
                    let class = Class::of_size(found.size());
                    if !class.is_some_and(|class| heap.profiled.free_small(blocks.addr(), class)) {
                        dealloc_large(context, blocks.addr(), blocks.len());
                    }
                    poll(context);
                }
            }
        }
    }

    /// Like `resize`, but it takes new memory from `alloc_apart`.
    ///
    /// # Safety
    ///
    /// As for `resize`.
    #[cold]
    unsafe fn resize_apart(self, object: *mut u8, size: usize) -> *mut u8 {
        let had = find(&self, "realloc", object as usize).1.size();
        if size <= had {
            return object;
        }
        let moved = self.alloc_apart(size, C_ALIGN);
        if !moved.is_null() {
            // SAFETY: both objects are the caller's, apart, and at least this long.
            unsafe {
                ptr::copy_nonoverlapping(object, moved, had);
                self.free(object);
            }
        }
        moved
    }

    /// Keeps all usable bytes that fit the new size. After a failure the object is as it was.
    ///
    /// # Safety
    ///
    /// As for `free`, except that the object lives on at the address that this returns.
    #[inline]
    unsafe fn resize(self, object: *mut u8, size: usize) -> *mut u8 {
        let (_, found, _) = find(&self, "realloc", object as usize);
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
        // SAFETY: the caller holds the object, whose size is `had`, and the new object is apart from it.
        unsafe {
            let moved = match (had > MAX_SMALL, size > MAX_SMALL) {
                (true, true) => {
                    let old = Layout::from_size_align_unchecked(had, C_ALIGN);
                    resize_large(self, object as usize, old, size) as *mut u8
                }
                (false, true) => {
                    alloc_large(self, new, Contents::grown_from(Extent::new(object as usize, had), size))
                        as *mut u8
                }
                _ => self.alloc_findable(size, C_ALIGN, false),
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
