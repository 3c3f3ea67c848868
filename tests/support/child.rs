//! Runs a test's body in a process of its own, which has its own heap, settings and limits.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};

const CASE: &str = "ISOLATED_TEST_CASE";
const FINISHED: &str = "the body finished";

/// A new run of the current test, in which only the body of the matching `Isolated` runs.
pub struct Isolated {
    command: Command,
    is_this_process: Option<bool>,
}

pub struct Outcome {
    pub status: ExitStatus,
    pub stderr: String,
    finished: bool,
}

/// The cases of one test are told apart by the order in which they are made.
pub fn isolated() -> Isolated {
    thread_local!(static CASES: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
    let case = CASES.replace(CASES.get() + 1).to_string();
    // Unlike `current_exe`, this needs no `/proc`.
    let mut command = Command::new(std::env::args_os().next().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"MEGABLOCK_"))
    {
        command.env_remove(name);
    }
    command.env(CASE, &case);
    Isolated { command, is_this_process: std::env::var(CASE).ok().map(|wanted| wanted == case) }
}

impl Isolated {
    pub fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn in_folder(mut self, folder: &std::path::Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Runs `prepare` between `fork` and `exec`, so before the heap starts.
    pub fn before_start(mut self, prepare: impl Fn() + Send + Sync + 'static) -> Self {
        let prepare = move || {
            prepare();
            Ok(())
        };
        // SAFETY: tests pass system calls and allocations, and the allocator is safe after `fork`.
        unsafe { self.command.pre_exec(prepare) };
        self
    }

    /// How the process ended. In another case's process, this gives `None`.
    pub fn outcome(mut self, body: impl FnOnce()) -> Option<Outcome> {
        if self.is_this_process == Some(true) {
            body();
            println!("{FINISHED}");
            std::process::exit(0);
        } else if self.is_this_process == Some(false) {
            return None;
        }
        let mut child = self.command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stderr = String::new();
        child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        let output = child.wait_with_output().unwrap();
        Some(Outcome {
            status: output.status,
            stderr,
            finished: String::from_utf8_lossy(&output.stdout).contains(FINISHED),
        })
    }

    /// Asserts that the body ran to its end, and passes what it printed as errors to `check`.
    pub fn run_and_check(self, body: impl FnOnce(), check: impl FnOnce(&str)) {
        if let Some(outcome) = self.outcome(body) {
            assert!(outcome.status.success() && outcome.finished, "{}\n{}", outcome.status, outcome.stderr);
            check(&outcome.stderr);
        }
    }

    pub fn run(self, body: impl FnOnce()) {
        self.run_and_check(body, |stderr| assert_eq!(stderr, ""));
    }
}

/// Runs `body` in a forked child, and returns how that ended. A child that hangs gets SIGALRM.
pub fn forked(body: impl FnOnce()) -> ExitStatus {
    // SAFETY: the child runs only `body`, and exits without returning to the test harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
        std::os::unix::process::ExitStatusExt::from_raw(status)
    }
}

/// A forked child that has done its work, and keeps its memory until this is dropped.
pub struct Sleeper(libc::pid_t);

impl Sleeper {
    /// Returns once `work` has ended in the child.
    pub fn after(work: impl FnOnce()) -> Self {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        // SAFETY: the child runs only `work`, and never returns to the test harness.
        let child = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
                let has_worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_ok();
                if has_worked && writer.write_all(&[1]).is_ok() {
                    libc::pause();
                }
                libc::_exit(1);
            }
            child
        };
        assert!(child > 0);
        let sleeper = Self(child);
        drop(writer);
        reader.read_exact(&mut [0]).expect("the child did its work");
        sleeper
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // SAFETY: the id is that of a child that nothing else waits for, and the status may be null.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), 0);
        }
    }
}

pub fn is_isolated() -> bool {
    std::env::var_os(CASE).is_some()
}
