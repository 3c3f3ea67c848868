//! Builds a binary for each allocator, runs the workloads on them by turns, and prints the tables.

mod chart;
mod contenders;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use contenders::{Contender, Sample};
use megablock_peers::workloads::{self, Measure, Workload};

/// Compares megablock with other allocators. Run it on an otherwise idle machine.
#[derive(Parser)]
struct Options {
    /// Workloads to run, or groups of them: timed, crates, aged, footprints, latencies, services, faults, idle, scaling [default: all]
    workloads: Vec<String>,
    /// Allocators to run, separated by commas. These run only when named: megablock-2m and megablock-1g,
    /// which need a hugetlb pool; megablock-profile, megablock-sampling and jemalloc-sampling
    #[arg(long, value_delimiter = ',')]
    allocators: Vec<String>,
    /// Another build of on-megablock, such as the last release's. It runs as megablock-other, in
    /// whichever profile it was built
    #[arg(long, value_name = "FILE")]
    other: Option<PathBuf>,
    /// The dynamic loader of another glibc, such as a newer distribution's. It runs as glibc-other
    #[arg(long, value_name = "LOADER", conflicts_with = "instructions")]
    glibc: Option<PathBuf>,
    /// Runs of each timed workload. The best counts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Build with Cargo's default release settings rather than with fat LTO. The crates are always built so
    #[arg(long)]
    no_lto: bool,
    /// Give each service a second thread, which allocates now and then
    #[arg(long)]
    threaded: bool,
    /// Count the instructions of one run of each timed workload, with valgrind's callgrind
    #[arg(long, conflicts_with_all = ["runs", "chart"])]
    instructions: bool,
    /// Also draw time against memory, as SVG. It needs mimalloc and a timed workload
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

impl Options {
    /// The Cargo profile in which a workload runs.
    fn profile(&self, workload: &Workload) -> &'static str {
        if self.no_lto || workload.measure.is_on_a_crate() { "no-lto" } else { "release" }
    }
}

/// One workload's best figures, for each contender.
struct Row {
    workload: &'static Workload,
    /// Only for workloads that scale.
    threads: Option<usize>,
    best: Vec<Sample>,
}

/// The items with these names, or those that `is_default` accepts.
fn select<T>(
    all: &'static [T],
    names: &[String],
    name: fn(&T) -> &str,
    is_default: fn(&T) -> bool,
) -> Result<Vec<&'static T>, String> {
    if names.is_empty() {
        return Ok(all.iter().filter(|item| is_default(item)).collect());
    }
    let known = all.iter().map(name).collect::<Vec<_>>().join(", ");
    let find = |wanted: &String| {
        all.iter().find(|item| name(item) == wanted).ok_or(format!("{wanted} is not one of {known}"))
    };
    names.iter().map(find).collect()
}

/// The names, with each group's name replaced by those of its workloads.
fn expand_groups(names: &[String]) -> Vec<String> {
    let expand = |name: &String| {
        let members = workloads::ALL.iter().filter(|one| one.measure.group() == name);
        let members: Vec<_> = members.map(|one| one.name.to_owned()).collect();
        if members.is_empty() { vec![name.clone()] } else { members }
    };
    names.iter().flat_map(expand).collect()
}

/// 1, 2, 4 and so on, and the number of cores.
fn thread_counts(workload: &Workload) -> Vec<Option<usize>> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let counts = (0..).map(|shift| 1 << shift).take_while(|&count| count < cores).chain([cores]);
    if workload.measure == Measure::Scaling { counts.map(Some).collect() } else { vec![None] }
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let other = options.other.as_deref().map(Contender::other).transpose()?;
    let mut contenders =
        select(contenders::ALL, &options.allocators, |one| one.name, Contender::runs_by_default)?;
    let other_glibc = options.glibc.as_deref().map(Contender::other_glibc).transpose()?;
    contenders.extend(&other_glibc);
    contenders.extend(&other);
    let mut workloads = select(workloads::ALL, &expand_groups(&options.workloads), |one| one.name, |_| true)?;
    workloads.retain(|workload| {
        !options.instructions || matches!(workload.measure, Measure::Time | Measure::Crate)
    });
    let mut folders = BTreeMap::new();
    for profile in BTreeSet::from_iter(workloads.iter().map(|workload| options.profile(workload))) {
        let binaries = contenders::build(&contenders, profile)?;
        if other.is_some() {
            contenders.iter().try_for_each(|contender| contender.uncache(&binaries))?;
        }
        folders.insert(profile, binaries);
    }
    let mut rows = Vec::new();
    let (mut order, mut random) = (Vec::from_iter(0..contenders.len()), fastrand::Rng::with_seed(1));
    for (workload, threads) in
        workloads.into_iter().flat_map(|one| thread_counts(one).into_iter().map(move |count| (one, count)))
    {
        eprintln!("running {}", workload.name);
        let binaries = &folders[options.profile(workload)];
        let run = |contender: &&Contender| match options.instructions {
            true => contender.count_instructions(binaries, workload),
            false => contender.run(binaries, workload, threads, options.threaded),
        };
        let mut best = contenders.iter().map(run).collect::<Result<Vec<_>, _>>()?;
        let mut is_consistent = best.iter().all(|sample| sample.checksum == best[0].checksum);
        for _ in 1..if workload.measure.is_repeated() && !options.instructions { options.runs } else { 1 } {
            // A host takes back idle hugepages, so whoever follows a run on small pages pays for them again.
            random.shuffle(&mut order);
            for &index in &order {
                let sample = run(&contenders[index])?;
                is_consistent &= sample.checksum == best[index].checksum;
                best[index] = best[index].best_of(sample);
            }
        }
        if workload.measure.has_checksum() && !is_consistent {
            return Err(format!("{} gave different results on different allocators", workload.name).into());
        }
        rows.push(Row { workload, threads, best });
    }
    if options.instructions {
        tables::print_instructions(&contenders, &rows);
    } else {
        tables::print(&contenders, &rows);
    }
    options.chart.map_or(Ok(()), |file| Ok(std::fs::write(file, chart::draw(&contenders, &rows)?)?))
}
