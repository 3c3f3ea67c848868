//! Settings that a running program changes. One that is changed before the heap starts waits for it.

use core::time::Duration;

use super::{SETTINGS, STARTING, heap, own_cache};
use crate::heap::Heap;
use crate::settings::Settings;
use crate::sync::Wait;

/// `None` leaves a setting as the heap started.
pub(super) struct Changes {
    limit: Option<usize>,
    release_delay: Option<Duration>,
}

impl Changes {
    pub const NONE: Self = Self { limit: None, release_delay: None };

    pub fn apply(&self, heap: &Heap, settings: &Settings) {
        heap.scavenger.set_limit(self.limit.or(settings.limit));
        heap.scavenger.set_delay(self.release_delay.or(settings.release_delay));
    }
}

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

#[allow(unsafe_code, reason = "vouches that the thread's cache is its own")]
pub(crate) fn flush_thread_cache() {
    // SAFETY: the cache is this thread's.
    own_cache().inspect(|cache| _ = unsafe { cache.empty(Wait::Forever) });
    heap().inspect(|heap| heap.scavenger.poll());
}
