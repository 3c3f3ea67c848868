//! The kernel's settings and this process's limits. What cannot be read is left out.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};
use serde::Serialize;

use super::cgroup::{self, CgroupLimit};

pub const THP: &str = "/sys/kernel/mm/transparent_hugepage";

#[derive(Serialize)]
pub struct Facts {
    pub kernel: Option<String>,
    pub thp: Thp,
    pub hugetlb: Vec<Pool>,
    pub cgroup_limits: Vec<CgroupLimit>,
    /// `None` means that there is no limit.
    pub locked_memory_limit: Option<usize>,
    pub address_space_limit: Option<usize>,
    pub overcommit_memory: Option<usize>,
}

#[derive(Serialize)]
pub struct Thp {
    pub mode: Option<String>,
    /// The file that decides the mode.
    pub mode_file: PathBuf,
    pub defrag: Option<String>,
    pub page_bytes: Option<usize>,
    pub use_zero_page: Option<bool>,
    /// How often a fault or a collapse has had to compact memory, since the machine started.
    pub compaction_stalls: Option<usize>,
    /// The share of free memory that lies in blocks large enough for a THP.
    pub unfragmented_share: Option<f64>,
}

#[derive(Serialize)]
pub struct Pool {
    pub node: u32,
    pub page_bytes: usize,
    pub pages: usize,
    pub free_pages: usize,
    /// The file that sets `pages`.
    pub file: PathBuf,
}

pub fn number(path: impl AsRef<Path>) -> Option<usize> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The bracketed word of a line such as `always [madvise] never`.
fn choice(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.split_once('[')?.1.split_once(']')?.0.into())
}

/// The entries of a folder that are called `prefix`, a number and `suffix`, in order.
fn numbered(folder: impl AsRef<Path>, prefix: &str, suffix: &str) -> Vec<(u32, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let parse = |entry: fs::DirEntry| {
        Some((
            entry.file_name().to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?,
            entry.path(),
        ))
    };
    let mut found: Vec<_> = entries.filter_map(parse).collect();
    found.sort();
    found
}

/// Each line of `buddyinfo` names a zone in four words, and then counts its free blocks of each order.
fn unfragmented_share(thp_bytes: usize) -> Option<f64> {
    let (text, page) =
        (fs::read_to_string("/proc/buddyinfo").ok()?, sysconf(SysconfVar::PAGE_SIZE).ok()?? as usize);
    let (mut all, mut large) = (0, 0);
    for (order, count) in text.lines().flat_map(|line| line.split_whitespace().skip(4).enumerate()) {
        let bytes = count.parse::<usize>().ok()? * (page << order);
        all += bytes;
        large += if page << order >= thp_bytes { bytes } else { 0 };
    }
    (all > 0).then(|| large as f64 / all as f64)
}

fn thp() -> Thp {
    let page_bytes = number(format!("{THP}/hpage_pmd_size"));
    // Since Linux 6.8 each size can override the global mode.
    let own = page_bytes.map(|bytes| format!("{THP}/hugepages-{}kB/enabled", bytes >> 10));
    let mode_file = own
        .filter(|file| choice(file).is_some_and(|mode| mode != "inherit"))
        .unwrap_or(format!("{THP}/enabled"));
    Thp {
        mode: choice(&mode_file),
        mode_file: mode_file.into(),
        defrag: choice(format!("{THP}/defrag")),
        page_bytes,
        use_zero_page: number(format!("{THP}/use_zero_page")).map(|value| value != 0),
        compaction_stalls: fs::read_to_string("/proc/vmstat")
            .ok()
            .and_then(|text| text.lines().find_map(|line| line.strip_prefix("compact_stall ")?.parse().ok())),
        unfragmented_share: page_bytes.and_then(unfragmented_share),
    }
}

fn pools() -> Vec<Pool> {
    let mut nodes = numbered("/sys/devices/system/node", "node", "");
    if nodes.is_empty() {
        // A kernel without NUMA has only the global pools.
        nodes.push((0, "/sys/kernel/mm".into()));
    }
    let of_node = |(node, folder): (u32, PathBuf)| {
        numbered(folder.join("hugepages"), "hugepages-", "kB").into_iter().filter_map(move |(kib, folder)| {
            let file = folder.join("nr_hugepages");
            let (pages, free_pages) = (number(&file)?, number(folder.join("free_hugepages"))?);
            Some(Pool { node, page_bytes: kib as usize * 1024, pages, free_pages, file })
        })
    };
    nodes.into_iter().flat_map(of_node).collect()
}

fn limit(resource: Resource) -> Option<usize> {
    getrlimit(resource)
        .ok()
        .map(|(soft, _)| soft)
        .filter(|&soft| soft != RLIM_INFINITY)
        .map(|soft| soft as usize)
}

impl Facts {
    pub fn read() -> Self {
        Self {
            kernel: nix::sys::utsname::uname().ok().map(|name| name.release().to_string_lossy().into()),
            thp: thp(),
            hugetlb: pools(),
            cgroup_limits: cgroup::limits(),
            locked_memory_limit: limit(Resource::RLIMIT_MEMLOCK),
            address_space_limit: limit(Resource::RLIMIT_AS),
            overcommit_memory: number("/proc/sys/vm/overcommit_memory"),
        }
    }

    pub fn kernel_is_before(&self, version: [u32; 2]) -> bool {
        let numbers = self
            .kernel
            .iter()
            .flat_map(|release| release.split(['.', '-']))
            .map_while(|part| part.parse().ok());
        let numbers: Vec<u32> = numbers.collect();
        numbers.len() >= 2 && numbers[..2] < version[..]
    }
}

/// What the machine has available, or the lowest cgroup limit if that is less.
pub fn free_memory() -> Option<usize> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let available =
        meminfo.lines().find_map(|line| megablock::__cli::parse_size(line.strip_prefix("MemAvailable:")?));
    cgroup::limits()
        .iter()
        .filter(|limit| limit.page_bytes.is_none())
        .map(|limit| limit.bytes)
        .chain(available)
        .min()
}
