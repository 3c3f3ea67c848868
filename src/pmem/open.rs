//! Opens a target: first all that can refuse it, and then all that changes it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::cpu::Flush;
use super::durability::{Doubt, Durability};
use super::identity::Identity;
use super::mapping::{Mapping, MappingKind, takes_map_sync};
use super::{Error, ErrorKind, Target, TargetKind, page_cache, stack};
use crate::dma::sysfs;
use crate::storage::{self, preflight};

/// How to open a [`Target`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TargetOptions {
    size: Option<u64>,
    allows_volatile: bool,
    allows_unknown: bool,
}

/// A target that has passed every check, is locked, and has not been changed.
struct Checked {
    file: File,
    is_devdax: bool,
    /// Its length now, and the one that it is to have.
    held: u64,
    len: u64,
    doubt: Option<Doubt>,
}

fn failed(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Storage, format_args!("open the target {}", path.display()), problem)
}

fn failed_by(path: &Path, source: impl crate::failure::Cause) -> Error {
    failed(path, &source).caused_by(source)
}

impl TargetOptions {
    /// Creates a file that is missing, and extends one that is shorter, to this size. It never cuts one.
    pub fn size(self, size: u64) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Accepts a target of [`Unknown`](Durability::Unknown) durability, such as a file on NFS, and still refuses
    /// a volatile one. Its clients are told so.
    pub fn allow_unknown_durability(self, allows_unknown: bool) -> Self {
        Self { allows_unknown, ..self }
    }

    /// Accepts a target of any durability, even a [`Volatile`](Durability::Volatile) one such as a file on tmpfs.
    /// Its clients are told so.
    pub fn allow_volatile(self, allows_volatile: bool) -> Self {
        Self { allows_volatile, ..self }
    }

    /// Opens a devdax device, a file or a block device. Once this has succeeded, all that the target shows
    /// is on its disk. A failure leaves no file created or grown.
    ///
    /// # Errors
    ///
    /// If it is missing, empty, not known to be durable, in use, or on a disk with no room for it.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Target, Error> {
        let path = path.as_ref();
        let is_new = self.check_new(path)?;
        let file = open_file(path, is_new).map_err(|error| self.explain(path, error))?;
        let checked = file
            .try_clone()
            .map_err(|error| failed_by(path, error))
            .and_then(|file| self.check_file(file, path));
        checked
            .and_then(|checked| checked.into_target(path).map_err(|error| failed_by(path, error)))
            .inspect_err(|_| _ = is_new.then(|| preflight::remove_own(&file, path)))
    }

    /// Makes the checks of [`open`](Self::open), and changes nothing.
    ///
    /// # Errors
    ///
    /// As for `open`.
    pub fn check(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        if !self.check_new(path)? {
            self.check_file(open_file(path, false).map_err(|error| self.explain(path, error))?, path)?;
        }
        Ok(())
    }

    fn explain(&self, path: &Path, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::NotFound if self.size.is_none() => {
                failed_by(path, error).advising("give a size to create it")
            }
            io::ErrorKind::ResourceBusy => failed(path, preflight::DEVICE_IN_USE).caused_by(error),
            _ => failed_by(path, error),
        }
    }

    /// Returns whether the file is to be created, and if so checks its folder.
    fn check_new(&self, path: &Path) -> Result<bool, Error> {
        if preflight::is_mistyped_device(path) {
            return Err(failed(path, preflight::NO_SUCH_DEVICE));
        }
        let Some(size) = self.size.filter(|_| !path.exists()) else { return Ok(false) };
        let folder = storage::check(preflight::folder_of(path)).map_err(|error| failed_by(path, error))?;
        self.check_durability(path, stack::judge(&folder).as_ref())?;
        check_size(path, size).map(|()| true)
    }

    fn check_durability(&self, path: &Path, doubt: Option<&Doubt>) -> Result<(), Error> {
        let Some(Doubt { durability, reason }) = doubt else { return Ok(()) };
        let (action, allowance) = match durability {
            _ if self.allows_volatile => return Ok(()),
            Durability::Unknown if self.allows_unknown => return Ok(()),
            Durability::Unknown => ("promise to keep", "unknown durability with allow_unknown_durability"),
            _ => ("keep", "a volatile target with allow_volatile"),
        };
        Err(Error::new(
            ErrorKind::Volatile,
            format_args!("{action} {} through a loss of power", path.display()),
            format_args!("{reason}; choose another target, or allow {allowance}"),
        ))
    }

    fn check_file(&self, mut file: File, path: &Path) -> Result<Checked, Error> {
        let known = file.metadata().map_err(|error| failed_by(path, error))?;
        let (kind, folder) = (known.file_type(), sysfs::by_number("/sys".as_ref(), "char", known.rdev()));
        let is_devdax = kind.is_char_device()
            && folder.join("subsystem").canonicalize().is_ok_and(|bus| bus.ends_with("dax"));
        if !(is_devdax || kind.is_file() || kind.is_block_device()) {
            return Err(failed(
                path,
                "it is neither a file, a block device, nor a devdax device that /sys shows",
            ));
        } else if !kind.is_block_device() && !preflight::try_lock(&file) {
            return Err(failed(path, "another server has it, or another program has locked it"));
        } else if is_devdax && Flush::best().is_none() {
            return Err(failed(path, "this CPU cannot flush to persistent memory; use a file"));
        }
        let (doubt, held) = if is_devdax {
            (
                stack::judge_nvdimm(&folder),
                sysfs::text(&folder, "size").and_then(|size| size.parse().ok()).unwrap_or(0),
            )
        } else {
            let found = storage::examine(&file, path).map_err(|error| failed_by(path, error))?;
            let unnamed =
                (known.nlink() == 0).then(|| Doubt::unknown("it has no name, so a restart deletes it"));
            let doubt = Doubt::worst([stack::judge(&found), unnamed.flatten()]);
            (doubt, file.seek(SeekFrom::End(0)).map_err(|error| failed_by(path, error))?)
        };
        self.check_durability(path, doubt.as_ref())?;
        let len = held.max(self.size.unwrap_or(0));
        if kind.is_file() || len == 0 {
            check_size(path, len)?;
        } else if len > held {
            return Err(failed(path, format_args!("the device has only {held} bytes")));
        }
        Ok(Checked { file, is_devdax, held, len, doubt })
    }
}

