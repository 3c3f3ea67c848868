//! A target's shared mapping. No reference ever points into it, since peers write it at will.
#![allow(unsafe_code, reason = "maps and touches the target")]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use nix::sys::signal::{SigSet, Signal};

use super::cpu::{self, Flush, LINE};
use super::file_io::FileIo;
use super::guard::Guard;
use super::identity::Identity;
use super::persist::Medium;
use super::{Error, ErrorKind};
use crate::sync::blocking::Mutex;
use crate::sys::memory::page_size;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const SYNCHRONOUS: i32 = libc::MAP_SHARED_VALIDATE | libc::MAP_SYNC;
const REPAIR: &str = "put the file right, and restart the server";

#[derive(Clone, Copy)]
pub(super) enum MappingKind {
    Device(Flush),
    /// A `MAP_SYNC` mapping: a page fault returns only once the file system's metadata is durable.
    Synchronous(Flush),
    PageCache,
}

/// How loads and stores reach the target, so that a page that has gone cannot kill the process.
enum Access {
    /// By system calls. The mapping serves only those that take addresses, such as `msync`.
    File(FileIo),
    /// Through the mapping.
    Guarded(Guard),
}

pub(super) struct Mapping {
    pub start: usize,
    len: usize,
    /// This comes before the reservation, so that a guard is dropped while the addresses are still ours.
    access: Access,
    _reservation: Reservation,
    mapping_kind: MappingKind,
    /// Serialises `msync`. The kernel reports a failed write-back only once, to whichever thread asks
    /// first, and then marks the pages clean. So after one failure, every later sync fails too.
    syncing: Mutex<()>,
    failure: OnceLock<Error>,
    unsynced_writers: AtomicUsize,
    pub file: File,
    /// `None` for devdax, which keeps its size and its memory for as long as it can be accessed.
    pub identity: Option<Identity>,
}

/// Addresses that are unmapped on drop.
struct Reservation(Range<usize>);

/// # Safety
///
/// If `flags` has `MAP_FIXED`, the caller owns the addresses.
unsafe fn map(address: usize, len: usize, rights: i32, flags: i32, fd: i32) -> io::Result<usize> {
    // SAFETY: only `MAP_FIXED` replaces a mapping, and with it the caller owns the addresses.
    let start = unsafe { libc::mmap(address as *mut _, len, rights, flags, fd, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start as usize) }
}

/// Whether the file lies on a file system that is mounted with DAX.
pub(super) fn takes_map_sync(file: &File) -> bool {
    // SAFETY: the kernel picks the addresses, which are unmapped at once.
    unsafe {
        map(0, 1, READ_WRITE, SYNCHRONOUS, file.as_raw_fd())
            .map(|start| libc::munmap(start as *mut _, 1))
            .is_ok()
    }
}

impl Mapping {
    pub fn new(file: File, len: usize, align: usize, mapping_kind: MappingKind) -> io::Result<Self> {
        let (room, fd) = (len.saturating_add(align), file.as_raw_fd());
        // SAFETY: the kernel picks the addresses.
        let base = unsafe {
            map(0, room, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1)
        }?;
        let reservation = Reservation(base..base + room);
        let start = base.next_multiple_of(align);
        let flags =
            if matches!(mapping_kind, MappingKind::Synchronous(_)) { SYNCHRONOUS } else { libc::MAP_SHARED };
        // SAFETY: the range lies in the reservation.
        if let Err(error) = unsafe { map(start, len, READ_WRITE, flags | libc::MAP_FIXED, fd) } {
            // The failure may have left a hole, which another thread may have mapped since. So the
            // reservation, which has no memory behind it, is leaked.
            std::mem::forget(reservation);
            return Err(error);
        }
        // A mapping of devdax or hugetlbfs cannot be split within one of its large pages.
        let (file_io, granule) = match mapping_kind {
            MappingKind::PageCache => (FileIo::new(&file, len)?, align),
            MappingKind::Device(_) => (None, align),
            MappingKind::Synchronous(_) => (None, page_size()),
        };
        let access = match file_io {
            Some(file_io) => Access::File(file_io),
            // SAFETY: the reservation outlasts the guard, and no reference points into the mapping.
            None => Access::Guarded(unsafe { Guard::new(start..start + len, granule) }?),
        };
        Ok(Self {
            start,
            len,
            access,
            _reservation: reservation,
            mapping_kind,
            syncing: Mutex::new(()),
            failure: OnceLock::new(),
            unsynced_writers: AtomicUsize::new(0),
            file,
            identity: None,
        })
    }

    /// Sets the signal mask of a thread of ours that is to access the target.
    pub fn prepare_thread(&self) {
        // These calls fail only for an invalid argument.
        let _ = match self.access {
            // If the limit on the size of files is lowered, a write must only fail.
            Access::File(_) => SigSet::from(Signal::SIGXFSZ).thread_block(),
            // The thread may have inherited a full mask, and a fault that is blocked kills the process.
            Access::Guarded(_) => SigSet::from(Signal::SIGBUS).thread_unblock(),
        };
    }

    pub fn instruction(&self) -> Option<Flush> {
        match self.mapping_kind {
            MappingKind::Device(flush) | MappingKind::Synchronous(flush) => Some(flush),
            MappingKind::PageCache => None,
        }
    }

    /// A byte for each page of the range, whose lowest bit says whether the page cache has it.
    pub fn cached_pages(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let (start, len) = self.pages(&range);
        let mut pages = vec![0; len.div_ceil(page_size())];
        // SAFETY: the range is mapped, and the output has a byte for each of its pages.
        let result = unsafe { libc::mincore(start, len, pages.as_mut_ptr()) };
        if result == 0 { Ok(pages) } else { Err(io::Error::last_os_error()) }
    }

