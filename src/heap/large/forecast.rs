//! Predicts how much of a large object will be written, from a few recent ones of its size.
//!
//! This is policy alone: it is told what was measured, and the time. All of it is a hint, so threads
//! share it with no lock, and a race costs at worst a sample.
#![allow(unsafe_code, reason = "declares the records zeroable")]

use crate::heap::backoff::Backoff;
use crate::heap::blocks::{BLOCK, Blocks};
use crate::heap::class::MAX_SMALL;
use crate::meta::{Flag, U8, U64, Word, Zeroable};
use crate::tuning::{
    DENSE_PERCENT, EMPTY_REGROWTHS, HURRY_MS, INSPECTION_BURST, INSPECTIONS_PER_MS, MAX_REGROWTH_GAP,
    MIN_SAMPLE_GAP, SAMPLE_GAP_DIVISOR, SAMPLE_GAP_FACTOR, SAMPLE_LIFE_MS, SAMPLES, SETTLED_PERCENT,
};

/// Sizes have a history for each doubling, and all from 4 GiB share the last.
const DOUBLINGS: usize = 18;

/// What is expected of the next object of a size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outlook {
    Unknown,
    Dense,
    Sparse,
}

/// An object that lies on small pages, wholly or with a window, so that its use can be seen.
pub(super) struct Sample {
    /// The object's first block, or zero once it has been freed.
    start: Word,
    len: Word,
    /// One more than the percentage that was touched, or zero before it is measured.
    touched: U8,
    /// Whether the rest of the object lies on THPs that may be mostly untouched.
    pub has_huge_body: Flag,
}

impl Sample {
    /// Another thread may be writing the sample, so this may be no object at all.
    pub fn object(&self) -> Option<Blocks> {
        Some(Blocks::new(self.start.get(), self.len.get()))
            .filter(|object| object.start != 0 && object.len() != 0)
    }

    pub fn percent(&self) -> Option<usize> {
        usize::from(self.touched.get()).checked_sub(1)
    }

    /// Whether measuring again could change the result.
    pub fn is_unsettled(&self) -> bool {
        self.object().is_some() && self.percent().is_none_or(|percent| percent < SETTLED_PERCENT)
    }

    pub fn retire(&self) {
        self.start.set(0);
    }
}

/// The last samples of one doubling of sizes.
pub(super) struct History {
    pub samples: [Sample; SAMPLES],
    next: U8,
    outlook: U8,
    /// While all samples are dense, the bytes of growth between samples, and those left until the next.
    gap: Word,
    until_sample: Word,
    sampled_ms: U64,
}

impl History {
    #[inline]
    pub fn outlook(&self) -> Outlook {
        [Outlook::Unknown, Outlook::Dense, Outlook::Sparse][usize::from(self.outlook.get()).min(2)]
    }

    pub fn percents(&self) -> impl Iterator<Item = usize> + Clone {
        self.samples.iter().filter_map(Sample::percent)
    }

    pub fn record(&self, sample: &Sample, percent: usize) {
        sample.touched.set(percent.min(100) as u8 + 1);
        let is_dense = self.percents().sum::<usize>() >= DENSE_PERCENT * self.percents().count();
        self.outlook.set(if is_dense { Outlook::Dense } else { Outlook::Sparse } as u8);
    }

    fn is_surely_dense(&self) -> bool {
        self.outlook() == Outlook::Dense && self.percents().all(|percent| percent >= DENSE_PERCENT)
    }

    /// Notes that the heap must grow by `bytes` for an object, and says whether to sample that.
    pub fn wants_sample(&self, bytes: usize, now_ms: u64) -> bool {
        let left = self.until_sample.get();
        self.until_sample.set(left.saturating_sub(bytes));
        !self.is_surely_dense() || left == 0 || self.has_expired(now_ms)
    }

    pub fn has_expired(&self, now_ms: u64) -> bool {
        now_ms.saturating_sub(self.sampled_ms.get()) >= SAMPLE_LIFE_MS
    }

    /// Starts the gap until the next sample. `heap_bytes` is the size of the heap.
    pub fn start_gap(&self, heap_bytes: usize, now_ms: u64) {
        let wider = if self.is_surely_dense() { self.gap.get().saturating_mul(SAMPLE_GAP_FACTOR) } else { 0 };
        self.gap.set(wider.min(heap_bytes / SAMPLE_GAP_DIVISOR).max(MIN_SAMPLE_GAP));
        self.until_sample.set(self.gap.get());
        self.sampled_ms.set(now_ms);
    }

    /// Replaces the oldest sample, but spares one whose body the scavenger has yet to deal with.
    pub fn push(&self, object: Blocks, has_huge_body: bool) {
        let spared =
            self.samples.iter().position(|sample| sample.has_huge_body.get() && sample.is_unsettled());
        let oldest = usize::from(self.next.get()) % SAMPLES;
        let next = (oldest + usize::from(spared == Some(oldest))) % SAMPLES;
        self.next.set(next as u8 + 1);
        let sample = &self.samples[next];
        sample.touched.set(0);
        sample.has_huge_body.set(has_huge_body);
        sample.len.set(object.len());
        sample.start.set(object.start);
    }
}

/// Whether the program's objects are full when they grow, as a vector is that is pushed to.
pub(super) struct Regrowth {
    /// How many in a row were mostly untouched.
    empty_in_a_row: U8,
}

impl Regrowth {
    pub fn is_sparse(&self) -> bool {
        self.empty_in_a_row.get() >= EMPTY_REGROWTHS
    }

