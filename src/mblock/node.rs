//! One NUMA node's page heaps, the choice among them, and the fallback from one backing to the next.
//!
//! Each backing that is used has one page heap at first, and gets more *shards* as arenas multiply or as locks are
//! found taken. A request has a *home* shard, and uses what others have free before the heap grows.

use core::ops::Range;

use super::context::{Context, SharedContext, is_coarse};
use super::descriptor::Placement;
use super::fallbacks::Fallbacks;
use super::page_heap::{Failure, Hints, PageHeap};
use super::run::{Run, RunShape, round_up};
use super::territory::Territory;
use crate::mblock::tuning::{INITIAL_REGION, MAX_BORROWED};
use crate::meta::{ADDRESS_BITS, Gauge, MBLOCK, MBlocks, Reach, Record, Slot, Stack, U8, U32};
use crate::sync::{HeldLocks, SlowMutex, Wait};
use crate::sys::{Backing, FallbackCause};

/// No request or alignment may be larger, so sums of a few of them cannot overflow.
pub(crate) const MAX_BYTES: usize = 1 << (ADDRESS_BITS - 1);

/// What a request wants of a node.
#[derive(Clone, Copy)]
pub(crate) struct Order<'a> {
    /// The backing to try first.
    pub backing: Backing,
    pub placement: Placement,
    pub shape: RunShape,
    pub home: &'a Home,
    /// A result of `Home::growths`. If the order has to wait, and that has changed meanwhile, it fails. The caller then
    /// looks again at what its arena has.
    pub unless_grown_since: Option<usize>,
}

/// The shard that an arena prefers.
#[derive(Default)]
pub(crate) struct Home {
    shard: usize,
    /// Runs from other shards since it last grew its own. Such runs go back to where they came from,
    /// so without a bound all arenas could share one lock for good.
    borrowed: U32,
    growths: Gauge,
}

impl Home {
    /// Any number will do.
    pub fn new(shard: usize) -> Self {
        Self { shard, borrowed: U32::new(0), growths: Gauge::default() }
    }

    /// This changes whenever the node has grown for this home.
    pub fn growths(&self) -> usize {
        self.growths.get()
    }
}

pub(crate) struct Node {
    pub id: u32,
    shared: Record<SharedContext>,
    pub(super) territory: Record<Territory>,
    /// Each shard's page heaps in turn, one for each backing.
    slots: Record<[Slot<PageHeap>]>,
    /// The owner of the MBlocks of the first slot.
    first_owner: usize,
    thp_granule: usize,
    /// For each backing, how many shards may exist by now.
    reached: [U8; Backing::COUNT],
    all: Record<Stack<PageHeap>>,
    creating: SlowMutex<()>,
    fallbacks: Record<Fallbacks>,
}

impl Node {
    /// `slots` starts at `first_slot` among the slots of all nodes.
    pub(super) fn new(
        shared: Record<SharedContext>,
        id: u32,
        first_slot: usize,
        slots: Record<[Slot<PageHeap>]>,
        all: Record<Stack<PageHeap>>,
        fallbacks: Record<Fallbacks>,
    ) -> Option<Self> {
        Some(Self {
            id,
            shared,
            territory: shared.metadata.place(Territory::new)?,
            slots,
            first_owner: first_slot + 1,
            thp_granule: shared.kernel.thp_size().div_ceil(MBLOCK),
            reached: Default::default(),
            all,
            creating: SlowMutex::new(()),
            fallbacks,
        })
    }

    /// The MBlocks from the lowest that the node has ever had to the highest.
    #[inline]
    pub fn hull(&self) -> Range<usize> {
        self.territory.hull()
    }

    #[inline]
    fn shard(&self, backing: Backing, shard: usize) -> Option<&PageHeap> {
        self.slots.get(shard * Backing::COUNT + backing as usize)?.get()
    }

    /// Whether `len` more MBlocks of THP memory would lie in the initial region or in the reserve.
    pub fn has_first_memory_for(&self, len: MBlocks) -> bool {
        match self.shard(Backing::Thp, 0) {
            Some(first) => first.fits_initial_region(len) || first.hints.free_in_reserve() >= len,
            None => self.shared.limits.has_initial_region && len.bytes() <= INITIAL_REGION,
        }
    }

