//! What the runs measured, their medians, and the Markdown table of those.

use crate::server::Allocator;

pub const MIB: f64 = (1 << 20) as f64;

pub struct Point {
    pub seconds: f64,
    pub resident_mib: f64,
    pub live_mib: f64,
}

pub struct Figures {
    pub peak_mib: f64,
    pub final_mib: f64,
    /// The values that the cache holds at the end.
    pub live_mib: f64,
    /// In the steady part of the load phase.
    pub requests_per_second: f64,
    pub load_p99_micros: f64,
    pub quiet_p99_micros: f64,
}

pub struct Run {
    pub figures: Figures,
    pub curve: Vec<Point>,
}

pub struct Summary {
    pub allocator: &'static Allocator,
    /// Of an even number of runs, the higher of the middle two counts.
    pub medians: Figures,
    /// From the run whose final memory is the median.
    pub curve: Vec<Point>,
}

impl Summary {
    pub fn of(allocator: &'static Allocator, mut runs: Vec<Run>) -> Self {
        let middle = runs.len() / 2;
        let median = |figure: fn(&Figures) -> f64| {
            let mut values: Vec<_> = runs.iter().map(|run| figure(&run.figures)).collect();
            *values.select_nth_unstable_by(middle, f64::total_cmp).1
        };
        let medians = Figures {
            peak_mib: median(|run| run.peak_mib),
            final_mib: median(|run| run.final_mib),
            live_mib: median(|run| run.live_mib),
            requests_per_second: median(|run| run.requests_per_second),
            load_p99_micros: median(|run| run.load_p99_micros),
            quiet_p99_micros: median(|run| run.quiet_p99_micros),
        };
        runs.sort_by(|a, b| a.figures.final_mib.total_cmp(&b.figures.final_mib));
        Self { allocator, medians, curve: runs.swap_remove(middle).curve }
    }
}

pub fn print(summaries: &[Summary]) {
    println!("| Allocator | Peak MiB | Final MiB | Live MiB | Requests/s | Load p99, µs | Quiet p99, µs |");
    println!("| --- | --: | --: | --: | --: | --: | --: |");
    for Summary { allocator, medians, .. } in summaries {
        println!(
            "| {} | {:.0} | {:.0} | {:.0} | {:.0} | {:.0} | {:.0} |",
            allocator.name,
            medians.peak_mib,
            medians.final_mib,
            medians.live_mib,
            medians.requests_per_second,
            medians.load_p99_micros,
            medians.quiet_p99_micros
        );
    }
}
