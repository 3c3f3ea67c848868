//! The life of one thread that works for many callers: it is summoned, parks, is woken, and ends.
//!
//! A caller first leaves its work where the thread looks, and then calls `wake`. If that returns true, the thread
//! either sees the work in a round or hands it back as it ends. A thread that is about to end stays if it is summoned
//! again, so there is never more than one.

use super::AtomicU32;
use super::Ordering::{AcqRel, Acquire, Release};
use super::switch::{futex_wait, futex_wake_one};

/// A thread exists, or is being started.
const PRESENT: u32 = 1;
/// The thread takes work.
const SERVING: u32 = 2;
/// The thread waits on the state, so a caller must make a system call.
const PARKED: u32 = 4;
/// There has been a call of `wake` since the last round began.
const WOKEN: u32 = 8;
/// There has been a call of `summon` since the last round began. This and `DISMISSED` cancel each other.
const SUMMONED: u32 = 16;
const DISMISSED: u32 = 32;

/// What follows a round.
pub(crate) enum Next {
    Round,
    /// There is no work, so the next round can wait for a call, or for this many milliseconds.
    Park(u64),
    End,
}

/// What the thread does.
pub(crate) trait Job {
    /// The milliseconds before each round. Only a dismissal cuts them short.
    const PAUSE_MS: u64;

    /// Comes before the first round, and again if the thread stays after `hand_back`.
    fn take_over(&mut self);
    /// `was_summoned` says whether there has been a call of `summon` since the last round began.
    fn round(&mut self, was_summoned: bool) -> Next;
    /// Leaves all remaining work to the callers, whose `wake` returns false by now.
    fn hand_back(&mut self);
}

pub(crate) struct Duty {
    state: AtomicU32,
    /// Counts dismissals. The thread pauses on this word, so that other calls do not hurry its rounds.
    dismissals: AtomicU32,
}