    /// The MBlocks that come from the kernel as one.
    pub fn granule(&self, backing: Backing) -> usize {
        match backing {
            Backing::Thp => self.thp_granule,
            _ => backing.hugetlb_size().map_or(1, |size| size / MBLOCK),
        }
    }

    #[inline]
    pub fn page_heaps(&self, backing: Backing) -> impl Iterator<Item = &PageHeap> {
        (0..self.reached[backing as usize].get().into()).filter_map(move |shard| self.shard(backing, shard))
    }

    /// The shard that holds the reserve. This makes it if need be, and gives `None` if there is no memory for its records.
    pub fn first_shard(&self, backing: Backing) -> Option<&PageHeap> {
        self.shard(backing, 0).or_else(|| self.create(backing, 0, Wait::Forever))
    }

    /// Gives `None` if another thread is making a page heap, or if there is no memory for one.
    #[cold]
    fn create(&self, backing: Backing, shard: usize, wait: Wait) -> Option<&PageHeap> {
        let _creating = self.creating.try_lock(wait)?;
        let index = shard * Backing::COUNT + backing as usize;
        self.shard(backing, shard).or_else(|| {
            let Self { shared, territory, id: node, .. } = *self;
            let owner = (self.first_owner + index) as u16;
            let granule = self.granule(backing);
            let has_initial_region = shared.limits.has_initial_region
                && self.shard(backing, 0).is_none_or(|first| first.hints.is_in_initial_region.get());
            let context = Context { shared, territory, owner, node, backing, granule };
            let page_heap = PageHeap::new(context, has_initial_region)?;
            self.slots.get(index)?.publish(page_heap);
            self.all.push(&page_heap);
            let reached = &self.reached[backing as usize];
            reached.set(reached.get().max(shard as u8 + 1));
            self.shard(backing, shard)
        })
    }

    /// Where one THP is larger than the initial region, as on some Arm kernels, a heap stays on small pages
    /// until it would fill half of one.
    #[inline]
    pub fn is_too_small_for_thp(&self, len: MBlocks) -> bool {
        let sum = |backing, figure: fn(&Hints) -> MBlocks| {
            self.shard(backing, 0).map_or(MBlocks::ZERO, |one| figure(&one.hints))
        };
        is_coarse(self.thp_granule)
            && self.shared.limits.has_initial_region
            && sum(Backing::Thp, |hints| hints.in_use() + hints.dirty() + hints.free_in_reserve())
                == MBlocks::ZERO
            && sum(Backing::Small, Hints::in_use) + len <= MBlocks(self.thp_granule / 2)
    }

    /// Takes MBlocks on the order's backing, or on the best one below it.
    pub fn allocate(&self, mut order: Order<'_>, reach: Reach) -> Option<Run> {
        let RunShape { len, align } = order.shape;
        if len == MBlocks::ZERO || len.max(align) > MBlocks::within(MAX_BYTES) {
            return None;
        }
        if order.backing == Backing::Thp && self.is_too_small_for_thp(len) {
            order.backing = Backing::Small;
        }
        let listed = self
            .shared
            .limits
            .backings(order.backing)
            .find_map(|backing| self.take_listed(Order { backing, ..order }));
        if listed.is_some() || reach == Reach::Lists { listed } else { self.grow(order) }
    }

    /// Each shard would take a page of its own, so 1 GiB pages have only one.
    fn most_shards(&self, backing: Backing) -> usize {
        if is_coarse(self.granule(backing)) { 1 } else { self.slots.len() / Backing::COUNT }
    }