fn check_size(path: &Path, len: u64) -> Result<(), Error> {
    match len {
        0 => Err(failed(path, "it is empty; give a size")),
        _ if !preflight::has_room(path, len) => Err(failed_by(path, io::Error::from(Errno::ENOSPC))),
        _ => Ok(()),
    }
}

fn open_file(path: &Path, is_new: bool) -> io::Result<File> {
    // O_EXCL refuses a device that is mounted or held.
    let flags =
        if preflight::is_block_device(path) { libc::O_EXCL } else { libc::O_NONBLOCK | libc::O_NOCTTY };
    File::options().read(true).write(true).mode(0o600).custom_flags(flags).create_new(is_new).open(path)
}

impl Checked {
    fn into_target(self, path: &Path) -> io::Result<Target> {
        let Self { file, is_devdax, held, len, doubt } = self;
        let (kind, mapping_kind) = match Flush::best() {
            Some(flush) if is_devdax => (TargetKind::DevDax, MappingKind::Device(flush)),
            Some(flush) if takes_map_sync(&file) => (TargetKind::FsDax, MappingKind::Synchronous(flush)),
            _ => (TargetKind::File, MappingKind::PageCache),
        };
        let align = if len >= 1 << 30 { 1 << 30 } else { 2 << 20 };
        let mut mapping = Mapping::new(file, len as usize, align, mapping_kind)?;
        if !is_devdax {
            let undo_growth = |_: &io::Error| _ = (len > held).then(|| mapping.file.set_len(held));
            mapping.identity = Some(settle(&mapping, path, len).inspect_err(undo_growth)?);
        }
        Ok(Target { mapping, kind, doubt, path: path.into() })
    }
}

/// Gives a file or a disk its length, and makes all that it shows durable.
fn settle(mapping: &Mapping, path: &Path, len: u64) -> io::Result<Identity> {
    let file = &mapping.file;
    let is_regular = file.metadata()?.is_file();
    if is_regular {
        allocate(file, len)?;
    }
    // This also covers what the last server had stored, and not yet synced, when it was killed.
    file.sync_all()?;
    if is_regular {
        sync_name(file, path)?;
    }
    if mapping.instruction().is_none() {
        page_cache::drop_lost_pages(file, path, mapping)?;
    }
    Identity::of(file, path, len)
}

/// The file's creator may not have made its name durable.
fn sync_name(file: &File, path: &Path) -> io::Result<()> {
    match path.canonicalize().and_then(|path| File::open(preflight::folder_of(&path))) {
        Ok(folder) => folder.sync_all(),
        // Only a folder that may be read can be synced by itself.
        Err(_) => Ok(nix::unistd::syncfs(file)?),
    }
}

/// Allocates every block of the file, so that no store can find the disk full.
fn allocate(file: &File, len: u64) -> io::Result<()> {
    let len = i64::try_from(len).map_err(|_| Errno::EFBIG)?;
    match fallocate(file, FallocateFlags::empty(), 0, len) {
        Err(Errno::EOPNOTSUPP)
            if file.metadata().is_ok_and(|known| known.size().min(known.blocks() * 512) >= len as u64) => {}
        Err(Errno::EOPNOTSUPP) => {
            return Err(io::Error::other("its file system cannot allocate blocks; fill it with `dd` first"));
        }
        result => result?,
    }
    // Blocks that are shared with a copy of the file would be allocated again on the first store.
    match fallocate(file, FallocateFlags::FALLOC_FL_UNSHARE_RANGE, 0, len) {
        Err(Errno::ENOSPC) => Err(Errno::ENOSPC.into()),
        _ => Ok(()),
    }
}

impl Target {
    /// Opens a target that exists and is known to be durable.
    ///
    /// # Errors
    ///
    /// As for [`TargetOptions::open`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::options().open(path)
    }

    /// Returns options for opening a target in other ways.
    pub fn options() -> TargetOptions {
        TargetOptions::default()
    }
}
