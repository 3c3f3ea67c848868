//! Large objects that were freed at a high rate, kept for the threads of the arena that they came from.
//!
//! Taking and freeing blocks writes to the chunks' records. When one thread does each, those cache
//! lines travel back and forth for every buffer. A depot leaves the records alone: it gets batches of
//! whole objects, and lends them again as they are. So that they fit, the arena's threads round lengths
//! up to a class while objects keep coming. The page map has each object's true length.

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK, Blocks};
use super::class::MAX_SMALL;
use super::shared::Shared;
use crate::meta::{Flag, MetadataAllocator, Word};
use crate::sync::{HeldLocks, Mutex, Wait};
use crate::tuning::{DEPOT_BYTES, DEPOT_DEPTH, DEPOT_REACH, RECYCLED_BATCH};

/// Objects of these lengths lie in chunks, and have no class of their own.
pub(super) const LENGTHS: core::ops::Range<usize> = MAX_SMALL / BLOCK + 1..BLOCKS_PER_MBLOCK;
const CLASSES: usize = class_of(LENGTHS.end - 1) + 1;
const INBOX: usize = 16 * RECYCLED_BATCH;

/// There are eight classes for each doubling.
const fn class_of(len: usize) -> usize {
    let shift = (len - 1).ilog2() - 3;
    shift as usize * 8 + ((len - 1) >> shift) - 8
}

const fn len_of(class: usize) -> usize {
    let len = (9 + class % 8) << (class / 8);
    if len < LENGTHS.end { len } else { LENGTHS.end - 1 }
}

/// The most blocks that a request for `len` may get.
#[cfg(any(debug_assertions, test, fuzzing))]
pub(super) fn most_for(len: usize) -> usize {
    if LENGTHS.contains(&len) { len_of(class_of(len) + DEPOT_REACH) } else { len }
}

pub(super) enum Offer {
    Object(Blocks),
    /// There is none, and a new object should have this length.
    Length(usize),
}

struct Stock {
    /// New arrivals, each a first block times `BLOCKS_PER_MBLOCK` plus a class. The threads that bring
    /// them write few cache lines, and those that take sort them.
    arrivals: usize,
    /// In the inbox and on the stacks, and the most that the heap's gauge was told of.
    bytes: usize,
    reported_bytes: usize,
    /// How many more requests are rounded up. Each object that comes allows one.
    credit: usize,
    /// How many more objects may come. Each request allows one, so memory that nobody wants stays out.
    demand: usize,
    inbox: &'static mut [usize; INBOX],
    heights: [u8; CLASSES],
    stacks: &'static mut [[usize; DEPOT_DEPTH]; CLASSES],
}

impl Stock {
    /// What does not fit stays in the inbox.
    fn sort(&mut self) {
        for index in 0..core::mem::take(&mut self.arrivals).min(INBOX) {
            let (word, class) = (self.inbox[index], self.inbox[index] % BLOCKS_PER_MBLOCK % CLASSES);
            if let Some(place) = self.stacks[class].get_mut(usize::from(self.heights[class])) {
                *place = word / BLOCKS_PER_MBLOCK;
                self.heights[class] += 1;
            } else {
                self.inbox[self.arrivals % INBOX] = word;
                self.arrivals += 1;
            }
        }
    }

    #[inline]
    fn pop(&mut self, class: usize) -> Option<Blocks> {
        let height = self.heights.get(class)?.checked_sub(1)?;
        self.heights[class] = height;
        self.bytes -= len_of(class) * BLOCK;
        Some(Blocks::new(self.stacks[class][usize::from(height) % DEPOT_DEPTH], len_of(class)))
    }
}

#[repr(C, align(128))]
pub(super) struct Depot {
    /// A copy of how much it holds. Whoever locks the stock writes this, so it shares the lock's cache line.
    pub bytes: Word,
    stock: Mutex<Stock>,
    /// False only if it is empty, and has been since the scavenger's last tick.
    pub is_in_use: Flag,
}

