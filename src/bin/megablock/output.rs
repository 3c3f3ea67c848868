//! What all commands share: text or JSON, failures and progress.

use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print(self, report: &(impl Serialize + Display)) -> Result<(), Failure> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { report.to_string() };
        is_written(writeln!(io::stdout(), "{}", text.trim_end())).map(drop)
    }

    /// Prints one of a series of reports: a line of JSON, or a paragraph. Returns false if the pipe is closed.
    pub fn print_next(self, report: &(impl Serialize + Display)) -> Result<bool, Failure> {
        let text = if self.json { serde_json::to_string(report)? } else { report.to_string() };
        is_written(writeln!(io::stdout(), "{text}"))
    }

    pub fn fail(self, failure: &Failure) -> ExitCode {
        if self.json {
            let _ = writeln!(io::stdout(), "{}", serde_json::json!({ "error": failure.to_string() }));
        }
        self.complain(failure);
        ExitCode::FAILURE
    }

    pub fn complain(self, problem: impl Display) {
        let _ = writeln!(io::stderr(), "megablock: {problem}");
    }
}

/// Returns false if the pipe is closed, as when a reader such as `head` has exited.
pub fn is_written(result: io::Result<()>) -> Result<bool, Failure> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).map_err(|error| format!("cannot write the output: {error}").into()),
    }
}

/// A line of a report's table.
pub fn item(f: &mut Formatter<'_>, label: impl Display, value: impl Display) -> fmt::Result {
    writeln!(f, "  {label:<22} {value}")
}

/// A bar on standard error that shows only on a terminal, and vanishes when it is dropped.
pub fn progress(len: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{wide_bar} {percent:>3}% {msg:28}").expect("the template is valid");
    ProgressBar::new(len).with_style(style).with_finish(ProgressFinish::AndClear)
}
