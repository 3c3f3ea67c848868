//! A reference count that threads can change without sharing a cache line.
//!
//! Each reference is counted on one shard, and each shard that is not zero counts once in the total.

use core::array;

use super::AtomicUsize;
use super::Ordering::{AcqRel, Relaxed};
use crate::sys::report::abort;

/// Threads count their handles on this many cache lines.
pub(crate) const COUNT_SHARDS: usize = if cfg!(loom) { 2 } else { 16 };

#[repr(align(128))]
struct Line(AtomicUsize);

pub(crate) struct ShardedCount {
    shards: [Line; COUNT_SHARDS],
    total: Line,
}

impl ShardedCount {
    /// It starts with one reference, on the first shard.
    pub fn new() -> Self {
        let line = |count| Line(AtomicUsize::new(count));
        Self { shards: array::from_fn(|shard| line(usize::from(shard == 0))), total: line(1) }
    }

    /// The caller holds a reference meanwhile, which keeps the total above zero until this one is in it.
    #[inline]
    pub fn add(&self, shard: usize) {
        let shard = &self.shards[shard % COUNT_SHARDS].0;
        let joined = shard.fetch_update(Relaxed, Relaxed, |count| (count != 0).then(|| count + 1));
        let before = joined.unwrap_or_else(|_| {
            // The total comes first. A fork between the two steps then leaks the heap, and never frees it early.
            self.total.0.fetch_add(1, Relaxed);
            let before = shard.fetch_add(1, Relaxed);
            if before != 0 {
                self.total.0.fetch_sub(1, Relaxed);
            }
            before
        });
        // Only references that were forgotten can be so many.
        if before > usize::MAX / 2 {
            abort(format_args!("too many handles of one heap"));
        }
    }

    /// Says whether that was the last reference. If so, all uses through the others have come before.
    ///
    /// # Safety
    ///
    /// The caller gives up a reference that is counted on this shard. It is a pointer because another
    /// thread may free the count before this returns.
    #[inline]
    #[allow(unsafe_code, reason = "the count may be freed during the call")]
    pub unsafe fn remove(this: *const Self, shard: usize) -> bool {
        // SAFETY: the reference keeps the count alive, and then the shard's part of the total does.
        unsafe {
            (*this).shards[shard % COUNT_SHARDS].0.fetch_sub(1, AcqRel) == 1
                && (*this).total.0.fetch_sub(1, AcqRel) == 1
        }
    }
}

#[cfg(all(test, loom))]
#[allow(unsafe_code, reason = "gives references up")]
mod models {
    use std::rc::Rc;

    use loom::cell::UnsafeCell;

    use super::*;

    #[test]
    fn exactly_one_reference_is_the_last_and_it_follows_every_use() {
        loom::model(|| {
            let shared = Rc::new((ShardedCount::new(), UnsafeCell::new(())));
            let give_up = |shared: &(ShardedCount, UnsafeCell<()>), shard| {
                shared.1.with(|_| ());
                // SAFETY: each call follows an addition on that shard.
                let is_last = unsafe { ShardedCount::remove(&raw const shared.0, shard) };
                is_last.then(|| shared.1.with_mut(|_| ())).iter().len()
            };
            // Each thread moves its reference to the second shard, which so leaves zero and comes back.
            let move_over = move |shared: &(ShardedCount, _)| {
                shared.0.add(1);
                give_up(shared, 0) + give_up(shared, 1)
            };
            shared.0.add(0);
            let theirs = shared.clone();
            let other = loom::thread::spawn(move || move_over(&theirs));
            assert_eq!(move_over(&shared) + other.join().unwrap(), 1);
        });
    }
}
