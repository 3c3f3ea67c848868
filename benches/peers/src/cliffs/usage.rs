//! What the kernel reports of a process's time and memory.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{fs, io, mem};

/// What a pattern's process measures of itself.
#[derive(Default)]
pub struct Usage {
    /// Resident bytes.
    pub peak: u64,
    /// The CPU time that the measuring took, which is not the allocator's.
    pub overhead_micros: u64,
}

fn read_bytes(file: &str, key: &str) -> io::Result<u64> {
    let text = fs::read_to_string(file)?;
    let kib = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
    kib.map(|kib: u64| kib * 1024).ok_or_else(|| io::Error::other(format!("{file} has no {key}")))
}

/// Unlike `ru_maxrss`, this does not include the peak of the process that called `exec`.
pub fn own_peak() -> io::Result<u64> {
    read_bytes("/proc/self/status", "VmHWM:")
}

fn thread_micros() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000) as u64
}

/// The memory of this process and these children now. A page that they share counts once.
pub fn of_family(children: &[libc::pid_t]) -> io::Result<Usage> {
    let start = thread_micros();
    let mut peak = read_bytes("/proc/self/smaps_rollup", "Pss:")?;
    for child in children {
        peak += read_bytes(&format!("/proc/{child}/smaps_rollup"), "Pss:")?;
    }
    Ok(Usage { peak, overhead_micros: thread_micros() - start })
}

/// Reaps a child. Its resources include those of the children that it has reaped.
pub fn wait(child: libc::pid_t) -> io::Result<(ExitStatus, libc::rusage)> {
    let mut status = 0;
    // SAFETY: `rusage` holds only integers.
    let mut resources = unsafe { mem::zeroed() };
    // SAFETY: both pointers are valid places for the results.
    if unsafe { libc::wait4(child, &mut status, 0, &mut resources) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok((ExitStatus::from_raw(status), resources))
}

/// User and system time.
pub fn cpu_micros(resources: &libc::rusage) -> u64 {
    let micros = |time: libc::timeval| (time.tv_sec * 1_000_000 + time.tv_usec) as u64;
    micros(resources.ru_utime) + micros(resources.ru_stime)
}
