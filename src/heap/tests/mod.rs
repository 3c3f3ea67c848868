//! The heap on a simulated kernel. One real thread plays all threads.
#![allow(unsafe_code, reason = "calls the allocator")]

mod capacity;
mod contention;
mod controls;
mod counting;
mod half_done;
mod keeping;
mod objects;
#[cfg(feature = "profile")]
mod profiled;
mod scavenging;
mod shapes;
mod sweeps;
mod waiting;

use core::alloc::Layout;

use super::*;
use crate::heap::tuning::{DECAY, MAX_BATCH};
use crate::meta::TICK_MS;
use crate::testing::{Simulated, Thread, drive_heap, for_each_seed, fork, lasting, new_heap, new_heap_with};

/// The ticks for which free memory stays before any refault.
const IDLE_TICKS: usize = DECAY.0 as usize;
/// A thread keeps a large object once it has asked for its length this often in a row.
const REQUESTS_TO_KEEP: usize = 2;

fn with_heap(nodes: &[u32], has_helper: bool, test: impl FnOnce(&'static Simulated, &'static Heap)) {
    Simulated::run(nodes, |kernel| test(kernel, new_heap(kernel, has_helper)));
}

/// The caches' limit depends on the number of CPUs.
fn with_cpus(cpus: usize, test: impl FnOnce(&'static Simulated, &'static Heap)) {
    Simulated::run(&[0], |kernel| {
        kernel.machine().cpus = cpus;
        test(kernel, new_heap(kernel, true));
    });
}

fn bytes(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

fn take(thread: Thread, size: usize, count: usize) -> Vec<usize> {
    (0..count).map(|_| thread.alloc(bytes(size)) as usize).inspect(|&object| assert_ne!(object, 0)).collect()
}

fn free(thread: Thread, size: usize, objects: impl IntoIterator<Item = usize>) {
    // SAFETY: the tests free only what they took, with its size.
    objects.into_iter().for_each(|object| unsafe { thread.dealloc(object as *mut u8, bytes(size)) });
}

fn resize(thread: Thread, object: usize, from: usize, to: usize) -> usize {
    // SAFETY: the tests resize only what they took, with its size.
    unsafe { thread.realloc(object as *mut u8, bytes(from), to) as usize }
}

fn touch(object: usize, len: usize) {
    // SAFETY: the tests touch only what they hold.
    (object..object + len).step_by(4096).for_each(|addr| unsafe { (addr as *mut u8).write(1) });
}

/// The MBlocks that are not back with the kernel.
fn footprint(heap: &Heap) -> usize {
    heap.mblocks
        .page_heaps()
        .map(|page_heap| page_heap.usage())
        .map(|usage| usage.in_use + usage.cached)
        .sum::<usize>()
        / MBLOCK
}

/// `count` objects whose pages are all touched.
fn filled(thread: Thread, size: usize, count: usize) -> Vec<usize> {
    (0..count).map(|_| take(thread, size, 1)[0]).inspect(|&object| touch(object, size)).collect()
}

/// Frees all but every `stride`th object, and tells the kernel that the others are live.
fn thin_out(
    kernel: &Simulated,
    thread: Thread,
    size: usize,
    objects: Vec<usize>,
    stride: usize,
) -> Vec<usize> {
    let kept: Vec<_> = objects.iter().copied().step_by(stride).collect();
    kernel.machine().live.extend(kept.iter().map(|&object| (object, object + size)));
    free(
        thread,
        size,
        objects.into_iter().enumerate().filter(|(index, _)| index % stride != 0).map(|(_, one)| one),
    );
    kept
}

/// Plays the helper thread for this long, and says whether it would then still be running.
fn wait(kernel: &Simulated, heap: &Heap, ms: u64) -> bool {
    let tick = |_| {
        kernel.machine().now_ms += TICK_MS;
        heap.scavenger.helper_tick()
    };
    let is_running = (0..ms / TICK_MS).map(tick).fold(false, |_, is_running| is_running);
    heap.audit();
    is_running
}

/// Plays the helper thread until it stops, and returns the ticks that this took.
fn ticks_until_idle(kernel: &Simulated, heap: &Heap) -> usize {
    (1..100).find(|_| !wait(kernel, heap, TICK_MS)).expect("the helper never stops")
}

/// The MiB that a cgroup would be charged, and those of them that are THPs.
fn charged(kernel: &Simulated) -> (usize, usize) {
    let (all, huge) = kernel.machine().charged();
    (all / MBLOCK, huge / MBLOCK)
}

/// A stride for `thin_out` that leaves an object of 512 bytes on about one page in twelve.
fn sparse_stride(kernel: &Simulated) -> usize {
    101 * kernel.machine().page_size / 4096
}

/// Runs `test` on one node and one thread, and plays the helper thread only when it asks.
fn with_thread(test: impl FnOnce(&'static Simulated, &'static Heap, Thread)) {
    with_heap(&[0], true, |kernel, heap| test(kernel, heap, Thread::new(heap).unwrap()));
}

#[test]
fn random_calls_agree_with_the_model() {
    for_each_seed(180, 2500, drive_heap);
}
