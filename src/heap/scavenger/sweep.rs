//! Walks the hugepages that are partly in use, to release their idle pages or to collapse them.
//!
//! A walk goes in address order, stops when its time is up, and resumes at the next tick. It acts on
//! the plan that the walk before it led to.

use super::hugepage::{Age, Survey, Visit, Worker};
use super::plan::{Histogram, Plan, sixteenths};
use crate::heap::collapse::{collapse_if_dense, is_dense};
use crate::mblock::Placement;
use crate::tuning::{
    COLLAPSE_DELAY_TICKS, COLLAPSE_DIVISOR, MIN_IDLE_ALLOWANCE, RECLAIM_SIXTEENTHS, SPLIT_SIXTEENTHS,
};

/// What a walk has done and found.
#[derive(Clone, Copy, Default)]
pub(super) struct Findings {
    pub collapsed: usize,
    /// Whether pages are on their way to being idle for long enough.
    pub is_ripening: bool,
    /// Whether something was freed that the walk could not take into account yet.
    pub has_changed: bool,
    /// The bytes that the next walks should release.
    pub releasable: usize,
    /// The bytes of split hugepages that could become dense with no call to the heap.
    pub watched: usize,
    /// The bytes of objects that have no pages. It is measured only by a walk that looks.
    pub untouched: usize,
}

#[derive(Default)]
pub(super) struct Sweep {
    /// The next MBlock, or zero between walks.
    cursor: usize,
    plan: Plan,
    /// Whether the walk asks the kernel how dense split hugepages are.
    pub looks: bool,
    histogram: Histogram,
    findings: Findings,
}

/// The next hugepage from `cursor` that may give back single pages. The cursor moves past it.
fn next_visit<'a>(worker: Worker<'a>, cursor: &mut usize, age: Age) -> Option<Visit<'a>> {
    loop {
        let (page_heap, run) = worker.arenas.shared.mblocks.next_hugepage(*cursor)?;
        let visit = Visit { worker, page_heap, run, age };
        *cursor = run.end();
        if visit.may_split() {
            return Some(visit);
        }
    }
}

impl Sweep {
    pub fn is_under_way(&self) -> bool {
        self.cursor != 0
    }

    /// Walks on while `may_go_on`. Returns the bytes released, and the findings if the walk has ended.
    pub fn advance(
        &mut self,
        worker: Worker<'_>,
        age: Age,
        may_go_on: &dyn Fn() -> bool,
    ) -> (usize, Option<Findings>) {
        let mut released = 0;
        while let Some(visit) = next_visit(worker, &mut self.cursor, age) {
            released += self.visit(&visit);
            if !may_go_on() {
                return (released, None);
            }
        }
        let (shared, mut findings) = (worker.arenas.shared, self.findings);
        let holes = shared.gauges.dirty.get() + shared.gauges.released.get();
        let plan =
            Plan::new(&self.histogram, shared.footprint().used, holes, shared.scaled(MIN_IDLE_ALLOWANCE));
        findings.releasable += plan.quota;
        // The same plan again would do no more, unless it has pages to wait for.
        findings.is_ripening |= plan.quota > 0 && (plan != self.plan || released > 0);
        *self = Self { plan, looks: self.looks, ..Self::default() };
        (released, Some(findings))
    }

    fn visit(&mut self, visit: &Visit<'_>) -> usize {
        let (survey, len) = (visit.survey(), visit.len());
        let is_worth_it = if visit.is_whole() {
            self.plan.allows(survey.idle, len) && 2 * sixteenths(survey.ripe, len) >= self.plan.least
        } else {
            // With less than this free, a split hugepage is collapsed instead.
            survey.ripe > 0 && survey.idle + survey.released > len / COLLAPSE_DIVISOR
        };
        let was_whole = visit.is_whole();
        let released = if is_worth_it { visit.release() } else { 0 };
        if released > 0 {
            self.plan.quota = self.plan.quota.saturating_sub(if was_whole { released } else { 0 });
            visit.record().collapse_after.set(visit.age.now + COLLAPSE_DELAY_TICKS);
        }
        visit.mark();
        let survey = visit.survey();
        let may_release = if visit.is_whole() {
            self.histogram.add(survey.idle, len);
            self.plan.allows(survey.idle, len)
        } else {
            let is_sparse = survey.idle + survey.released > len / COLLAPSE_DIVISOR;
            self.findings.releasable += if is_sparse { survey.idle } else { 0 };
            is_sparse
        };
        self.findings.is_ripening |= may_release && survey.ripe < survey.idle;
        self.findings.has_changed |= survey.has_changed;
        if visit.record().is_split() {
            self.consider_collapse(visit, survey);
        }
        released
    }

    fn consider_collapse(&mut self, visit: &Visit<'_>, survey: Survey) {
        let (arenas, len, record) = (visit.worker.arenas, visit.len(), visit.record());
        let may_be_dense = survey.idle + survey.released <= len / COLLAPSE_DIVISOR
            && is_dense(arenas, visit.run, survey.released);
        if self.looks && (may_be_dense || record.placement() == Placement::Sparse) {
            // Where the kernel will not say, the records must do. They cannot know how much of a large object is used.
            let is_known = record.placement() == Placement::Spans || !arenas.shared.predicts;
            let by_records = is_known.then_some(len - survey.released);
            let Some(resident) = arenas.shared.kernel.resident(visit.run.extent()).or(by_records) else {
                return;
            };
            if may_be_dense && visit.age.now < record.collapse_after.get() {
                self.findings.is_ripening = true;
            } else if may_be_dense
                && collapse_if_dense(arenas, visit.page_heap, visit.run, resident, visit.worker.wait)
            {
                self.findings.collapsed += 1;
                return;
            }
            self.findings.untouched += len.saturating_sub(survey.idle + survey.released + resident);
        }
        self.findings.watched += if may_be_dense { len } else { 0 };
    }
}

/// A walk that does not wait for pages to stay idle. It makes several passes, emptiest hugepages first.
#[derive(Default)]
pub(super) struct Reclaim {
    cursor: usize,
    pass: usize,
}

impl Reclaim {
    /// Releases at least `goal` bytes, going on from where it stopped, and says whether it could.
    /// Unless it `is_pressed`, it leaves hugepages that a normal walk would never split.
    pub fn release(&mut self, worker: Worker<'_>, now: u32, mut goal: usize, is_pressed: bool) -> bool {
        // Pages may have been freed behind the cursor, so only a search from the start can fail.
        let is_resumed = (self.cursor, self.pass) != (0, 0);
        self.search(worker, now, &mut goal, is_pressed)
            || (is_resumed && self.search(worker, now, &mut goal, is_pressed))
    }

    fn search(&mut self, worker: Worker<'_>, now: u32, goal: &mut usize, is_pressed: bool) -> bool {
        let age = Age { now, needed: 0 };
        while let Some(&least) =
            RECLAIM_SIXTEENTHS.get(self.pass).filter(|&&least| is_pressed || least >= SPLIT_SIXTEENTHS)
        {
            while let Some(visit) = next_visit(worker, &mut self.cursor, age) {
                visit.mark();
                let Survey { idle, released, .. } = visit.survey();
                if idle > 0 && sixteenths(idle + released, visit.len()) >= least {
                    *goal = goal.saturating_sub(visit.release());
                    visit.record().collapse_after.set(now + COLLAPSE_DELAY_TICKS);
                }
                if *goal == 0 {
                    return true;
                }
            }
            *self = Self { cursor: 0, pass: self.pass + 1 };
        }
        *self = Self::default();
        false
    }
}
