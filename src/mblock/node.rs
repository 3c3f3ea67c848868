//! One NUMA node's page heaps, one for each backing, and the fallback from one to the next.

use super::descriptor::Placement;
use super::fallbacks::Fallbacks;
use super::page_heap::PageHeap;
use super::run::{Run, round_up};
use crate::meta::{ADDRESS_BITS, MBLOCK};
use crate::sys::Backing;
use crate::tuning::STARTER;

/// No request or alignment may be larger, so sums of a few of them cannot overflow.
pub(crate) const MAX_BYTES: usize = 1 << (ADDRESS_BITS - 1);

/// How far a request may go for memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Only to the free lists. That makes no system call, so the caller may hold a lock.
    Lists,
    Kernel,
}

#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub(super) page_heaps: &'static [PageHeap; Backing::COUNT],
    pub(super) fallbacks: &'static Fallbacks,
}

impl Node {
    pub fn id(self) -> u32 {
        self.page_heaps[0].context.node
    }

    pub fn page_heap(self, backing: Backing) -> &'static PageHeap {
        &self.page_heaps[backing as usize]
    }

    /// The page heaps of `backing` and of those below it.
    pub fn page_heaps_from(self, backing: Backing) -> impl Iterator<Item = &'static PageHeap> {
        self.page_heaps.iter().skip(backing as usize)
    }

    /// Where one THP is larger than the starter, as on some Arm kernels, a heap stays on small pages
    /// until it would fill half of one.
    fn is_too_small_for_thp(self, len: usize) -> bool {
        let (thp, small) = (self.page_heap(Backing::Thp), self.page_heap(Backing::Small));
        thp.context.granule > STARTER / MBLOCK
            && thp.hints.in_use.get() + thp.hints.dirty.get() + thp.hints.free_in_reserve.get() == 0
            && small.hints.in_use.get() + len <= thp.context.granule / 2
    }

    /// Takes `len` MBlocks at a multiple of `align` MBlocks, on `backing` or the best one below it.
    pub fn allocate(
        self,
        backing: Backing,
        placement: Placement,
        (len, align): (usize, usize),
        reach: Reach,
    ) -> Option<Run> {
        if len == 0 || len.max(align) > MAX_BYTES / MBLOCK {
            return None;
        }
        let backing =
            if backing == Backing::Thp && self.is_too_small_for_thp(len) { Backing::Small } else { backing };
        let listed = self.page_heaps_from(backing).find_map(|heap| heap.take_listed(placement, len, align));
        if listed.is_some() || reach == Reach::Lists {
            return listed;
        }
        let mut refusals = [None; Backing::COUNT];
        for heap in self.page_heaps_from(backing) {
            match heap.take_or_grow(placement, len, align) {
                Ok(run) => {
                    self.fallbacks.record(&refusals, round_up(len, heap.context.granule) * MBLOCK);
                    return Some(run);
                }
                Err(cause) => refusals[heap.context.backing as usize] = Some(cause),
            }
        }
        None
    }

    /// Faults in and keeps about `wanted` MBlocks, and returns how many it got.
    pub(super) fn reserve(self, wanted: usize, backing: Backing) -> usize {
        let (mut got, mut refusals) = (0, [None; Backing::COUNT]);
        for heap in self.page_heaps_from(backing) {
            // Take what a short pool has before stepping down.
            let (mut piece, granule) = (wanted, heap.context.granule);
            while got < wanted {
                piece = round_up(piece.min(wanted - got), granule);
                match heap.reserve(piece) {
                    Ok(()) => {
                        got += piece;
                        self.fallbacks.record(&refusals, piece * MBLOCK);
                    }
                    Err(_) if piece > granule => piece /= 2,
                    Err(cause) => {
                        refusals[heap.context.backing as usize] = Some(cause);
                        break;
                    }
                }
            }
        }
        got
    }
}
