//! Decides how much free memory the heap keeps. This is policy: it is handed its facts and the time, and calls nothing.
//!
//! | The heap keeps | Until |
//! |---|---|
//! | a floor, or a share of what is dense | it has stayed unused for the decay time |
//! | twice what the program has come back for: its *refaults* | the same; a refault also makes the decay time outlast the pause |
//! | nothing else | |
//!
//! Two bounds cut that short. A heap that has to grow stays near its highest use, and a heap with a limit stays below it.
//! What is kept beyond a floor is offered to the kernel, so the limit of a cgroup concerns only holes.

use crate::heap::shared::Footprint;
use crate::heap::tuning::{CALLS_PER_DOUBLING, DECAY, KEPT_DIVISOR, MAX_DECAY, OVERSHOOT_DIVISOR, UNOFFERED};
use crate::mblock::tuning::{SLIGHT_HEAP, SMALL_HEAP};
use crate::meta::{Tick, Ticks};
use crate::sys::memory::ALWAYS_UNMAPPED_BY_GLIBC;

/// The decay time is made of this many periods, so memory stays at most one period longer.
const PERIODS: usize = DECAY.0 as usize;

/// A soft limit on resident bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limit {
    None,
    /// The kernel enforces it, and takes offered memory first.
    OfCgroup(usize),
    /// The program has chosen it, and offered memory counts against it.
    Chosen(usize),
}

impl Limit {
    pub fn bytes(self) -> Option<usize> {
        match self {
            Self::None => None,
            Self::OfCgroup(bytes) | Self::Chosen(bytes) => Some(bytes),
        }
    }

    /// What is left above the bytes that are in use.
    pub fn room(self, used: usize) -> usize {
        self.bytes().map_or(usize::MAX, |bytes| bytes.saturating_sub(used))
    }

    /// The holes that may stay. A heap at its limit still has a few, or it would split a hugepage for every free. Far
    /// beyond a chosen limit it has some more, since releasing them could not bring it back below.
    pub fn most_holes(self, used: usize) -> usize {
        let room = self.room(used);
        let holes = match self {
            Self::None => room / 2,
            // The kernel cannot take holes, and a small heap must leave most of the room to the rest of its cgroup. One
            // that seems to be beyond this limit has only counted capacity that is untouched.
            Self::OfCgroup(_) => (room / 2).min(room.max(used) / OVERSHOOT_DIVISOR),
            Self::Chosen(limit) => (room / 2).max(used.saturating_sub(limit).min(used / 4) / 2),
        };
        holes.max(self.floor(16))
    }

    /// `UNOFFERED`, or under a small limit, a fraction of that.
    fn floor(self, divisor: usize) -> usize {
        self.bytes().map_or(UNOFFERED, |bytes| UNOFFERED.min(bytes / divisor))
    }
}

/// The heap at one moment. Amounts are in bytes.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub now: Tick,
    pub footprint: Footprint,
    /// The part of what is used that lies on whole hugepages, and so is taken to be resident.
    pub dense: usize,
    /// What the heap has had to get from the kernel, since its start.
    pub faulted: usize,
    pub limit: Limit,
    /// The decay time that the program has chosen.
    pub delay: Option<Ticks>,
}

/// The most free bytes of each kind that may stay now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Keep {
    pub surplus: usize,
    /// With more of the surplus unoffered, all of it is offered.
    pub unoffered: usize,
    pub holes: usize,
}

/// Releases that came close together, and what the program has taken back since.
#[derive(Clone, Copy)]
struct Episode {
    started: Tick,
    /// How long the memory had been unused by then.
    idle: Ticks,
    released: usize,
    refaulted: usize,
}

pub(super) struct Controller {
    /// The surplus that may wait for the decay time even before any refault.
    floor: usize,
    /// The surplus that need not be offered, while calls to the kernel are rare.
    least_leeway: usize,
    /// The surplus that refaults have earned.
    earned: usize,
    decay: Ticks,
    episode: Option<Episode>,
    faulted: usize,
    most_used: usize,
    most_dense: usize,
    /// The surplus that stayed unused in each of the last periods, newest first, and when the present one began.
    unused: [usize; PERIODS],
    period_start: Tick,
    /// How many offers, and releases for a bound, were made in the tick of the last one.
    calls: usize,
    called_at: Tick,
}