impl Duty {
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self { state: AtomicU32::new(0), dismissals: AtomicU32::new(0) }
    }

    /// Keeps the thread, or calls `start` if there is none. That must make a thread that calls `serve`, or return false.
    pub fn summon(&self, start: impl FnOnce() -> bool) {
        let summon = |state| Some(state & !DISMISSED | PRESENT | SUMMONED);
        if self.state.fetch_update(AcqRel, Acquire, summon).is_ok_and(|state| state & PRESENT == 0)
            && !start()
        {
            self.forget();
        }
    }

    /// Says whether the thread will see to the caller's work. It never waits, and never starts a thread.
    pub fn wake(&self) -> bool {
        let wake = |state| (state & PRESENT != 0).then_some(state & !PARKED | WOKEN);
        let Ok(before) = self.state.fetch_update(AcqRel, Acquire, wake) else { return false };
        if before & PARKED != 0 {
            futex_wake_one(&self.state);
        }
        before & SERVING != 0
    }

    /// Tells the thread to end now. It does not wait for that.
    pub fn dismiss(&self) {
        let dismiss = |state| (state & PRESENT != 0).then_some(state & !(PARKED | SUMMONED) | DISMISSED);
        if self.state.fetch_update(AcqRel, Acquire, dismiss).is_ok() {
            self.dismissals.fetch_add(1, Release);
            futex_wake_one(&self.dismissals);
            futex_wake_one(&self.state);
        }
    }

    pub fn is_present(&self) -> bool {
        self.state.load(Acquire) & PRESENT != 0
    }

    /// Whether the thread has been told to end, and has yet to.
    pub fn is_dismissed(&self) -> bool {
        self.state.load(Acquire) & DISMISSED != 0
    }

    /// For when there is no thread, as in a forked child.
    pub fn forget(&self) {
        self.state.swap(0, AcqRel);
    }

    /// The whole life of the thread.
    pub fn serve(&self, job: &mut impl Job) {
        loop {
            job.take_over();
            self.state.fetch_or(SERVING, AcqRel);
            self.run_rounds(job);
            self.state.fetch_and(!SERVING, AcqRel);
            job.hand_back();
            if self.state.fetch_update(AcqRel, Acquire, |state| (state & SUMMONED == 0).then_some(0)).is_ok()
            {
                return;
            }
        }
    }

    fn run_rounds<J: Job>(&self, job: &mut J) {
        loop {
            let dismissals = self.dismissals.load(Acquire);
            if J::PAUSE_MS > 0 && !self.is_dismissed() {
                futex_wait(&self.dismissals, dismissals, Some(J::PAUSE_MS));
            }
            let news = self.state.fetch_and(!(WOKEN | SUMMONED | PARKED), AcqRel);
            if news & DISMISSED != 0 {
                return;
            }
            match job.round(news & SUMMONED != 0) {
                Next::Round => {}
                Next::Park(ms) => self.park(ms),
                Next::End => return,
            }
        }
    }

    /// Returns at once if there has been any call since the round began.
    fn park(&self, ms: u64) {
        const QUIET: u32 = PRESENT | SERVING;
        if self.state.compare_exchange(QUIET, QUIET | PARKED, AcqRel, Acquire).is_ok() {
            futex_wait(&self.state, QUIET | PARKED, Some(ms));
        }
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use loom::thread::{self, JoinHandle};

    use super::*;
    use crate::sync::Ordering::Relaxed;

    struct Shared {
        duty: Duty,
        work: AtomicU32,
        /// Whether the thread has seen the work, in a round or as it handed back.
        has_seen_work: AtomicU32,
        /// The threads that are between `take_over` and `hand_back`.
        serving: AtomicU32,
    }

    /// Its rounds park until `is_done`, which is told whether there is work and whether the thread was summoned.
    struct Model(Arc<Shared>, fn(bool, bool) -> bool);

    impl Model {
        fn look(&self) -> bool {
            let work = self.0.work.load(Relaxed);
            self.0.has_seen_work.fetch_or(work, Relaxed);
            work == 1
        }
    }

    impl Job for Model {
        const PAUSE_MS: u64 = 0;

        fn take_over(&mut self) {
            assert_eq!(self.0.serving.fetch_add(1, Relaxed), 0);
        }

        fn round(&mut self, was_summoned: bool) -> Next {
            if (self.1)(self.look(), was_summoned) { Next::End } else { Next::Park(0) }
        }

        fn hand_back(&mut self) {
            self.look();
            self.0.serving.fetch_sub(1, Relaxed);
        }
    }

    fn shared() -> Arc<Shared> {
        let [state, dismissals, work, has_seen_work, serving] = [0; 5].map(AtomicU32::new);
        Arc::new(Shared { duty: Duty { state, dismissals }, work, has_seen_work, serving })
    }

    fn summon(shared: &Arc<Shared>, is_done: fn(bool, bool) -> bool) -> Option<JoinHandle<()>> {
        let mut started = None;
        shared.duty.summon(|| {
            let shared = shared.clone();
            started = Some(thread::spawn(move || shared.duty.serve(&mut Model(shared.clone(), is_done))));
            true
        });
        started
    }

    /// No timeout ends in a model, so a lost wake-up shows as a deadlock.
    #[test]
    fn a_thread_that_is_about_to_park_sees_the_work() {
        loom::model(|| {
            let shared = shared();
            let thread = summon(&shared, |has_work, _| has_work).unwrap();
            shared.work.store(1, Relaxed);
            shared.duty.wake();
            thread.join().unwrap();
        });
    }

    #[test]
    fn a_thread_that_is_about_to_end_sees_the_work_or_refuses_it() {
        loom::model(|| {
            let shared = shared();
            let thread = summon(&shared, |_, _| true).unwrap();
            shared.work.store(1, Relaxed);
            let is_taken = shared.duty.wake();
            thread.join().unwrap();
            assert!(!is_taken || shared.has_seen_work.load(Relaxed) == 1);
        });
    }

    #[test]
    fn a_thread_that_is_about_to_end_stays_or_is_replaced_when_it_is_summoned() {
        loom::model(|| {
            let shared = shared();
            let first = summon(&shared, |_, _| true).unwrap();
            shared.work.store(1, Relaxed);
            let second = summon(&shared, |_, _| true);
            [first].into_iter().chain(second).for_each(|thread| thread.join().unwrap());
            assert!(shared.has_seen_work.load(Relaxed) == 1 && !shared.duty.is_present());
        });
    }

    #[test]
    fn a_dismissal_ends_a_thread_that_is_starting_or_parked() {
        loom::model(|| {
            let shared = shared();
            let thread = summon(&shared, |_, _| false).unwrap();
            shared.duty.dismiss();
            thread.join().unwrap();
            assert!(!shared.duty.is_present() && !shared.duty.wake());
        });
    }
}
