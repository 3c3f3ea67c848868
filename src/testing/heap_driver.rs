//! Runs allocator calls from several pretended threads against a map of what is lent.
#![allow(unsafe_code, reason = "calls the allocator and uses its memory")]

use core::alloc::Layout;
use core::time::Duration;

use super::script::Script;
use super::{Simulated, lasting, samples};
use crate::heap::{
    Bins, ByAddress, Caller, Class, Heap, OwnCache, Policy, ThreadCache, ThreadHeap, usable_size,
};
use crate::mblock::{Limits, MBlockLayer, PROFILES};
use crate::meta::{MBLOCK, MBLOCK_SHIFT, Record, TICK_MS};
use crate::sync::HeldLocks;
use crate::sys::{Backing, Extent};

/// A heap with the default policy. If it `has_helper`, the test runs that thread's ticks itself.
#[cfg(test)]
pub(crate) fn new_heap(kernel: &'static Simulated, has_helper: bool) -> &'static Heap {
    let policy = Policy { wake_helper: if has_helper { || true } else { || false }, ..Policy::DEFAULT };
    new_heap_with(kernel, Backing::Thp, policy)
}

/// A heap that is made as the global one is.
#[cfg(test)]
pub(crate) fn new_heap_with(kernel: &'static Simulated, backing: Backing, policy: Policy) -> &'static Heap {
    let mblocks = MBlockLayer::for_heap(kernel, Heap::table_bytes(false)).unwrap();
    lasting(Heap::new(mblocks, backing, policy).unwrap())
}

/// Does what the process does around `fork`, and goes on as the parent.
pub(crate) fn fork(kernel: &Simulated, heap: &'static Heap) {
    heap.scavenger.before_fork();
    let mut held = HeldLocks::new();
    heap.hold_locks(&mut held);
    kernel.machine().fork();
}

/// A thread of a test. Only one real thread may use it at a time.
#[derive(Clone, Copy)]
pub(crate) struct Thread {
    pub heap: &'static Heap,
    pub cache: &'static ThreadCache,
    /// As after its exit hook has run. The cache is then empty, and only lends its closed bins.
    pub is_exiting: bool,
}

impl Thread {
    pub fn new(heap: &'static Heap) -> Option<Self> {
        Some(Self { heap, cache: lasting(heap.caches.take()?), is_exiting: false })
    }

    pub fn exit(self) {
        // SAFETY: the cache is this thread's, and tests do not use a thread after its exit.
        unsafe { self.heap.caches.retire(OwnCache::new(self.cache)) };
    }
}

// SAFETY: each has a cache of its own, and one that is exiting never opens its bins.
unsafe impl Caller for Thread {
    fn bins(&self) -> &Bins {
        &self.cache.bins
    }

    fn thread_heap(&self) -> Option<ThreadHeap<'_>> {
        // SAFETY: only one real thread uses the cache at a time.
        let cache = unsafe { OwnCache::new(self.cache) };
        Some(ThreadHeap { heap: self.heap, cache: (!self.is_exiting).then_some(cache) })
    }
}

#[derive(Clone, Copy)]
struct Object {
    addr: usize,
    layout: Layout,
    stamp: u8,
}

impl Object {
    /// The first bytes, and one in every `stride`.
    fn samples(addr: usize, len: usize, stride: usize) -> impl Iterator<Item = *mut u8> {
        (0..len.min(24)).chain((0..len).step_by(stride)).map(move |offset| (addr + offset) as *mut u8)
    }

    fn stamped(addr: usize, len: usize) -> impl Iterator<Item = *mut u8> {
        Self::samples(addr, len, 16 << 12)
    }

    fn check(self, len: usize) {
        // SAFETY: the object is ours, and at least this long.
        let is_stamp = |byte: *mut u8| unsafe { byte.read() } == self.stamp;
        assert!(Self::stamped(self.addr, len).all(is_stamp), "contents changed");
    }
}

struct Model {
    kernel: &'static Simulated,
    heap: &'static Heap,
    threads: [Thread; 4],
    objects: Vec<Object>,
}

impl Model {
    fn hold(&mut self, addr: usize, layout: Layout) {
        let end = addr + layout.size();
        assert!(addr.is_multiple_of(layout.align()), "{addr:#x} for {layout:?}");
        self.kernel.machine().check_unused(Extent::new(addr, layout.size()));
        self.kernel.machine().live.insert(addr, end);
        self.kernel.machine().copy_on_write(Extent::new(addr, layout.size()));
        let stamp = (self.objects.len() + layout.size()) as u8 | 1;
        // SAFETY: the object is ours.
        Object::stamped(addr, layout.size())
            .chain([(end - 1) as *mut u8])
            .for_each(|byte| unsafe { byte.write(stamp) });
        // Some large objects are filled, so that both dense and sparse ones come up.
        if layout.size() < 5 * MBLOCK && layout.size().ilog2().is_multiple_of(3) {
            // SAFETY: the object is ours.
            Object::samples(addr, layout.size(), 4096).for_each(|byte| unsafe { byte.write(stamp) });
        }
        self.objects.push(Object { addr, layout, stamp });
    }

    fn let_go(&mut self, index: usize) -> Option<Object> {
        let object = (index < self.objects.len()).then(|| self.objects.swap_remove(index))?;
        object.check(object.layout.size());
        self.kernel.machine().live.remove(&object.addr);
        Some(object)
    }

    fn alloc(&mut self, thread: Thread, layout: Layout, zeroed: bool) {
        let addr = if zeroed { thread.alloc_zeroed(layout) } else { thread.alloc(layout) } as usize;
        if addr == 0 {
            return;
        }
        let stride = if layout.size() < MBLOCK / 8 { 8 } else { 4096 };
        // SAFETY: the object is ours.
        let is_zero = |byte: *mut u8| unsafe { byte.read() } == 0;
        assert!(!zeroed || Object::samples(addr, layout.size(), stride).all(is_zero));
        self.hold(addr, layout);
    }

    fn free(&mut self, thread: Thread, index: usize) {
        if let Some(object) = self.let_go(index) {
            // SAFETY: the object was ours.
            unsafe { thread.dealloc(object.addr as *mut u8, object.layout) };
        }
    }

    fn realloc(&mut self, thread: Thread, script: &mut Script<'_>) {
        let Some(object) = self.let_go(script.below(self.objects.len())) else { return };
        let old = object.layout.size();
        let size = match script.below(4) {
            0 => size(script),
            1 => old.div_ceil(2),
            2 => old + 1 + script.below(8192),
            _ => (old * 2).min(80 << 20),
        };
        // SAFETY: the object is ours, and is not used again if it moves.
        match unsafe { thread.realloc(object.addr as *mut u8, object.layout, size) } as usize {
            0 => {
                object.check(old);
                self.hold(object.addr, object.layout);
            }
            addr => {
                Object { addr, ..object }.check(old.min(size));
                self.hold(addr, Layout::from_size_align(size, object.layout.align()).unwrap());
            }
        }
    }

    /// One of C's calls, on an object that either kind of call may have made.
    fn call_by_address(&mut self, thread: Thread, script: &mut Script<'_>) {
        if self.heap.mblocks.limits().is_explicit || self.heap.has_lost_a_length() {
            return;
        }
        let (call, size) = (script.below(3), size(script) - 1);
        let (addr, old) = if call == 0 {
            let align = 1 << script.pick(&[0, 0, 0, 6, 13]);
            let cached = (align == 1).then(|| thread.alloc_cached(size)).flatten();
            let cached = cached.or_else(|| thread.alloc_cached_again(size, align));
            let addr = cached.unwrap_or_else(|| thread.alloc_findable(size, align, false));
            assert!(addr.addr().is_multiple_of(align.max(16)));
            (addr, None)
        } else {
            let Some(old) = self.let_go(script.below(self.objects.len())) else { return };
            let addr = old.addr as *mut u8;
            assert!(usable_size(Some(self.heap), addr) >= old.layout.size());
            // SAFETY: the object is ours, and is not used again if it is freed or moves.
            unsafe {
                if call == 1 {
                    return if !thread.free_cached_again(addr) {
                        thread.free(addr)
                    };
                }
                (
                    thread
                        .resize_cached(addr, size, || thread.free(addr))
                        .unwrap_or_else(|| thread.resize(addr, size)),
                    Some(old),
                )
            }
        };
        if addr.is_null() {
            return old.into_iter().for_each(|old| self.hold(old.addr, old.layout));
        }
        let (usable, addr) = (usable_size(Some(self.heap), addr), addr as usize);
        old.inspect(|&old| Object { addr, ..old }.check(old.layout.size().min(size)));
        assert!(usable >= size);
        // A layout that leads to the same object, so that Rust's calls can follow. Only a sample lacks one.
        let is_large = self.heap.object_at(addr).is_some_and(|found| !found.is_small);
        let is_sample = || self.heap.profiled.size_of_small(addr, Class::of_size(usable).unwrap()).is_some();
        if is_large && usable <= 32 << 10 && (is_sample() || !addr.is_multiple_of(8192)) {
            // SAFETY: the object is ours.
            return unsafe { thread.free(addr as *mut u8) };
        }
        let align = if is_large && usable <= 32 << 10 { 8192 } else { 8 };
        self.hold(addr, Layout::from_size_align(usable, align).unwrap());
    }

    fn step(&mut self, script: &mut Script<'_>) {
        let (heap, which) = (self.heap, script.below(4));
        let thread = self.threads[which];
        match script.below(46) {
            0..=7 => self.alloc(thread, layout(script), script.below(3) == 0),
            8 => {
                let size = script.pick(&[33_000, 40_000, 64 << 10, MBLOCK, MBLOCK + 1, 4 << 20]);
                for _ in 0..script.below(8) {
                    let layout = Layout::from_size_align(size, script.pick(&[8, 8, 8, 1 << 16])).unwrap();
                    let index = self.objects.len();
                    self.alloc(thread, layout, script.below(8) == 0);
                    self.free(thread, index);
                }
            }
            9..=10 => {
                let layout = Layout::from_size_align(script.pick(&[8, 24, 24, 100, 1000, 5000]), 8).unwrap();
                (0..script.below(700)).for_each(|_| self.alloc(thread, layout, false));
            }
            11..=17 => self.free(thread, script.below(self.objects.len())),
            18..=19 => {
                let (first, stride) = (script.below(self.objects.len()), script.pick(&[0, 0, 1, 37]));
                (0..script.below(900))
                    .for_each(|step| self.free(thread, (first + step * stride) % self.objects.len().max(1)));
            }
            20..=25 => self.realloc(thread, script),
            26 => self.kernel.machine().now_ms += TICK_MS * script.below(8) as u64,
            27 if script.below(2) == 0 => _ = heap.scavenger.trim(),
            27 => heap.scavenger.release_free_pages(),
            28 if !thread.is_exiting => {
                thread.exit();
                self.threads[which] = Thread::new(heap).unwrap();
            }
            28..=29 => self.kernel.disturb(script),
            30..=31 => {
                for _ in 0..script.below(12) {
                    self.kernel.machine().now_ms += TICK_MS;
                    heap.scavenger.helper_tick();
                }
            }
            32 => {
                fork(self.kernel, heap);
                // The script goes on as the child or as the parent.
                if script.below(2) == 0 {
                    heap.after_fork(false);
                }
            }
            33 if PROFILES && heap.mblocks.profile_node.is_some() => {
                _ = heap.profiled.set_interval(&samples::HOOKS, script.pick(&[0, 500, 20_000, MBLOCK]))
            }
            34 => {
                heap.scavenger.set_delay(
                    script.pick(&[None, Some(0), Some(20), Some(u64::MAX)]).map(Duration::from_secs),
                );
                heap.scavenger.set_limit(script.pick(&[None, None, Some(8 * MBLOCK), Some(usize::MAX)]));
            }
            35 => self.reach_thps(thread),
            36..=41 => self.call_by_address(thread, script),
            42 => self.come_back_for_buffers(thread, script),
            43 => self.kernel.machine().end_children(),
            _ => self.check_counts(),
        }
        self.kernel.machine().take_some_offers();
        heap.audit();
    }

    /// Takes and frees buffers in rounds. The heap learns from that to keep them, and offers them to the kernel.
    fn come_back_for_buffers(&mut self, thread: Thread, script: &mut Script<'_>) {
        let layout = Layout::from_size_align(script.pick(&[3, 12, 34]) * MBLOCK, 8).unwrap();
        let first = self.objects.len();
        for _ in 0..2 {
            for _ in 0..(12 * MBLOCK).div_ceil(layout.size()) {
                self.alloc(thread, layout, script.below(8) == 0);
            }
            while self.objects.len() > first {
                self.free(thread, first);
            }
        }
    }

    /// A heap takes no THP until it would fill half of one, which a script's objects may never do.
    fn reach_thps(&self, thread: Thread) {
        let layout = Layout::from_size_align(self.kernel.machine().thp_size / 4 * 3, 8).unwrap();
        let object = thread.alloc(layout);
        if !object.is_null() {
            self.kernel.machine().check_unused(Extent::new(object as usize, layout.size()));
            // SAFETY: the object was just taken.
            unsafe { thread.dealloc(object, layout) };
        }
    }

    /// The statistics count exactly what is lent, and the page map knows each object by its address.
    fn check_counts(&self) {
        let taken = |object: &Object| match Class::of(object.layout) {
            Some(class) => self.heap.profiled.size_of_small(object.addr, class).unwrap_or(class.size()),
            None if object.layout.size() < 16 << 20 => object.layout.size().next_multiple_of(4096),
            None => object.layout.size().next_multiple_of(2 << 20),
        };
        let mut expected = 0;
        for object in &self.objects {
            // After a failure, a remapped object may have no records.
            let Some(page_heap) = self.heap.mblocks.page_heap_of(object.addr >> MBLOCK_SHIFT) else {
                continue;
            };
            match self.heap.object_at(object.addr) {
                Some(found) => {
                    assert!(
                        self.heap.may_take(taken(object), found.size) && found.node == page_heap.context.node
                    );
                    expected += found.size;
                }
                None => {
                    assert!(self.heap.has_lost_a_length());
                    expected += taken(object);
                }
            }
        }
        let in_use = |node| Backing::ALL.map(|backing| self.heap.usage(node, backing).in_use);
        assert_eq!(self.heap.mblocks.nodes().iter().flat_map(in_use).sum::<usize>(), expected);
        if !self.heap.has_lost_a_length() {
            let mut occupancy = crate::heap::Occupancy::default();
            self.heap.measure(&mut occupancy);
            let by_size = occupancy.sizes().map(|(size, tally)| tally.bytes - tally.cached * size);
            assert_eq!(by_size.sum::<usize>(), expected);
        }
        assert!(samples::live() <= self.objects.len(), "a sample outlived its object");
        self.check_terms();
    }

    /// The kernel is the witness of an explicit heap's limit and backing.
    fn check_terms(&self) {
        let (limits, machine) = (self.heap.mblocks.limits(), &mut *self.kernel.machine());
        assert!(limits.lowest.and_below().skip(1).all(|backing| machine.mapped(backing) == 0));
        if let Some(limit) = limits.limit {
            let resident = machine.held();
            assert!(resident <= limit, "{resident} bytes are resident under a limit of {limit}");
        }
    }
}

fn size(script: &mut Script<'_>) -> usize {
    const KIB: usize = 1024;
    match script.below(24) {
        0 => MBLOCK * (1 + script.below(3)),
        1 => 1 + (14 << 20) + script.below(6 << 20),
        _ => {
            let limit =
                script.pick(&[16, 128, 128, KIB, 8 * KIB, 40 * KIB, 300 * KIB, 1200 * KIB, 3000 * KIB]);
            1 + script.below(limit)
        }
    }
}

fn layout(script: &mut Script<'_>) -> Layout {
    let shifts = script.pick(&[4, 4, 4, 4, 8, 14, 31]);
    Layout::from_size_align(size(script), 1 << script.below(shifts)).unwrap()
}

/// What a builder of an explicit heap may ask for.
fn limits(script: &mut Script<'_>, backing: Backing) -> Limits {
    let lowest = script.pick(&[Backing::Small, Backing::Small, backing]);
    let limit =
        script.pick(&[None, Some(4), Some(9), Some(40), Some(200), Some(1100)]).map(|mib| mib * MBLOCK);
    Limits { lowest, limit, has_initial_region: lowest == Backing::Small, is_explicit: true, ..Limits::NONE }
}

pub fn drive_heap(bytes: &[u8]) {
    Simulated::run_scripted(&mut Script(bytes), |kernel, script| {
        let backing =
            script.pick(&[Backing::Thp, Backing::Thp, Backing::Huge1G, Backing::Huge2M, Backing::Small]);
        let mblocks = match script.below(3) {
            0 => MBlockLayer::with_limits(Record::from_static(kernel), limits(script, backing)).unwrap(),
            _ => MBlockLayer::for_heap(kernel, Heap::table_bytes(false)).unwrap(),
        };
        let policy = Policy {
            may_split: script.below(8) > 0 && mblocks.limits().has_initial_region,
            ..Policy::DEFAULT
        };
        let heap = lasting(Heap::new(mblocks, backing, policy).unwrap());
        let reserved = heap.mblocks.reserve(script.pick(&[0, 0, 0, 6]) * MBLOCK, backing);
        let threads =
            [false, false, false, true].map(|is_exiting| Thread { is_exiting, ..Thread::new(heap).unwrap() });
        let mut model = Model { kernel, heap, threads, objects: Vec::new() };
        while !script.is_over() {
            model.step(script);
        }
        model.check_counts();
        let mapped = || Backing::ALL.map(|backing| kernel.machine().mapped(backing)).iter().sum::<usize>();
        let has_records = |object: &Object| heap.mblocks.page_heap_of(object.addr >> MBLOCK_SHIFT).is_some();
        kernel.machine().failures = 0;
        // A heap that is dropped with objects in it must give back all of its memory too.
        if bytes.last().is_some_and(|last| last % 4 == 0) && model.objects.iter().all(has_records) {
            kernel.machine().live.clear();
        } else {
            (0..model.objects.len()).rev().for_each(|index| model.free(model.threads[index / 50 % 4], index));
            heap.scavenger.make_room();
            assert_eq!((mapped(), samples::live()), (reserved, 0), "memory was lost");
            assert_eq!(heap.counts(None).in_use, 0);
        }
        samples::clear();
        // SAFETY: nothing uses the heap again.
        unsafe { MBlockLayer::destroy(Record::as_ptr(heap.mblocks)) };
        let metadata_mappings = kernel.machine().metadata_mappings;
        assert_eq!((mapped(), metadata_mappings), (0, 0), "a dropped heap left something behind");
    });
}
