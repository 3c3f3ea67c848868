//! Finds devices in sysfs, and the devices that they lie on.

use std::fs;
use std::path::{Path, PathBuf};

/// A file's text, trimmed. `None` if it cannot be read.
pub fn text(folder: &Path, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(folder.join(file)).ok()?).trim().into())
}

/// What a folder holds, sorted. It is empty if the folder cannot be read.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    found.sort();
    found
}

/// The last part of a path, which in sysfs is a device's name.
#[cfg(feature = "storage")]
pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The link to a device's folder. `kind` is `block` or `char`.
pub fn by_number(sys: &Path, kind: &str, device: u64) -> PathBuf {
    sys.join(format!("dev/{kind}/{}:{}", libc::major(device), libc::minor(device)))
}

pub fn is_partition(folder: &Path) -> bool {
    folder.join("partition").exists()
}

/// The block devices right below this one: a partition's disk, or a volume's members.
pub fn members(folder: &Path) -> Vec<PathBuf> {
    if is_partition(folder) { vec![folder.join("..")] } else { entries(&folder.join("slaves")) }
}

/// The controllers of a multipath NVMe disk, whose `device` is their subsystem.
pub fn nvme_controllers(disk: &Path) -> Vec<PathBuf> {
    entries(&disk.join("device")).into_iter().filter(|entry| entry.join("transport").exists()).collect()
}
