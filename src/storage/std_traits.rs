//! The standard library's traits for files.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use super::{DirectFile, Error, Transfer};

/// The descriptor without O_DIRECT, for locks and metadata.
impl AsFd for DirectFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.buffered.as_fd()
    }
}

/// The traits allow no error once bytes have moved, so that is a short transfer. The next call meets the error.
fn count_of(result: Result<Transfer, Error>) -> io::Result<usize> {
    match result {
        Ok(transfer) => Ok(transfer.bytes),
        Err(error) if error.transferred() > 0 => Ok(error.transferred()),
        Err(error) => Err(error.into()),
    }
}

/// For generic code, and for `read_exact_at` and `write_all_at`. Unlike the file's own `read_at` and `write_at`,
/// these do not say which route the bytes took.
impl FileExt for DirectFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        count_of(self.read_at(buf, offset))
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        count_of(self.write_at(buf, offset))
    }
}