    #[inline]
    fn take_listed(&self, Order { backing, placement, shape, home, .. }: Order<'_>) -> Option<Run> {
        if self.reached[backing as usize].get() == 1 && home.shard == 0 {
            return self.shard(backing, 0)?.take_listed(placement, shape, Wait::Long);
        }
        let own = self.shard(backing, home.shard % self.most_shards(backing));
        own.and_then(|own| own.take_listed(placement, shape, Wait::Long)).or_else(|| {
            let mut others =
                self.page_heaps(backing).filter(|&other| own.is_none_or(|own| !core::ptr::eq(own, other)));
            let borrow = |other: &PageHeap| match other.hints.free_in_reserve() {
                MBlocks::ZERO if home.borrowed.get() >= MAX_BORROWED => None,
                MBlocks::ZERO => other.take_listed(placement, shape, Wait::Never),
                // A reserve goes before any other memory.
                _ => other.take_listed(placement, shape, Wait::Long),
            };
            let run = others.find_map(borrow)?;
            if home.shard > 0 {
                home.borrowed.set(home.borrowed.get().saturating_add(1));
            }
            Some(run)
        })
    }

    #[inline(never)]
    fn grow(&self, order: Order<'_>) -> Option<Run> {
        let mut refusals = [None; Backing::COUNT];
        order.home.borrowed.set_if_changed(0);
        let backings = || self.shared.limits.backings(order.backing);
        for backing in backings() {
            match self.grow_on(Order { backing, ..order }) {
                Ok(None) => return None,
                Ok(Some(run)) => {
                    order.home.growths.add(1);
                    self.fallbacks.record(&refusals, round_up(run.len, self.granule(backing)) * MBLOCK);
                    return Some(run);
                }
                Err(cause) => refusals[backing as usize] = Some(cause),
            }
        }
        self.fallbacks.record_failure(&refusals);
        // The kernel has nothing, so the shards that were passed over are worth waiting for, and a hugepage that
        // serves another placement is better than none.
        let others = [Placement::Dense, Placement::Spans, Placement::Sparse]
            .into_iter()
            .filter(|&other| other != Placement::Spans || order.shape.len == MBlocks::ONE);
        core::iter::once(order.placement).chain(others).find_map(|placement| {
            let mut all = backings().flat_map(|backing| self.page_heaps(backing));
            all.find_map(|page_heap| page_heap.take_listed(placement, order.shape, Wait::Forever))
        })
    }

    /// Grows the first shard from the home onwards that is not busy. It gives no run, and no error, if the order
    /// has given way as `Order::unless_grown_since` says.
    fn grow_on(&self, order: Order<'_>) -> Result<Option<Run>, FallbackCause> {
        let Order { backing, placement, shape, home, unless_grown_since } = order;
        let count = self.most_shards(backing);
        let shards = || (0..count).map(|step| (home.shard + step) % count);
        loop {
            // If no page heap can be made now, any that exists will do.
            let nearest = shards().map_while(|shard| {
                self.shard(backing, shard).or_else(|| self.create(backing, shard, Wait::Long))
            });
            for page_heap in nearest.chain(self.page_heaps(backing)) {
                match page_heap.take_or_grow(placement, shape) {
                    Ok(run) => return Ok(Some(run)),
                    Err(Failure::Refused(cause)) => return Err(cause),
                    Err(Failure::Busy) => {}
                }
            }
            self.first_shard(backing).ok_or(FallbackCause::Refused)?.wait_a_moment();
            if unless_grown_since.is_some_and(|growths| growths != home.growths()) {
                return Ok(None);
            }
        }
    }

    /// Faults in and keeps about `wanted` MBlocks, and returns how many it got.
    pub(super) fn reserve(&self, wanted: usize, backing: Backing) -> usize {
        let (mut got, mut refusals) = (0, [None; Backing::COUNT]);
        let is_too_small = backing == Backing::Thp && self.is_too_small_for_thp(MBlocks(wanted));
        let backing = if is_too_small { Backing::Small } else { backing };
        for heap in self.shared.limits.backings(backing).filter_map(|backing| self.first_shard(backing)) {
            // A program with a reserve is not tiny, on any node.
            heap.end_initial_region();
            // Take what a short pool has before stepping down.
            let mut piece = wanted;
            let granule = heap.context.granule;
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
        if got < wanted {
            self.fallbacks.record_failure(&refusals);
        }
        got
    }

    pub(super) fn hold_locks<'a>(&'a self, held: &mut HeldLocks<'a>) {
        held.hold(&self.creating);
        for page_heap in Backing::ALL.into_iter().flat_map(|backing| self.page_heaps(backing)) {
            page_heap.hold_locks(held);
        }
    }
}
