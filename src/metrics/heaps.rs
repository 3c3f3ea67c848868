//! The metrics of heaps, summed over those that share a name.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::series::Series;
use crate::process::registry;
use crate::stats::{Counters, HeapId};
use crate::sys::Backing;

/// A name remembers this many heaps that have gone, since their last counters may be recorded after the drop.
const MOST_GONE: usize = 64;

/// The name and the help of each metric that only rises, in the order of `totals_of`.
const TOTALS: [(&str, &str); 4] = [
    ("megablock_heap_released_bytes_total", "Memory given back to the kernel"),
    ("megablock_heap_splits_total", "Transparent hugepages that were split"),
    ("megablock_heap_collapses_total", "Hugepages made of small pages"),
    ("megablock_heap_fallbacks_total", "Times that a backing could not be had"),
];

type Totals = [usize; TOTALS.len()];

fn totals_of(heap: &Counters) -> Totals {
    [heap.released, heap.splits, heap.collapses, heap.fallbacks]
}

/// The heaps that have been recorded under one name. The keys are their serial numbers.
#[derive(Default)]
struct Group {
    /// The latest counters of those that exist.
    present: BTreeMap<usize, Counters>,
    /// How much of each one's totals is in `totals`.
    counted: BTreeMap<usize, Totals>,
    totals: Totals,
}

impl Group {
    fn update(&mut self, counters: &Counters) {
        let (HeapId(serial), new) = (counters.heap, totals_of(counters));
        let counted = self.counted.entry(serial).or_default();
        // Deserialised counters name no heap, so only a total that falls shows that they are of another.
        if serial == HeapId::UNKNOWN.0 && new.iter().zip(*counted).any(|(&new, old)| new < old) {
            *counted = Totals::default();
        }
        for ((total, counted), new) in self.totals.iter_mut().zip(counted).zip(new) {
            *total += new.saturating_sub(*counted);
            *counted = new.max(*counted);
        }
        self.present.insert(serial, *counters);
    }

    /// Returns whether any heap has gone. `existing` is sorted.
    fn remove_gone(&mut self, existing: &[usize]) -> bool {
        let exists = |serial: &usize| *serial == HeapId::UNKNOWN.0 || existing.binary_search(serial).is_ok();
        if self.present.keys().all(exists) {
            return false;
        }
        self.present.retain(|serial, _| exists(serial));
        let gone = Vec::from_iter(self.counted.keys().copied().filter(|serial| !exists(serial)));
        for oldest in gone.iter().rev().skip(MOST_GONE) {
            self.counted.remove(oldest);
        }
        true
    }

    fn publish(&self, name: &str) {
        let heaps = Vec::from_iter(self.present.values().copied());
        publish(&Series::default().with("heap", name), &heaps, self.totals);
    }
}

/// The lock is held while a group is published, so that the recorder ends up with the latest sum.
fn groups() -> MutexGuard<'static, BTreeMap<String, Group>> {
    static GROUPS: Mutex<BTreeMap<String, Group>> = Mutex::new(BTreeMap::new());
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn record_global(counters: &Counters) {
    publish(&Series::default(), &[*counters], totals_of(counters));
}

pub(super) fn record(name: &str, counters: &Counters) {
    let mut groups = groups();
    let group = groups.entry(name.to_owned()).or_default();
    group.update(counters);
    group.publish(name);
}

pub(super) fn remove_gone() {
    let mut groups = groups();
    let mut existing = registry::serials();
    existing.sort_unstable();
    for (name, group) in groups.iter_mut() {
        if group.remove_gone(&existing) {
            group.publish(name);
        }
    }
}

fn publish(all: &Series, heaps: &[Counters], totals: Totals) {
    let gauge =
        |name, field: fn(&Counters) -> usize, help| all.gauge(name, heaps.iter().map(field).sum(), help);
    gauge("megablock_heap_in_use_bytes", |heap| heap.in_use, "Memory that the program holds");
    gauge("megablock_heap_resident_bytes", |heap| heap.resident, "Memory in use or cached");
    gauge(
        "megablock_heap_untouched_bytes",
        |heap| heap.untouched,
        "The part of that which lately had no pages",
    );
    gauge("megablock_heap_peak_resident_bytes", |heap| heap.peak_resident, "The most that has been resident");
    gauge(
        "megablock_heap_cached_bytes",
        |heap| heap.cached,
        "Free memory that has not gone back to the kernel",
    );
    gauge("megablock_heap_metadata_bytes", |heap| heap.metadata, "The allocator's own records");
    // If one heap has no limit, neither has their sum.
    let limit = heaps.iter().try_fold(0, |sum, heap| heap.limit?.checked_add(sum));
    all.gauge("megablock_heap_limit_bytes", limit.unwrap_or(0), "The limit, or 0 for none");
    for backing in Backing::ALL {
        let bytes = heaps.iter().map(|heap| heap.on(backing)).sum();
        let help = "Resident memory, by the kind of page";
        all.with("backing", backing.name()).gauge("megablock_heap_backing_bytes", bytes, help);
    }
    for ((name, help), total) in TOTALS.into_iter().zip(totals) {
        all.counter(name, total, help);
    }
}
