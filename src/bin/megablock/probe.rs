//! Experiments that need a heap of their own. The command runs itself again for each, with the
//! settings under test, and reads one line of JSON for each answer.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use megablock::Backing;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::output::Failure;

/// Gives one answer to the process that has asked.
pub fn send(answer: &impl Serialize) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(answer)?)?)
}

/// Runs `megablock probe ARGUMENTS` on a heap that prefers `pages`, and passes on each answer.
pub fn ask<T: DeserializeOwned>(
    pages: Backing,
    arguments: &[String],
    mut receive: impl FnMut(T),
) -> Result<(), Failure> {
    let this =
        std::env::current_exe().or_else(|error| std::env::args_os().next().map(Into::into).ok_or(error))?;
    // A small reserve keeps the first MiB of a THP heap from lying on small pages.
    let reserve = if pages == Backing::Thp { "2M" } else { "0" };
    let mut child = Command::new(this)
        .arg("probe")
        .args(arguments)
        .envs([("MEGABLOCK_PAGES", pages.name()), ("MEGABLOCK_RESERVE", reserve)])
        // A trial is of one backing, so no buffer may be sampled on small pages.
        .env("MEGABLOCK_SPLIT", "0")
        .envs([("MEGABLOCK_STATS", "0"), ("MEGABLOCK_BACKGROUND", "0")])
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot start a second process: {error}"))?;
    let answers = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    answers.map_while(|line| serde_json::from_str(&line.ok()?).ok()).for_each(&mut receive);
    let status = child.wait()?;
    if status.success() { Ok(()) } else { Err(format!("the trial on {pages} ended with {status}").into()) }
}
