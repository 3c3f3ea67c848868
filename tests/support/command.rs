//! Runs the `megablock` command.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsRawFd;
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::Value;

/// The exit status, the output and the errors of a run.
pub fn megablock(arguments: &[&str]) -> (i32, String, String) {
    run(command().args(arguments))
}

pub fn command() -> Command {
    Command::new(env!("CARGO_BIN_EXE_megablock"))
}

pub fn run(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

/// The JSON of a run that must succeed.
pub fn megablock_json(arguments: &[&str]) -> Value {
    let (status, stdout, stderr) = megablock(&[arguments, &["--json"]].concat());
    assert_eq!((status, &*stderr), (0, ""), "{stdout}");
    serde_json::from_str(&stdout).unwrap()
}

/// The values of one key in each object of an array.
pub fn column<'a>(array: &'a Value, key: &str) -> Vec<&'a Value> {
    array.as_array().unwrap().iter().map(|object| &object[key]).collect()
}

/// A run in the background. It is killed on drop.
pub struct Running(Child, BufReader<ChildStderr>);

impl Running {
    pub fn start(arguments: &str) -> Self {
        let mut child = command()
            .args(arguments.split_whitespace())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let errors = BufReader::new(child.stderr.take().unwrap());
        Self(child, errors)
    }

    /// Reads standard error up to a line that has `text`.
    pub fn await_line(&mut self, text: &str) -> String {
        let mut seen = String::new();
        while !seen.contains(text) {
            let mut pipe =
                libc::pollfd { fd: self.1.get_ref().as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: the entry is live.
            let has_more = !self.1.buffer().is_empty() || unsafe { libc::poll(&raw mut pipe, 1, 60_000) } > 0;
            assert!(has_more && self.1.read_line(&mut seen).unwrap() > 0, "no {text:?} came, only: {seen}");
        }
        seen
    }

    /// Waits for the first line of output, and discards what came with it.
    pub fn first_line(&mut self) -> String {
        let line = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next();
        line.unwrap_or_else(|| panic!("{}", self.await_line("\n"))).unwrap()
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been waited for.
        assert_eq!(unsafe { libc::kill(self.id() as i32, signal) }, 0);
    }

    /// As for `megablock`. The output must fit a pipe.
    pub fn finish(mut self) -> (i32, String, String) {
        super::eventually("the command ends", || self.0.try_wait().unwrap().is_some());
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.0.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
        self.1.read_to_string(&mut stderr).unwrap();
        (self.0.wait().unwrap().code().unwrap(), stdout, stderr)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Compiles a library that `megablock run` accepts, and that leaves every call to glibc.
pub fn forwarding_malloc(folder: &std::path::Path) -> std::path::PathBuf {
    let source = "void *__libc_malloc(unsigned long); void *malloc(unsigned long size) { return __libc_malloc(size); }";
    let (build, name) = (tempfile::tempdir_in(folder).unwrap(), "libmegablock_malloc.so");
    std::fs::write(build.path().join("malloc.c"), source).unwrap();
    let flags = ["-shared", "-fPIC", "malloc.c", "-o", name];
    assert!(Command::new("cc").args(flags).current_dir(&build).status().unwrap().success());
    // Test processes may run side by side, so the library is replaced in one step.
    std::fs::rename(build.path().join(name), folder.join(name)).unwrap();
    folder.canonicalize().unwrap().join(name)
}
