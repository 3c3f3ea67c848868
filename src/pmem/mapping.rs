//! A target's shared mapping. No reference ever points into it, since peers write it at will.
#![allow(unsafe_code, reason = "maps and touches the target")]

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{io, ptr};

use super::cpu::{self, Flush, LINE};
use super::identity::Identity;
use super::persist::Medium;
use super::{Error, ErrorKind};
use crate::sync::blocking::Mutex;
use crate::sys::memory::page_size;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const SYNCHRONOUS: i32 = libc::MAP_SHARED_VALIDATE | libc::MAP_SYNC;

#[derive(Clone, Copy)]
pub(super) enum MappingKind {
    Device(Flush),
    /// A `MAP_SYNC` mapping: a page fault returns only once the file system's metadata is durable.
    Synchronous(Flush),
    PageCache,
}

pub(super) struct Mapping {
    pub start: usize,
    len: usize,
    reservation: Range<usize>,
    mapping_kind: MappingKind,
    /// Serialises `msync`. The kernel reports a failed write-back only once, to whichever thread asks
    /// first, and then marks the pages clean. So after one failure, every later sync fails too.
    syncing: Mutex<()>,
    failure: OnceLock<Error>,
    unsynced_writers: AtomicUsize,
    pub file: File,
    /// `None` for devdax, which cannot change while it is mapped.
    pub identity: Option<Identity>,
}

/// # Safety
///
/// If `flags` has `MAP_FIXED`, the caller owns the addresses.
unsafe fn map(address: usize, len: usize, rights: i32, flags: i32, fd: i32) -> io::Result<usize> {
    // SAFETY: the caller's promise.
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
        let (start, syncing, failure) = (base.next_multiple_of(align), Mutex::new(()), OnceLock::new());
        let mut mapping = Self {
            start,
            len,
            reservation: base..base + room,
            mapping_kind,
            syncing,
            failure,
            unsynced_writers: AtomicUsize::new(0),
            file,
            identity: None,
        };
        let flags =
            if matches!(mapping_kind, MappingKind::Synchronous(_)) { SYNCHRONOUS } else { libc::MAP_SHARED };
        // SAFETY: the range lies in the reservation.
        if let Err(error) = unsafe { map(start, len, READ_WRITE, flags | libc::MAP_FIXED, fd) } {
            // The failure may have left a hole, which another thread may have mapped since. So the
            // reservation, which has no memory behind it, is leaked.
            mapping.reservation = 0..0;
            return Err(error);
        }
        Ok(mapping)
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

    fn prepare(&self, range: Range<usize>, for_writing: bool) -> Result<(), Error> {
        if self.is_direct() {
            return self.verify();
        }
        self.health()?;
        let ((start, len), advice) = (
            self.pages(&range),
            if for_writing { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ },
        );
        // SAFETY: it only faults our own pages in. Before Linux 5.14 it fails with EINVAL.
        let has_failed = unsafe { libc::madvise(start, len, advice) } != 0;
        if has_failed && io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL) {
            self.verify()?;
            let problem = "its disk has failed or is full";
            return Err(Error::new(
                ErrorKind::Storage,
                format_args!("reach {range:?} of the target"),
                problem,
            ));
        }
        Ok(())
    }

    fn load(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range.
        unsafe { cpu::copy(bytes.as_mut_ptr(), self.at(offset, bytes.len()), bytes.len()) };
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { cpu::copy(self.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) };
    }

    fn store_word(&self, offset: usize, bytes: [u8; 8]) {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is in range and aligned.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }.store(u64::from_ne_bytes(bytes), Relaxed);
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
            self.fail(format!("{error}; put the file right, and restart the server"), error);
        }
        self.health()
    }

    fn unsynced_writers(&self) -> &AtomicUsize {
        &self.unsynced_writers
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and every registration of them kept this alive.
        unsafe { libc::munmap(self.reservation.start as *mut _, self.reservation.len()) };
    }
}
