//! Runs the cache server on each allocator by turns, and prints its memory, throughput and latency.

mod chart;
mod client;
mod figures;
mod phases;
mod run;
mod server;
mod traffic;

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use figures::Summary;
use megablock_peers::launch;
use server::{ALLOCATORS, Server};

/// Compares allocators under a tokio key-value cache, over loopback. A run takes 36 s for each
/// allocator. Run it on an otherwise idle machine.
#[derive(Parser)]
struct Options {
    /// Runs on each allocator. The table has the medians
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Also draw resident memory over time, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    let binaries = launch::build(ALLOCATORS.iter().map(|allocator| allocator.binary), "release")?;
    let mut runs = ALLOCATORS.each_ref().map(|_| Vec::new());
    for round in 0..options.runs as usize {
        // Whoever runs first may find memory that the host has not yet backed.
        for index in (0..runs.len()).map(|index| (index + round) % ALLOCATORS.len()) {
            let allocator = &ALLOCATORS[index];
            eprintln!("running {}", allocator.name);
            let run = Server::start(&binaries, allocator).and_then(|server| run::measure(&server));
            runs[index].push(run.map_err(|error| format!("the run on {} failed: {error}", allocator.name))?);
        }
    }
    let summaries: Vec<_> =
        ALLOCATORS.iter().zip(runs).map(|(allocator, runs)| Summary::of(allocator, runs)).collect();
    figures::print(&summaries);
    options.chart.map_or(Ok(()), |file| Ok(std::fs::write(file, chart::draw(&summaries)?)?))
}
