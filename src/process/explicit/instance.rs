//! One explicit heap: the same parts as the global heap, with a kernel and a table of caches of its own.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own, and unmaps the heap")]

use core::time::Duration;

use super::recent::{self, Serial};
use crate::heap::{Bins, Caller, Heap, Meter, OwnCache, Policy, ThreadCache, ThreadHeap};
use crate::mblock::{Hints, Limits, MBlockLayer};
use crate::meta::{Link, Record, U8, Word};
use crate::process::locals::CLOSED;
use crate::process::{gather, registry, thread};
use crate::stats::{Counters, HeapId, Part, Stats, Usage};
use crate::sync::{ShardedCount, Wait};
use crate::sys::numa::NodePolicy;
use crate::sys::{Backing, FallbackCause, Kernel, Linux, thread_numbers};

/// A hard limit of fewer bytes is too small to count in MBlocks, so it counts each object. Such a heap has no more pages
/// than one with this limit, so that a higher limit never holds less.
pub(crate) const METERED_LIMIT: usize = 4 << 20;

/// What a builder has chosen.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct HeapSpec {
    pub nodes: NodePolicy,
    pub backing: Backing,
    /// Whether no other backing will do.
    pub is_required: bool,
    /// Whether the heap may put memory on small pages where that saves some.
    pub may_use_small_pages: bool,
    pub limit: Option<usize>,
    /// Whether the limit counts objects rather than pages.
    pub is_metered: bool,
    /// Whether it may outlive its last handle, to serve as the next heap with these settings.
    pub may_be_spare: bool,
    pub release_delay: Option<Duration>,
}

/// It is one of its heap's own records.
#[repr(C)]
pub(crate) struct Instance {
    /// The cache of each thread number. Only the number's holder sets its entry.
    caches: Record<[Link<ThreadCache>; thread_numbers::COUNT]>,
    pub(super) serial: Serial,
    pub meter: Option<Record<Meter>>,
    pub heap: Record<Heap>,
    pub spec: HeapSpec,
    /// It comes from a `Box`.
    pub kernel: Record<Linux>,
    pub(super) handles: ShardedCount,
    pub(super) entry: registry::Entry,
    /// The size of the last request that failed, or zero, and its cause. Failures at once may mix these.
    failed_bytes: Word,
    failure_cause: U8,
}

