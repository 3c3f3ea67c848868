//! Prints the cliffs and the summary.

use crate::allocator::Allocator;
use crate::figures::{self, Best, Figures, GLIBC, MIMALLOC, PEERS, Verdict};
use crate::pattern::{MIB, Pattern};

/// All the allocators' results for one pattern.
pub struct Row {
    pub seed: u64,
    pub results: Vec<Best>,
}

fn cell(results: &[Best], index: usize) -> String {
    let Some(Figures { micros, peak }) = results[index].figures else {
        return "FAILED".into();
    };
    let verdict = Verdict::of(results, index);
    let mark = |ratio: f64| if ratio > 1.0 { "!" } else { "" };
    let millis = micros as f64 / 1e3;
    let mib = peak as f64 / MIB as f64;
    format!("{millis:.0} ms{} {mib:.0} MiB{}", mark(verdict.time), mark(verdict.peak))
}

/// An exclamation mark follows each figure that is over its bound.
pub fn print_row(allocators: &[Allocator], pattern: &Pattern, results: &[Best]) {
    let label = if figures::has_judged_cliff(results) { "CLIFF" } else { "seed" };
    let cells: Vec<_> = allocators
        .iter()
        .enumerate()
        .map(|(index, one)| format!("{} {}", one.name, cell(results, index)))
        .collect();
    println!("{label} {}: {pattern}\n    {}", pattern.seed, cells.join(" | "));
}

/// The geometric mean over the patterns that both allocators have completed.
fn mean_ratio(rows: &[Row], index: usize, baseline: usize, figure: fn(Figures) -> u64) -> f64 {
    let log = |row: &Row| {
        let own = figure(row.results[index].figures?);
        let base = figure(row.results[baseline].figures?);
        Some((own as f64 / base as f64).ln())
    };
    let logs: Vec<_> = rows.iter().filter_map(log).collect();
    (logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

pub fn print_summary(allocators: &[Allocator], rows: &[Row]) {
    let title = format!("{} patterns", rows.len());
    println!("\n| {title:<16} | cliffs | in time | in peak | failed | time / mimalloc | peak / glibc |");
    println!("| {:<16} |    --: |     --: |     --: |    --: |             --: |          --: |", "---");
    for (index, allocator) in allocators.iter().enumerate() {
        let count = |is_counted: fn(&Verdict) -> bool| {
            rows.iter().filter(|row| is_counted(&Verdict::of(&row.results, index))).count()
        };
        println!(
            "| {:<16} | {:>6} | {:>7} | {:>7} | {:>6} | {:>15.3} | {:>12.3} |",
            allocator.name,
            count(Verdict::is_cliff),
            count(|verdict| verdict.time > 1.0),
            count(|verdict| verdict.peak > 1.0),
            count(|verdict| verdict.time.is_infinite()),
            mean_ratio(rows, index, MIMALLOC, |figures| figures.micros),
            mean_ratio(rows, index, GLIBC, |figures| figures.peak),
        );
    }
    for (index, allocator) in allocators.iter().enumerate().skip(PEERS.len()) {
        print_cliff_seeds(&allocator.name, rows, index);
    }
}

/// Lists the seeds in the form that `--seeds` takes.
fn print_cliff_seeds(name: &str, rows: &[Row], index: usize) {
    let mut cliffs: Vec<_> = rows.iter().map(|row| (row.seed, Verdict::of(&row.results, index))).collect();
    cliffs.retain(|(_, verdict)| verdict.is_cliff());
    cliffs.sort_by(|(_, a), (_, b)| b.worst().total_cmp(&a.worst()));
    if !cliffs.is_empty() {
        let seeds: Vec<_> = cliffs.iter().map(|(seed, _)| seed.to_string()).collect();
        println!("\nThe cliffs of {name}, worst first: {}", seeds.join(","));
    }
}