impl Controller {
    pub fn new(floor: usize, least_leeway: usize) -> Self {
        Self {
            floor,
            least_leeway,
            earned: 0,
            decay: DECAY,
            episode: None,
            faulted: 0,
            most_used: 0,
            most_dense: 0,
            unused: [0; PERIODS],
            period_start: Tick::LONG_AGO,
            calls: 0,
            called_at: Tick::LONG_AGO,
        }
    }

    /// Learns from what has happened since the last reading.
    pub fn update(&mut self, reading: &Reading) {
        self.most_used = self.most_used.max(reading.footprint.used);
        self.most_dense = self.most_dense.max(reading.dense);
        let grown = reading.faulted.wrapping_sub(self.faulted);
        self.faulted = reading.faulted;
        let Some(episode) = &mut self.episode else { return };
        let not_missed = episode.released - episode.refaulted;
        if reading.now.since(episode.started) > MAX_DECAY {
            let forgotten = self.earned.min(2 * not_missed);
            let is_mostly_forgotten = 2 * forgotten >= self.earned;
            self.earned -= forgotten;
            // A few pages that were not missed say nothing about a peak that keeps coming back.
            if not_missed > episode.refaulted && is_mostly_forgotten {
                self.decay = DECAY;
            }
            self.episode = None;
            return;
        }
        let refaulted = grown.min(not_missed);
        episode.refaulted += refaulted;
        self.earned += 2 * refaulted;
        let pause = episode.idle.0.saturating_add(reading.now.since(episode.started).0);
        let is_half_back = 2 * episode.refaulted >= episode.released;
        if refaulted > 0 && is_half_back && Ticks(pause) <= MAX_DECAY {
            self.decay = Ticks(pause + pause / 2).clamp(self.decay, MAX_DECAY);
        }
        if episode.refaulted == episode.released {
            self.episode = None;
        }
    }

    /// How long free memory must stay unused before it goes back.
    pub fn decay(&self, reading: &Reading) -> Ticks {
        // A heap that has always been this small has little to give. A burst after a pause, as in mimalloc-bench's rptest,
        // would take longer to fault that in again than to do its work. The bound is half of `SLIGHT_HEAP`, and shrinks
        // with the leeway where a process has many heaps.
        let is_small = self.most_used < self.least_leeway * (SLIGHT_HEAP / 2 / UNOFFERED);
        reading.delay.unwrap_or(if is_small { MAX_DECAY } else { self.decay })
    }

    /// The free memory that recent use and refaults justify.
    pub fn wanted(&self, reading: &Reading) -> usize {
        match reading.delay {
            Some(Ticks::ZERO) => 0,
            Some(_) => usize::MAX,
            None => self.floor.max(reading.dense / KEPT_DIVISOR).max(self.earned),
        }
    }

    /// `wanted`, within the bounds.
    pub fn keep(&self, reading: &Reading, has_grown: bool) -> Keep {
        let Footprint { used, holes, .. } = reading.footprint;
        let limit = reading.limit;
        let mut keep = Keep {
            surplus: self.wanted(reading),
            unoffered: self.leeway(reading.now).min(limit.most_holes(used)),
            holes: limit.most_holes(used),
        };
        if let Limit::Chosen(_) = limit {
            // Even at the limit, a temporary buffer stays warm.
            keep.surplus = keep.surplus.min(limit.room(used).saturating_sub(holes).max(limit.floor(2)));
        }
        if has_grown {
            // The free memory did not suit the request, so it only adds to the peak.
            let overshoot = self.most_dense / OVERSHOOT_DIVISOR + self.leeway(reading.now);
            let free = self.most_used.saturating_sub(used) + overshoot;
            keep.surplus = keep.surplus.min(free.saturating_sub(holes));
            // The holes between sparse objects have few pages to give, so more of those may stay. In a dense heap, such as
            // that of yosys, holes are resident.
            let is_mostly_dense = self.most_dense > self.most_used / 2;
            keep.holes = keep.holes.min(if is_mostly_dense { free } else { free + overshoot + SMALL_HEAP });
        }
        keep
    }

    /// The free bytes that cost no system call. A program that takes the same memory back hundreds of times a second
    /// would spend its time in those, so it then keeps as much as glibc would.
    fn leeway(&self, now: Tick) -> usize {
        let calls = if now.since(self.called_at) <= Ticks(1) { self.calls } else { 0 };
        (self.least_leeway << (calls / CALLS_PER_DOUBLING).min(8)).min(2 * ALWAYS_UNMAPPED_BY_GLIBC)
    }