    /// Notes that an object outgrows its class, and says whether to put it on small pages. After an
    /// object that was empty, all lie there until one is full.
    pub fn wants_small_pages(&self, regrowths: &Backoff) -> bool {
        regrowths.is_due(1, MAX_REGROWTH_GAP) || self.empty_in_a_row.get() > 0
    }

    pub fn record(&self, is_empty: bool) {
        self.empty_in_a_row.set_if_changed(if is_empty {
            self.empty_in_a_row.get().saturating_add(1)
        } else {
            0
        });
    }
}

pub(super) struct Forecast {
    pub regrowth: Regrowth,
    /// For each doubling: of plain requests, and of requests for zeroes, which are used differently.
    histories: [[History; 2]; DOUBLINGS],
    /// The time, in calls, until which the budget for reusing sparse memory is spent.
    spent_until: U64,
    hurried_until_ms: U64,
}

// SAFETY: every field is, down to those of the samples.
unsafe impl Zeroable for Forecast {}

impl Forecast {
    /// The histories for objects of `len` blocks, indexed by whether they are zeroed.
    #[inline]
    pub fn histories(&self, len: usize) -> &[History; 2] {
        let doubling = (len * BLOCK / MAX_SMALL).checked_ilog2().unwrap_or(0);
        &self.histories[(doubling as usize).min(DOUBLINGS - 1)]
    }

    /// Every history, and whether it is of zeroed objects.
    pub fn all(&self) -> impl Iterator<Item = (&History, bool)> {
        self.histories.iter().flat_map(|pair| pair.iter().zip([false, true]))
    }

    /// The sample that is this object, with its history and whether that is of zeroed objects.
    #[inline]
    pub fn find(&self, object: Blocks) -> Option<(&Sample, &History, bool)> {
        self.histories(object.len()).iter().zip([false, true]).find_map(|(history, is_zeroed)| {
            Some((
                history.samples.iter().find(|sample| sample.start.get() == object.start)?,
                history,
                is_zeroed,
            ))
        })
    }

    /// Whether reuse of sparse memory may make a system call now.
    #[inline]
    pub fn has_budget(&self, now_ms: u64) -> bool {
        self.spent_until.get() < now_ms * INSPECTIONS_PER_MS + INSPECTION_BURST
    }

    /// Whether stale pages have lately come faster than the budget lets them be freed.
    #[inline]
    pub fn is_hurried(&self, now_ms: u64) -> bool {
        now_ms < self.hurried_until_ms.get()
    }

    /// Notes that stale pages were freed, and may have to be faulted in again. Says whether they come too fast.
    pub fn note_stale(&self, pages: usize, now_ms: u64) -> bool {
        self.spend(pages, now_ms);
        pages > 0 && self.spent_until.get() > now_ms * INSPECTIONS_PER_MS + INSPECTION_BURST / 2
    }

    pub fn hurry(&self, now_ms: u64) {
        self.hurried_until_ms.set(now_ms + HURRY_MS);
    }

    /// Charges the budget with system calls, or with page faults, which cost about as much.
    pub fn spend(&self, calls: usize, now_ms: u64) {
        self.spent_until.set(self.spent_until.get().max(now_ms * INSPECTIONS_PER_MS) + calls as u64);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn forecast() -> Box<Forecast> {
        // SAFETY: it is `Zeroable`.
        Box::new(unsafe { core::mem::zeroed() })
    }

    /// Grows the heap by objects of 1 MiB that are used as `percent` says. Returns how many were
    /// sampled, and how many got hugepages.
    fn grow(
        history: &History,
        objects: core::ops::Range<usize>,
        percent: impl Fn(usize) -> usize,
    ) -> [usize; 2] {
        let mut counts = [0; 2];
        for number in objects {
            let is_sample = history.wants_sample(MIB, 0);
            counts[usize::from(!is_sample)] += 1;
            if is_sample {
                history.start_gap(number * MIB, 0);
                history.push(Blocks::new(number + 1, 256), false);
                let sample = history.samples.iter().find(|sample| sample.percent().is_none()).unwrap();
                history.record(sample, percent(number));
            }
        }
        counts
    }

    #[test]
    fn sizes_that_are_filled_are_rarely_sampled_and_a_change_of_habit_is_noticed() {
        let forecast = forecast();
        let history = &forecast.histories(256)[0];
        assert!(grow(history, 0..1000, |_| 100)[0] < 30);
        assert!(grow(history, 1000..3000, |_| 1)[1] <= 1000 / SAMPLE_GAP_DIVISOR);
        assert_eq!(history.outlook(), Outlook::Sparse);
        assert!(grow(history, 3000..4000, |_| 100)[0] < 15);
    }

    #[test]
    fn a_few_full_objects_do_not_put_many_empty_ones_on_hugepages() {
        let forecast = forecast();
        let [_, on_hugepages] =
            grow(&forecast.histories(256)[0], 0..1000, |number| if number % 10 == 0 { 100 } else { 1 });
        assert!(on_hugepages <= MIN_SAMPLE_GAP / MIB, "{on_hugepages}");
    }

    #[test]
    fn inspections_have_a_budget() {
        let forecast = forecast();
        let spent = |now_ms| {
            (0..).take_while(|_| forecast.has_budget(now_ms)).map(|_| forecast.spend(1, now_ms)).count()
                as u64
        };
        assert_eq!([spent(60_000), spent(60_010)], [INSPECTION_BURST, 10 * INSPECTIONS_PER_MS]);
    }
}
