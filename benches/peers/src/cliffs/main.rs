//! Hunts for cliffs: allocation patterns on which a `malloc` library takes much more time or memory
//! than glibc, jemalloc and mimalloc.
//!
//! `draw` makes a `pattern` from a seed, and sizes it with `budget` and `cost`. `allocator` starts
//! this program again with a library preloaded, and there `execute` runs the pattern through `forks`,
//! `threads`, `worker` and `object`. `figures` judges the results, and `report` prints them.

mod allocator;
mod budget;
mod cost;
mod deadline;
mod describe;
mod draw;
mod execute;
mod figures;
mod forks;
mod object;
mod pattern;
mod peer_cache;
mod report;
mod threads;
mod usage;
mod worker;

use std::error::Error;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use allocator::Allocator;
use clap::Parser;
use figures::{Best, PEERS, Verdict};
use pattern::{MIB, Pattern};
use peer_cache::PeerCache;
use report::Row;

/// The further runs that a pattern gets while a judged library shows a cliff, which may be noise.
const REPEATS: u32 = 2;
/// A time of this multiple of the bound is not noise, so its allocator is left out of those runs.
const BEYOND_NOISE: f64 = 4.0;

/// Runs seeded allocation patterns on malloc libraries, and reports the cliffs: CPU time over 1.5 x the
/// median of glibc, jemalloc and mimalloc + 20 ms, or a peak over 1.5 x their median + 16 MiB.
#[derive(Parser)]
struct Options {
    /// A library to preload. jemalloc and mimalloc are needed as peers, and all others are judged
    #[arg(long, value_name = "NAME=FILE", value_parser = Allocator::parse)]
    library: Vec<Allocator>,
    /// Seeds and ranges, separated by commas. A range A..B excludes B
    #[arg(long, default_value = "0..100", value_delimiter = ',', value_parser = parse_seeds)]
    seeds: Vec<Range<u64>>,
    /// Runs of each pattern. The best counts. A cliff gets up to two more
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print every pattern, and not only the cliffs
    #[arg(long)]
    verbose: bool,
    /// Store the peers' figures in this file, and reuse those that it has
    #[arg(long, value_name = "FILE")]
    peer_cache: Option<PathBuf>,
    /// Run one pattern in this process, for perf or strace. Set LD_PRELOAD and MEGABLOCK_LIMIT yourself
    #[arg(long, value_name = "SEED", conflicts_with_all = ["library", "seeds", "runs", "peer_cache"])]
    pattern: Option<u64>,
    /// Print only the numbers that the driver reads.
    #[arg(long, hide = true, requires = "pattern")]
    figures_only: bool,
}

fn parse_seeds(text: &str) -> Result<Range<u64>, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|_| "it must be a number or A..B");
    let range = match text.split_once("..") {
        Some((start, end)) => number(start)?..number(end)?,
        None => number(text)?..number(text)?.saturating_add(1),
    };
    if range.is_empty() { Err("the range is empty".into()) } else { Ok(range) }
}

fn run_here(pattern: &Pattern, figures_only: bool) -> Result<(), Box<dyn Error>> {
    allocator::check_preload()?;
    if figures_only {
        let usage = execute::run(pattern)?;
        println!("{} {}", usage.peak, usage.overhead_micros);
        return Ok(());
    }
    println!("{pattern}");
    if let Some(limit) = pattern.limit {
        println!("the driver runs this pattern with MEGABLOCK_LIMIT={}M", limit / MIB);
    }
    println!("peak {:.1} MiB", execute::run(pattern)?.peak as f64 / MIB as f64);
    Ok(())
}

/// Runs the allocators by turns, but not those whose results already hold enough runs.
fn measure(allocators: &[Allocator], pattern: &Pattern, runs: u32, results: &mut [Best]) -> io::Result<()> {
    let mut order = Vec::from_iter(0..allocators.len());
    let mut random = fastrand::Rng::with_seed(pattern.seed);
    for run in 0..runs + REPEATS {
        if run >= runs && !figures::has_judged_cliff(results) {
            break;
        }
        // A run's cost depends on the pages that the one before it has left free.
        random.shuffle(&mut order);
        for &index in &order {
            if run >= runs && Verdict::of(results, index).time > BEYOND_NOISE {
                continue;
            }
            let best = &mut results[index];
            let has_failed = best.runs > 0 && best.figures.is_none();
            if best.runs <= run && !has_failed {
                best.add(allocators[index].measure(pattern)?);
            }
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    if let Some(seed) = options.pattern {
        return run_here(&draw::pattern(seed), options.figures_only);
    }
    let allocators = allocator::arrange(options.library)?;
    let mut cache = options.peer_cache.as_deref().map(PeerCache::open).transpose()?;
    let mut rows = Vec::new();
    for seed in options.seeds.into_iter().flatten() {
        let pattern = draw::pattern(seed);
        let mut results = vec![Best::default(); allocators.len()];
        if let Some(peers) = cache.as_ref().and_then(|cache| cache.get(&pattern)) {
            results[..PEERS.len()].copy_from_slice(peers);
        }
        measure(&allocators, &pattern, options.runs, &mut results)?;
        if let Some(cache) = &mut cache {
            cache.put(&pattern, &results[..PEERS.len()])?;
        }
        if options.verbose || figures::has_judged_cliff(&results) {
            report::print_row(&allocators, &pattern, &results);
        }
        rows.push(Row { seed, results });
    }
    report::print_summary(&allocators, &rows);
    Ok(())
}
