//! The `megablock` command. It exits 0 on success, 1 on failure and 2 on wrong usage. `run` exits as its program does.
#![deny(unsafe_code)]

mod check;
mod doctor;
mod gpus;
mod inspect;
mod io;
mod output;
mod pattern;
mod pmem;
mod probe;
mod rdma_fc;
mod run;
mod tlb;
mod undo;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use nix::sys::signal::{SigSet, Signal};
use output::{Failure, Output};

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

/// Checks and measures what this machine offers to the megablock crate.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show which hugepages a program would get here, and how to get more. Changes nothing
    Doctor,
    /// Run a C, C++ or Python program, unchanged, on megablock's malloc
    Run(run::Options),
    /// Show any process's memory by kind of page and by NUMA node. Changes nothing
    Inspect(inspect::Options),
    /// Measure random access on each kind of page, over growing working sets
    Tlb(tlb::Options),
    /// Show whether paths, or all mounts, have a direct route to a GPU, and what breaks it. Writes nothing
    Check(check::Options),
    /// Read or write a file with direct I/O, and measure throughput and latency
    Io(io::Options),
    /// Read from many RDMA clients under flow control, and measure the bandwidth
    RdmaFc(rdma_fc::Options),
    /// Serve persistent memory or a file over RDMA, or write to such a server durably
    #[command(subcommand)]
    Pmem(pmem::Command),
    #[command(hide = true, subcommand)]
    Probe(Probe),
}

// The experiments that `probe::ask` starts. Clap would show a doc comment as help.
#[derive(Subcommand)]
enum Probe {
    Heap,
    Chase { sizes: Vec<usize> },
}

fn run(command: Command, output: Output) -> Result<ExitCode, Failure> {
    match command {
        Command::Doctor => output.print(&doctor::examine()),
        Command::Run(options) => return run::run(&options, output),
        Command::Inspect(options) => inspect::run(&options, output),
        Command::Tlb(options) => output.print(&tlb::measure(&options)?),
        Command::Check(options) => return check::run(&options, output),
        Command::Io(options) => io::run(&options, output),
        Command::RdmaFc(options) => return rdma_fc::run(&options, output),
        Command::Pmem(command) => command.run(output),
        Command::Probe(Probe::Heap) => probe::send(&doctor::try_this_heap()?),
        Command::Probe(Probe::Chase { sizes }) => {
            tlb::chase_on_this_heap(&sizes).try_for_each(|cell| probe::send(&cell))
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let output = Output { json };
    // Passing `ulimit -f` is then an error that a command can clean up after, and not its death.
    if !matches!(command, Command::Run(_)) {
        let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
    }
    run(command, output).unwrap_or_else(|failure| output.fail(&failure))
}
