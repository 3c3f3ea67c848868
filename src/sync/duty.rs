//! Keeps one thread running for as long as any of many callers has work for it.
//!
//! A caller first leaves its work where the thread looks, and then calls. The thread ends only after a
//! round during which nobody has called.

use super::AtomicU32;
use super::Ordering::{AcqRel, Acquire, Release};

const IDLE: u32 = 0;
const STARTING: u32 = 1;
const RUNNING: u32 = 2;
const CALLED: u32 = 3;

pub(crate) struct Duty(AtomicU32);

impl Duty {
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self(AtomicU32::new(IDLE))
    }

    /// Says whether a round is sure to follow. It never waits: while another caller starts the thread,
    /// which may fail, the answer is no.
    pub fn call(&self, start: impl FnOnce() -> bool) -> bool {
        let next = |state| Some(if state < RUNNING { STARTING } else { CALLED });
        match self.0.fetch_update(AcqRel, Acquire, next) {
            Ok(IDLE) => {
                let has_started = start();
                if !has_started {
                    self.reset();
                }
                has_started
            }
            state => state != Ok(STARTING),
        }
    }

    /// The thread calls this as it starts, and before each round.
    pub fn begin_round(&self) {
        self.0.swap(RUNNING, AcqRel);
    }

    /// After a round that has left no work: says whether the thread may end.
    pub fn try_end(&self) -> bool {
        self.0.compare_exchange(RUNNING, IDLE, AcqRel, Acquire).is_ok()
    }

    /// For when there is no thread, as in a forked child.
    pub fn reset(&self) {
        self.0.store(IDLE, Release);
    }
}

#[cfg(all(test, loom))]
mod models {
    use std::sync::Arc;

    use super::*;
    use crate::sync::Ordering::Relaxed;

    #[test]
    fn a_thread_that_is_about_to_end_sees_the_work_or_is_replaced() {
        loom::model(|| {
            let shared = Arc::new((Duty(AtomicU32::new(RUNNING)), AtomicU32::new(0)));
            let theirs = shared.clone();
            let thread = loom::thread::spawn(move || {
                loop {
                    theirs.0.begin_round();
                    let has_seen_work = theirs.1.load(Relaxed) == 1;
                    if theirs.0.try_end() {
                        return has_seen_work;
                    }
                }
            });
            shared.1.store(1, Relaxed);
            let mut is_replaced = false;
            assert!(shared.0.call(|| {
                is_replaced = true;
                true
            }));
            assert!(thread.join().unwrap() || is_replaced);
        });
    }
}
