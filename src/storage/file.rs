//! A file that is open for direct I/O, and its blocking calls.
#![allow(unsafe_code, reason = "lends slices to a job")]

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::job::{Action, Job, Segment};
use super::{Error, OpenOptions, Transfer};
use crate::sys::memory::page_size;

/// What direct I/O needs addresses, and file offsets and lengths, to be multiples of.
#[derive(Clone, Copy, Debug)]
pub(super) struct Alignment {
    pub memory: usize,
    pub offset: usize,
}

impl Alignment {
    /// The page cache reads and writes whole pages.
    pub fn block(self) -> usize {
        self.offset.max(page_size())
    }
}

#[derive(Debug)]
pub(super) struct Descriptors {
    pub path: PathBuf,
    pub buffered: File,
    pub direct: Option<(File, Alignment)>,
    pub requires_direct: bool,
}

/// A file or a block device, open both with and without O_DIRECT.
///
/// Clones and queued requests share the two descriptors, which close with the last of them.
/// Transfers take any memory. That of a [`DmaBuf`](crate::dma::DmaBuf) needs no copy, provided that
/// the offset is aligned too.
#[derive(Clone, Debug)]
pub struct DirectFile(pub(super) Arc<Descriptors>);

#[allow(clippy::missing_errors_doc, reason = "each fails as its system call does")]
impl DirectFile {
    pub(super) fn new(descriptors: Descriptors) -> Self {
        Self(Arc::new(descriptors))
    }

    /// Opens a file to read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::options().open(path)
    }

    /// Creates or empties a file, to read and write.
    pub fn create(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::options().create(true).truncate(true).open(path)
    }

    /// The other ways to open a file.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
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

    /// The boundary at which unaligned transfers are cut, usually 4096 bytes. See [the
    /// rule](super#concurrent-writes).
    #[must_use]
    pub fn block_size(&self) -> usize {
        self.0.direct.as_ref().map_or_else(page_size, |(_, alignment)| alignment.block())
    }

    /// The size in bytes, also of a block device.
    pub fn size(&self) -> Result<u64, Error> {
        (&self.0.buffered)
            .seek(SeekFrom::End(0))
            .map_err(|error| Error::on_file("measure", self.path(), error))
    }

    /// Cuts or extends a regular file.
    pub fn set_size(&self, size: u64) -> Result<(), Error> {
        self.0.buffered.set_len(size).map_err(|error| Error::on_file("resize", self.path(), error))
    }

    /// Fills `buf` from `offset`, or as much of it as the file has. The rest of `buf` may change.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<Transfer, Error> {
        self.read_vectored_at(&mut [IoSliceMut::new(buf)], offset)
    }

    /// Writes all of `buf` at `offset`.
    pub fn write_at(&self, buf: &[u8], offset: u64) -> Result<Transfer, Error> {
        self.write_vectored_at(&[IoSlice::new(buf)], offset)
    }

    /// Like `read_at`, into any number of buffers in turn.
    pub fn read_vectored_at(&self, bufs: &mut [IoSliceMut<'_>], offset: u64) -> Result<Transfer, Error> {
        // SAFETY: the slices are borrowed exclusively until the job has run.
        unsafe {
            Job::new(self.clone(), Action::Read, offset, bufs.iter_mut().map(|buf| Segment::writable(buf)))
        }
        .run()
    }

    /// Like `write_at`, from any number of buffers in turn.
    pub fn write_vectored_at(&self, bufs: &[IoSlice<'_>], offset: u64) -> Result<Transfer, Error> {
        // SAFETY: the slices are borrowed until the job has run, and a write only reads them.
        unsafe {
            Job::new(self.clone(), Action::Write, offset, bufs.iter().map(|buf| Segment::readable(buf)))
        }
        .run()
    }

    /// Makes finished writes durable, with `fdatasync`. Direct writes need this too.
    pub fn sync_data(&self) -> Result<(), Error> {
        Job::without_memory(self.clone(), Action::SyncData, 0).run().map(drop)
    }

    /// Like `sync_data`, and also all metadata, with `fsync`.
    pub fn sync_all(&self) -> Result<(), Error> {
        Job::without_memory(self.clone(), Action::SyncAll, 0).run().map(drop)
    }

    /// Gives a range its blocks on the disk, with `fallocate`, and extends the file over it.
    pub fn allocate(&self, offset: u64, len: u64) -> Result<(), Error> {
        Job::without_memory(self.clone(), Action::Allocate { len }, offset).run().map(drop)
    }
}

#[cfg(feature = "gpu")]
impl DirectFile {
    pub(crate) fn direct_fd(&self) -> Option<BorrowedFd<'_>> {
        self.0.direct.as_ref().map(|(direct, _)| direct.as_fd())
    }

    pub(crate) fn memory_alignment(&self) -> usize {
        self.0.direct.as_ref().map_or(1, |(_, alignment)| alignment.memory)
    }
}

/// The descriptor without O_DIRECT, for locks and metadata.
impl AsFd for DirectFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.buffered.as_fd()
    }
}
