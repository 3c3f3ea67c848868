//! What a check finds under a path.

use std::path::PathBuf;

use super::{FileSystem, Layer};

/// What a path leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PathKind {
    /// A regular file.
    File,
    /// A directory or a mount, which stands for the files in it.
    Directory,
    /// A block device.
    BlockDevice,
    /// A pipe, a socket or a character device.
    Other,
}

/// What lies under a path. [`judge`](Self::judge) gives each vendor's verdict on it.
///
/// ```
/// use megablock::storage::{Vendor, check};
///
/// let judgement = check(".")?.judge(Vendor::Amd);
/// println!("{}: {:?}", judgement.verdict, judgement.reasons);
/// # Ok::<(), megablock::storage::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PathCheck {
    /// The path as it was given.
    pub path: PathBuf,
    /// What it leads to.
    pub kind: PathKind,
    /// `None` for a block device.
    pub file_system: Option<FileSystem>,
    /// Whether the file has direct I/O. The kernel does not say for a directory.
    pub direct_io: Option<bool>,
    /// The block device and all below it. `None` if the file system lies on no block device.
    pub stack: Option<Layer>,
}
