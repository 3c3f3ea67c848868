//! What a program can ask of the global heap: its figures, trims, and changes of its settings.
#![allow(unsafe_code, reason = "vouches that the thread's cache is its own")]

use core::time::Duration;

use super::locals::own_cache;
use super::state::{Changes, SETTINGS, STARTING, heap, uses_system};
use super::{gather, helper, registry};
use crate::stats::{Counters, Stats};
use crate::sync::Wait;

pub(crate) fn counters() -> Counters {
    heap().map(|heap| gather::counters(heap, own_cache().as_deref())).unwrap_or_default()
}

pub(crate) fn stats() -> Stats {
    heap().map_or(Stats { uses_system: uses_system(), ..Stats::default() }, gather::stats)
}

/// Empties the caches, releases free hugepages, and if `splits`, free pages too. Returns the bytes of
/// the hugepages. A program that has one thread has only that afterwards, unless it always wants a helper.
pub(crate) fn trim(splits: bool) -> usize {
    if let Some(cache) = own_cache() {
        // This works even where `membarrier` is refused.
        cache.empty(Wait::Forever);
    }
    let released = heap().map_or(0, |heap| heap.scavenger.trim());
    if splits && let Some(heap) = heap() {
        heap.scavenger.release_free_pages();
    }
    if helper::is_caller_alone() {
        finish_all_work();
        helper::end_unless_always_wanted();
    }
    released
}

/// Does now what the next ticks of every heap would.
fn finish_all_work() {
    if let Some(heap) = heap() {
        heap.scavenger.finish();
    }
    registry::for_each(Wait::Forever, |heap| {
        if heap.scavenger.has_work() {
            heap.scavenger.trim();
            heap.scavenger.finish();
        }
    });
}

/// A setting that is changed before the heap starts waits for it.
fn change(edit: impl FnOnce(&mut Changes)) {
    let mut changes = STARTING.lock();
    edit(&mut changes);
    let Some((heap, settings)) = heap().zip(SETTINGS.get()) else { return };
    changes.apply(heap, settings);
    drop(changes);
    heap.scavenger.poll();
}

pub(crate) fn set_limit(limit: Option<usize>) {
    change(|changes| changes.limit = limit);
}

pub(crate) fn set_release_delay(delay: Option<Duration>) {
    change(|changes| changes.release_delay = delay);
}

pub(crate) fn flush_thread_cache() {
    if let Some(cache) = own_cache() {
        cache.empty(Wait::Forever);
    }
    if let Some(heap) = heap() {
        heap.scavenger.poll();
    }
}