impl Depot {
    #[inline(never)]
    pub fn new(metadata: &MetadataAllocator) -> Option<&'static Self> {
        let (inbox, heights, stacks) = (metadata.table(|| 0)?, [0; _], metadata.table(|| [0; _])?);
        let stock =
            Stock { arrivals: 0, bytes: 0, reported_bytes: 0, credit: 0, demand: 0, inbox, heights, stacks };
        metadata.place(|| Self { is_in_use: Flag::new(false), bytes: Word::new(0), stock: Mutex::new(stock) })
    }

    /// Takes what it has room for of the objects, whose lengths are in `LENGTHS`, and clears their places.
    pub fn put<'a>(&self, objects: impl Iterator<Item = &'a mut Option<Blocks>>, shared: &Shared) {
        let Some(mut stock) = self.stock.try_lock(Wait::Short) else { return };
        let room = DEPOT_BYTES.min(shared.gauges.tolerance.get());
        for place in objects {
            let Some(object) = *place else { continue };
            let (class, bytes, arrivals) = (class_of(object.len()), object.len() * BLOCK, stock.arrivals);
            stock.credit = INBOX.min(stock.credit + 1);
            if stock.demand > 0
                && len_of(class) == object.len()
                && arrivals < INBOX
                && stock.bytes + bytes <= room
            {
                stock.demand -= 1;
                stock.inbox[arrivals] = object.start * BLOCKS_PER_MBLOCK + class;
                (stock.arrivals, stock.bytes, *place) = (arrivals + 1, stock.bytes + bytes, None);
            }
        }
        if stock.bytes > stock.reported_bytes {
            let reported = stock.bytes + stock.bytes / 4;
            shared.change_cache_capacity(
                (reported - core::mem::replace(&mut stock.reported_bytes, reported)) as isize,
            );
        }
        self.bytes.set(stock.bytes);
        self.is_in_use.set_if_changed(true);
    }

    /// `len` is in `LENGTHS`.
    #[inline]
    pub fn take(&self, len: usize) -> Option<Offer> {
        let (stock, class) =
            (&mut *self.is_in_use.get().then(|| self.stock.try_lock(Wait::Short))??, class_of(len));
        stock.demand = (2 * INBOX).min(stock.demand + 1);
        let object = stock.pop(class).or_else(|| {
            stock.sort();
            (class..=class + DEPOT_REACH).find_map(|class| stock.pop(class))
        });
        self.bytes.set(stock.bytes);
        object.map(Offer::Object).or_else(|| {
            stock.credit = stock.credit.checked_sub(1)?;
            Some(Offer::Length(len_of(class)))
        })
    }

    /// Hands each object to `free`, with the lock dropped. Says whether the depot is now out of use.
    pub fn empty(&self, wait: Wait, shared: &Shared, free: impl Fn(Blocks)) -> bool {
        // Threads that bring objects as fast as this frees them must not keep it here.
        for _ in 0..=(INBOX + CLASSES * DEPOT_DEPTH) / RECYCLED_BATCH {
            let Some(mut stock) = self.is_in_use.get().then(|| self.stock.try_lock(wait)).flatten() else {
                break;
            };
            let mut batch = [None; RECYCLED_BATCH];
            for place in &mut batch {
                stock.sort();
                *place = (0..CLASSES).find_map(|class| stock.pop(class));
            }
            if stock.bytes == 0 {
                shared.change_cache_capacity(-(core::mem::take(&mut stock.reported_bytes) as isize));
                (stock.credit, stock.demand) = (0, 0);
                self.is_in_use.set(false);
            }
            self.bytes.set(stock.bytes);
            drop(stock);
            batch.iter().flatten().copied().for_each(&free);
        }
        !self.is_in_use.get()
    }

    pub fn hold_locks(&'static self, held: &mut HeldLocks) {
        held.hold(&self.stock);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(not(loom))]
    fn the_lock_and_the_byte_count_share_a_cache_line() {
        use crate::sync::observer::{Event, observing};
        let metadata = MetadataAllocator::new(Box::leak(Box::new(crate::sys::Linux::detect()))).unwrap();
        let (depot, (sender, writes)) = (Depot::new(metadata).unwrap(), std::sync::mpsc::channel());
        depot.is_in_use.set(true);
        let observer = move |event| {
            if let Event::Wrote(addr) = event {
                sender.send(addr / 64).unwrap();
            }
        };
        observing(observer, || depot.take(LENGTHS.start));
        let lines = Vec::from_iter(writes.try_iter());
        assert!(lines.len() >= 2 && lines.iter().all(|&line| line == lines[0]), "{lines:x?}");
    }

    #[test]
    fn each_length_gets_the_shortest_class_that_holds_it() {
        for len in LENGTHS {
            let class = class_of(len);
            assert!((len..=len + len / 8).contains(&len_of(class)) && class_of(len_of(class)) == class);
            assert!(class == 0 || len_of(class - 1) < len);
        }
    }
}
