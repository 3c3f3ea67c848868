//! The allocators and their settings, and how one run is measured.

use std::error::Error;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use megablock_peers::callgrind;
use megablock_peers::launch::{self, JEMALLOC_BACKGROUND, JEMALLOC_SETTINGS, JEMALLOC_THREAD};
use megablock_peers::status::{Memory, has_thread};
use megablock_peers::workloads::{Measure, Workload};

pub const OTHER: &str = "megablock-other";

#[derive(Clone, Copy, PartialEq)]
enum Binary {
    /// One of this package's binaries.
    Built(&'static str),
    Given(&'static Path),
}

pub struct Contender {
    pub name: &'static str,
    binary: Binary,
    setting: Option<(&'static str, &'static str)>,
    needs_pool: bool,
    /// The dynamic loader of another glibc, which lies beside that glibc's libraries.
    loader: Option<&'static Path>,
}

const fn plain(name: &'static str, binary: &'static str) -> Contender {
    Contender { name, binary: Binary::Built(binary), setting: None, needs_pool: false, loader: None }
}

pub const ALL: &[Contender] = &[
    plain("megablock", "on-megablock"),
    plain("mimalloc", "on-mimalloc"),
    plain("glibc", "on-glibc"),
    Contender {
        setting: Some(("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")),
        ..plain("glibc-thp", "on-glibc")
    },
    plain("jemalloc", "on-jemalloc"),
    Contender { setting: Some((JEMALLOC_SETTINGS, "thp:always")), ..plain("jemalloc-thp", "on-jemalloc") },
    plain("rpmalloc", "on-rpmalloc"),
    plain("rusty_alloc", "on-rusty-alloc"),
    plain("snmalloc", "on-snmalloc"),
    plain("tcmalloc", "on-tcmalloc"),
    Contender {
        setting: Some(("MEGABLOCK_PAGES", "2m")),
        needs_pool: true,
        ..plain("megablock-2m", "on-megablock")
    },
    Contender {
        setting: Some(("MEGABLOCK_PAGES", "1g")),
        needs_pool: true,
        ..plain("megablock-1g", "on-megablock")
    },
    plain("megablock-profile", "on-megablock-profile"),
    Contender { setting: Some((launch::SAMPLE, "1")), ..plain("megablock-sampling", "on-megablock-profile") },
    Contender {
        setting: Some((JEMALLOC_SETTINGS, "abort_conf:true,prof:true")),
        ..plain("jemalloc-sampling", "on-jemalloc-profile")
    },
];

#[derive(Clone, Copy)]
pub struct Sample {
    /// Under callgrind, the instructions instead.
    pub nanos: u64,
    pub peak: u64,
    pub last: u64,
    /// Resident bytes over time. It is zero where the run was not watched.
    pub mean: u64,
    pub checksum: u64,
}

impl Sample {
    pub fn best_of(self, other: Self) -> Self {
        Self {
            nanos: self.nanos.min(other.nanos),
            peak: self.peak.min(other.peak),
            last: self.last.min(other.last),
            mean: self.mean.min(other.mean),
            // It differs from run to run only where it is a latency.
            checksum: self.checksum.min(other.checksum),
        }
    }
}

/// Builds the contenders' binaries, and returns their folder.
pub fn build(contenders: &[&Contender], profile: &str) -> Result<PathBuf, Box<dyn Error>> {
    let built = contenders.iter().filter_map(|contender| match contender.binary {
        Binary::Built(name) => Some(name),
        Binary::Given(_) => None,
    });
    launch::build(built, profile)
}

impl Contender {
    /// Another build of `on-megablock`.
    pub fn other(file: &Path) -> Result<Self, String> {
        let file = file.canonicalize().map_err(|error| format!("cannot find {}: {error}", file.display()))?;
        Ok(Self { binary: Binary::Given(Box::leak(file.into())), ..plain(OTHER, "") })
    }

    /// `on-glibc` on the glibc whose dynamic loader this is.
    pub fn other_glibc(loader: &Path) -> Result<Self, String> {
        let loader =
            loader.canonicalize().map_err(|error| format!("cannot find {}: {error}", loader.display()))?;
        Ok(Self { loader: Some(Box::leak(loader.into())), ..plain("glibc-other", "on-glibc") })
    }

    pub fn has_profiler(&self) -> bool {
        matches!(self.binary, Binary::Built(name) if name.ends_with("-profile"))
    }

    pub fn runs_by_default(&self) -> bool {
        !self.needs_pool && !self.has_profiler()
    }

    fn wants_background_thread(&self, workload: &Workload) -> bool {
        workload.measure == Measure::Service && self.binary == Binary::Built("on-jemalloc")
    }

    fn path(&self, binaries: &Path) -> PathBuf {
        match self.binary {
            Binary::Built(name) => binaries.join(name),
            Binary::Given(file) => file.into(),
        }
    }

    /// Drops the binary from the page cache. How a file was written affects how much of it a fault
    /// maps, so a copy would otherwise have more resident memory than the linker's output.
    pub fn uncache(&self, binaries: &Path) -> std::io::Result<()> {
        let file = File::open(self.path(binaries))?;
        file.sync_all()?;
        // SAFETY: the call takes no pointers, and the file is open.
        match unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) } {
            0 => Ok(()),
            code => Err(std::io::Error::from_raw_os_error(code)),
        }
    }

