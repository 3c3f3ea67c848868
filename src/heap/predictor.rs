//! Predicts whether new memory will be dense enough for hugepages. This is policy: it is handed its facts and the time.
//!
//! Small pages for a dense object cost what glibc pays, and hugepages for a sparse one up to 512 times its memory. So
//! hugepages are given on *credit*. Between two samples that turn out dense, the heap opens at most a fixed share of what
//! it has seen to be dense. What is unknown, or beyond the credit, lies on small pages.
//!
//! All of this is a hint, so threads share it with no lock. A race costs at worst a sample.
#![allow(unsafe_code, reason = "declares the records zeroable")]

use super::blocks::{BlockRange, Blocks};
use crate::heap::tuning::{
    CREDIT_DIVISOR, DENSE_PERCENT, EVIDENCE_LIFE_MS, FIRST_CREDIT, SCANS_OF_A_SAMPLE, SPARSE_PERCENT,
};
use crate::meta::{Tick, TickField, Ticks, U8, Word, Zeroable};

/// Sizes have a group for each doubling from one block, and all above 2 GiB share the last.
const DOUBLINGS: usize = 21;
const GROUPS: usize = 2 * DOUBLINGS + 1;
const EVIDENCE_LIFE: Ticks = Ticks::from_ms(EVIDENCE_LIFE_MS);
/// A debt, in bytes, that leaves no credit and that no object can make overflow.
const BEYOND_ANY_CREDIT: usize = usize::MAX / 2;

/// Objects that are expected to be used alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Group(u8);

impl Group {
    /// The small objects that cover more than a page.
    pub const SPANS: Self = Self(GROUPS as u8 - 1);

    /// Large objects of about this length. Zeroed ones are used differently, so they have groups of their own. A power
    /// of two ends its group, so an object that is rounded up to its class stays in the same one.
    #[inline]
    pub fn of_large(len: Blocks, is_zeroed: bool) -> Self {
        let doubling = (len.0.next_power_of_two().ilog2() as usize).min(DOUBLINGS - 1);
        Self((2 * doubling + usize::from(is_zeroed)) as u8)
    }

    pub fn is_zeroed(self) -> bool {
        self.0 % 2 == 1
    }
}

/// How the use of a sample shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// All of the object lies on small pages, and the kernel says which of them exist.
    Whole,
    /// The object lies on hugepages, except for one part, which the kernel is asked about.
    Part,
    /// The heap has written zeroes to the object, and reads what is left of them at its free.
    ReadBack,
}

/// What to do with an object for which the heap must grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Dense,
    Sparse,
    Sample(Method),
}

/// An object whose use is being measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sample {
    pub object: BlockRange,
    pub method: Method,
}

/// What a verdict rests on, besides the samples.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    /// What the object would add to resident memory on hugepages, if all of it were touched.
    pub bytes: usize,
    /// How far the heap may grow before it reaches its limit.
    pub headroom: usize,
    /// What the heap has in use on hugepages.
    pub on_hugepages: usize,
    /// Whether the object is so large that a part of it can be sampled.
    pub has_parts: bool,
    pub now: Tick,
}

/// Whether memory may be expected to be used like less memory before it. That holds for a vector that doubles.
pub(super) fn is_organic(old_size: usize, new_size: usize) -> bool {
    new_size <= 2 * old_size + old_size / 4
}

/// What is known of one group.
struct Evidence {
    /// One more than the percentage that its objects touch, or zero before the first result.
    density: U8,
    /// The group's sample: its first block or zero, its length, its method, and how often it was scanned.
    start: Word,
    len: Word,
    method: U8,
    scans: U8,
    sampled_at: TickField,
    /// How many more objects are passed over, where not all are sampled.
    skips_left: U8,
}

pub(super) struct Predictor {
    groups: [Evidence; GROUPS],
    /// The bytes that have got hugepages since the last dense sample.
    on_credit: Word,
    /// The most bytes that were known to be dense at one time, and the largest dense sample since the last surprise.
    seen_dense: Word,
    largest_dense: Word,
    /// The group of the newest sample.
    last_sampled: U8,
}

// SAFETY: every field is, down to those of the groups.
unsafe impl Zeroable for Predictor {}

impl Predictor {
    #[inline]
    fn evidence(&self, group: Group) -> &Evidence {
        &self.groups[usize::from(group.0) % GROUPS]
    }

