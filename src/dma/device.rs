//! Finds the NUMA node of a device in sysfs.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Error;
use super::sysfs;

/// How many layers of stacked block devices are followed.
const MAX_DEPTH: usize = 16;
const BY_NAME: [&str; 4] =
    ["/sys/class/net", "/sys/class/infiniband", "/sys/class/block", "/sys/bus/pci/devices"];

/// `None` means that the device is there but is no nearer to one node than to another.
pub(crate) fn node_of(device: &Path) -> Result<Option<u32>, Error> {
    let folder = sysfs_folder(device).ok_or_else(|| Error::NoSuchDevice { device: device.into() })?;
    Ok(node_in(&folder, MAX_DEPTH))
}

fn sysfs_folder(device: &Path) -> Option<PathBuf> {
    // `lspci` leaves the domain out.
    let names = [device.into(), PathBuf::from(format!("0000:{}", device.display()))];
    let is_name = device.file_name() == Some(device.as_os_str());
    let mut by_name =
        BY_NAME.iter().flat_map(|class| names.iter().map(move |name| Path::new(class).join(name)));
    if let Some(folder) = by_name.find(|folder| is_name && folder.exists()) {
        return Some(folder);
    }
    let (path, metadata) = (device.canonicalize().ok()?, fs::metadata(device).ok()?);
    let (kind, number) = match metadata.file_type() {
        _ if path.starts_with("/sys") => return Some(path),
        kind if kind.is_char_device() => ("char", metadata.rdev()),
        kind if kind.is_block_device() => ("block", metadata.rdev()),
        _ => ("block", metadata.dev()),
    };
    Some(sysfs::by_number("/sys".as_ref(), kind, number))
}

fn node_in(folder: &Path, depth: usize) -> Option<u32> {
    let (folder, depth) = (folder.canonicalize().ok()?, depth.checked_sub(1)?);
    // The kernel writes -1 for "none".
    let own = folder.ancestors().find_map(|folder| sysfs::text(folder, "numa_node")?.parse().ok());
    own.or_else(|| {
        let mut below = sysfs::members(&folder).into_iter().chain(sysfs::nvme_controllers(&folder));
        below.find_map(|member| node_in(&member, depth))
    })
}
