//! The hooks through which the heap takes samples.
#![allow(unsafe_code, reason = "a tag is the address of a box")]

use super::sites::{Site, Weight};
use super::{fallible, gaps, unwind};
use crate::heap::{Gaps, Hooks};
use crate::sys::errno;

pub(super) static HOOKS: Hooks =
    Hooks { gaps: Gaps { first: gaps::first, next: gaps::next }, record, forget };

struct Sample {
    site: &'static Site,
    weight: Weight,
}

fn record(size: usize, interval: usize) -> usize {
    let weight = Weight::new(1.0 / gaps::chance(size, interval), size);
    let site = errno::preserving(unwind::current_site).0;
    let Some(sample) = site.and_then(|site| fallible::boxed(Sample { site, weight })) else { return 0 };
    sample[0].site.add(weight);
    Box::into_raw(sample).expose_provenance()
}

/// # Safety
///
/// The tag came from `record`, and is not used again.
unsafe fn forget(tag: usize) {
    // SAFETY: the caller gives up the tag, which is the address of a box that `record` made.
    let [Sample { site, weight }] = *unsafe { Box::from_raw(tag as *mut [Sample; 1]) };
    site.free(weight);
}