    fn command(&self, binaries: &Path, workload: &Workload) -> Command {
        let program = self.path(binaries);
        let mut command = Command::new(self.loader.unwrap_or(&program));
        if let Some(libraries) = self.loader.and_then(Path::parent) {
            command.arg("--library-path").arg(libraries).arg(&program);
        }
        command.arg(workload.name).envs(self.setting).stdout(Stdio::piped());
        if self.wants_background_thread(workload) {
            let others = self.setting.map_or(String::new(), |(_, value)| format!(",{value}"));
            command.env(JEMALLOC_SETTINGS, format!("{JEMALLOC_BACKGROUND}{others}"));
        }
        command
    }

    /// Runs a workload under callgrind.
    pub fn count_instructions(&self, binaries: &Path, workload: &Workload) -> Result<Sample, Box<dyn Error>> {
        let mut command = callgrind::command();
        let (count, output) =
            callgrind::count(command.arg(self.path(binaries)).arg(workload.name).envs(self.setting))?;
        let checksum = output.split_whitespace().last().unwrap_or_default().parse()?;
        Ok(Sample { nanos: count, peak: 0, last: 0, mean: 0, checksum })
    }

    /// How often resident memory is sampled. Watching takes a little of a core, so only hugetlb and
    /// services are watched.
    fn sampling_period(&self, workload: &Workload) -> Option<Duration> {
        let of_service = (workload.measure == Measure::Service).then_some(100);
        self.needs_pool.then_some(5).or(of_service).map(Duration::from_millis)
    }

    pub fn run(
        &self,
        binaries: &Path,
        workload: &Workload,
        threads: Option<usize>,
        is_threaded: bool,
    ) -> Result<Sample, Box<dyn Error>> {
        let name = workload.name;
        let mut command = self.command(binaries, workload);
        command.args(threads.map(|count| count.to_string()));
        if is_threaded && workload.measure == Measure::Service {
            command.env(launch::THREADED, "1");
        }
        let mut child = command.spawn().map_err(|error| format!("cannot start {}: {error}", self.name))?;
        let (process, mut watched) = (child.id().to_string(), Vec::new());
        let mut lacks_thread = self.wants_background_thread(workload);
        while let Some(period) = self.sampling_period(workload)
            && child.try_wait()?.is_none()
        {
            watched.extend(Memory::of(&process).map(|memory| memory.resident));
            lacks_thread = lacks_thread && !has_thread(&process, JEMALLOC_THREAD);
            std::thread::sleep(period);
        }
        let output = child.wait_with_output()?;
        let figures = String::from_utf8(output.stdout)?
            .split_whitespace()
            .map(str::parse)
            .collect::<Result<Vec<u64>, _>>()?;
        let [nanos, peak, last, checksum] = figures[..] else {
            return Err(format!("{name} failed on {}: {}", self.name, output.status).into());
        };
        if lacks_thread {
            return Err(format!("{} ran {name} without its background thread", self.name).into());
        }
        let mean = watched.iter().sum::<u64>() / watched.len().max(1) as u64;
        Ok(Sample { nanos, peak: watched.into_iter().fold(peak.max(last), u64::max), last, mean, checksum })
    }
}
