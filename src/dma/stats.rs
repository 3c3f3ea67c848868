//! What a pool reports about itself.

use std::fmt::{self, Display, Formatter};

use crate::stats::Size;
use crate::sys::{Backing, FallbackCause};

/// A pool's state. Sizes are in bytes, and buffers count with their capacity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PoolStats {
    /// What the pool has now.
    pub capacity: usize,
    /// What it may grow to.
    pub max_capacity: usize,
    /// What is lent out.
    pub in_use: usize,
    /// The most that `in_use` has been. It is exact for one thread. With several it may be off by
    /// what they cache: three batches of up to 512 buffers, for each length and thread.
    pub high_water: usize,
    /// The number of requests that wait for room.
    pub waiting: usize,
    /// Whether `mlock` keeps the memory resident. Only a registrar pins it for a device.
    pub is_locked: bool,
    /// The names of the registrars that are attached. Each has every region.
    pub registrars: Vec<String>,
    /// Each region, in order.
    pub regions: Vec<RegionStats>,
    /// Why the last attempt to grow failed, if it did.
    pub growth_failure: Option<String>,
}

/// One region of a pool, as the kernel gave it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct RegionStats {
    /// Its size in bytes.
    pub size: usize,
    /// The kind of page that it lies on.
    pub backing: Backing,
    /// The NUMA node of its first page, unless the kernel would not say.
    pub node: Option<u32>,
    /// The backings that were tried before.
    pub fallbacks: Vec<PoolFallback>,
}

/// A backing that a region could not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct PoolFallback {
    /// The backing.
    pub from: Backing,
    /// Why not. Its `Display` form names the fix.
    pub cause: FallbackCause,
}

impl PoolStats {
    /// The smallest kind of page that any region lies on. It is `None` for an inert pool.
    #[must_use]
    pub fn backing(&self) -> Option<Backing> {
        self.regions.iter().map(|region| region.backing).max_by_key(|&backing| backing as usize)
    }

    /// The NUMA node, if all regions are known to be on one.
    #[must_use]
    pub fn node(&self) -> Option<u32> {
        self.regions.first()?.node.filter(|&node| self.regions.iter().all(|region| region.node == Some(node)))
    }
}

impl Display for PoolStats {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [capacity, max, in_use, high_water] =
            [self.capacity, self.max_capacity, self.in_use, self.high_water].map(Size);
        write!(f, "DMA pool of {capacity}")?;
        if max.0 > capacity.0 {
            write!(f, " (up to {max})")?;
        }
        write!(f, ": {in_use} in use, {high_water} at most, {} waiting", self.waiting)?;
        write!(f, "\n  {}, ", if self.is_locked { "locked" } else { "NOT locked" })?;
        match &self.registrars[..] {
            [] => f.write_str("registered with no device")?,
            names => write!(f, "registered with {}", names.join(", "))?,
        }
        for alike in self.regions.chunk_by(PartialEq::eq) {
            let RegionStats { size, backing, node, fallbacks } = &alike[0];
            write!(f, "\n  {} × {} on {backing}", alike.len(), Size(*size))?;
            node.map_or(Ok(()), |node| write!(f, ", node {node}"))?;
            fallbacks.iter().try_for_each(|step| write!(f, "\n    not on {}: {}", step.from, step.cause))?;
        }
        self.growth_failure.iter().try_for_each(|failure| write!(f, "\n  growth failed: {failure}"))
    }
}
