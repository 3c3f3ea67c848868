//! The heap: size classes, spans, thread caches, large objects and scavenging, on the MBlock layer.
//!
//! | Word | Meaning |
//! |---|---|
//! | block | 4 KiB of an MBlock |
//! | span | a run of blocks that holds objects of one class |
//! | chunk | an MBlock that is shared out in blocks, to spans or to large objects |
//! | arena | a lock, and the chunks and spans that it guards |
//! | bin | one thread's stack of free objects of one class |
//! | idle, expired, released | said of free pages that the scavenger has marked, that have stayed so, and that it has given back |
//!
//! Each part owns its state and its locks, and uses only the parts above it in this table.
//!
//! | Part | Job |
//! |---|---|
//! | `tuning` | the tunables |
//! | `wrong_free` | ends the process for a double free and its like |
//! | `bitmap`, `blocks`, `class`, `large_class`, `span`, `chunk` | the sizes and the records |
//! | `class_map`, `page_map` | from an address to its chunk, its object's size and its node |
//! | `marks` | in debug builds, marks free objects |
//! | `exclusion` | keeps frees of a profile's small objects off the fast path |
//! | `predictor` | policy: whether new memory will be dense |
//! | `scheduler`, `totals`, `guidance`, `shared` | calls for the scavenger; what it is told, and what it tells; what every part is handed |
//! | `sampler` | measures the predictor's samples |
//! | `large_stacks` | an arena's side of the cache of large objects |
//! | `arena`, `binding`, `arenas` | shares out blocks and objects; binds threads to arenas, and grows the heap |
//! | `large` | places, zeroes and resizes large objects |
//! | `cache` | thread caches, and their registry |
//! | `scavenger` | what to release, split and collapse, and when; the limit |
//! | `profiled` | chooses a profile's samples, and recognises their frees |
//! | `checks` | in debug builds, catches wrong frees |
//! | `counts`, `usage`, `occupancy` | the totals, estimated at once or counted exactly; sizes and fullness |
//! | `meter` | counts objects against a tiny hard limit |
//! | `slow`, `entry`, `raw` | the four calls of an allocator, from their slow paths up; whole MBlocks |
//! | `shortcuts` | in debug builds, the fast paths in assembly |
//! | `free_tag`, `by_address` | the same calls for C, which gives no size when it frees |
//!
//! Locks are taken in the order of [`Heap::hold_locks`]. A [`Heap`] is a value with no statics, so
//! that tests, loom and the fuzzer run this same code on a simulated kernel.

mod arena;
mod arenas;
mod binding;
mod bitmap;
mod blocks;
#[cfg_attr(not(feature = "malloc"), allow(dead_code, reason = "only C calls it"))]
mod by_address;
mod cache;
#[cfg(debug_assertions)]
mod checks;
mod chunk;
mod class;
mod class_map;
mod counts;
mod entry;
mod exclusion;
#[cfg_attr(not(feature = "malloc"), allow(dead_code, reason = "only C calls it"))]
mod free_tag;
mod guidance;
mod large;
mod large_class;
mod large_stacks;
#[cfg(debug_assertions)]
mod marks;
mod meter;
#[cfg(all(test, loom))]
mod models;
mod occupancy;
mod page_map;
mod predictor;
#[cfg_attr(not(feature = "profile"), allow(dead_code, reason = "only the profiler starts it"))]
mod profiled;
mod raw;
mod sampler;
mod scavenger;
mod scheduler;
mod shared;
#[cfg(all(debug_assertions, target_arch = "x86_64", not(any(megablock_invariants, loom, miri))))]
pub(crate) mod shortcuts;
mod slow;
mod span;
#[cfg(all(test, not(loom)))]
mod tests;
mod totals;
pub(crate) mod tuning;
mod usage;
#[cfg_attr(not(feature = "malloc"), allow(dead_code, reason = "only C calls some of it"))]
mod wrong_free;

use arenas::Arenas;
#[cfg(any(feature = "malloc", test, fuzzing))]
pub(crate) use by_address::{ByAddress, usable_size};
use cache::CacheRegistry;
pub(crate) use cache::{Bins, OwnCache, ThreadCache};
#[cfg(any(test, fuzzing))]
pub(crate) use class::Class;
pub(crate) use counts::Counts;
pub(crate) use entry::Caller;
use large::LargeObjects;
pub(crate) use meter::Meter;
pub(crate) use occupancy::Occupancy;
use profiled::Profiled;
pub(crate) use scavenger::Policy;
use scavenger::Scavenger;
use shared::Shared;
pub(crate) use slow::ThreadHeap;
#[cfg(feature = "malloc")]
pub(crate) use {by_address::size_taken, class::C_ALIGN};
#[cfg(any(feature = "profile", test, fuzzing))]
pub(crate) use {cache::Gaps, profiled::Hooks};

use crate::mblock::{MBlockLayer, Node, PageHeap, Usage};
use crate::meta::{AddressMap, MBLOCK, Record};
use crate::sync::{HeldLocks, Wait};
use crate::sys::Backing;

/// Puts the parts together.
pub(crate) struct Heap {
    pub mblocks: Record<MBlockLayer>,
    shared: Record<Shared>,
    arenas: Record<Arenas>,
    large: LargeObjects,
    pub caches: Record<CacheRegistry>,
    pub profiled: Profiled,
    pub scavenger: Scavenger,
}

