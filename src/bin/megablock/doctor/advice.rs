//! Turns facts and trials into shortfalls, each with the command that fixes it.

use std::fmt::Display;
use std::path::Path;

use megablock::__cli::{Size, parse_size};
use megablock::FallbackCause;
use serde::Serialize;

use super::facts::{Facts, THP};
use super::trials::Trial;

/// A pool that is short is advised to grow by this much on each node.
const ADVISED_POOL_BYTES: usize = 1 << 30;
/// The locked-memory limit below which a DMA pool of a useful size cannot be locked.
const USEFUL_LOCKED_BYTES: usize = 64 << 20;

/// With less of the free memory than this in large blocks, THP faults soon have to compact.
const FRAGMENTED_SHARE: f64 = 0.25;

#[derive(Serialize)]
pub struct Advice {
    pub problem: String,
    /// A shell command, unless none can help.
    pub fix: Option<String>,
}

fn advice(problem: impl Into<String>, fix: impl Into<Option<String>>) -> Advice {
    Advice { problem: problem.into(), fix: fix.into() }
}

fn write(value: impl Display, file: impl AsRef<Path>) -> String {
    let file = file.as_ref().to_string_lossy();
    // systemd's cgroup names have backslashes.
    let is_plain = file.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-@".contains(letter));
    let file = if is_plain { file.into() } else { format!("'{}'", file.replace('\'', r"'\''")) };
    format!("echo {value} | sudo tee {file}")
}

fn for_thp(facts: &Facts, trial: &Trial) -> Vec<Advice> {
    let gets_few = trial.hugepage_share.is_some_and(|share| share < 0.5);
    let shortfall = if trial.failed_for(FallbackCause::ThpDisabled) {
        advice(
            "THP is set to never, so the default heap lies on small pages",
            write("madvise", &facts.thp.mode_file),
        )
    } else if trial.failed_for(FallbackCause::ThpDisabledForProcess) {
        let problem = "a parent of this process turned THP off with prctl; start the program outside it";
        advice(problem, "sudo systemd-run --pty --same-dir --uid=\"$(id -u)\" \"$SHELL\"".to_owned())
    } else if let Some(reason) = &trial.reason {
        advice(format!("the default heap gets no THP: {reason}"), None)
    } else if gets_few && matches!(facts.thp.defrag.as_deref(), Some("never" | "defer")) {
        advice(
            "no hugepage is free, and the kernel may not wait to make one",
            write("madvise", format!("{THP}/defrag")),
        )
    } else if gets_few {
        advice(
            "memory is too fragmented for the kernel to find hugepages",
            write(1, "/proc/sys/vm/compact_memory"),
        )
    } else if facts.thp.use_zero_page == Some(true) && facts.kernel_is_before([6, 13]) {
        let problem = "on this kernel, zeroed memory that is read before it is written gets small pages";
        advice(problem, write(0, format!("{THP}/use_zero_page")))
    } else {
        return Vec::new();
    };
    vec![shortfall]
}

fn for_hugetlb(facts: &Facts, trial: &Trial, page: usize) -> Vec<Advice> {
    let (size, asked) = (Size(page), &trial.asked);
    let pools = facts.hugetlb.iter().filter(|pool| pool.page_bytes == page);
    let is_short = trial.failed_for(FallbackCause::PoolEmpty);
    let grow = pools.filter(|pool| is_short || pool.free_pages == 0).map(|pool| {
        let problem = format!("node {} has too few free {size} pages for MEGABLOCK_PAGES={asked}", pool.node);
        advice(problem, write(pool.pages + ADVISED_POOL_BYTES.div_ceil(page), &pool.file))
    });
    let limits = facts.cgroup_limits.iter().filter(|limit| limit.page_bytes == Some(page));
    let lift = limits
        .filter(|limit| limit.bytes < page || trial.failed_for(FallbackCause::LimitReached))
        .map(|limit| {
            let problem = format!("a cgroup allows only {} of {size} pages", Size(limit.bytes));
            advice(problem, write(limit.value_for_no_limit(), &limit.file))
        });
    let mut found: Vec<_> = grow.chain(lift).collect();
    if let Some(reason) = trial.reason.as_ref().filter(|_| found.is_empty()) {
        found.push(advice(format!("MEGABLOCK_PAGES={asked} gets no {size} pages: {reason}"), None));
    }
    found
}

pub fn shortfalls(facts: &Facts, heap: &[Trial]) -> Vec<Advice> {
    let for_trial = |trial: &Trial| match parse_size(&trial.asked) {
        Some(page) => for_hugetlb(facts, trial, page),
        None => for_thp(facts, trial),
    };
    let locked = facts.locked_memory_limit.filter(|&limit| limit < USEFUL_LOCKED_BYTES).map(|limit| {
        let problem = format!("without CAP_IPC_LOCK, only {} can be locked for DMA", Size(limit));
        advice(problem, "sudo prlimit --pid $$ --memlock=unlimited".to_owned())
    });
    heap.iter().flat_map(for_trial).chain(locked).collect()
}

pub fn warnings(facts: &Facts, heap: &[Trial]) -> Vec<String> {
    let gets_hugetlb = heap.iter().any(|trial| trial.got.as_deref().and_then(parse_size).is_some());
    let compacts = matches!(facts.thp.defrag.as_deref(), Some("always" | "madvise" | "defer+madvise"))
        && facts.thp.mode.as_deref() != Some("never");
    let cases = [
        (
            compacts && facts.thp.unfragmented_share.is_some_and(|share| share < FRAGMENTED_SHARE),
            "memory is fragmented, so a THP fault may compact it and stall its thread; the heap's helper \
             thread bounds that, and writing defer to /sys/kernel/mm/transparent_hugepage/defrag prevents it",
        ),
        (
            gets_hugetlb,
            "after fork, a child of a hugetlb heap is killed by SIGBUS if copy-on-write finds no free page; \
             keep pages spare, or use THP in programs that fork without exec",
        ),
        (
            facts.hugetlb.is_empty() && facts.thp.mode.is_none(),
            "/sys cannot be read, so only the trials are known",
        ),
    ];
    cases.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.into()).collect()
}
