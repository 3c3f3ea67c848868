//! The hooks through which the heap takes samples.
//!
//! The gaps between samples are exponential. So an object of `size` bytes is sampled with the probability
//! `1 - exp(-size / interval)`, whatever came before it, and each sample stands for the inverse of that.
#![allow(unsafe_code, reason = "a tag is the address of a box")]

use std::cell::Cell;

use super::sites::{Site, Weight};
use super::unwind;
use crate::heap::Hooks;
use crate::sys::{errno, thread};

pub(super) static HOOKS: Hooks = Hooks { draw, record, forget };

struct Sample {
    site: &'static Site,
    weight: Weight,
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
    let weight = Weight::new(-1.0 / (-(size as f64) / interval as f64).exp_m1(), size);
    let site = errno::preserving(unwind::current_site).0;
    site.add(weight);
    Box::into_raw(Box::new(Sample { site, weight })).expose_provenance()
}

/// # Safety
///
/// The tag came from `record`, and is not used again.
unsafe fn forget(tag: usize) {
    // SAFETY: the caller's promise.
    let Sample { site, weight } = *unsafe { Box::from_raw(tag as *mut Sample) };
    site.free(weight);
}