impl Instance {
    /// Gives `None`, and leaves nothing behind, if there is no memory for the records.
    pub(super) fn new(kernel: Box<Linux>, spec: HeapSpec, policy: Policy) -> Option<Record<Self>> {
        let limits = Limits {
            lowest: if spec.is_required { spec.backing } else { Backing::Small },
            limit: if spec.is_metered { Some(METERED_LIMIT) } else { spec.limit },
            allows_hugepages: !spec.is_metered,
            has_initial_region: spec.may_use_small_pages,
            is_bound: kernel.topology().is_bound(),
            is_explicit: true,
            table_bytes: Heap::table_bytes(true) + size_of::<[Link<ThreadCache>; thread_numbers::COUNT]>(),
        };
        let owned = Box::into_raw(kernel);
        // SAFETY: the box is freed only after all records that refer to it.
        let kernel = unsafe { Record::new(&*owned) };
        let mblocks =
            MBlockLayer::with_limits(Record::map(kernel, |linux| linux as &(dyn Kernel + 'static)), limits);
        let placed = mblocks.and_then(|mblocks| Self::place(mblocks, kernel, spec, policy));
        if placed.is_none() {
            // SAFETY: nothing knows of either.
            unsafe {
                if let Some(mblocks) = mblocks {
                    MBlockLayer::destroy(Record::as_ptr(mblocks));
                }
                drop(Box::from_raw(owned));
            }
        }
        placed
    }

    fn place(
        mblocks: Record<MBlockLayer>,
        kernel: Record<Linux>,
        spec: HeapSpec,
        policy: Policy,
    ) -> Option<Record<Self>> {
        let metadata = mblocks.metadata();
        let heap = Heap::new(mblocks, spec.backing, policy)?;
        heap.scavenger.set_delay(spec.release_delay);
        let meter = match spec.limit.filter(|_| spec.is_metered) {
            Some(limit) => Some(metadata.place(|| Meter::new(limit))?),
            None => None,
        };
        let caches = metadata.sparse_table()?;
        let handles = ShardedCount::new();
        let serial = Serial::next();
        let (failed_bytes, failure_cause) = Default::default();
        metadata.place(|| Self {
            caches,
            serial,
            meter,
            heap,
            spec,
            kernel,
            handles,
            // SAFETY: the entry is placed with the instance.
            entry: unsafe { registry::Entry::new(heap, serial.0) },
            failed_bytes,
            failure_cause,
        })
    }

    /// # Safety
    ///
    /// Nothing uses the heap or any of its memory again.
    pub(super) unsafe fn destroy(this: *const Self) {
        // SAFETY: nothing uses the heap or its memory again, and both pointers are read before the records go.
        unsafe {
            let mblocks = Record::as_ptr(Record::borrow((*this).heap).mblocks);
            let kernel = Record::as_ptr((*this).kernel);
            MBlockLayer::destroy(mblocks);
            drop(Box::from_raw(kernel));
        }
    }

    /// The most bytes that it can have resident.
    pub(super) fn open_bytes(&self) -> usize {
        self.heap.mblocks.total(Hints::open)
    }

    /// Empties a dropped heap's caches, and says whether it could then stand in for a new heap: its settings allow that, it holds
    /// no object, and nothing has gone wrong. Under `ulimit -v` none could, since the program may need its addresses.
    ///
    /// # Safety
    ///
    /// No other thread is using the heap.
    pub(super) unsafe fn try_make_as_new(&self) -> bool {
        let mblocks = self.heap.mblocks;
        let is_plain = self.spec.may_be_spare
            && mblocks.fallbacks.count() == 0
            && self.last_failure().is_none()
            && self.kernel.address_limit().is_none();
        if !is_plain {
            return false;
        }
        // A cached object would pin its MBlock, and so split the room below the next heap's limit.
        // SAFETY: no other thread is using the heap.
        unsafe { self.heap.empty_caches() };
        mblocks.total(Hints::in_use) == 0
    }

    /// Gives a heap that was dropped a new identity, one handle and new counts. What it has learnt of its use stays.
    ///
    /// # Safety
    ///
    /// Nothing else refers to the heap, and it is in no registry.
    pub(super) unsafe fn renew(this: *mut Self) {
        // SAFETY: the record is the caller's alone, and the entry stays in it.
        unsafe {
            let heap = (*this).heap;
            heap.forget_history();
            (*this).serial = Serial::next();
            (*this).handles = ShardedCount::new();
            (*this).entry = registry::Entry::new(heap, (*this).serial.0);
        }
    }

    #[inline(always)]
    fn own_cache(&self) -> Option<OwnCache<'_>> {
        let cache = self.caches[thread_numbers::current()].get()?;
        // SAFETY: a cache is in the entry of one number, which one thread holds at a time.
        Some(unsafe { OwnCache::new(cache) })
    }

    /// The fastest way in, if this is the heap that the thread has last made its recent one.
    #[inline(always)]
    pub fn if_recent(&self) -> Option<impl Caller> {
        // SAFETY: they are those of this thread's cache in this heap, and last as long as the heap.
        recent::bins_of(self.serial).map(|bins| WithBins(self, unsafe { &*bins }))
    }

    /// A heap with a meter never becomes recent, since every call must pass that.
    #[inline]
    pub fn make_recent(&self) {
        if let (None, Some(cache)) = (self.meter, self.own_cache()) {
            recent::remember(self.serial, &cache.bins);
        }
    }

    #[cold]
    fn start_caching(&self) -> Option<OwnCache<'_>> {
        thread::note_rust_call();
        let number =
            Some(thread_numbers::current_or_new()).filter(|&number| number != thread_numbers::NONE)?;
        let entry = self.caches.get(number)?;
        // The number's last holder may have left a cache.
        if entry.get().is_none() {
            entry.set(self.heap.caches.take());
        }
        self.own_cache()
    }

    /// Notes a request that has failed, and returns why it did.
    #[cold]
    pub fn note_failure(&self, bytes: usize, is_by_meter: bool) -> FallbackCause {
        let mblocks = self.heap.mblocks;
        let is_over = self.spec.limit.is_some_and(|limit| bytes > limit);
        // The MBlock layer never hears of a request that is beyond the machine.
        let of_pages = mblocks.fallbacks.last_failure().filter(|_| bytes <= mblocks.kernel().total_memory());
        let cause = if is_by_meter || is_over {
            FallbackCause::OverLimit
        } else {
            of_pages.unwrap_or(FallbackCause::Refused)
        };
        self.failure_cause.set(cause as u8);
        self.failed_bytes.set(bytes);
        cause
    }

    pub fn last_failure(&self) -> Option<(usize, FallbackCause)> {
        let cause = *FallbackCause::ALL.get(usize::from(self.failure_cause.get()))?;
        Some((self.failed_bytes.get(), cause)).filter(|&(bytes, _)| bytes > 0)
    }

    /// Empties the caches, releases free hugepages, and if `splits`, free pages too. Returns the bytes of the
    /// hugepages.
    pub fn trim(&self, splits: bool) -> usize {
        // This works even where `membarrier` is refused.
        if let Some(cache) = self.own_cache() {
            cache.empty(Wait::Forever);
        }
        let released = self.heap.scavenger.trim();
        if splits {
            self.heap.scavenger.release_free_pages();
        }
        released
    }

    pub fn counters(&self) -> Counters {
        let counters = gather::counters(&self.heap, self.own_cache().as_deref());
        Counters { limit: self.spec.limit.or(counters.limit), heap: HeapId(self.serial.0), ..counters }
    }

    pub fn stats(&self) -> Stats {
        let stats = gather::stats(&self.heap);
        let nodes = self.kernel.topology().interleaved().collect::<Vec<_>>();
        Stats {
            parts: if nodes.is_empty() { stats.parts } else { interleave(&stats.parts, &nodes) },
            limit: self.spec.limit.or(stats.limit),
            is_limit_hard: self.spec.limit.is_some(),
            is_required: self.spec.is_required,
            ..stats
        }
    }
}

/// An interleaved heap counts all of its memory on one node, and asks each for an even share.
fn interleave(parts: &[Part], nodes: &[u32]) -> Vec<Part> {
    let on_each = nodes.iter().enumerate().flat_map(|(index, &node)| {
        let share = move |bytes: usize| bytes / nodes.len() + usize::from(index < bytes % nodes.len());
        parts.iter().map(move |&Part { backing, usage, .. }| {
            let [in_use, cached, returned] = [usage.in_use, usage.cached, usage.returned].map(share);
            Part { node, backing, usage: Usage { in_use, cached, returned } }
        })
    });
    on_each.collect()
}

// SAFETY: an instance has one heap, and a cache is in the entry of one number, which one thread holds at a time.
unsafe impl Caller for &Instance {
    #[inline(always)]
    fn bins(&self) -> &Bins {
        self.own_cache().map_or(&CLOSED, |own| &own.cache().bins)
    }

    #[inline]
    fn thread_heap(&self) -> Option<ThreadHeap<'_>> {
        Some(ThreadHeap { heap: &self.heap, cache: self.own_cache().or_else(|| self.start_caching()) })
    }
}

#[derive(Clone, Copy)]
struct WithBins<'a>(&'a Instance, &'a Bins);

// SAFETY: as for the instance, whose bins these are. It is made and used within one call on one thread.
unsafe impl Caller for WithBins<'_> {
    #[inline(always)]
    fn bins(&self) -> &Bins {
        self.1
    }

    #[inline]
    fn thread_heap(&self) -> Option<ThreadHeap<'_>> {
        self.0.thread_heap()
    }
}
