//! A value for each region of a pool, which whoever holds a buffer reads with no lock.
//!
//! An entry changes only while its region is off the free list and has no buffer lent. A buffer of that
//! region is later taken under the pool's central lock, which orders the change before the read.
#![allow(unsafe_code, reason = "shares entries without a lock")]

use crate::sync::UnsafeCell;

pub(super) struct RegionTable<T>(Box<[UnsafeCell<Option<T>>]>);

// SAFETY: callers keep changes apart from reads.
unsafe impl<T: Send + Sync> Sync for RegionTable<T> {}

impl<T> RegionTable<T> {
    pub fn new(regions: usize) -> Self {
        Self((0..regions).map(|_| UnsafeCell::new(None)).collect())
    }

    /// # Safety
    ///
    /// The caller holds a buffer of the region for as long as it uses the result.
    #[inline]
    pub unsafe fn get(&self, index: usize) -> Option<&T> {
        // SAFETY: the caller holds a buffer of the region, so the entry cannot change.
        self.0[index].with(|entry| unsafe { (*entry).as_ref() })
    }

    /// # Safety
    ///
    /// The caller holds the pool's `attachments` lock, and nobody can read the entry now.
    pub unsafe fn replace(&self, index: usize, value: Option<T>) -> Option<T> {
        // SAFETY: the caller holds the `attachments` lock, and nobody can read the entry now.
        self.0[index].with_mut(|entry| unsafe { entry.replace(value) })
    }
}