    /// The percentage that the group's objects touch, if that is known.
    #[inline]
    pub fn density(&self, group: Group) -> Option<usize> {
        usize::from(self.evidence(group).density.get()).checked_sub(1)
    }

    #[inline]
    pub fn is_dense(&self, group: Group) -> bool {
        self.density(group).is_some_and(|percent| percent >= DENSE_PERCENT)
    }

    #[inline]
    pub fn is_far_from_dense(&self, group: Group) -> bool {
        self.density(group).is_some_and(|percent| percent < SPARSE_PERCENT)
    }

    /// Another thread may be replacing the sample, so this may be no object at all.
    #[inline]
    pub fn sample(&self, group: Group) -> Option<Sample> {
        let evidence = self.evidence(group);
        let start = Some(evidence.start.get()).filter(|&start| start != 0)?;
        let method =
            [Method::Whole, Method::Part, Method::ReadBack][usize::from(evidence.method.get()).min(2)];
        Some(Sample { object: BlockRange::new(start, Blocks(evidence.len.get().max(1))), method })
    }

    /// Another group whose sample could renew or raise the credit, if that matters for this group's verdict.
    pub fn other_evidence_for(&self, group: Group) -> Option<Group> {
        let other = Group(self.last_sampled.get());
        let matters = self.on_credit.get() > 0 || self.density(group).is_none();
        (matters && other != group).then_some(other)
    }

    pub fn decide(&self, group: Group, growth: Growth) -> Verdict {
        let on_credit = self.on_credit.get();
        // Spans of small objects are dense with no sample.
        let dense = self.seen_dense.get().max(growth.on_hugepages.saturating_sub(on_credit));
        let credit = FIRST_CREDIT + dense / CREDIT_DIVISOR;
        // A table that doubles is always larger than all that came before it, so one object may overdraw the credit.
        let may_overdraw = on_credit <= credit / 2 && is_organic(self.largest_dense.get(), growth.bytes);
        let has_credit =
            growth.bytes <= growth.headroom && (on_credit + growth.bytes <= credit || may_overdraw);
        let is_unknown = self.density(group).is_none();
        let may_sample = self.sample(group).is_none();
        if !(has_credit && (self.is_dense(group) || (is_unknown && growth.has_parts))) {
            // A group that is far from dense would otherwise spend more on scans than on faults.
            let is_clear = self.is_far_from_dense(group);
            let is_sample = may_sample && (!is_clear || self.is_one_in(group, 4 * SCANS_OF_A_SAMPLE));
            return if is_sample { Verdict::Sample(Method::Whole) } else { Verdict::Sparse };
        }
        // The next sample starts at half of the credit, so that the rest lasts until its result is in.
        let has_expired = growth.now.since(self.evidence(group).sampled_at.get()) >= EVIDENCE_LIFE;
        let is_sample = may_sample && (is_unknown || has_expired || on_credit + growth.bytes > credit / 2);
        if is_sample && !growth.has_parts {
            return Verdict::Sample(Method::Whole);
        }
        self.on_credit.set(on_credit + growth.bytes);
        if is_sample {
            return Verdict::Sample(Method::Part);
        }
        Verdict::Dense
    }

    /// Counts an object of which only one in about `gap` is sampled, and says whether this is the one.
    pub fn is_one_in(&self, group: Group, gap: u8) -> bool {
        let left = &self.evidence(group).skips_left;
        let is_due = left.get() == 0;
        left.set(if is_due { gap } else { left.get() - 1 });
        is_due
    }

    pub fn begin(&self, group: Group, sample: Sample, now: Tick) {
        let evidence = self.evidence(group);
        evidence.len.set(sample.object.len().0);
        evidence.method.set(sample.method as u8);
        evidence.scans.set(0);
        evidence.sampled_at.set(now);
        evidence.start.set(sample.object.start);
        self.last_sampled.set_if_changed(group.0);
    }

    pub fn abandon(&self, group: Group) {
        self.evidence(group).start.set(0);
    }

    pub fn has_scanned(&self, group: Group) -> bool {
        self.evidence(group).scans.get() > 0
    }

    /// Whether the next scan of the group's sample is the last. A program may take a few objects before it fills the
    /// first, and another thread may be filling this one now.
    pub fn is_last_scan(&self, group: Group, now: Tick) -> bool {
        let evidence = self.evidence(group);
        evidence.scans.get() >= SCANS_OF_A_SAMPLE - 1 || now.since(evidence.sampled_at.get()) >= EVIDENCE_LIFE
    }

