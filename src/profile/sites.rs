//! The samples, summed for each call stack.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::chain::Chain;
use super::fallible;

/// Later stacks are summed as one, so that the profiler's memory has a bound.
const MAX_SITES: usize = 1 << 18;
/// A sample stands for a fraction of objects, so those are counted in parts.
const PARTS: f64 = 1024.0;

static SITES: [Chain<Site>; MAX_SITES / 16] = [const { Chain::new() }; _];
static SITE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// What one sample stands for: parts of objects, and bytes.
#[derive(Clone, Copy)]
pub(super) struct Weight([u64; 2]);

impl Weight {
    pub fn new(objects: f64, size: usize) -> Self {
        Self([objects * PARTS, objects * size as f64].map(|figure| (figure + 0.5) as u64))
    }
}

/// One call stack, and the sums of its weights.
pub(super) struct Site {
    hash: u64,
    pub stack: Vec<u64>,
    allocated: [AtomicU64; 2],
    freed: [AtomicU64; 2],
}

pub(super) fn all() -> impl Iterator<Item = &'static Site> {
    SITES.iter().flat_map(Chain::iter)
}

impl Site {
    pub fn of(stack: &[u64]) -> Option<&'static Self> {
        let mix =
            |hash: u64, address: &u64| (hash.rotate_left(23) ^ address).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let hash = stack.iter().fold(0, mix);
        let chain = &SITES[(hash >> 40) as usize % SITES.len()];
        let is_it = |site: &&Self| site.hash == hash && *site.stack == *stack;
        let make = || {
            Some(Self {
                hash,
                stack: fallible::copy(stack)?,
                allocated: Default::default(),
                freed: Default::default(),
            })
        };
        chain.iter().find(is_it).or_else(|| {
            if !stack.is_empty() && SITE_COUNT.fetch_add(1, Relaxed) >= MAX_SITES {
                return Self::of(&[]);
            }
            chain.find_or_add(|site| Some(site).filter(is_it), make)
        })
    }

    pub fn add(&self, weight: Weight) {
        self.allocated.iter().zip(weight.0).for_each(|(sum, weight)| _ = sum.fetch_add(weight, Relaxed));
    }

    pub fn free(&self, weight: Weight) {
        self.freed.iter().zip(weight.0).for_each(|(sum, weight)| _ = sum.fetch_add(weight, Release));
    }

    /// The objects and bytes that were ever allocated, and then those that are live.
    pub fn figures(&self) -> [i64; 4] {
        // A free that is seen here has its allocation seen below, so no live figure is negative.
        let freed = self.freed.each_ref().map(|figure| figure.load(Acquire));
        let [parts, bytes] = self.allocated.each_ref().map(|figure| figure.load(Relaxed));
        let objects = |parts: u64| (parts as f64 / PARTS).round() as i64;
        [
            objects(parts),
            bytes as i64,
            objects(parts.wrapping_sub(freed[0])),
            bytes.wrapping_sub(freed[1]) as i64,
        ]
    }
}
