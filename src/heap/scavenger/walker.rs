//! Walks the hugepages that are partly in use. It alone splits them to release their idle pages, and collapses them.
//!
//! A walk goes in address order, and may stop and go on later. It counts how empty the whole hugepages are, and the next
//! walk splits the emptiest by that count. A *routine* stretch releases only what has stayed idle for the decay time,
//! and collapses. An *urgent* one releases a number of bytes at once.

use super::hugepage::{Age, Survey, Visit, Worker};
use super::plan::{Histogram, SplitPlan, sixteenths};
use super::timer::Outlook;
use crate::heap::tuning::{COLLAPSE_DIVISOR, DECAY, WORTH_RELEASING};
use crate::mblock::Placement;
use crate::meta::{Tick, Ticks};

/// What a walk has found.
#[derive(Clone, Copy, Default)]
pub(super) struct Findings {
    pub outlook: Outlook,
    untouched: usize,
    /// Whether an urgent stretch has covered a part of the walk, and so has left that out of the counts.
    is_partial: bool,
    /// The bytes of hugepages that could become fit to collapse with no call of the heap.
    watched: usize,
    /// Whether something was freed that the walk could not take into account yet.
    has_changed: bool,
}

impl Findings {
    /// The bytes of objects that have no pages, if the walk has counted them all.
    pub fn untouched(&self) -> Option<usize> {
        (!self.is_partial).then_some(self.untouched)
    }

    fn expect(&mut self, outlook: Outlook) {
        self.outlook = self.outlook.max(outlook);
    }
}

#[derive(Default)]
pub(super) struct Walker {
    /// The next MBlock.
    cursor: usize,
    /// The counts of the last whole walk, and of the present one so far.
    last_count: Histogram,
    count: Histogram,
    plan: SplitPlan,
    findings: Findings,
}

/// Whether a hugepage that lacks so many of its bytes is dense enough for a THP.
fn is_dense(visit: &Visit<'_>, missing: usize) -> bool {
    missing <= visit.len() / COLLAPSE_DIVISOR
}

