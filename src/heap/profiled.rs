//! The heap's side of a profile: which allocations are samples, and how their frees are recognised.
//!
//! A *profiled* object has a *tag*, a word of the profiler's that is kept for the object's first block. A
//! large object lies where it would anyway. A small one gets whole blocks on the profile node, where no
//! free is inline.
#![allow(unsafe_code, reason = "takes and frees objects, and calls the profiler")]

use super::arena::BlockRequest;
use super::arenas::Arenas;
use super::binding::{Binding, Client};
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, BlockRange, Blocks};
use super::cache::{CacheRegistry, Countdown, Gaps};
use super::class::Class;
use super::shared::Shared;
use crate::mblock::{PROFILES, Placement, Reach};
use crate::meta::{AddressMap, Link, MBLOCK, MBLOCK_SHIFT, Record, Word};

/// The profiler. Each hook is called with no lock held, and must not unwind.
pub(crate) struct Hooks {
    pub gaps: Gaps,
    /// Records a sample and returns its tag, or zero for want of memory. It may allocate.
    pub record: fn(size: usize, interval: usize) -> usize,
    /// Notes that a sample was freed. It gets each tag once, and may free memory.
    pub forget: unsafe fn(tag: usize),
}

/// Made when sampling first starts.
struct Profiler {
    hooks: &'static Hooks,
    tags: AddressMap<[Word; BLOCKS_PER_MBLOCK]>,
}

impl Profiler {
    #[inline]
    fn slot(&self, object: usize) -> Option<&Word> {
        Some(&self.tags.get(object >> MBLOCK_SHIFT)?[object / BLOCK % BLOCKS_PER_MBLOCK])
    }
}

/// An allocation that has been chosen as a sample.
#[derive(Clone, Copy)]
pub(super) struct Due<'a> {
    profiler: &'a Profiler,
    countdown: &'a Countdown,
    size: usize,
    interval: usize,
}

/// A tag that was taken off its object.
pub(super) struct Tag<'a> {
    profiler: &'a Profiler,
    slot: &'a Word,
    value: usize,
}

impl Tag<'_> {
    pub fn forget(self) {
        // SAFETY: the tag came from `record`, and was in only one place.
        unsafe { (self.profiler.hooks.forget)(self.value) };
    }

    pub fn put_back(self) {
        self.slot.set(self.value);
    }
}

pub(crate) struct Profiled {
    shared: Record<Shared>,
    arenas: Record<Arenas>,
    caches: Record<CacheRegistry>,
    profiler: Link<Profiler>,
}

fn blocks_for(class: Class) -> Blocks {
    Blocks::covering(class.size())
}

impl Profiled {
    pub(super) fn new(arenas: Record<Arenas>, caches: Record<CacheRegistry>) -> Self {
        Self { shared: arenas.shared, arenas, caches, profiler: Link::new() }
    }

    /// Samples with this mean interval from now on, or with zero not at all. The first hooks stay for good.
    /// It fails only for want of memory.
    pub fn set_interval(&self, hooks: &'static Hooks, interval: usize) -> Option<()> {
        if interval != 0 && self.profiler.get().is_none() {
            let metadata = self.shared.mblocks.metadata();
            let tags = AddressMap::new(metadata)?;
            self.profiler.set_if_none(metadata.place(|| Profiler { hooks, tags })?);
        }
        self.shared.profile_interval.set(interval);
        // A thread reads the interval when it opens its bins again.
        self.caches.empty_all();
        Some(())
    }

    #[inline]
    pub fn interval(&self) -> usize {
        if PROFILES { self.shared.profile_interval.get() } else { 0 }
    }

    pub(super) fn tag_bytes_per_mblock(&self) -> usize {
        self.profiler.get().map_or(0, |_| size_of::<[Word; BLOCKS_PER_MBLOCK]>())
    }

