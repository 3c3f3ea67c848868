//! `inspect --watch`: reports until the process exits or nobody reads the output.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use super::process::{Process, Sample};
use super::report::{History, Report};
use crate::output::{Failure, Output, is_written};

/// How often a long pause looks whether the process has exited.
const EXIT_CHECK_MS: u16 = 100;

pub fn run(process: &Process, first: Sample, interval: Duration, output: Output) -> Result<(), Failure> {
    let started = Instant::now();
    let (mut report, mut previous) = (Report::new(&first, None), first);
    while output.print_next(&report)? && pause(process, interval) {
        let Some(sample) = process.sample()? else {
            if !output.json {
                is_written(writeln!(io::stdout(), "Process {} has exited.", previous.pid))?;
            }
            break;
        };
        report = Report::new(
            &sample,
            Some(&History { previous: &previous.tally, since_first: started.elapsed() }),
        );
        previous = sample;
    }
    Ok(())
}

/// Waits for the interval, or until the process exits. Returns false if the output is closed meanwhile.
fn pause(process: &Process, interval: Duration) -> bool {
    let (started, stdout) = (Instant::now(), io::stdout());
    while let Some(left) = interval.checked_sub(started.elapsed())
        && !process.has_exited()
    {
        let timeout_ms = left.as_micros().div_ceil(1000).min(EXIT_CHECK_MS.into()) as u16;
        // With no events asked for, `poll` reports only an error or a hang-up.
        if poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], timeout_ms) == Ok(1) {
            return false;
        }
    }
    true
}
