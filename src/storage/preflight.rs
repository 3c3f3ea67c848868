//! What a writer checks before it changes a file or a device.

use std::fs::{self, File, Metadata, TryLockError};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use crate::dma::sysfs;

pub(crate) const DEVICE_IN_USE: &str = "the device is busy: it or a partition of it is mounted, is part of a volume, or is held by a program \
     such as a server; `lsblk` and `fuser` show which";
pub(crate) const NO_SUCH_DEVICE: &str =
    "there is no such device, and no file belongs in /dev; check the name with `lsblk` or `daxctl list`";

pub(crate) fn is_block_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|known| known.file_type().is_block_device())
}

/// The folder that holds `path`, or would hold it.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

/// Whether creating `path` would give a regular file among the device nodes. Mounts below /dev, such as
/// /dev/shm, do not count.
#[must_use]
pub fn is_mistyped_device(path: &Path) -> bool {
    let is_among_devices = |place: &Path| {
        let device_of = |path: &Path| path.metadata().map(|known| known.dev()).ok();
        place.canonicalize().is_ok_and(|place| place.starts_with("/dev"))
            && device_of(place) == device_of("/dev".as_ref())
    };
    match path.metadata() {
        Ok(known) => known.is_file() && is_among_devices(path),
        // A link to a missing file would create that file.
        Err(_) => [Some(path.into()), fs::read_link(path).ok().map(|to| folder_of(path).join(to))]
            .iter()
            .flatten()
            .filter_map(|path| folder_of(path).ancestors().find(|folder| folder.exists()))
            .any(is_among_devices),
    }
}

/// Whether the disk may have room to give the file `len` bytes of blocks. A failed `fallocate` keeps the
/// blocks that it got, so it is better not tried.
#[cfg(feature = "pmem")]
#[must_use]
pub fn has_room(path: &Path, len: u64) -> bool {
    let file = path.metadata().ok();
    let needed = len.saturating_sub(file.as_ref().map_or(0, |file| file.blocks() * 512));
    let system = nix::sys::statvfs::statvfs(if file.is_some() { path } else { folder_of(path) }).ok();
    // A file system with no limit states no size.
    system.is_none_or(|system| {
        system.blocks() == 0 || system.blocks_free().saturating_mul(system.fragment_size()) >= needed
    })
}

/// Takes the lock that servers take, and returns false if someone else has it.
pub(crate) fn try_lock(file: &File) -> bool {
    !matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

pub(crate) fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    if one.file_type().is_block_device() {
        // A device may have several nodes.
        return other.file_type().is_block_device() && one.rdev() == other.rdev();
    }
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Removes a file that the caller has created, unless another program has locked it or has taken its name.
/// If `path` is a link, the link stays.
pub fn remove_own(file: &File, path: &Path) {
    let Ok((own, path)) = file.metadata().and_then(|own| Ok((own, path.canonicalize()?))) else { return };
    if try_lock(file) && path.metadata().is_ok_and(|named| is_same_file(&named, &own)) {
        let _ = fs::remove_file(path);
    }
}

/// How a loop device puts this file or disk in use, if one does. A loop device claims nothing behind it.
pub(super) fn use_by_loop_device(subject: &Metadata) -> Option<String> {
    sysfs::entries("/sys/block".as_ref()).into_iter().find_map(|disk| {
        let (behind, name) = (sysfs::text(&disk, "loop/backing_file")?, disk.file_name()?.to_str()?);
        let is_subject = |path: &Path| path.metadata().is_ok_and(|known| is_same_file(subject, &known));
        if is_subject(behind.as_ref()) {
            return Some(format!("it lies behind {name}; detach that with `losetup -d`"));
        }
        let is_locked = || File::open(&behind).is_ok_and(|file| !try_lock(&file));
        (is_subject(&Path::new("/dev").join(name)) && is_locked())
            .then(|| format!("a server or another program has locked {behind}, which lies behind it"))
    })
}