impl Heap {
    /// `backing` is the one to try first.
    pub fn new(mblocks: Record<MBlockLayer>, backing: Backing, policy: Policy) -> Option<Record<Self>> {
        // Threads that met while they made a node's first page heap would have nowhere else to go. An explicit heap must be
        // quick to make, and may use only one node.
        if !mblocks.limits().is_explicit {
            for node in mblocks.nodes() {
                node.first_shard(backing)?;
            }
        }
        let shared = Shared::new(mblocks, backing, policy.may_split, policy.is_one_of_many)?;
        let arenas = Arenas::new(shared)?;
        let large = LargeObjects::new(arenas);
        mblocks.stalls().is_watching.set(policy.may_split);
        let caches = CacheRegistry::new(arenas)?;
        let scavenger = Scavenger::new(arenas, caches, policy)?;
        let profiled = Profiled::new(arenas, caches);
        mblocks.metadata().place(|| Self { mblocks, shared, arenas, large, caches, profiled, scavenger })
    }

    /// The bytes of the sparse tables that a heap makes by its first object.
    pub const fn table_bytes(is_explicit: bool) -> usize {
        let classes = if class_map::CLASS_MAP && !is_explicit { class_map::FIRST_BYTES } else { 0 };
        AddressMap::<chunk::Chunk>::FIRST_BYTES + classes
    }

    pub fn backing(&self) -> Backing {
        self.shared.backing
    }

    pub fn usage(&self, node: &Node, backing: Backing) -> Usage {
        self.scavenger.while_paused(|| usage::usage(&self.arenas, &self.caches, node, backing))
    }

    /// `own` is the calling thread's cache.
    pub fn counts(&self, own: Option<&ThreadCache>) -> Counts {
        counts::count(&self.arenas, &self.caches, own)
    }

    /// The address maps are sparse, so of those only the mapped MBlocks' records count.
    pub fn metadata_bytes(&self) -> usize {
        let classes = self.shared.page_map.classes().map_or(0, |_| class_map::BYTES_PER_MBLOCK);
        let for_each = MBlockLayer::RECORD_BYTES
            + classes
            + size_of::<chunk::Chunk>()
            + self.profiled.tag_bytes_per_mblock();
        self.mblocks.metadata().taken.get() + self.mblocks.mapped() / MBLOCK * for_each
    }

    /// Gives all that waits in caches and queues back to the page heaps, with no fence.
    ///
    /// # Safety
    ///
    /// No other thread is using the heap.
    #[allow(unsafe_code, reason = "acts as the owner of every cache")]
    pub unsafe fn empty_caches(&self) {
        for cache in self.caches.iter() {
            // SAFETY: the cache's owner is not using it.
            unsafe { OwnCache::new(cache) }.empty(Wait::Forever);
        }
        self.arenas.settle(Wait::Forever);
    }

    /// For a heap that starts a new life: zeroes the figures that only add up, and leaves any work to its next calls.
    pub fn forget_history(&self) {
        self.mblocks.forget_history();
        self.scavenger.forget_peak();
        self.scavenger.helper_quits();
    }

    /// Fills in a new `Occupancy`.
    pub fn measure(&self, occupancy: &mut Occupancy) {
        occupancy.measure(&self.arenas, &self.caches, &self.scavenger);
    }

    /// Takes every lock of the heap and of the layers below it, for `fork`.
    pub fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        self.scavenger.hold_locks(held);
        self.caches.hold_locks(held);
        self.arenas.hold_locks(held);
        self.mblocks.hold_locks(held);
        self.scavenger.note_fork();
    }

    /// In a forked child. After an [urgent fork](crate::sync::urgent_fork) the interrupted call may hold any lock.
    pub fn after_fork(&self, is_urgent: bool) {
        let had_work = self.scavenger.forget_other_threads();
        if is_urgent {
            return;
        }
        // A count and the list that it describes change in two steps, between which a thread may have vanished.
        self.arenas.iter().for_each(arena::Arena::recount_deferred);
        self.mblocks.page_heaps().for_each(PageHeap::recount_deferred);
        self.caches.recount_large_capacity();
        if had_work {
            self.scavenger.release_inherited();
        }
    }
}

#[cfg(any(test, fuzzing))]
impl Heap {
    /// Checks the invariants of every part. No other thread may be using the heap.
    pub fn audit(&self) {
        for arena in self.arenas.iter() {
            drop(arena.lock());
        }
        self.mblocks.audit();
        let mut dirty = 0usize;
        let mut released = 0usize;
        for reported in self.arenas.iter().map(|arena| arena.lock().audit()) {
            dirty = dirty.wrapping_add(reported.all.wrapping_sub(reported.released));
            released = released.wrapping_add(reported.released);
        }
        let totals = &self.shared.arena_totals;
        assert_eq!(
            [totals.holes(), totals.released()],
            [dirty, released].map(|sum| sum.cast_signed().max(0) as usize)
        );
        for cache in self.caches.iter() {
            cache.for_each_object(|object| {
                assert!(self.object_at(object).is_some_and(|found| found.is_small))
            });
        }
    }

    pub fn object_at(&self, addr: usize) -> Option<page_map::Object> {
        self.shared.page_map.object_at(addr)
    }

    /// Whether an object that needs `asked` bytes may take `taken`.
    pub fn may_take(&self, asked: usize, taken: usize) -> bool {
        self.shared.page_map.may_take(asked, taken)
    }

    pub fn has_lost_a_length(&self) -> bool {
        self.shared.page_map.is_incomplete.get()
    }
}
