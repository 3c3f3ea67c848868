//! A profiler for tests. Its gaps are fixed, and it checks that each tag comes back once.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::heap::{Gaps, Hooks};

pub(crate) static HOOKS: Hooks =
    Hooks { gaps: Gaps { first: |mean| mean, next: |mean| mean }, record, forget };

#[derive(Default)]
struct Ledger {
    taken: usize,
    live: BTreeSet<usize>,
}

// One real thread plays all threads, under loom too.
thread_local!(static LEDGER: RefCell<Ledger> = RefCell::default());

fn record(_: usize, _: usize) -> usize {
    LEDGER.with_borrow_mut(|ledger| {
        ledger.taken += 1;
        ledger.live.insert(ledger.taken);
        ledger.taken
    })
}

fn forget(tag: usize) {
    assert!(LEDGER.with_borrow_mut(|ledger| ledger.live.remove(&tag)), "a tag came back twice");
}

pub(crate) fn live() -> usize {
    LEDGER.with_borrow(|ledger| ledger.live.len())
}

/// Starts afresh, and returns how many samples there were.
pub(crate) fn clear() -> usize {
    LEDGER.take().taken
}
