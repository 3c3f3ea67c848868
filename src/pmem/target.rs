//! What a server stores to: how its kind is found, and how it is made ready.

use std::fmt::{self, Display};
use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

use super::cpu::Flush;
use super::mapping::{Mapping, MappingKind, takes_map_sync};
use super::persist::Medium;
use super::{Error, ErrorKind};
use crate::storage::{self, Layer, LayerKind};

/// What a target is, and so how it is made durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TargetKind {
    /// A device such as `/dev/dax0.0`, by flushing the CPU's cache.
    DevDax,
    /// A file on a DAX file system, by `MAP_SYNC` and flushing the CPU's cache.
    FsDax,
    /// Any other file or block device, by `msync`.
    File,
}

impl Display for TargetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DevDax => "devdax",
            Self::FsDax => "fsdax",
            Self::File => "file",
        })
    }
}

/// How to open a [`Target`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TargetOptions {
    size: Option<u64>,
    allows_volatile: bool,
}

/// Memory or a file that a [`Server`](super::Server) stores to. It is mapped, and locked against
/// other servers. As with any mapped file, cutting it short meanwhile can kill the process.
pub struct Target {
    pub(super) mapping: Mapping,
    kind: TargetKind,
    is_durable: bool,
    path: PathBuf,
}

/// Whether a DAX device, given by its folder in /sys, lies in a region of persistent memory.
fn is_persistent(device: &Path) -> bool {
    let is_region =
        |folder: &Path| fs::read_to_string(folder.join("devtype")).is_ok_and(|kind| kind.trim() == "nd_pmem");
    device.canonicalize().is_ok_and(|device| device.ancestors().any(is_region))
}

fn is_in_memory(layer: &Layer) -> bool {
    let folder = Path::new("/sys/class/block").join(&layer.name);
    match &layer.kind {
        LayerKind::Other { class } if class == "loop" => {
            let file = fs::read_to_string(folder.join("loop/backing_file"))
                .map(|name| PathBuf::from(name.trim_end()));
            !file.is_ok_and(|file| file.exists() && volatility(&file).is_none())
        }
        LayerKind::Other { class } if class.starts_with("pmem") => !is_persistent(&folder),
        LayerKind::Other { class } => class == "ram" || class == "zram",
        _ => layer.members.iter().any(is_in_memory),
    }
}

/// Why a file or a block device would not outlast a loss of power, if so.
fn volatility(path: &Path) -> Option<String> {
    let found = storage::check(path).ok()?;
    match found.file_system.as_ref().map(|system| &*system.name) {
        Some(name @ ("tmpfs" | "devtmpfs" | "ramfs" | "rootfs" | "hugetlbfs")) => {
            Some(format!("it lies on {name}"))
        }
        Some("overlay") => Some("it lies on an overlay, which may be in memory or ignore syncs".into()),
        _ => found
            .stack
            .is_some_and(|stack| is_in_memory(&stack))
            .then(|| "it lies on a RAM disk, or on a loop device that may be one".into()),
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
        _ => file.sync_all(),
    }
}

impl TargetOptions {
    /// Creates a file that is missing, and extends one that is shorter, to this size. It never cuts one.
    pub fn size(self, size: u64) -> Self {
        Self { size: Some(size), ..self }
    }

    /// Accepts a target such as a file on tmpfs. Its clients are told that nothing is durable.
    pub fn allow_volatile(self, allows_volatile: bool) -> Self {
        Self { allows_volatile, ..self }
    }