    /// Fails for good, since nothing tells how much was lost.
    fn fail(&self, problem: String, source: io::Error) {
        self.failure.get_or_init(|| {
            Error::new(ErrorKind::Storage, "make the target durable", problem).caused_by(source)
        });
    }

    fn health(&self) -> Result<(), Error> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The error of a request whose system call has failed. A change to the file explains that best.
    fn explain(&self, offset: usize, len: usize, error: io::Error) -> Error {
        if self.verify().is_ok() && error.kind() == io::ErrorKind::UnexpectedEof {
            self.fail(format!("it was cut short; {REPAIR}"), error.kind().into());
        }
        self.health().err().unwrap_or_else(|| {
            let action = format_args!("reach {len} bytes at {offset} of the target");
            Error::new(ErrorKind::Storage, action, &error).caused_by(error)
        })
    }

    fn commit_to_file(&self, file_io: &FileIo, offset: usize, bytes: [u8; 8]) -> Result<(), Error> {
        let _turn = self.syncing.lock();
        let file = file_io.exclusive(&self.file);
        if let Err(error) = file.settle_word(offset) {
            self.fail(format!("a write-back failed: {error}; mend the disk, and restart the server"), error);
        }
        self.health()?;
        file.write(offset, &bytes).map_err(|error| self.explain(offset, bytes.len(), error))
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "the session checks every range");
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    fn pages(&self, range: &Range<usize>) -> (*mut libc::c_void, usize) {
        let (first, len) = (range.start - range.start % page_size(), range.start % page_size() + range.len());
        (self.at(first, len).cast(), len)
    }
}

impl Medium for Mapping {
    fn size(&self) -> u64 {
        self.len as u64
    }

    fn is_direct(&self) -> bool {
        self.instruction().is_some()
    }

    fn prepare(&self, range: Range<usize>) -> Result<(), Error> {
        self.verify()?;
        if self.is_direct() {
            return Ok(());
        }
        // A page that cannot be read is found here, before a store leaves anything to sync.
        let (start, len) = self.pages(&range);
        // SAFETY: it only faults our own pages in. Before Linux 5.14 it fails with EINVAL.
        let has_failed = unsafe { libc::madvise(start, len, libc::MADV_POPULATE_READ) } != 0;
        if has_failed && io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL) {
            return Err(self.explain(
                range.start,
                range.len(),
                io::Error::other("its disk has failed or is full"),
            ));
        }
        Ok(())
    }

    fn load(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let len = bytes.len();
        let from = self.at(offset, len);
        if let Access::File(file_io) = &self.access {
            return file_io.read(&self.file, offset, bytes).map_err(|error| self.explain(offset, len, error));
        }
        // SAFETY: `at` has checked the range.
        unsafe { cpu::copy(bytes.as_mut_ptr(), from, len) };
        Ok(())
    }

    fn store(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let len = bytes.len();
        let to = self.at(offset, len);
        if let Access::File(file_io) = &self.access {
            return file_io
                .write(&self.file, offset, bytes)
                .map_err(|error| self.explain(offset, len, error));
        }
        // SAFETY: `at` has checked the range.
        unsafe { cpu::copy(to, bytes.as_ptr(), len) };
        Ok(())
    }

    fn store_word(&self, offset: usize, bytes: [u8; 8]) -> Result<(), Error> {
        assert!(offset.is_multiple_of(8));
        let word = self.at(offset, 8);
        if let Access::File(file_io) = &self.access {
            return self.commit_to_file(file_io, offset, bytes);
        }
        // SAFETY: the word is in range and aligned.
        unsafe { AtomicU64::from_ptr(word.cast()) }.store(u64::from_ne_bytes(bytes), Relaxed);
        Ok(())
    }

    fn stream(&self, offset: usize, lines: &[[u8; LINE]]) {
        let flush = self
            .instruction()
            .filter(|_| offset.is_multiple_of(LINE))
            .expect("only whole lines of direct memory are streamed");
        // SAFETY: the lines are in range and aligned.
        unsafe { flush.stream(self.at(offset, size_of_val(lines)), lines) };
    }

    fn flush(&self, range: Range<usize>) {
        // SAFETY: `at` checks the range, and the instruction was found at run time.
        self.instruction()
            .into_iter()
            .for_each(|flush| unsafe { flush.lines(self.at(range.start, range.len()), range.len()) });
    }

    fn fence(&self) {
        cpu::fence();
    }

    fn sync(&self, range: Range<usize>) -> Result<(), Error> {
        let ((start, len), _turn) = (self.pages(&range), self.syncing.lock());
        // SAFETY: the pages are ours.
        if self.failure.get().is_none() && unsafe { libc::msync(start, len, libc::MS_SYNC) } != 0 {
            let error = io::Error::last_os_error();
            self.fail(format!("msync failed: {error}; mend the disk, and restart the server"), error);
        }
        self.health()
    }

    fn verify(&self) -> Result<(), Error> {
        if let Some(Err(error)) = self.identity.as_ref().map(|identity| identity.verify(&self.file)) {
            self.fail(format!("{error}; {REPAIR}"), error);
        } else if matches!(&self.access, Access::Guarded(guard) if guard.is_broken()) {
            let error = io::Error::other("it was cut short, or its device has failed, gone or filled up");
            self.fail(format!("{error}; put that right, and restart the server"), error);
        }
        self.health()
    }

    fn unsynced_writers(&self) -> &AtomicUsize {
        &self.unsynced_writers
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and every registration of them kept their mapping alive.
        unsafe { libc::munmap(self.0.start as *mut _, self.0.len()) };
    }
}
