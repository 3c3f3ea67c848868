//! `megablock inspect`: any process's memory, by kind of page and by NUMA node.

mod numa_maps;
mod process;
mod report;
mod smaps;
mod tally;
mod text;
mod watch;

use std::time::Duration;

use clap::error::ErrorKind;
use process::Process;
use report::Report;

use crate::output::{Failure, Output};
use crate::values::{pid_argument, time_argument};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(override_usage = "megablock inspect <PID> [--watch [<TIME>]] [--json]")]
pub struct Options {
    /// The id of the process, or of one of its threads
    #[arg(value_parser = pid_argument, allow_negative_numbers = true)]
    pid: Option<i32>,
    /// Report again at this interval, with the change, until the process exits [default: 1s]
    #[arg(long, short, value_name = "TIME", allow_negative_numbers = true)]
    watch: Option<Option<String>>,
}

impl Options {
    /// The process, and the interval if it is to be watched.
    fn resolve(&self) -> Result<(i32, Option<Duration>), String> {
        let no_pid =
            || "a process id is needed, as in `megablock inspect 4242`; `pgrep NAME` finds one".into();
        match (self.pid, &self.watch) {
            (Some(pid), None) => Ok((pid, None)),
            (Some(pid), Some(None)) => Ok((pid, Some(DEFAULT_INTERVAL))),
            (Some(pid), Some(Some(text))) => match time_argument(text) {
                Ok(interval) => Ok((pid, Some(interval))),
                Err(advice) => Err(format!("invalid value '{text}' for '--watch': {advice}")),
            },
            // In `inspect --watch 4242`, the flag has taken the process id for its value.
            (None, Some(Some(text))) => {
                Ok((pid_argument(text).map_err(|_| no_pid())?, Some(DEFAULT_INTERVAL)))
            }
            (None, _) => Err(no_pid()),
        }
    }
}

pub fn run(options: &Options, output: Output) -> Result<(), Failure> {
    let (pid, interval) = options
        .resolve()
        .unwrap_or_else(|problem| clap::Error::raw(ErrorKind::InvalidValue, problem + "\n").exit());
    let process = Process::open(pid)?;
    let first = process.sample()?.ok_or_else(|| {
        format!("cannot inspect process {pid}: it has exited, and a zombie has no memory; choose a running process")
    })?;
    match interval {
        Some(interval) => watch::run(&process, first, interval, output),
        None => output.print(&Report::new(&first, None)),
    }
}
