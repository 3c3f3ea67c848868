//! `megablock run`: becomes another program, with `libmegablock_malloc.so` preloaded.
//!
//! There is no second process, so the exit status, signals and the terminal need no passing on.

mod elf;
mod inherited;
mod library;
mod node;
mod program;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use megablock::__cli::text;
use megablock::Backing;

use crate::output::{Failure, Output};
use crate::values::pages_argument;

/// The statuses that a shell gives.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Options {
    /// The backing to try first: thp, 2m, 1g or small [default: thp]
    #[arg(long, value_parser = pages_argument)]
    pages: Option<Backing>,
    /// Take all memory from this NUMA node, and run on its CPUs
    #[arg(long, value_name = "N", value_parser = node::argument)]
    node: Option<u32>,
    /// Print the heap's statistics when the program exits
    #[arg(long)]
    stats: bool,
    /// Write a heap profile for pprof when the program exits. Programs that it starts write FILE.PID
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// libmegablock_malloc.so [default: the one beside this command, in ../lib, /usr/local/lib or /usr/lib]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns only if the program has not started.
pub fn run(options: &Options, output: Output) -> Result<ExitCode, Failure> {
    let name = Path::new(&options.command[0]);
    let refuse = |status: u8, why: String| {
        output.fail(&format!("cannot run {}: {why}", name.display()).into());
        Ok(status.into())
    };
    let library = library::find(options.library.as_deref())?;
    let path = match which::which(name) {
        Ok(path) => path,
        Err(_) if name.components().count() > 1 && name.exists() => {
            return refuse(CANNOT_RUN, "it is no executable file".into());
        }
        Err(_) if name.exists() => {
            return refuse(NOT_FOUND, format!("it is not in PATH; try ./{}", name.display()));
        }
        Err(_) => return refuse(NOT_FOUND, "there is no such program".into()),
    };
    if let Err(why) = program::examine(&path, &library.elf) {
        return refuse(CANNOT_RUN, why);
    }
    let mut command = Command::new(path);
    command.arg0(name).args(&options.command[1..]).env("LD_PRELOAD", library.before_other_preloads());
    // Python keeps small objects in mappings of its own, which get no hugepages and show in no profile.
    if std::env::var_os("PYTHONMALLOC").is_none() {
        command.env("PYTHONMALLOC", "malloc");
    }
    if let Some(pages) = options.pages {
        command.env("MEGABLOCK_PAGES", pages.name());
        empty_pool(pages, options.node).into_iter().for_each(|warning| output.complain(warning));
    }
    if options.stats {
        command.env("MEGABLOCK_STATS", "1");
    }
    if let Some(file) = &options.profile {
        command.env("MEGABLOCK_PROFILE", profile_path(file)?);
        command.env("MEGABLOCK_MAIN_PID", std::process::id().to_string());
    }
    options.node.map(node::bind).transpose()?;
    inherited::keep_sigpipe(&mut command);
    refuse(CANNOT_RUN, command.exec().to_string())
}

/// The program may change its folder before it starts another.
fn profile_path(file: &Path) -> Result<PathBuf, Failure> {
    let path = std::path::absolute(file)?;
    let refusal =
        |why: &dyn std::fmt::Display| format!("cannot write a profile to {}: {why}", file.display());
    if path.to_str().is_none_or(|text| text.ends_with('/')) || path.is_dir() {
        return Err(refusal(&"name a file, in UTF-8").into());
    }
    let target = if path.exists() { path.clone() } else { path.with_file_name(".") };
    nix::unistd::access(&target, nix::unistd::AccessFlags::W_OK).map_err(|error| refusal(&error.desc()))?;
    Ok(path)
}

/// The heap would fall back, and only its statistics would say so.
fn empty_pool(pages: Backing, node: Option<u32>) -> Option<String> {
    let pool = match pages {
        Backing::Huge1G => "hugepages/hugepages-1048576kB",
        Backing::Huge2M => "hugepages/hugepages-2048kB",
        _ => return None,
    };
    let machine = Path::new("/sys/kernel/mm");
    let folder = node.map_or(machine.into(), node::folder);
    let has = |folder: &Path, file| text(&folder.join(pool), file).is_some_and(|count| count != "0");
    (!has(&folder, "free_hugepages") && !has(machine, "nr_overcommit_hugepages")).then(|| {
        format!(
            "no {pages} page is free, so the heap will fall back; `megablock doctor` says how to reserve some"
        )
    })
}
