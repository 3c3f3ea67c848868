//! `MEGABLOCK_PROFILE`: samples from the start of the program, and writes the profile when it exits.
#![allow(unsafe_code, reason = "registers a constructor")]

use std::ffi::{CString, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{DEFAULT_INTERVAL, INTERVALS};
use crate::settings::{self, names, parse_size, parse_switch};
use crate::sys::{process, report};

static INTERVAL: OnceLock<usize> = OnceLock::new();
static OUTPUT: OnceLock<Output> = OnceLock::new();

/// It runs after the heap's own constructor.
#[used]
#[unsafe(link_section = ".init_array.00210")]
static CONSTRUCTOR: extern "C" fn() = on_load;

/// A linker drops an object file that nothing refers to, with its constructors.
#[cfg(feature = "malloc")]
pub(crate) fn keep_linked() {
    std::hint::black_box(&CONSTRUCTOR);
}

pub(super) fn interval() -> usize {
    INTERVAL.get().copied().unwrap_or(DEFAULT_INTERVAL)
}

struct Output {
    /// The current folder at the start, which the program may leave.
    folder: PathBuf,
    /// Each `%p` stands for the id of the process.
    pattern: String,
    first_process: u32,
}

impl Output {
    fn path(&self) -> PathBuf {
        let id = std::process::id();
        let mut path = OsString::from(self.folder.join(self.pattern.replace("%p", &id.to_string())));
        // A child must not replace its parent's profile.
        if id != self.first_process && !self.pattern.contains("%p") {
            path.push(format!(".{id}"));
        }
        path.into()
    }
}

extern "C" fn on_load() {
    super::stack_bounds::on_load();
    let parse = |text: &str| parse_size(text).filter(|bytes| INTERVALS.contains(bytes));
    settings::read(names::PROFILE_INTERVAL, parse, "a size from 4K to 1T, such as 512K")
        .map(|bytes| INTERVAL.set(bytes));
    // `1` is more likely meant as a switch than as a file's name.
    let parse =
        |text: &str| parse_switch(text).map_or(Some(Some(text.into())), |is_on| (!is_on).then_some(None));
    let Some(Some(pattern)) = settings::read(names::PROFILE, parse, "the name of a file, such as heap.pb.gz")
    else {
        return;
    };
    let folder = std::env::current_dir().unwrap_or_default();
    let first_process = settings::read(names::MAIN_PID, |text| text.parse().ok(), "the id of a process");
    let first_process = first_process.unwrap_or_else(std::process::id);
    let output = OUTPUT.get_or_init(|| Output { folder, pattern, first_process });
    // Nobody should learn of a wrong path only after a long run.
    match check_writable(&output.path()).and_then(|()| super::start()) {
        Ok(()) => process::at_exit(on_exit),
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            report::warn(format_args!("ignoring MEGABLOCK_PROFILE: {error}"))
        }
        Err(error) => report::warn(format_args!(
            "ignoring MEGABLOCK_PROFILE: {error}: cannot write {:?}",
            output.path()
        )),
    }
}

/// It creates nothing, so that a process that is killed leaves no empty file, and an old profile stays.
fn check_writable(path: &Path) -> io::Result<()> {
    if path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(io::Error::new(ErrorKind::IsADirectory, "it must name a file, not a folder"));
    }
    let target = if path.exists() { path.into() } else { path.with_file_name(".") };
    let target = CString::new(target.as_os_str().as_bytes())?;
    // SAFETY: the path is a live C string.
    if unsafe { libc::access(target.as_ptr(), libc::W_OK) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

extern "C" fn on_exit() {
    let (Some(path), mut profile) = (OUTPUT.get().map(Output::path), Vec::new()) else { return };
    if let Err(error) = super::dump(&mut profile).and_then(|()| std::fs::write(&path, profile)) {
        report::warn(format_args!("the heap profile is lost: {error}: cannot write {path:?}"));
    }
}
