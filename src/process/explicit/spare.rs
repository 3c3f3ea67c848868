//! Small heaps that were dropped empty, kept for the next that is built with the same settings.
//!
//! Making a heap and faulting its first MiB in takes six times as long as a query that uses it. So a few wait here, with
//! their pages. They are in no registry, and no thread can reach them, so the helper and `fork` leave them alone. A
//! child loses at most those that other threads were moving at that moment.
#![allow(unsafe_code, reason = "owns heaps that no handle refers to")]

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use super::instance::{HeapSpec, Instance};
use crate::heap::tuning::UNOFFERED;
use crate::mblock::tuning::INITIAL_REGION;
use crate::meta::MBLOCK;

/// A heap that has been used has at least one MBlock open, so no more of those fit within the bound on `BYTES`.
const SLOT_COUNT: usize = UNOFFERED / MBLOCK;

static SLOTS: [AtomicPtr<Instance>; SLOT_COUNT] = [const { AtomicPtr::new(ptr::null_mut()) }; _];
/// The bytes that the spare heaps may have resident. Together they stay within what one heap keeps without offering it.
static BYTES: AtomicUsize = AtomicUsize::new(0);

/// Keeps a heap if it is worth keeping and there is room, and otherwise destroys it.
///
/// # Safety
///
/// Nothing else refers to the heap, and it is in no registry.
pub(super) unsafe fn keep_or_destroy(instance: NonNull<Instance>) {
    // SAFETY: the heap is the caller's alone, and after either step this thread does not use it again.
    unsafe {
        let is_small = instance.as_ref().heap.mblocks.mapped() <= INITIAL_REGION;
        let is_worth_keeping = is_small && instance.as_ref().try_make_as_new();
        // The spare that is least used gives way, or settings that the program no longer has would keep the room.
        let is_kept = is_worth_keeping && (put(instance) || (destroy_last().is_some() && put(instance)));
        if !is_kept {
            Instance::destroy(instance.as_ptr());
        }
    }
}

/// # Safety
///
/// As for `keep_or_destroy`. After success the heap may be another thread's.
unsafe fn put(instance: NonNull<Instance>) -> bool {
    // SAFETY: the heap is the caller's until it is in a slot.
    let bytes = unsafe { instance.as_ref() }.open_bytes();
    let has_room = BYTES.fetch_add(bytes, Relaxed) + bytes <= UNOFFERED;
    let fill = |slot: &AtomicPtr<_>| {
        slot.compare_exchange(ptr::null_mut(), instance.as_ptr(), Release, Relaxed).is_ok()
    };
    let is_kept = has_room && SLOTS.iter().any(fill);
    if !is_kept {
        BYTES.fetch_sub(bytes, Relaxed);
    }
    is_kept
}

/// Empties the slots one by one. Each heap is then the caller's alone.
fn drain() -> impl DoubleEndedIterator<Item = NonNull<Instance>> {
    SLOTS.iter().filter(|slot| !slot.load(Relaxed).is_null()).filter_map(|slot| {
        let instance = NonNull::new(slot.swap(ptr::null_mut(), Acquire))?;
        // SAFETY: the swap has made the heap this thread's.
        BYTES.fetch_sub(unsafe { instance.as_ref() }.open_bytes(), Relaxed);
        Some(instance)
    })
}

/// A heap with these settings that is like a new one, except that it has free memory.
pub(super) fn take(spec: HeapSpec) -> Option<NonNull<Instance>> {
    if !spec.may_be_spare {
        return None;
    }
    for instance in drain() {
        // SAFETY: the heap is this thread's alone, and is in no registry.
        unsafe {
            if instance.as_ref().spec == spec {
                Instance::renew(instance.as_ptr());
                return Some(instance);
            }
            // It goes to the slot that it came from or an earlier one, unless other threads have filled those.
            if !put(instance) {
                Instance::destroy(instance.as_ptr());
            }
        }
    }
    None
}

/// Destroys the heap in the last slot that has one, and returns its bytes. Those in use keep returning to the first slots.
fn destroy_last() -> Option<usize> {
    let instance = drain().next_back()?;
    // SAFETY: the heap is this thread's alone.
    unsafe {
        let bytes = instance.as_ref().open_bytes();
        Instance::destroy(instance.as_ptr());
        Some(bytes)
    }
}

/// Returns the bytes of their hugepages.
pub(crate) fn destroy_all() -> usize {
    (0..SLOT_COUNT).map_while(|_| destroy_last()).sum()
}
