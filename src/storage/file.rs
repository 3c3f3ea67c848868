//! A file that is open for direct I/O.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;

use super::Error;
use super::statx::Alignment;
use super::write_back::WriteBackError;
use crate::sys::memory::page_size;

/// What a sync covers, through whichever descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Identity {
    File { device: u64, inode: u64 },
    Device(u64),
}

#[derive(Debug)]
pub(super) struct Descriptors {
    pub path: PathBuf,
    #[cfg_attr(not(feature = "tokio"), allow(dead_code, reason = "only an async queue asks"))]
    pub identity: Identity,
    pub buffered: File,
    pub direct: Option<(File, Alignment)>,
    pub requires_direct: bool,
    /// Whether each write is also a sync.
    pub is_dsync: bool,
    /// A descriptor that never syncs, for a writable file whose direct one cannot serve as that.
    pub witness: Option<File>,
    pub write_back_error: WriteBackError,
}

impl Descriptors {
    /// Takes the kernel's answer to a sync, and returns the error that the sync must report.
    pub fn after_sync(&self, failure: Option<Errno>) -> Option<Errno> {
        let direct = self.direct.as_ref().map(|(direct, _)| direct);
        self.write_back_error.after_sync(failure, self.witness.as_ref().or(direct).unwrap_or(&self.buffered))
    }
}

/// A file or a block device, open both with and without O_DIRECT.
///
/// Clones and queued requests share the descriptors, which close with the last of them.
/// Transfers take any memory. That of a [`DmaBuf`](crate::dma::DmaBuf) needs no copy, provided that
/// the offset is aligned too.
#[derive(Clone, Debug)]
pub struct DirectFile(pub(super) Arc<Descriptors>);

#[allow(clippy::missing_errors_doc, reason = "each fails as its system call does")]
impl DirectFile {
    pub(super) fn new(descriptors: Descriptors) -> Self {
        Self(Arc::new(descriptors))
    }

    /// The path that it was opened by.
    #[must_use]
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// What the offset and length of a transfer must be multiples of for all of it to go direct.
    /// It is `None` if the file system has no direct I/O, so that all I/O is buffered.
    #[must_use]
    pub fn alignment(&self) -> Option<usize> {
        self.0.direct.as_ref().map(|(_, alignment)| alignment.offset)
    }

    /// What the address of memory must be a multiple of for direct I/O to need no copy. It is 1 if the file
    /// system has no direct I/O.
    #[must_use]
    #[doc(alias = "stx_dio_mem_align")]
    pub fn memory_alignment(&self) -> usize {
        self.0.direct.as_ref().map_or(1, |(_, alignment)| alignment.memory)
    }

    /// The boundary at which unaligned transfers are cut, usually 4096 bytes. See [the
    /// rule](super#concurrent-writes).
    #[must_use]
    pub fn block_size(&self) -> usize {
        self.0.direct.as_ref().map_or_else(page_size, |(_, alignment)| alignment.block())
    }

    /// The size in bytes, also of a block device.
    pub fn size(&self) -> Result<u64, Error> {
        let mut file = &self.0.buffered;
        // A file that was handed to us may share its position with others, so seek only where there is no other way.
        let size = file
            .metadata()
            .and_then(|known| if known.is_file() { Ok(known.len()) } else { file.seek(SeekFrom::End(0)) });
        size.map_err(|error| Error::on_file("measure", self.path(), error))
    }

    /// Cuts or extends a regular file.
    pub fn set_size(&self, size: u64) -> Result<(), Error> {
        self.0.buffered.set_len(size).map_err(|error| Error::on_file("resize", self.path(), error))
    }
}

#[cfg(feature = "gpu")]
impl DirectFile {
    pub(crate) fn direct_fd(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        self.0.direct.as_ref().map(|(direct, _)| std::os::fd::AsFd::as_fd(direct))
    }
}
