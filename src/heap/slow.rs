//! The slow paths of the four calls, once the thread has found its heap and its cache.
//!
//! Nothing here is generic over the caller, so it is compiled once, with this crate, and not again in each program.
#![allow(unsafe_code, reason = "hands out and takes back raw memory")]
#![allow(
    improper_ctypes_definitions,
    reason = "only Rust calls these, and `extern` says that they never unwind"
)]

use core::alloc::Layout;

use super::binding::{Binding, Client};
use super::blocks::{BlockRange, Blocks};
use super::cache::OwnCache;
use super::class::Class;
use super::large::{Contents, blocks_of};
use super::scheduler::Check;
use super::{Heap, large_class, wrong_free};
use crate::mblock::PROFILES;
use crate::sync::AtomicUsize;

/// A heap, and the calling thread's cache in it if it has one.
#[derive(Clone, Copy)]
pub(crate) struct ThreadHeap<'a> {
    pub heap: &'a Heap,
    pub cache: Option<OwnCache<'a>>,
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
    // A few objects of each of 40 classes are a tenth of a heap such as crate-roxmltree's, and would make it grow again.
    if let Some(cache) = cache
        && heap.shared.scheduler.pending_check() == Some(Check::Grew)
        && heap.shared.is_slight()
    {
        cache.keep_only_tiny();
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
pub(super) extern "C" fn refill(
    context @ ThreadHeap { heap, cache }: ThreadHeap<'_>,
    class: Class,
    size: usize,
) -> usize {
    let take = |cache: OwnCache<'_>| {
        let counts = PROFILES && (heap.profiled.interval() != 0 || cache.countdown().is_spent());
        let counted = if counts { alloc_counted(heap, cache, class, size) } else { None };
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
pub(super) extern "C" fn alloc_large(
    context @ ThreadHeap { heap, cache }: ThreadHeap<'_>,
    layout: Layout,
    contents: Contents,
) -> usize {
    let is_zeroed = contents == Contents::Zeroes;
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
#[inline(never)]
pub(super) unsafe extern "C" fn dealloc(
    context @ ThreadHeap { heap, cache }: ThreadHeap<'_>,
    object: usize,
    layout: Layout,
) {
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
    context @ ThreadHeap { heap, .. }: ThreadHeap<'_>,
    object: usize,
    old: Layout,
    size: usize,
) -> usize {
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
