//! The four calls of an allocator. Each inlines a few instructions and leaves the rest to a slow
//! path, which is `extern "C"` so that callers need no unwinding code around it.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]
#![allow(improper_ctypes_definitions, reason = "only Rust calls the slow paths")]

use core::alloc::Layout;
use core::ptr;
use std::alloc::{GlobalAlloc, System};

use super::binding::{Binding, Client};
use super::blocks::{BlockRange, Blocks};
use super::cache::{Bins, OwnCache};
#[cfg(debug_assertions)]
use super::checks;
use super::class::Class;
use super::large::{Contents, blocks_of};
use super::{Heap, large_class, wrong_free};
use crate::mblock::PROFILES;
use crate::sync::AtomicUsize;
use crate::sys::{Extent, OrAbort};

/// A heap, and the calling thread's cache in it if it has one.
#[derive(Clone, Copy)]
pub(crate) struct ThreadHeap<'a> {
    pub heap: &'a Heap,
    pub cache: Option<OwnCache<'a>>,
}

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

    /// Whether all calls go to the system allocator. Then the bins are never opened, so only slow paths ask.
    fn uses_system(self) -> bool {
        false
    }

    #[inline(always)]
    fn alloc(self, layout: Layout) -> *mut u8 {
        // SAFETY: the bins are this thread's.
        let cached =
            Class::of_tiny(layout).and_then(|class| unsafe { self.bins_inline()?.pop(class, layout.size()) });
        let object = match cached {
            Some(object) => {
                // SAFETY: no object has the address zero. This lets the caller drop its null check.
                unsafe { core::hint::assert_unchecked(object != 0) };
                object
            }
            None => alloc_slowly(self, layout),
        };
        #[cfg(debug_assertions)]
        if !self.uses_system() {
            // SAFETY: the object was just taken.
            unsafe { checks::note_lent(object, layout) };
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
        #[cfg(debug_assertions)]
        if let Some(ThreadHeap { heap, .. }) = self.thread_heap() {
            checks::check_lent(&heap.shared.page_map, &heap.profiled, object, layout);
            // SAFETY: the caller gives up the object.
            unsafe { checks::note_returned(object, layout) };
        }
        // SAFETY: the bins are this thread's, and the caller gives up the object.
        unsafe {
            let push = |class| self.bins_inline().is_some_and(|bins| bins.push(class, object));
            if !Class::of_tiny(layout).is_some_and(push) {
                dealloc_slowly(self, object, layout);
            }
        }
    }

    /// # Safety
    ///
    /// As for `GlobalAlloc::realloc`.
    #[inline]
    unsafe fn realloc(self, object: *mut u8, old: Layout, size: usize) -> *mut u8 {
        #[cfg(debug_assertions)]
        if let Some(ThreadHeap { heap, .. }) = self.thread_heap() {
            checks::check_lent(&heap.shared.page_map, &heap.profiled, object as usize, old);
        }
        // SAFETY: the caller promises that this is a valid layout.
        let new = unsafe { Layout::from_size_align_unchecked(size, old.align()) };
        match (Class::of(old), Class::of(new)) {
            // SAFETY: the caller holds the object, whose layout is `old`, and neither size has a class.
            (None, None) => unsafe { resize_large(self, object as usize, old, size) as *mut u8 },
            (old_class, new_class) if old_class == new_class && !self.uses_system() => object,
            (_, new_class) => {
                let moved = if new_class.is_none() {
                    // SAFETY: the caller holds the object, and is resizing it.
                    let contents =
                        unsafe { Contents::grown_from(Extent::new(object as usize, old.size()), size) };
                    alloc_large(self, new, contents) as *mut u8
                } else {
                    self.alloc(new)
                };
                if !moved.is_null() {
                    // SAFETY: both objects are the caller's, they are apart, and the old is given up.
                    unsafe {
                        ptr::copy_nonoverlapping(object, moved, old.size().min(size));
                        self.dealloc(object, old);
                    }
                }
                moved
            }
        }
    }
}

