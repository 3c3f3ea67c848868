//! Explicit heaps and raw MBlocks on the running kernel. The global allocator is the system's.

#[cfg(feature = "allocator-api2")]
mod collections;
mod fork;
mod lifetime;
mod limits;
mod mblocks;
mod pages;
#[path = "../support/mod.rs"]
mod support;
mod threads;

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;

use megablock::Heap;

/// An object whose every page has a stamp, which its drop checks.
struct Object {
    start: NonNull<u8>,
    size: usize,
    heap: Heap,
}

// SAFETY: it owns its bytes, and any thread may free them.
unsafe impl Send for Object {}

fn bytes(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

impl Object {
    fn new(heap: &Heap, size: usize) -> Option<Self> {
        // SAFETY: no test asks for zero bytes.
        let start = NonNull::new(unsafe { heap.alloc(bytes(size)) })?;
        let object = Self { start, size, heap: heap.clone() };
        object.stamp();
        Some(object)
    }

    fn addr(&self) -> usize {
        self.start.addr().get()
    }

    fn stamps(&self, len: usize) -> impl Iterator<Item = (NonNull<u8>, u8)> {
        // SAFETY: each offset lies in the object.
        (0..len)
            .step_by(4096)
            .map(|offset| (unsafe { self.start.add(offset) }, (offset >> 12) as u8 ^ self.size as u8))
    }

    fn stamp(&self) {
        // SAFETY: the bytes are the object's.
        self.stamps(self.size).for_each(|(byte, stamp)| unsafe { byte.write_volatile(stamp) });
    }

    fn check(&self, len: usize) {
        // SAFETY: the bytes are the object's, and were written.
        assert!(self.stamps(len).all(|(byte, stamp)| unsafe { byte.read_volatile() } == stamp));
    }

    /// Says whether it could.
    fn resize(&mut self, size: usize) -> bool {
        // SAFETY: the object is the heap's, with this layout.
        let moved = NonNull::new(unsafe { self.heap.realloc(self.start.as_ptr(), bytes(self.size), size) });
        self.start = moved.unwrap_or(self.start);
        self.check(self.size.min(size));
        self.size = moved.map_or(self.size, |_| size);
        self.stamp();
        moved.is_some()
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        self.check(self.size);
        // SAFETY: the object is the heap's, with this layout.
        unsafe { self.heap.dealloc(self.start.as_ptr(), bytes(self.size)) };
    }
}

fn new_heap() -> Heap {
    Heap::builder().build().unwrap()
}

/// About `bytes` of objects of one size.
fn objects(heap: &Heap, size: usize, bytes: usize) -> Vec<Object> {
    (0..bytes / size).map(|_| Object::new(heap, size).unwrap()).collect()
}

/// As many objects of one size as the heap gives.
fn fill(heap: &Heap, size: usize) -> Vec<Object> {
    std::iter::from_fn(|| Object::new(heap, size)).collect()
}

/// What the kernel has resident for a heap.
fn resident_in(heap: &Heap) -> usize {
    heap.stats().kernel.unwrap().total()
}

/// Replaces objects of many sizes at random. An allocation may fail.
fn churn(heap: &Heap, held: &mut [Option<Object>], seed: u64, steps: usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..steps {
        let most = [64, 64, 64, 1 << 10, 1 << 10, 1 << 15, 1 << 17, 1 << 21][random.usize(..8)];
        match (&mut held[random.usize(..held.len())], random.usize(1..most)) {
            (Some(object), size) if random.u8(..4) == 0 => _ = object.resize(size),
            (slot, size) => *slot = Object::new(heap, size),
        }
    }
}

fn slots(count: usize) -> Vec<Option<Object>> {
    (0..count).map(|_| None).collect()
}

fn helpers() -> usize {
    support::kernel::threads_named("megablock")
}
