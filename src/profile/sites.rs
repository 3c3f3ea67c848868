//! The samples, summed for each call stack, and the hooks through which the heap reports them.
//!
//! The gaps between samples are exponential. So an object of `size` bytes is sampled with the probability
//! `1 - exp(-size / interval)`, whatever came before it, and each sample stands for the inverse of that.
#![allow(unsafe_code, reason = "a tag is the address of a box")]

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::chain::Chain;
use super::unwind;
use crate::heap::Hooks;
use crate::sys::{errno, thread};

pub(super) static HOOKS: Hooks = Hooks { draw, record, forget };

/// Later stacks are summed as one, so that the profiler's memory has a bound.
const MAX_SITES: usize = 1 << 18;
/// A sample stands for a fraction of objects, so those are counted in parts.
const PARTS: f64 = 1024.0;

static SITES: [Chain<Site>; MAX_SITES / 16] = [const { Chain::new() }; _];
static SITE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// One call stack. The figures are parts of objects, and bytes.
pub(super) struct Site {
    hash: u64,
    pub stack: Box<[u64]>,
    allocated: [AtomicU64; 2],
    freed: [AtomicU64; 2],
}

struct Sample {
    site: &'static Site,
    weight: [u64; 2],
}

pub(super) fn all() -> impl Iterator<Item = &'static Site> {
    SITES.iter().flat_map(Chain::iter)
}

impl Site {
    fn of(stack: &[u64]) -> &'static Self {
        let mix =
            |hash: u64, address: &u64| (hash.rotate_left(23) ^ address).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let hash = stack.iter().fold(0, mix);
        let chain = &SITES[(hash >> 40) as usize % SITES.len()];
        let is_it = |site: &&Self| site.hash == hash && *site.stack == *stack;
        let make =
            || Self { hash, stack: stack.into(), allocated: Default::default(), freed: Default::default() };
        chain.iter().find(is_it).unwrap_or_else(|| {
            if !stack.is_empty() && SITE_COUNT.fetch_add(1, Relaxed) >= MAX_SITES {
                return Self::of(&[]);
            }
            chain.find_or_add(|site| Some(site).filter(is_it), make)
        })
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

fn draw(interval: usize) -> usize {
    // The crate's own generator for each thread would allocate to find its seed.
    thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
    let seed = || thread::now_us().rotate_left(32) ^ STATE.with(|state| state.as_ptr().addr() as u64);
    let mut random =
        fastrand::Rng::with_seed(Some(STATE.get()).filter(|&state| state != 0).unwrap_or_else(seed));
    let gap = -(1.0 - random.f64()).ln() * interval as f64;
    STATE.set(random.get_seed());
    gap as usize
}

fn record(size: usize, interval: usize) -> usize {
    let objects = -1.0 / (-(size as f64) / interval as f64).exp_m1();
    let weight = [objects * PARTS, objects * size as f64].map(|figure| (figure + 0.5) as u64);
    let site = errno::preserving(|| unwind::with_stack(Site::of)).0;
    site.allocated.iter().zip(weight).for_each(|(figure, weight)| _ = figure.fetch_add(weight, Relaxed));
    Box::into_raw(Box::new(Sample { site, weight })).expose_provenance()
}

/// # Safety
///
/// The tag came from `record`, and is not used again.
unsafe fn forget(tag: usize) {
    // SAFETY: the caller's promise.
    let Sample { site, weight } = *unsafe { Box::from_raw(tag as *mut Sample) };
    site.freed.iter().zip(weight).for_each(|(figure, weight)| _ = figure.fetch_add(weight, Release));
}
