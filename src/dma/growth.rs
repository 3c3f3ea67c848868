//! Adds regions to a pool, and tells every registrar of each before a buffer can lie in it.

use std::sync::Arc;

use super::central::Central;
use super::pool::Shared;
use super::region::{Piece, Region};
use super::registrar::{Attached, Undo};
use super::{ALIGNMENT, Error};

/// A pool's sizes, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub capacity: usize,
    pub max_capacity: usize,
    pub region_len: usize,
    pub is_locked: bool,
}

impl Plan {
    pub fn max_regions(&self) -> usize {
        self.max_capacity.div_ceil(self.region_len)
    }

    /// The size of the next region. Only the pool's last region is short.
    fn next_region_len(&self, central: &Central) -> usize {
        // The first may have been rounded up to a page of 1 GiB.
        let usual = central.regions.first().map_or(0, |first| first.size()).max(self.region_len);
        usual.min(self.max_capacity.saturating_sub(central.capacity * ALIGNMENT))
    }
}

/// The attached registrars. Their lock is held across system calls and registrars' code, so gets and
/// drops do not take it.
#[derive(Default)]
pub(super) struct Attachments {
    pub registrars: Vec<(u64, Arc<dyn Attached>)>,
    pub next_id: u64,
}

impl Shared {
    /// Takes the first regions, and returns the size of the largest.
    pub fn fill(self: &Arc<Self>) -> Result<usize, Error> {
        let (attachments, mut capacity, mut largest) = (self.attachments.lock(), 0, 0);
        while capacity < self.plan.capacity {
            let added = self.add_region(&attachments, capacity)?;
            (capacity, largest) = (capacity + added, largest.max(added));
        }
        Ok(largest)
    }

    /// Takes a piece, after growing if need be. `None` means that there is no room.
    pub fn take_or_grow(self: &Arc<Self>, blocks: usize) -> Result<Option<Piece>, Error> {
        loop {
            let mut central = self.central.lock();
            let (piece, capacity) = (central.take(&self.caches, blocks), central.capacity);
            if piece.is_some() || self.plan.next_region_len(&central) < blocks * ALIGNMENT {
                return Ok(piece);
            }
            drop(central);
            let attachments = self.attachments.lock();
            // Another thread may have grown the pool meanwhile.
            if self.central.lock().capacity == capacity {
                let grown = self.add_region(&attachments, capacity * ALIGNMENT);
                drop(attachments);
                // Format the error before taking the lock, because that runs a registrar's `Display`.
                let failure = grown.as_ref().err().map(Error::to_string);
                let mut central = self.central.lock();
                central.growth_failure = failure;
                Self::serve_and_unlock(central);
                grown?;
            }
        }
    }

    /// Returns the size of the new region. On failure or a panic, nothing has changed.
    fn add_region(self: &Arc<Self>, attachments: &Attachments, capacity: usize) -> Result<usize, Error> {
        let len = self.plan.next_region_len(&self.central.lock());
        let memory = self.supplier.supply(len, self.plan.capacity.max(capacity + len))?;
        let index = self.central.lock().regions.len();
        let region = Arc::new(Region::new(memory, index, Arc::downgrade(self), self.generation));
        let mut undo = Undo::default();
        for (_, registrar) in &attachments.registrars {
            undo.register(&**registrar, &region)?;
        }
        undo.keep();
        let size = region.size();
        self.central.lock().add_region(region);
        Ok(size)
    }
}
