//! What the kernel says about this process. It shares no code with the crate.

use std::fs;
use std::io::Read;
use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Mapping {
    pub range: Range<usize>,
    pub page_size: usize,
    pub rss: usize,
    pub thp: usize,
    pub hugetlb: usize,
    pub flags: String,
}

fn kib(text: &str) -> usize {
    first_number(text) * 1024
}

fn first_number(text: &str) -> usize {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn mappings() -> Vec<Mapping> {
    let mut mappings = Vec::<Mapping>::new();
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        let (key, value) = line.split_once(' ').unwrap();
        match (key, mappings.last_mut()) {
            ("KernelPageSize:", Some(last)) => last.page_size = kib(value),
            ("Rss:", Some(last)) => last.rss = kib(value),
            ("AnonHugePages:", Some(last)) => last.thp = kib(value),
            ("Private_Hugetlb:" | "Shared_Hugetlb:", Some(last)) => last.hugetlb += kib(value),
            ("VmFlags:", Some(last)) => last.flags = value.into(),
            _ if key.ends_with(':') => {}
            _ => {
                let [start, end] = <[_; 2]>::from(key.split_once('-').unwrap())
                    .map(|hex| usize::from_str_radix(hex, 16).unwrap());
                mappings.push(Mapping { range: start..end, ..Mapping::default() });
            }
        }
    }
    mappings
}

pub fn mapping_at(addr: usize) -> Option<Mapping> {
    mappings().into_iter().find(|mapping| mapping.range.contains(&addr))
}

/// Whether a range lies in a mapping that has no pages and cannot be touched.
pub fn is_only_reserved(range: Range<usize>) -> bool {
    let is_empty = |found: &Mapping| found.rss + found.hugetlb == 0 && !found.flags.contains("rd");
    mapping_at(range.start).is_some_and(|found| found.range.end >= range.end && is_empty(&found))
}

/// The calls by which this thread has read from a file so far.
pub fn read_calls() -> usize {
    field("/proc/thread-self/io", "syscr:")
}

pub fn page_size_at(addr: usize) -> usize {
    mapping_at(addr).unwrap().page_size
}

/// Reads a short file onto the stack. A witness that allocates may change what it measures.
fn parse_file<T>(path: &str, parse: impl FnOnce(&str) -> T) -> T {
    let (mut file, mut text, mut len) = (fs::File::open(path).unwrap(), [0; 8192], 0);
    while let count @ 1.. = file.read(&mut text[len..]).unwrap() {
        len += count;
    }
    parse(str::from_utf8(&text[..len]).unwrap())
}

/// The number on the line that starts with `key`.
fn field(path: &str, key: &str) -> usize {
    parse_file(path, |text| first_number(text.lines().find_map(|line| line.strip_prefix(key)).unwrap()))
}

/// A size from `/proc/self/status`, such as `VmHWM:`.
pub fn status(key: &str) -> usize {
    field("/proc/self/status", key) * 1024
}

/// The process's anonymous memory, with hugetlb pages.
pub fn resident() -> usize {
    status("RssAnon:") + status("HugetlbPages:")
}

/// The bytes of a buffer's whole pages that are resident.
pub fn resident_in(buffer: &[u8]) -> usize {
    let page = mappings()[0].page_size;
    let whole = &buffer[buffer.as_ptr().align_offset(page)..];
    let mut states = vec![0u8; whole.len() / page];
    // SAFETY: the range is mapped, and the output has a byte for each of its pages.
    let result =
        unsafe { libc::mincore(whole.as_ptr().cast_mut().cast(), states.len() * page, states.as_mut_ptr()) };
    assert_eq!(result, 0);
    states.iter().filter(|&state| state & 1 == 1).count() * page
}

/// The written memory that no other process shares.
pub fn unshared() -> usize {
    field("/proc/self/smaps_rollup", "Private_Dirty:") * 1024
}

pub fn minor_faults() -> usize {
    parse_file("/proc/self/stat", |text| {
        text.rsplit(')').next().unwrap().split(' ').nth(8).unwrap().parse().unwrap()
    })
}