impl Walker {
    /// The next hugepage that is partly in use. The cursor moves past it.
    fn next_visit<'a>(&mut self, worker: Worker<'a>, age: Age) -> Option<Visit<'a>> {
        loop {
            let (page_heap, run) = worker.arenas.shared.mblocks.next_hugepage(self.cursor)?;
            let visit = Visit { worker, page_heap, run, age };
            self.cursor = run.end();
            if visit.is_in_use() || visit.record().is_forked() {
                return Some(visit);
            }
        }
    }

    /// Walks on while `may_go_on`. Returns the bytes released, and the findings if the walk has ended.
    pub fn walk(
        &mut self,
        worker: Worker<'_>,
        age: Age,
        may_go_on: &dyn Fn() -> bool,
    ) -> (usize, Option<Findings>) {
        let mut released = 0;
        while let Some(visit) = self.next_visit(worker, age) {
            released += self.visit(&visit);
            if !may_go_on() {
                return (released, None);
            }
        }
        let shared = worker.arenas.shared;
        let plan_before = self.plan;
        let mut findings = self.findings;
        self.start_again(worker);
        // The same plan again would do no more.
        if findings.is_partial || (self.plan.quota > 0 && self.plan != plan_before) {
            findings.expect(Outlook::GoOn);
        }
        if findings.has_changed && shared.footprint().holes >= shared.scaled(WORTH_RELEASING / 2) {
            findings.expect(Outlook::Wait);
        }
        if findings.watched >= 2 * WORTH_RELEASING {
            findings.expect(Outlook::Watch);
        }
        (released, Some(findings))
    }

    fn start_again(&mut self, worker: Worker<'_>) {
        let shared = worker.arenas.shared;
        let gaps = shared.arena_totals.holes() + shared.arena_totals.released();
        self.plan =
            SplitPlan::new(&self.count, shared.footprint().used, gaps, shared.scaled(WORTH_RELEASING / 4));
        self.last_count = core::mem::take(&mut self.count);
        self.findings = Findings::default();
        self.cursor = 0;
    }

    fn visit(&mut self, visit: &Visit<'_>) -> usize {
        let releases = visit.may_release() && visit.age.needed != Ticks::NEVER;
        let released = if releases { self.release_expired(visit) } else { 0 };
        let survey = visit.survey();
        if releases {
            let is_candidate = if visit.is_whole() {
                self.count.add(survey.idle, visit.len());
                self.plan.allows(survey.idle, visit.len())
            } else {
                !is_dense(visit, survey.idle + survey.released)
            };
            if is_candidate && survey.expired < survey.idle {
                self.findings.expect(Outlook::Wait);
            }
            self.findings.has_changed |= survey.has_changed;
        }
        if visit.record().is_split() || visit.record().is_forked() {
            self.consider_collapse(visit, survey);
        }
        released
    }

    fn release_expired(&mut self, visit: &Visit<'_>) -> usize {
        let survey = visit.survey();
        let was_whole = visit.is_whole();
        let is_worth_it = if was_whole {
            self.plan.allows(survey.idle, visit.len())
                && 2 * sixteenths(survey.expired, visit.len()) >= self.plan.least
        } else {
            survey.expired > 0 && !is_dense(visit, survey.idle + survey.released)
        };
        let released = if is_worth_it { visit.release() } else { 0 };
        if released > 0 {
            self.findings.expect(Outlook::GoOn);
            visit.record().collapse_after.set(visit.age.now + DECAY);
        }
        if was_whole {
            self.plan.quota = self.plan.quota.saturating_sub(released);
        }
        visit.mark();
        released
    }

    fn consider_collapse(&mut self, visit: &Visit<'_>, survey: Survey) {
        let shared = visit.worker.arenas.shared;
        let record = visit.record();
        let extent = visit.run.extent();
        let is_sparse = record.placement() == Placement::Sparse;
        // A hugepage that only a fork has split had its free pages before too.
        let free = survey.released + if record.is_split() { survey.idle } else { 0 };
        let may_be_dense = is_dense(visit, free);
        if !(may_be_dense || is_sparse) {
            return;
        }
        if record.is_forked() && shared.guidance.is_sharing_pages() {
            // A collapse would copy what the other process shares.
            self.findings.watched += extent.len;
            return;
        }
        // Where the kernel will not say, the records must do. They cannot know how much of a sparse object is used.
        let by_records =
            || if is_sparse { shared.kernel.written(extent) } else { extent.len - survey.released };
        let resident = shared.resident(extent).unwrap_or_else(by_records);
        let missing = extent.len.saturating_sub(resident);
        // Near the limit, a collapse must add nothing to the footprint.
        let is_fit = may_be_dense && is_dense(visit, missing) && missing <= shared.guidance.headroom();
        if is_fit && record.collapse_after.get() == Tick::LONG_AGO {
            // A collapse takes about a millisecond, which only memory that lasts pays back.
            record.collapse_after.set(visit.age.now + DECAY);
        }
        if is_fit && visit.age.now < record.collapse_after.get() {
            self.findings.expect(Outlook::Wait);
            return;
        }
        // Pages that were only read cost nothing until they are collapsed.
        let is_written =
            || !is_sparse || is_dense(visit, extent.len.saturating_sub(shared.kernel.written(extent)));
        if is_fit && is_written() && visit.collapse() {
            self.findings.expect(Outlook::GoOn);
            return;
        }
        self.findings.untouched += missing.saturating_sub(survey.idle + survey.released);
        self.findings.watched += if may_be_dense { extent.len } else { 0 };
    }

    /// Releases at least `goal` bytes now, from the emptiest hugepages of which at least `least` sixteenths are free.
    /// Says whether it could.
    pub fn release_now(&mut self, worker: Worker<'_>, now: Tick, mut goal: usize, least: usize) -> bool {
        // The rest of the present walk has only an old count to go by. The next has a new one, and the last takes any.
        for is_last in [false, false, true] {
            let threshold = if is_last { least } else { self.last_count.threshold_for(goal).max(least) };
            while let Some(visit) = self.next_visit(worker, Age { now, needed: Ticks::ZERO }) {
                self.findings.is_partial = true;
                if !visit.may_release() {
                    continue;
                }
                visit.mark();
                let Survey { idle, released, .. } = visit.survey();
                let is_cheap = !visit.is_whole() && !is_dense(&visit, idle + released);
                if idle > 0 && (is_cheap || sixteenths(idle + released, visit.len()) >= threshold) {
                    goal = goal.saturating_sub(visit.release());
                    visit.record().collapse_after.set(now + DECAY);
                } else if visit.is_whole() {
                    self.count.add(idle, visit.len());
                }
                if goal == 0 {
                    return true;
                }
            }
            self.start_again(worker);
        }
        false
    }
}
