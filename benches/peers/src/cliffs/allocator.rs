//! An allocator under test, and how one run of a pattern on it is measured.

use std::error::Error;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use crate::figures::{Figures, GLIBC, PEERS};
use crate::pattern::{MIB, Pattern};
use crate::usage;

#[derive(Clone)]
pub struct Allocator {
    pub name: String,
    /// glibc needs none.
    library: Option<PathBuf>,
}

/// The peers, and then the libraries that are judged.
pub fn arrange(mut libraries: Vec<Allocator>) -> Result<Vec<Allocator>, String> {
    let mut all = vec![Allocator { name: PEERS[GLIBC].into(), library: None }];
    for name in &PEERS[GLIBC + 1..] {
        let Some(index) = libraries.iter().position(|library| library.name == *name) else {
            return Err(format!("the peer {name} is missing; add --library {name}=FILE"));
        };
        all.push(libraries.remove(index));
    }
    all.extend(libraries);
    Ok(all)
}

/// The loader only warns of a library that it cannot preload, which would leave glibc in its place.
pub fn check_preload() -> Result<(), Box<dyn Error>> {
    let Ok(library) = env::var("LD_PRELOAD") else {
        return Ok(());
    };
    if let Ok(file) = fs::canonicalize(&library)
        && !fs::read_to_string("/proc/self/maps")?.contains(&*file.to_string_lossy())
    {
        return Err(format!("{library} was not preloaded; it must be a shared library").into());
    }
    Ok(())
}

impl Allocator {
    /// Parses `NAME=FILE`.
    pub fn parse(argument: &str) -> Result<Self, String> {
        let (name, file) = argument.split_once('=').ok_or("it must be NAME=FILE")?;
        let file = fs::canonicalize(file).map_err(|error| format!("cannot find {file}: {error}"))?;
        Ok(Self { name: name.into(), library: Some(file) })
    }

    /// Runs the pattern in a child. A child that fails has no figures.
    pub fn measure(&self, pattern: &Pattern) -> io::Result<Option<Figures>> {
        let mut command = Command::new("/proc/self/exe");
        command.arg("--pattern").arg(pattern.seed.to_string()).arg("--figures-only");
        command.env_remove("LD_PRELOAD").stdout(Stdio::piped());
        if let Some(library) = &self.library {
            command.env("LD_PRELOAD", library);
        }
        if let Some(limit) = pattern.limit {
            command.env("MEGABLOCK_LIMIT", format!("{}M", limit / MIB));
        }
        let mut child = command.spawn()?;
        let output = io::read_to_string(child.stdout.take().expect("the output is piped"))?;
        let (status, resources) = usage::wait(child.id() as libc::pid_t)?;
        let numbers: Vec<u64> = output.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        if let [peak, overhead_micros] = numbers[..]
            && status.success()
        {
            let micros = usage::cpu_micros(&resources).saturating_sub(overhead_micros);
            return Ok(Some(Figures { micros, peak }));
        }
        eprintln!("seed {} failed on {}: {status}", pattern.seed, self.name);
        Ok(None)
    }
}
