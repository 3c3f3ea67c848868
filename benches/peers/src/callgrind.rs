//! Counts a program's instructions.

use std::error::Error;
use std::process::Command;

/// The caller adds any options, and then the program.
pub fn command() -> Command {
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--fair-sched=yes", "--callgrind-out-file=/dev/null"]);
    command
}

/// The instructions that callgrind has counted, and the program's output.
pub fn count(command: &mut Command) -> Result<(u64, String), Box<dyn Error>> {
    let output = command.output().map_err(|error| format!("cannot run valgrind: {error}"))?;
    let log = String::from_utf8(output.stderr)?;
    let count = log
        .lines()
        .find_map(|line| line.split_once("Collected :"))
        .filter(|_| output.status.success())
        .ok_or(log.clone())?;
    Ok((count.1.trim().parse()?, String::from_utf8(output.stdout)?))
}