    /// Opens a devdax device, a file or a block device.
    ///
    /// # Errors
    ///
    /// If it is missing, empty, volatile, in use by another server, or on a disk with no room for it.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Target, Error> {
        let path = path.as_ref();
        let failed = |error: io::Error| {
            let fix = if error.kind() == io::ErrorKind::NotFound && self.size.is_none() {
                "; give a size to create it"
            } else {
                ""
            };
            Error::new(
                ErrorKind::Storage,
                format_args!("open the target {}", path.display()),
                format_args!("{error}{fix}"),
            )
        };
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
        let is_new = self.size.is_some() && !path.exists();
        if path.metadata().is_ok_and(|known| known.file_type().is_block_device()) {
            // This refuses a device that is mounted.
            options.custom_flags(libc::O_EXCL);
        }
        let file = options.create_new(is_new).open(path).map_err(failed)?;
        self.prepare(file, path, &failed).inspect_err(|_| _ = is_new.then(|| fs::remove_file(path)))
    }

    fn prepare(
        &self,
        mut file: File,
        path: &Path,
        failed: &dyn Fn(io::Error) -> Error,
    ) -> Result<Target, Error> {
        let (metadata, refuse) =
            (file.metadata().map_err(failed)?, |problem: &str| failed(io::Error::other(problem)));
        let folder =
            format!("/sys/dev/char/{}:{}", libc::major(metadata.rdev()), libc::minor(metadata.rdev()));
        let leads_to = |link: &str| Path::new(&folder).join(link).canonicalize().unwrap_or_default();
        let number =
            |name: &str| fs::read_to_string(format!("{folder}/{name}")).ok()?.trim().parse::<u64>().ok();
        let is_device = metadata.file_type().is_char_device() && leads_to("subsystem").ends_with("dax");
        if !(is_device || metadata.is_file() || metadata.file_type().is_block_device()) {
            return Err(refuse("it is neither a file, a block device, nor a devdax device that /sys shows"));
        } else if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Err(refuse("another server has it"));
        }
        let volatility = if is_device {
            (!is_persistent(folder.as_ref())).then(|| "it is a DAX device of ordinary memory".into())
        } else {
            volatility(path)
        };
        if let Some(reason) = volatility.as_ref().filter(|_| !self.allows_volatile) {
            let problem = format_args!("{reason}; choose another, or allow a volatile target");
            return Err(Error::new(
                ErrorKind::Volatile,
                format_args!("keep {} through a loss of power", path.display()),
                problem,
            ));
        }
        let held = if is_device {
            number("size").unwrap_or(0)
        } else {
            file.seek(SeekFrom::End(0)).map_err(failed)?
        };
        let len = held.max(self.size.unwrap_or(0));
        if len == 0 {
            return Err(refuse("it is empty; give a size"));
        } else if metadata.is_file() {
            allocate(&file, len).inspect_err(|_| _ = file.set_len(held)).map_err(failed)?;
            // Sync the directory too: the file's creator may not have made its entry durable.
            let parent = path.canonicalize().ok().and_then(|path| File::open(path.parent()?).ok());
            parent.map_or(Ok(()), |parent| parent.sync_all()).map_err(failed)?;
        } else if len > held {
            return Err(refuse(&format!("the device has only {held} bytes")));
        }
        let (kind, mapping_kind) = match Flush::best() {
            Some(flush) if is_device => (TargetKind::DevDax, MappingKind::Device(flush)),
            None if is_device => {
                return Err(refuse("this CPU cannot flush to persistent memory; use a file"));
            }
            Some(flush) if takes_map_sync(&file) => (TargetKind::FsDax, MappingKind::Synchronous(flush)),
            _ => (TargetKind::File, MappingKind::PageCache),
        };
        let mapping =
            Mapping::new(file, len as usize, if len >= 1 << 30 { 1 << 30 } else { 2 << 20 }, mapping_kind)
                .map_err(failed)?;
        Ok(Target { mapping, kind, is_durable: volatility.is_none(), path: path.into() })
    }
}

impl Target {
    /// Opens a target that exists and is durable.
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

    /// The kind of target.
    #[must_use]
    pub fn kind(&self) -> TargetKind {
        self.kind
    }

    /// The size in bytes.
    #[must_use]
    pub fn size(&self) -> u64 {
        self.mapping.size()
    }

    /// False for a volatile target that was allowed.
    #[must_use]
    pub fn is_durable(&self) -> bool {
        self.is_durable
    }

    /// What makes a store durable here, such as `clwb` or `msync`.
    #[must_use]
    pub fn persisted_by(&self) -> &'static str {
        self.mapping.instruction().map_or("msync", Flush::name)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("path", &self.path)
            .field("kind", &self.kind)
            .field("size", &self.size())
            .finish()
    }
}
