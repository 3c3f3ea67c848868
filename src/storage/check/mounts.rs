//! The mount table, and the file system of a mount.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::sys::statfs::{self, fstatfs};
use procfs_core::process::MountInfo;

use super::Layer;

/// File systems that store nothing on any device or server.
const PSEUDO_FILE_SYSTEMS: &str = "autofs binder binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts devtmpfs efivarfs \
    fuse.gvfsd-fuse fuse.lxcfs fuse.portal fusectl hugetlbfs mqueue nfsd nsfs proc pstore ramfs resctrl rootfs \
    rpc_pipefs securityfs selinuxfs sysfs tmpfs tracefs";

/// A mounted file system.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FileSystem {
    /// Its type, such as `ext4`.
    pub name: String,
    /// Where it is mounted. `None` if the mount table does not show it, which hides its options too.
    pub mount_point: Option<PathBuf>,
    /// Its own options, such as `data=ordered`.
    pub options: Vec<String>,
    /// Whether the mount table itself has `data=ordered`, which it leaves out where that is the default.
    pub(crate) lists_ordered: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    pub id: u64,
    pub device: u64,
    pub point: PathBuf,
    pub source: PathBuf,
    parent: u64,
    name: String,
    options: Vec<String>,
}

impl FileSystem {
    pub(super) fn of(mount: &Mount, disk: Option<&Layer>) -> Self {
        // The mount table leaves out the options that ext4 takes from its superblock.
        let all =
            disk.filter(|_| mount.name == "ext4").map(|disk| format!("/proc/fs/ext4/{}/options", disk.name));
        let all = all.and_then(|file| fs::read_to_string(file).ok());
        let options = all.map_or_else(
            || mount.options.clone(),
            |all| all.split_terminator([',', '\n']).map(Into::into).collect(),
        );
        let lists_ordered = mount.options.iter().any(|option| option == "data=ordered");
        Self { name: mount.name.clone(), mount_point: Some(mount.point.clone()), options, lists_ordered }
    }

    pub(super) fn of_unlisted(file: &File) -> Self {
        let name = match fstatfs(file).map(|system| system.filesystem_type()) {
            Ok(statfs::EXT4_SUPER_MAGIC) => "ext4".into(),
            Ok(statfs::TMPFS_MAGIC) => "tmpfs".into(),
            Ok(statfs::OVERLAYFS_SUPER_MAGIC) => "overlay".into(),
            Ok(magic) => match magic.0 as u32 {
                0x5846_5342 => "xfs".into(),
                0x8584_58f6 => "ramfs".into(),
                0x9584_58f6 => "hugetlbfs".into(),
                other => format!("type {other:#x}"),
            },
            Err(_) => "unknown".into(),
        };
        Self { name, mount_point: None, options: Vec::new(), lists_ordered: false }
    }

    pub(crate) fn option(&self, key: &str) -> Option<&str> {
        self.options.iter().find_map(|option| option.strip_prefix(key)?.strip_prefix('='))
    }
}

pub(super) fn read() -> io::Result<Vec<Mount>> {
    fs::read("/proc/thread-self/mountinfo").map(|table| parse(&table))
}

/// The mounts that store data, less those that another covers.
pub(super) fn real(mounts: &[Mount]) -> impl Iterator<Item = &Mount> {
    let is_covered = |mount: &Mount| {
        mounts
            .iter()
            .any(|other| other.parent == mount.id && other.id != mount.id && other.point == mount.point)
    };
    mounts.iter().filter(move |mount| {
        !PSEUDO_FILE_SYSTEMS.split(' ').any(|name| name == mount.name) && !is_covered(mount)
    })
}

pub(super) fn device_number(text: &str) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// Lines that are cut short are left out.
pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    let parse_line = |line: &[u8]| {
        // A path need not be UTF-8, so each byte travels as the character of that number.
        let info = MountInfo::from_line(&line.iter().copied().map(char::from).collect::<String>()).ok()?;
        // The parser's map of options has neither their order nor those that repeat.
        let options = String::from_utf8_lossy(line.rsplit(|&byte| byte == b' ').next()?);
        Some(Mount {
            id: info.mnt_id.try_into().ok()?,
            parent: info.pid.try_into().ok()?,
            device: device_number(&info.majmin)?,
            point: unescape(info.mount_point.to_str()?),
            source: unescape(&info.mount_source.unwrap_or_default()),
            name: info.fs_type,
            options: options.split_terminator(',').map(Into::into).collect(),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

/// The kernel writes these characters of a path in octal, and the parser leaves them so.
fn unescape(field: &str) -> PathBuf {
    const ESCAPES: [(&str, &str); 5] =
        [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\043", "#"), ("\\134", "\\")];
    let plain = ESCAPES.iter().fold(field.to_owned(), |field, (escape, plain)| field.replace(escape, plain));
    OsString::from_vec(plain.chars().map(|letter| letter as u8).collect()).into()
}