    pub fn count_scan(&self, group: Group) {
        let scans = &self.evidence(group).scans;
        scans.set(scans.get().saturating_add(1));
    }

    /// Ends the group's sample with its result. `on_hugepages` is what the heap has in use on those now, in bytes.
    pub fn record(&self, group: Group, sample: Sample, percent: usize, on_hugepages: usize) {
        let was_dense = self.is_dense(group);
        let mean = self.density(group).map_or(percent, |before| (before + percent) / 2);
        self.evidence(group).density.set(mean.min(100) as u8 + 1);
        self.abandon(group);
        if percent >= DENSE_PERCENT {
            let bytes = sample.object.bytes();
            self.seen_dense.raise_to(on_hugepages.max(bytes));
            self.largest_dense.raise_to(bytes);
            self.on_credit.set_if_changed(0);
        } else if sample.method == Method::Part || (was_dense && sample.method == Method::Whole) {
            // The program has changed a habit, and perhaps others too. No group gets hugepages until one is seen dense.
            self.largest_dense.set(0);
            self.on_credit.set(BEYOND_ANY_CREDIT);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A heap that only grows, by objects of one size.
    struct Program {
        predictor: Box<Predictor>,
        size: usize,
        headroom: usize,
        on_hugepages: usize,
        /// The percentage that the program touches of the sample.
        sampled: usize,
    }

    impl Program {
        fn new(size: usize) -> Self {
            // SAFETY: it is `Zeroable`.
            let predictor = Box::new(unsafe { core::mem::zeroed() });
            Self { predictor, size, headroom: usize::MAX, on_hugepages: 0, sampled: 0 }
        }

        /// Returns how many of `count` more objects got hugepages.
        fn grow(&mut self, count: usize, percent: impl Fn(usize) -> usize) -> usize {
            let (group, now, before) =
                (Group::of_large(Blocks::within(self.size), false), Tick::at_ms(0), self.on_hugepages);
            for number in 0..count {
                if let Some(sample) = self.predictor.sample(group) {
                    let is_last = self.predictor.is_last_scan(group, now);
                    self.predictor.count_scan(group);
                    if is_last || self.sampled >= DENSE_PERCENT {
                        self.predictor.record(group, sample, self.sampled, self.on_hugepages);
                    }
                }
                let growth = Growth {
                    bytes: self.size,
                    headroom: self.headroom,
                    on_hugepages: self.on_hugepages,
                    has_parts: self.size >= 4 * MIB,
                    now,
                };
                let verdict = self.predictor.decide(group, growth);
                if let Verdict::Sample(method) = verdict {
                    self.predictor.begin(
                        group,
                        Sample { object: BlockRange::new(1, Blocks::within(self.size)), method },
                        now,
                    );
                    self.sampled = percent(number);
                }
                if matches!(verdict, Verdict::Dense | Verdict::Sample(Method::Part)) {
                    self.on_hugepages += self.size;
                }
            }
            (self.on_hugepages - before) / self.size
        }
    }

    #[test]
    fn filled_objects_are_rarely_sampled_and_a_change_of_habit_costs_at_most_the_credit() {
        for size in [MIB, 5 * MIB, 64 * MIB] {
            let mut program = Program::new(size);
            assert!(program.grow(1000, |_| 100) > 960);
            assert!(program.grow(3000, |_| 1) * size <= FIRST_CREDIT + 1000 * size / CREDIT_DIVISOR);
            assert!(program.grow(1000, |_| 100) > 970);
        }
    }

    #[test]
    fn what_is_unknown_gets_no_more_than_the_first_credit() {
        for size in [MIB, 5 * MIB, 64 * MIB] {
            assert!(Program::new(size).grow(1000, |_| 0) * size <= FIRST_CREDIT);
        }
    }

    #[test]
    fn a_few_full_objects_do_not_put_many_empty_ones_on_hugepages() {
        let huge = Program::new(MIB).grow(1000, |number| if number % 10 == 0 { 100 } else { 1 });
        assert!(huge * MIB <= 2 * FIRST_CREDIT, "{huge}");
    }

    #[test]
    fn an_object_that_would_not_fit_the_limit_gets_small_pages() {
        let mut program = Program::new(8 * MIB);
        program.grow(100, |_| 100);
        program.headroom = 7 * MIB;
        assert_eq!(program.grow(100, |_| 100), 0);
    }
}
