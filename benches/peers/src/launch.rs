//! How the drivers build the allocators' binaries, and how they set jemalloc up for a service.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const JEMALLOC_SETTINGS: &str = "_RJEM_MALLOC_CONF";
/// jemalloc's tuning guide advises this for services. Without it, only calls return memory.
pub const JEMALLOC_BACKGROUND: &str = "background_thread:true";
/// The name of the thread that this setting starts.
pub const JEMALLOC_THREAD: &str = "jemalloc_bg_thd";

/// Makes `on-megablock-profile` take samples.
pub const SAMPLE: &str = "PEERS_SAMPLE";

/// Gives a workload's process a second thread, which allocates now and then.
pub const THREADED: &str = "PEERS_THREADED";

/// Builds these binaries, and returns their folder. Only those whose names say so get a profiler.
pub fn build<'a>(binaries: impl Iterator<Item = &'a str>, profile: &str) -> Result<PathBuf, Box<dyn Error>> {
    let this = std::env::current_exe()?;
    let target = this.ancestors().nth(2).ok_or("the runner is not in a target folder")?;
    let (with, without): (Vec<_>, Vec<_>) = binaries.partition(|binary| binary.ends_with("-profile"));
    for (binaries, features) in
        [(without, ""), (with, "profile")].into_iter().filter(|(all, _)| !all.is_empty())
    {
        run_cargo(&binaries, features, profile, target)?;
    }
    Ok(target.join(profile))
}

fn run_cargo(binaries: &[&str], features: &str, profile: &str, target: &Path) -> Result<(), Box<dyn Error>> {
    let status = Command::new(env!("CARGO"))
        .args([
            "build",
            "--profile",
            profile,
            "--features",
            features,
            "--manifest-path",
            concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"),
        ])
        .args(binaries.iter().flat_map(|binary| ["--bin", binary]))
        .arg("--target-dir")
        .arg(target)
        .status()?;
    status.success().then_some(()).ok_or("the build failed; it needs a C++ compiler, make and cmake".into())
}
