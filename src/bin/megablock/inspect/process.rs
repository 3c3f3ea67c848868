//! Another process, read through `/proc` while it may exit, run a new program or lose threads.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

use super::numa_maps::NumaMaps;
use super::smaps;
use super::tally::Tally;
use crate::output::Failure;

/// A read starts again if an `exec` or a thread's exit cuts it short.
const ATTEMPTS: usize = 100;
const RETRY_PAUSE: Duration = Duration::from_millis(2);

pub struct Process {
    pid: i32,
    /// An open `/proc/PID` stays with its process, even after another has taken the id.
    folder: File,
}

pub struct Sample {
    pub pid: i32,
    pub command: String,
    pub is_kernel_thread: bool,
    pub tally: Tally,
}

fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

/// Gives `None` if the file, or its thread, does not exist.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_gone(&error) => Ok(None),
        result => result.map(Some),
    }
}

fn explain(pid: i32, error: &io::Error) -> Failure {
    let cause = if error.kind() == ErrorKind::PermissionDenied {
        "permission denied; run this as root (with CAP_SYS_PTRACE), or as the process's user if it is dumpable"
    } else if !is_gone(error) {
        &error.to_string()
    } else if Path::new("/proc/self").exists() {
        "no such process is visible; find its id with `pgrep NAME`, in the same container as this command"
    } else {
        "/proc is not mounted; run `mount -t proc proc /proc`"
    };
    format!("cannot inspect process {pid}: {cause}").into()
}

fn has_flag(stat: &Stat, flag: StatFlags) -> bool {
    stat.flags & flag.bits() != 0
}

impl Process {
    /// Takes the id of a process, or of any of its threads.
    pub fn open(id: i32) -> Result<Self, Failure> {
        let open = |pid| File::open(format!("/proc/{pid}")).map(|folder| Self { pid, folder });
        let process = open(id).and_then(|thread| match thread.group_id()? {
            pid if pid == id => Ok(thread),
            pid => open(pid),
        });
        process.map_err(|error| explain(id, &error))
    }

    fn file(&self, path: &str) -> io::Result<File> {
        Ok(openat(&self.folder, path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.into())
    }

    fn group_id(&self) -> io::Result<i32> {
        // The thread's name need not be UTF-8, which `procfs_core` demands of this file.
        for line in BufReader::new(self.file("status")?).split(b'\n') {
            if let Some(id) = String::from_utf8_lossy(&line?).strip_prefix("Tgid:") {
                return id.trim().parse().map_err(io::Error::other);
            }
        }
        Err(io::Error::other("its status has no Tgid"))
    }

    /// The main thread's state, unless the process has exited.
    fn stat(&self) -> io::Result<Option<Stat>> {
        let mut text = Vec::new();
        if unless_gone(self.file("stat").and_then(|mut file| io::copy(&mut file, &mut text)))?.is_none() {
            return Ok(None);
        }
        let stat = Stat::from_read(&text[..]).map_err(io::Error::other)?;
        // A main thread that has exited is a zombie even while the others run.
        Ok((stat.num_threads > 1 || !has_flag(&stat, StatFlags::PF_EXITING)).then_some(stat))
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.stat(), Ok(None))
    }

    /// Gives `None` once the process has exited.
    pub fn sample(&self) -> Result<Option<Sample>, Failure> {
        self.try_sample().map_err(|error| explain(self.pid, &error))
    }

    fn try_sample(&self) -> io::Result<Option<Sample>> {
        let mut is_exiting = false;
        for _ in 0..ATTEMPTS {
            let Some(stat) = self.stat()? else { return Ok(None) };
            let is_kernel_thread = has_flag(&stat, StatFlags::PF_KTHREAD);
            if let Some(tally) = if is_kernel_thread { Some(Tally::default()) } else { self.tally()? } {
                return Ok(Some(Sample { pid: self.pid, command: stat.comm, is_kernel_thread, tally }));
            }
            is_exiting = has_flag(&stat, StatFlags::PF_EXITING);
            std::thread::sleep(RETRY_PAUSE);
        }
        // The last thread of a large process can take seconds to free its memory.
        if is_exiting { Ok(None) } else { Err(io::Error::other("it keeps starting new programs; try again")) }
    }

    /// Reads the memory through the first thread that still has it.
    fn tally(&self) -> io::Result<Option<Tally>> {
        // The list may be another process's by now. Then none of its threads is found in `folder`.
        let threads = unless_gone(fs::read_dir(format!("/proc/{}/task", self.pid)))?;
        for thread in threads.into_iter().flatten().map_while(Result::ok) {
            if let Some(Some(tally)) = unless_gone(self.tally_through(&thread.file_name().to_string_lossy()))?
            {
                return Ok(Some(tally));
            }
        }
        Ok(None)
    }

    fn tally_through(&self, thread: &str) -> io::Result<Option<Tally>> {
        let smaps = self.file(&format!("task/{thread}/smaps"))?;
        // A kernel without NUMA has no such file.
        let numa_file = unless_gone(self.file(&format!("task/{thread}/numa_maps")))?;
        let mappings = smaps::read(BufReader::new(&smaps))?;
        let numa_maps = numa_file.as_ref().map(|file| NumaMaps::read(BufReader::new(file))).transpose()?;
        // Once the address space is gone, these files end early with no error, and are empty when read again.
        let is_whole = numa_file.as_ref().is_none_or(is_readable) && is_readable(&smaps);
        Ok(is_whole.then(|| Tally::new(&mappings, numa_maps.as_ref())))
    }
}

fn is_readable(file: &File) -> bool {
    file.read_exact_at(&mut [0], 0).is_ok()
}