    /// Counts an allocation that has taken a slow path.
    #[inline]
    pub(super) fn count<'a>(&'a self, countdown: &'a Countdown, size: usize) -> Option<Due<'a>> {
        let profiler = self.profiler.get()?;
        let interval = self.interval();
        let is_due = countdown.is_due(size, interval, &profiler.hooks.gaps);
        is_due.then_some(Due { profiler, countdown, size, interval })
    }

    /// Records an object that the caller has just taken, and that starts on a block. The caller holds no lock.
    #[inline(never)]
    pub(super) fn tag(
        &self,
        Due { profiler, countdown, size, interval }: Due<'_>,
        object: usize,
    ) -> Option<()> {
        let mblock = object >> MBLOCK_SHIFT;
        let metadata = self.shared.mblocks.metadata();
        profiler.tags.cover(mblock, mblock, metadata)?;
        let slot = profiler.slot(object)?;
        let _paused = countdown.pause();
        slot.set((profiler.hooks.record)(size, interval));
        (slot.get() != 0).then_some(())
    }

    /// Takes the tag off an object that starts on a block, and that the caller holds.
    #[inline]
    pub(super) fn untag(&self, object: usize) -> Option<Tag<'_>> {
        if !PROFILES {
            return None;
        }
        let profiler = self.profiler.get()?;
        let slot = profiler.slot(object).filter(|slot| slot.get() != 0)?;
        let value = slot.get();
        slot.set(0);
        Some(Tag { profiler, slot, value })
    }

    /// Takes and records a small object. The caller holds no lock.
    pub(super) fn take_small(&self, due: Due<'_>, class: Class) -> Option<usize> {
        let arenas = self.arenas.on_profile_node()?;
        let binding = Binding::new();
        let request =
            BlockRequest { len: blocks_for(class), align: Blocks::ONE, placement: Placement::Dense };
        let taken = self.arenas.take_blocks(Client { arenas, binding: &binding }, request, Reach::Kernel);
        binding.end();
        let blocks = taken?.blocks;
        let exclusion = &self.shared.exclusion;
        if !exclusion.covers(blocks.addr()) {
            let hull = arenas.node.hull();
            exclusion.enforce(hull.start * MBLOCK..hull.end * MBLOCK, || self.caches.accept_nothing());
        }
        if self.tag(due, blocks.addr()).is_none() {
            // SAFETY: the blocks were just taken, and are not handed on.
            unsafe { self.arenas.give_blocks(blocks) };
            return None;
        }
        self.shared.page_map.set_large(blocks);
        Some(blocks.addr())
    }

    /// Frees a small object if it is profiled, and says whether it was.
    ///
    /// # Safety
    ///
    /// The caller holds the object, which is of this class. If it is profiled, nothing uses it again.
    #[inline]
    pub(super) unsafe fn free_small(&self, object: usize, class: Class) -> bool {
        // SAFETY: the caller holds the object, which is of this class, and gives it up if it is profiled.
        PROFILES && self.shared.exclusion.covers(object) && unsafe { self.free_if_tagged(object, class) }
    }

    /// # Safety
    ///
    /// As for `free_small`.
    #[inline(never)]
    unsafe fn free_if_tagged(&self, object: usize, class: Class) -> bool {
        // Other nodes' spans may lie within the bounds too, and no block of a span has a tag.
        let Some(tag) = self.untag(object) else { return false };
        self.shared.page_map.set_large(BlockRange::at(object, Blocks::ZERO));
        // SAFETY: the caller gives up a profiled object, and `take_small` took these blocks for it.
        unsafe { self.arenas.give_blocks(BlockRange::at(object, blocks_for(class))) };
        tag.forget();
        true
    }

    /// The bytes that a small object takes if it is profiled.
    #[cfg(any(debug_assertions, test, fuzzing))]
    pub fn size_of_small(&self, object: usize, class: Class) -> Option<usize> {
        self.profiler.get()?.slot(object).filter(|slot| slot.get() != 0).map(|_| blocks_for(class).bytes())
    }
}
