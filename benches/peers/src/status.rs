//! A process's memory and threads, as `/proc` reports them.

pub struct Memory {
    /// The kernel keeps no peak for hugetlb pages.
    pub peak_without_hugetlb: u64,
    /// With hugetlb pages.
    pub resident: u64,
}

impl Memory {
    pub fn of(process: &str) -> Option<Self> {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        let bytes = |key: &str| {
            let kib = status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?;
            Some(kib.parse::<u64>().ok()? * 1024)
        };
        Some(Self {
            peak_without_hugetlb: bytes("VmHWM:")?,
            resident: bytes("VmRSS:")? + bytes("HugetlbPages:").unwrap_or(0),
        })
    }
}

/// Whether one of the process's threads has this name.
pub fn has_thread(process: &str, name: &str) -> bool {
    let mut threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    threads.any(|thread| {
        std::fs::read_to_string(thread.path().join("comm")).is_ok_and(|its| its.trim_end() == name)
    })
}