/// Ends a slow path by letting the scavenger act on what that has asked for. The caller holds no lock.
#[inline]
pub(super) fn poll(ThreadHeap { heap, cache }: ThreadHeap<'_>) {
    if !heap.shared.scheduler.wants_poll() {
        return;
    }
    if let Some(cache) = cache {
        cache.prepare_to_tick();
    }
    heap.scavenger.answer_poll();
}

/// Runs a slow path that takes memory. A thread with no cache gets a binding for the occasion.
///
/// If `attempt` fails to get `bytes` more, and that could help, the heap frees all that it can.
/// `last_resort` may then use any node.
#[inline(always)]
fn take_memory<R>(
    context @ ThreadHeap { heap, cache }: ThreadHeap<'_>,
    bytes: usize,
    attempt: impl FnOnce(Client<'_>) -> Option<R>,
    last_resort: impl FnOnce(Client<'_>) -> Option<R>,
) -> Option<R> {
    let mut binding = None;
    let client = match cache {
        Some(cache) => cache.client(),
        None => Client { arenas: heap.arenas.current_node(), binding: binding.insert(Binding::new()) },
    };
    let taken = attempt(client).or_else(|| after_making_room(heap, bytes, || last_resort(client)));
    if let Some(binding) = binding {
        binding.end();
    }
    poll(context);
    taken
}

/// Not inlined, so that the first attempt does not have this on its stack.
#[cold]
#[inline(never)]
fn after_making_room<R>(heap: &Heap, bytes: usize, last_resort: impl FnOnce() -> Option<R>) -> Option<R> {
    if heap.scavenger.make_room_for(bytes) { last_resort() } else { None }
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

/// Counts a small object whose pop has failed. It gives a profiled object if a sample is due, and
/// otherwise leaves the bin empty or takes from it.
#[inline(never)]
fn alloc_counted(heap: &Heap, cache: OwnCache<'_>, class: Class, size: usize) -> Option<usize> {
    let due = heap.profiled.count(cache.countdown(), size);
    // The pop may have failed only for its count.
    due.and_then(|due| heap.profiled.take_small(due, class)).or_else(|| cache.pop_uncounted(class))
}

/// Counts a large object that the caller has just taken, and records it if a sample is due.
#[inline]
fn count_large(ThreadHeap { heap, cache }: ThreadHeap<'_>, object: usize, size: usize) {
    if heap.profiled.interval() != 0
        && let Some(cache) = cache
        && let Some(due) = heap.profiled.count(cache.countdown(), size)
    {
        heap.profiled.tag(due, object);
    }
}

#[inline(never)]
extern "C" fn refill(caller: impl Caller, class: Class, layout: Layout) -> usize {
    let Some(context @ ThreadHeap { heap, cache }) = caller.thread_heap() else {
        return alloc_without_heap(caller, layout, false);
    };
    let take = |cache: OwnCache<'_>| {
        let counts = PROFILES && (heap.profiled.interval() != 0 || cache.countdown().is_spent());
        let counted = if counts { alloc_counted(heap, cache, class, layout.size()) } else { None };
        counted.or_else(|| cache.refill(class))
    };
    if let Some(object) = cache.and_then(take) {
        poll(context);
        return object;
    }
    let arenas = heap.arenas;
    take_memory(
        context,
        class.size(),
        |client| arenas.take_object(client, class),
        |_| arenas.take_object_anywhere(class),
    )
    .unwrap_or(0)
}

#[inline(never)]
pub(super) extern "C" fn alloc_large(caller: impl Caller, layout: Layout, contents: Contents) -> usize {
    let is_zeroed = contents == Contents::Zeroes;
    let Some(context @ ThreadHeap { heap, cache }) = caller.thread_heap() else {
        return alloc_without_heap(caller, layout, is_zeroed);
    };
    if heap.shared.is_beyond_the_machine(layout.size()) {
        return 0;
    }
    let large = &heap.large;
    let Some(request) = large.request(layout, contents) else { return 0 };
    let may_be_cached = !is_zeroed && large_class::CACHED.contains(&request.len);
    let cached =
        cache.filter(|_| may_be_cached).and_then(|cache| cache.take_large(request.len, request.align));
    let object = cached.or_else(|| {
        let attempt = |client: Client<'_>| large.allocate(client, request, contents);
        take_memory(context, layout.size(), attempt, |_| large.allocate_anywhere(layout, is_zeroed))
    });
    let Some(object) = object else { return 0 };
    heap.shared.page_map.set_large(object);
    count_large(context, object.addr(), layout.size());
    object.addr()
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
    let Some(context @ ThreadHeap { heap, cache }) = caller.thread_heap() else {
        // SAFETY: the caller gives up the object, which has this layout and, with no heap, is the system's.
        return unsafe { system(caller).dealloc(object as *mut u8, layout) };
    };
    // SAFETY: the caller gives up the object.
    unsafe {
        match (Class::of(layout), cache) {
            (Some(class), _) if heap.profiled.free_small(object, class) => {}
            (Some(class), Some(cache)) if !cache.dealloc_slow(class, object) => return,
            (Some(_), Some(_)) => {}
            (Some(_), None) => heap.arenas.give_objects(&[AtomicUsize::new(object)]),
            (None, _) => dealloc_large(context, object, blocks_of(object, layout).len()),
        }
    }
    poll(context);
}

/// # Safety
///
/// As for `GlobalAlloc::dealloc`. `len` is the blocks that the layout needs.
#[inline(never)]
pub(super) unsafe fn dealloc_large(ThreadHeap { heap, cache }: ThreadHeap<'_>, addr: usize, len: Blocks) {
    let page_map = &heap.shared.page_map;
    if page_map.has_no_object_at(addr) {
        wrong_free::not_lent(addr);
    }
    let object = page_map.large_object(BlockRange::at(addr, len));
    if let Some(tag) = heap.profiled.untag(object.addr()) {
        tag.forget();
    }
    page_map.set_large(BlockRange::new(object.start, Blocks::ZERO));
    // SAFETY: the caller gives up the object.
    unsafe {
        let cache = cache.filter(|_| large_class::CACHED.contains(&object.len()));
        let keep = || cache.is_some_and(|cache| cache.keep_large(object, heap.large.is_recyclable(object)));
        heap.large.free_unless(object, keep);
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
    let Some(context @ ThreadHeap { heap, .. }) = caller.thread_heap() else {
        // SAFETY: the caller holds the object, which has the layout `old` and, with no heap, is the system's.
        return unsafe { system(caller).realloc(object as *mut u8, old, size) } as usize;
    };
    let Ok(new) = Layout::from_size_align(size, old.align()) else { return 0 };
    if heap.shared.is_beyond_the_machine(size.saturating_sub(old.size())) {
        return 0;
    }
    let large = &heap.large;
    let page_map = &heap.shared.page_map;
    let blocks = page_map.large_object(blocks_of(object, old));
    // The page map lets go first, since the old addresses may be another thread's before this returns.
    page_map.set_large(BlockRange::new(blocks.start, Blocks::ZERO));
    let tag = heap.profiled.untag(object);
    // SAFETY: the caller holds the object, whose layout is `old`, and a resize that fails leaves it as it was.
    let resized = unsafe {
        let resize = |client: Client<'_>| large.resize(client, blocks, old, new);
        let copy =
            || Some(large.move_contents(blocks, large.allocate_anywhere(new, false)?, old.size().min(size)));
        take_memory(context, size.saturating_sub(old.size()), resize, |client| resize(client).or_else(copy))
    };
    page_map.set_large(resized.unwrap_or(blocks));
    // To a profile, this is a free and an allocation.
    match tag {
        Some(tag) if resized.is_some() => tag.forget(),
        Some(tag) => tag.put_back(),
        None => {}
    }
    let Some(resized) = resized else { return 0 };
    count_large(context, resized.addr(), size);
    resized.addr()
}
