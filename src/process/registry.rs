//! The explicit heaps that exist. Allocations and frees never wait for its locks.
#![allow(unsafe_code, reason = "vouches that a registered heap lasts")]

use core::{iter, ptr};

use crate::heap::Heap;
use crate::meta::{Linked, Links, List, Placed, Record};
use crate::sync::{HeldLocks, SlowMutex, Wait};

/// A heap's place in the registry.
pub(super) struct Entry {
    heap: Record<Heap>,
    #[cfg_attr(not(feature = "metrics"), expect(dead_code, reason = "only metrics list the heaps"))]
    serial: usize,
    links: Links<Self>,
}

// SAFETY: whoever makes an entry keeps it in place while it is listed.
unsafe impl Placed for Entry {}

impl Entry {
    /// # Safety
    ///
    /// The entry becomes part of one of the heap's records before anything refers to it.
    pub unsafe fn new(heap: Record<Heap>, serial: usize) -> Self {
        Self { heap, serial, links: Links::new() }
    }
}

impl Linked for Entry {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

struct Registry {
    /// A round takes heaps from the front and puts them at the back, so it survives any change meanwhile.
    heaps: List<Entry>,
    len: usize,
    /// The address of the heap that the helper has visited last, and may still be visiting.
    visited: usize,
}

/// The helper holds this during a visit, so that the heap outlives that. It is taken before `REGISTRY`.
static VISITING: SlowMutex<()> = SlowMutex::new(());
static REGISTRY: SlowMutex<Registry> = SlowMutex::new(Registry { heaps: List::EMPTY, len: 0, visited: 0 });

pub(super) fn add(entry: &Entry) {
    let mut registry = REGISTRY.lock();
    registry.heaps.push_back(entry);
    registry.len += 1;
}

/// Afterwards neither the helper nor `fork` uses the heap.
pub(super) fn remove(entry: &Entry) {
    let mut registry = REGISTRY.lock();
    registry.heaps.remove(entry);
    registry.len -= 1;
    let may_be_visited = registry.visited == ptr::from_ref(entry).addr();
    drop(registry);
    if may_be_visited {
        drop(VISITING.lock());
    }
}

/// Visits each heap that `is_wanted` accepts, while others can be made and dropped. An urgent fork may end that early.
pub(super) fn visit_each(is_wanted: &dyn Fn(&Heap) -> bool, visit: &mut dyn FnMut(&Heap)) -> Option<()> {
    let len = REGISTRY.try_lock(Wait::UnlessForking)?.len;
    for _ in 0..len {
        let _visiting = VISITING.try_lock(Wait::UnlessForking)?;
        let mut registry = REGISTRY.try_lock(Wait::UnlessForking)?;
        let Some(entry) = registry.heaps.front() else { break };
        registry.heaps.remove(&entry);
        registry.heaps.push_back(&entry);
        if is_wanted(&entry.heap) {
            registry.visited = Record::as_ptr(entry).addr();
            drop(registry);
            visit(&entry.heap);
        }
    }
    Some(())
}

/// It is false while the registry is taken.
pub(super) fn is_empty() -> bool {
    REGISTRY.try_lock(Wait::Never).is_some_and(|registry| registry.len == 0)
}

/// Does nothing if the registry stays taken.
pub(super) fn for_each(wait: Wait, mut visit: impl FnMut(&Heap)) {
    if let Some(registry) = REGISTRY.try_lock(wait) {
        for entry in registry.heaps.iter() {
            visit(&entry.heap);
        }
    }
}

/// The serial number of each heap.
#[cfg(feature = "metrics")]
pub(crate) fn serials() -> Vec<usize> {
    loop {
        // Nothing may allocate under the lock, so the room is made first.
        let len = REGISTRY.lock().len;
        let mut serials = Vec::with_capacity(len);
        let registry = REGISTRY.lock();
        if registry.len <= len {
            serials.extend(registry.heaps.iter().map(|entry| entry.serial));
            return serials;
        }
    }
}

/// Takes every lock of every heap, for `fork`.
pub(super) fn hold_locks(held: &mut HeldLocks<'static>) {
    held.hold(&VISITING);
    let registry = REGISTRY.lock();
    let first = registry.heaps.front();
    let len = registry.len;
    // The registry's lock must be let go after the heaps' locks, or a heap could be dropped with its own held.
    held.keep(registry);
    for entry in iter::successors(first, |entry| entry.links().next()).take(len) {
        // SAFETY: a heap leaves the registry before it is destroyed, and `held` unlocks the registry last.
        let heap = unsafe { Record::borrow(entry.heap) };
        heap.scavenger.before_fork();
        heap.hold_locks(held);
    }
}
