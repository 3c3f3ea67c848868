//! Free runs sorted into lists by length, for a near-best fit in bounded time.

use core::iter;

use super::{Linked, List, MetadataAllocator, Record, Table};

const COUNT: usize = 128;
/// Each length below this has a list of its own. Above it there are four for each doubling.
const EXACT: usize = 32;
/// How many members of one list a search looks at.
const PROBES: usize = 8;

pub(crate) struct Buckets<T> {
    occupied: u128,
    lists: Table<List<T>, COUNT>,
}

#[inline]
fn bucket_of(len: usize) -> usize {
    if len < EXACT {
        return len;
    }
    let log = len.ilog2() as usize;
    (EXACT + (log - EXACT.ilog2() as usize) * 4 + (len >> (log - 2) & 3)).min(COUNT - 1)
}

impl<T: Linked> Buckets<T> {
    pub fn new(metadata: &MetadataAllocator) -> Option<Self> {
        Some(Self { occupied: 0, lists: metadata.table(|| List::EMPTY)? })
    }

    /// The newest member of a list is found first: its memory is the likeliest to be in a cache.
    #[inline]
    pub fn insert(&mut self, member: &T, len: usize) {
        let bucket = bucket_of(len);
        self.lists[bucket].push_front(member);
        self.occupied |= 1 << bucket;
    }

    /// `len` is the length that the member was inserted with.
    #[inline]
    pub fn remove(&mut self, member: &T, len: usize) {
        let bucket = bucket_of(len);
        self.lists[bucket].remove(member);
        if self.lists[bucket].front().is_none() {
            self.occupied &= !(1 << bucket);
        }
    }

    /// The first answer of `fit`, asking the shortest members that may be `len` long first.
    #[inline]
    pub fn find<'a, R>(&'a self, len: usize, mut fit: impl FnMut(&'a T) -> Option<R>) -> Option<R> {
        self.lists_from(bucket_of(len)).find_map(|list| list.iter().take(PROBES).find_map(&mut fit))
    }

    /// A member of the list with the longest ones.
    pub fn longest(&self) -> Option<Record<T>> {
        self.lists.get(self.occupied.checked_ilog2()? as usize)?.front()
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.lists_from(0).flat_map(List::iter)
    }

    #[inline]
    fn lists_from(&self, bucket: usize) -> impl Iterator<Item = &List<T>> {
        let mut remaining = self.occupied & (u128::MAX << bucket);
        iter::from_fn(move || {
            let list = self.lists.get(remaining.trailing_zeros() as usize)?;
            remaining &= remaining - 1;
            Some(list)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn longer_runs_never_get_an_earlier_list() {
        let lens = (1..5000).chain((13..40).map(|shift| 1 << shift));
        assert!(lens.map(bucket_of).is_sorted());
        assert!(bucket_of(1 << 28) < COUNT - 1);
    }
}
