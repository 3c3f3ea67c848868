//! Makes a `DirectFile` of a file that is open already.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::{OpenOptions, make_blocking, refused};
use crate::storage::{DirectFile, Error, ErrorKind};

/// Takes an open regular file or block device over, and opens it a second time through `/proc`. It keeps its
/// access mode, its locks and any O_SYNC or O_DSYNC. One that was opened to append is refused.
///
/// If it has O_DIRECT, `as_fd` gives the second descriptor, so its `flock` can be released only by the drop.
impl TryFrom<File> for DirectFile {
    type Error = Error;

    fn try_from(file: File) -> Result<Self, Error> {
        let link = std::path::PathBuf::from(format!("/proc/thread-self/fd/{}", file.as_raw_fd()));
        let path = &fs::read_link(&link)
            .map_err(|error| Error::on_file("open", &link, error).advising("mount /proc"))?;
        let failed = |error: io::Error| Error::on_file("open", path, error);
        let flags =
            OFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GETFL).map_err(|errno| failed(errno.into()))?);
        if flags.intersects(OFlag::O_APPEND | OFlag::O_PATH) {
            let problem = "with O_APPEND or O_PATH, it cannot be used at an offset; open it without";
            return Err(refused(path, ErrorKind::InvalidInput, problem));
        }
        let options = OpenOptions {
            write: flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR),
            dsync: flags.contains(OFlag::O_DSYNC),
            adopted: Some(flags),
            ..OpenOptions::default()
        };
        let (buffered, direct) = if flags.contains(OFlag::O_DIRECT) {
            // Its flags may be shared with other descriptors, so it becomes the direct one rather than lose O_DIRECT.
            let buffered = options.options(libc::O_NONBLOCK).open(&link).map_err(failed)?;
            make_blocking(&buffered, path).map(|()| (buffered, Some(file)))?
        } else {
            (file, None)
        };
        options.complete(&buffered, path, direct).map(|others| options.assemble(path, buffered, others))
    }
}