    pub fn note_calls(&mut self, count: usize, now: Tick) {
        self.calls = count + if now == self.called_at { self.calls } else { 0 };
        self.called_at = now;
    }

    /// Notes that memory has gone back that was unused for `idle`, though no bound demanded that.
    pub fn note_release(&mut self, bytes: usize, idle: Ticks, now: Tick) {
        if bytes > 0 {
            self.episode.get_or_insert(Episode { started: now, idle, released: 0, refaulted: 0 }).released +=
                bytes;
        }
    }

    /// The length of one period of the decay time.
    pub fn period(&self, reading: &Reading) -> Ticks {
        Ticks(self.decay(reading).0.div_ceil(PERIODS as u32).max(1))
    }

    pub fn has_period_ended(&self, reading: &Reading) -> bool {
        self.decay(reading) != Ticks::NEVER && reading.now.since(self.period_start) >= self.period(reading)
    }

    /// Ends the periods that have passed, during which `unused` bytes of the surplus were never needed. Returns the
    /// bytes that were not needed for all of the decay time, which the caller must release.
    pub fn end_period(&mut self, reading: &Reading, unused: usize) -> usize {
        let period = self.period(reading);
        let ended = (reading.now.since(self.period_start).0 / period.0) as usize;
        self.period_start = reading.now;
        for _ in 0..ended.min(PERIODS) {
            self.unused.rotate_right(1);
            self.unused[0] = unused;
        }
        let periods = self.decay(reading).0.div_ceil(period.0).max(1) as usize;
        let expired = self.unused.into_iter().take(periods).min().unwrap_or(0);
        self.unused = self.unused.map(|bytes| bytes.saturating_sub(expired));
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A heap of dense memory in which the controller's decisions are carried out. Amounts are in MiB.
    struct Model {
        controller: Controller,
        reading: Reading,
        unused: usize,
    }

    impl Model {
        fn new(limit: Limit, delay: Option<Ticks>) -> Self {
            let (now, footprint) = (Tick::at_ms(0), Footprint::default());
            let reading = Reading { now, footprint, dense: 0, faulted: 0, limit, delay };
            Self { controller: Controller::new(2 * MIB, UNOFFERED), reading, unused: 0 }
        }

        fn surplus(&self) -> usize {
            self.reading.footprint.surplus / MIB
        }

        /// Changes what is in use, and returns what that has faulted in.
        fn use_now(&mut self, mib: usize) -> usize {
            let footprint = &mut self.reading.footprint;
            let grown = (mib * MIB).saturating_sub(footprint.resident());
            *footprint =
                Footprint { used: mib * MIB, surplus: footprint.resident() + grown - mib * MIB, holes: 0 };
            self.reading =
                Reading { dense: mib * MIB, faulted: self.reading.faulted + grown, ..self.reading };
            self.controller.update(&self.reading);
            let keep = self.controller.keep(&self.reading, grown > 0);
            self.release(self.reading.footprint.surplus.saturating_sub(keep.surplus), Ticks::ZERO);
            grown / MIB
        }

        fn release(&mut self, bytes: usize, idle: Ticks) {
            self.reading.footprint.surplus -= bytes;
            self.unused = self.unused.min(self.reading.footprint.surplus);
            self.controller.note_release(bytes, idle, self.reading.now);
        }

        fn wait(&mut self, ms: u64) {
            for _ in 0..Ticks::from_ms(ms).0 {
                self.reading.now = self.reading.now + Ticks(1);
                self.controller.update(&self.reading);
                if self.controller.has_period_ended(&self.reading) {
                    let expired = self.controller.end_period(&self.reading, self.unused);
                    self.release(expired, self.controller.decay(&self.reading));
                    self.unused = self.reading.footprint.surplus;
                }
            }
        }

        /// Returns what each round has faulted in.
        fn rounds<const N: usize>(&mut self, mib: usize, pause_ms: u64) -> [usize; N] {
            [(); N].map(|()| {
                let faulted = self.use_now(mib);
                self.use_now(0);
                self.wait(pause_ms);
                faulted
            })
        }
    }

    #[test]
    fn memory_goes_back_at_once_until_the_program_comes_back_for_it_and_in_the_end_anyway() {
        for pause_ms in [0, 1000, 5000] {
            let mut model = Model::new(Limit::None, None);
            assert_eq!(model.rounds(100, 0), [100]);
            assert_eq!(model.surplus(), 2);
            model.wait(pause_ms);
            assert_eq!(model.rounds::<4>(100, pause_ms)[1..], [0; 3]);
            model.wait(10_000);
            assert_eq!(model.surplus(), 0);
            // What was earned is forgotten too.
            model.wait(10_000);
            model.rounds::<1>(100, 0);
            assert!(model.surplus() <= 8, "{}", model.surplus());
        }
    }

    #[test]
    fn a_little_that_is_not_missed_does_not_make_a_recurring_peak_cold() {
        let mut model = Model::new(Limit::None, None);
        model.rounds::<3>(100, 3000);
        model.controller.note_release(MIB, DECAY, model.reading.now);
        assert_eq!(model.rounds::<6>(100, 3000), [0; 6]);
    }

    #[test]
    fn a_small_heap_outlasts_its_first_long_pause_and_still_gives_all_back() {
        let mut model = Model::new(Limit::None, None);
        assert_eq!(model.rounds::<2>(2, 6000), [2, 0]);
        model.wait(4000);
        assert_eq!(model.surplus(), 0);
    }

    #[test]
    fn a_pause_that_no_decay_time_could_outlast_earns_nothing() {
        let mut model = Model::new(Limit::None, None);
        model.rounds::<4>(100, 9000);
        model.rounds::<1>(100, 0);
        assert_eq!(model.surplus(), 2);
    }

    #[test]
    fn a_chosen_delay_is_kept_to_within_a_quarter_and_a_second() {
        for ms in [250, 1000, 10_000, 3_600_000] {
            let mut model = Model::new(Limit::None, Some(Ticks::from_ms(ms)));
            model.rounds::<1>(100, ms - 250);
            assert_eq!(model.surplus(), 100);
            model.wait(ms / 4 + 1250);
            assert_eq!(model.surplus(), 0);
        }
    }

    #[test]
    fn a_chosen_limit_bounds_the_surplus_and_a_cgroups_does_not() {
        for (limit, surplus) in [(Limit::Chosen(64 * MIB), 64), (Limit::OfCgroup(64 * MIB), 100)] {
            let mut model = Model::new(limit, None);
            model.rounds::<3>(100, 0);
            assert_eq!(model.surplus(), surplus);
            assert!(model.controller.keep(&model.reading, false).unoffered <= UNOFFERED);
        }
    }

    #[test]
    fn a_temporary_stays_warm_even_at_the_limit() {
        let mut model = Model::new(Limit::Chosen(300 * MIB), None);
        model.use_now(306);
        model.use_now(300);
        assert_eq!(model.use_now(306), 0);
    }

    #[test]
    fn growth_past_free_memory_stays_near_the_highest_use() {
        let mut model = Model::new(Limit::None, None);
        model.rounds::<3>(400, 0);
        model.reading.footprint.used = 400 * MIB;
        let keep = model.controller.keep(&model.reading, true);
        assert_eq!(keep.surplus, 400 * MIB / OVERSHOOT_DIVISOR + UNOFFERED);
    }

    #[test]
    fn growth_leaves_a_dense_heap_fewer_holes_than_a_sparse_one() {
        let holes = |dense| {
            let mut model = Model::new(Limit::None, None);
            model.reading.footprint.used = 80 * MIB;
            model.reading.dense = dense;
            model.controller.update(&model.reading);
            model.controller.keep(&model.reading, true).holes
        };
        assert_eq!(holes(80 * MIB), 80 * MIB / OVERSHOOT_DIVISOR + UNOFFERED);
        assert_eq!(holes(0), 2 * UNOFFERED + SMALL_HEAP);
    }

    #[test]
    fn frequent_offers_raise_the_floor_only_while_they_last() {
        let mut model = Model::new(Limit::None, None);
        model.controller.note_calls(100 * CALLS_PER_DOUBLING, model.reading.now);
        assert_eq!(model.controller.keep(&model.reading, false).unoffered, 64 * MIB);
        model.wait(500);
        assert_eq!(model.controller.keep(&model.reading, false).unoffered, UNOFFERED);
    }
}
