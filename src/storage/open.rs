//! Opens a file twice, with and without O_DIRECT.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};

use super::file::Descriptors;
use super::statx::alignment_of;
use super::{BufferedCause, DirectFile, Error, ErrorKind};

/// How to open a [`DirectFile`]. The defaults are those of [`DirectFile::open`]: only to read.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    write: bool,
    create: bool,
    create_new: bool,
    truncate: bool,
    dsync: bool,
    require_direct: bool,
    mode: Option<u32>,
}

impl OpenOptions {
    /// Also allows writing.
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Creates the file if it is missing. This and the next two imply `write`.
    pub fn create(self, create: bool) -> Self {
        Self { create, ..self }
    }

    /// Creates the file, and fails if it exists.
    pub fn create_new(self, create_new: bool) -> Self {
        Self { create_new, ..self }
    }

    /// Empties a regular file, once nothing else can fail.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }

    /// Sets O_DSYNC: a write is done only when its data is durable.
    pub fn dsync(self, dsync: bool) -> Self {
        Self { dsync, ..self }
    }

    /// Makes it an error if the file system has no direct I/O. Ragged ends are still buffered.
    pub fn require_direct(self, require_direct: bool) -> Self {
        Self { require_direct, ..self }
    }

    /// The permissions of a new file, before the umask. The default is `0o666`.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// Opens a regular file or a block device.
    ///
    /// # Errors
    ///
    /// As for [`std::fs::File::open`], or if the path is neither of those.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<DirectFile, Error> {
        let path = path.as_ref();
        // Without O_NONBLOCK, opening a FIFO by mistake would hang.
        let opened =
            self.options(libc::O_NONBLOCK).create(self.create).create_new(self.create_new).open(path);
        self.complete(opened.map_err(|error| Error::on_file("open", path, error))?, path).inspect_err(|_| {
            if self.create_new {
                // Remove the new file, or a second attempt would fail because it exists.
                let _ = fs::remove_file(path);
            }
        })
    }

    fn complete(&self, buffered: File, path: &Path) -> Result<DirectFile, Error> {
        let failed = |error: io::Error| Error::on_file("open", path, error);
        let refused = |kind, problem: &dyn std::fmt::Display| {
            Error::new(kind, format_args!("open {}", path.display()), problem)
        };
        let kind = buffered.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(refused(ErrorKind::InvalidInput, &"it is neither a regular file nor a block device"));
        }
        fcntl(&buffered, FcntlArg::F_SETFL(OFlag::empty())).map_err(|errno| failed(errno.into()))?;
        let alignment = alignment_of(&buffered, kind.is_file());
        let direct = alignment
            .map_or(Ok(None), |_| self.reopen_direct(&buffered, path))
            .map_err(failed)?
            .zip(alignment);
        if direct.is_some() {
            // Reading ahead would cache blocks that direct writes may be changing.
            let _ = posix_fadvise(&buffered, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        } else if self.require_direct {
            return Err(refused(ErrorKind::DirectUnsupported, &BufferedCause::Unsupported));
        }
        if self.truncate && kind.is_file() {
            buffered.set_len(0).map_err(failed)?;
        }
        Ok(DirectFile::new(Descriptors {
            path: path.into(),
            buffered,
            direct,
            requires_direct: self.require_direct,
        }))
    }

    fn options(&self, flags: i32) -> fs::OpenOptions {
        let mut options = fs::OpenOptions::new();
        let flags = flags | libc::O_NOCTTY | if self.dsync { libc::O_DSYNC } else { 0 };
        let write = self.write || self.create || self.create_new || self.truncate;
        options.read(true).write(write).mode(self.mode.unwrap_or(0o666)).custom_flags(flags);
        options
    }

    /// `None` means that the file system refuses O_DIRECT.
    fn reopen_direct(&self, file: &File, path: &Path) -> io::Result<Option<File>> {
        let options = self.options(libc::O_DIRECT);
        let identity = |file: &File| file.metadata().map(|metadata| (metadata.dev(), metadata.ino()));
        // This path leads to the same file even if that has been renamed since.
        let reopen = || {
            options.open(format!("/proc/thread-self/fd/{}", file.as_raw_fd())).or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound { options.open(path) } else { Err(error) }
            })
        };
        let mut reopened = reopen();
        if (self.create || self.create_new)
            && reopened.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EACCES))
        {
            // Permissions are waived only for the call that creates a file, so widen them while
            // reopening it.
            let permissions = file.metadata()?.permissions();
            file.set_permissions(fs::Permissions::from_mode(permissions.mode() | 0o600))?;
            reopened = reopen();
            file.set_permissions(permissions)?;
        }
        match reopened {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
            Ok(direct) if identity(&direct)? != identity(file)? => {
                Err(io::Error::other("it was replaced meanwhile"))
            }
            reopened => reopened.map(Some),
        }
    }
}