pub fn on_thp() -> usize {
    mappings().iter().map(|mapping| mapping.thp).sum()
}

pub fn thp_is_enabled() -> bool {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"))
}

/// 2 MiB, except on Arm kernels with larger pages.
pub fn thp_size() -> usize {
    const PATH: &str = "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size";
    if fs::exists(PATH).unwrap() { read_number(PATH) } else { 2 << 20 }
}

/// What a bound in whole hugepages is off by on such a kernel, for each of them. Elsewhere it is zero.
pub fn thp_excess() -> usize {
    thp_size() - (2 << 20)
}

/// Whether this share of the process lies on THPs. A heap's first half THP and its last one need not.
pub fn is_on_thp(percent: usize) -> bool {
    (on_thp() + thp_excess() * 3 / 2) * 100 >= resident() * percent
}

struct Thread {
    id: i32,
    name: String,
    blocked_signals: u64,
}

impl Thread {
    /// `None` means that the thread has ended.
    fn read(task: fs::DirEntry) -> Option<Self> {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let value = |key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim();
        Some(Self {
            id: value("Pid:").parse().unwrap(),
            name: value("Name:").into(),
            blocked_signals: u64::from_str_radix(value("SigBlk:"), 16).unwrap(),
        })
    }

    /// A helper blocks all signals from its start, but has its creator's name until it first runs.
    fn is_starting(&self) -> bool {
        // The kernel's workers for io_uring block all signals too.
        let is_named = self.name.starts_with("megablock") || self.name.starts_with("iou-");
        self.blocked_signals.count_ones() > 32 && !is_named
    }
}

/// Waits for threads that are starting, which can take long on a busy machine.
fn threads() -> Vec<Thread> {
    let mut threads = Vec::new();
    super::eventually("each new thread has its name", || {
        threads = fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(Thread::read).collect();
        !threads.iter().any(Thread::is_starting)
    });
    threads
}

/// The kernel's id of the heap's helper thread.
pub fn helper_thread() -> Option<i32> {
    threads().into_iter().find(|thread| thread.name == "megablock").map(|thread| thread.id)
}

pub fn has_helper_thread() -> bool {
    helper_thread().is_some()
}

/// Whether the helper has no work, and so sleeps through more than a tick.
pub fn is_helper_parked() -> bool {
    let id = helper_thread().expect("there is a helper");
    let sleeps = || {
        let status = fs::read_to_string(format!("/proc/self/task/{id}/status")).unwrap();
        let count =
            status.lines().find(|line| line.starts_with("voluntary_ctxt_switches:")).map(String::from);
        count.filter(|_| status.contains("State:\tS"))
    };
    // A parked helper may still wake to count threads. So this follows whole sleeps: a window that opened at any moment
    // could keep missing the long ones.
    (0..3).any(|_| {
        let (before, start) = (sleeps(), std::time::Instant::now());
        loop {
            std::thread::sleep(std::time::Duration::from_millis(10));
            let elapsed = start.elapsed();
            if before.is_none() || sleeps() != before {
                return false;
            }
            if elapsed.as_millis() >= 400 {
                return true;
            }
        }
    })
}

pub fn threads_named(prefix: &str) -> usize {
    threads().iter().filter(|thread| thread.name.starts_with(prefix)).count()
}

/// Unlike `has_helper_thread` this allocates nothing.
pub fn thread_count() -> usize {
    field("/proc/self/status", "Threads:")
}

/// The node that the page at `addr` lies on.
pub fn node_at(addr: usize) -> u32 {
    const NODE_OF_ADDRESS: usize = 3;
    let mut node = 0u32;
    // SAFETY: the output is live, and no node mask is asked for.
    let result = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut node, 0usize, 0usize, addr, NODE_OF_ADDRESS)
    };
    assert_eq!(result, 0);
    node
}

pub fn read_number(path: &str) -> usize {
    parse_file(path, |text| text.trim().parse().unwrap())
}

/// The major and the minor number.
pub fn kernel_version() -> [u32; 2] {
    parse_file("/proc/sys/kernel/osrelease", |text| {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit());
        [(); 2].map(|()| numbers.next().unwrap().parse().unwrap())
    })
}
