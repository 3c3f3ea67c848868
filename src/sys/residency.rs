//! Asks the kernel which pages of a range exist.
#![allow(unsafe_code, reason = "system calls")]

use super::file::Files;
use super::memory::page_size;
use super::syscall::syscall;
use super::{Errno, Extent};

/// The size of an entry of `/proc/self/pagemap`, and its flags: there is a page, and only we map it.
const ENTRY: usize = 8;
const PRESENT: u64 = 1 << 63;
const EXCLUSIVE: u64 = 1 << 56;

/// Sums `count` over pieces of at most `most` pages, given by their first page and their length.
fn sum_pages<E>(
    extent: Extent,
    most: usize,
    mut count: impl FnMut(usize, usize) -> Result<usize, E>,
) -> Result<usize, E> {
    let page = page_size();
    let (first, end) = (extent.addr / page, extent.end().div_ceil(page));
    let pages: Result<usize, E> =
        (first..end).step_by(most).map(|from| count(from, most.min(end - from))).sum();
    Ok((pages? * page).min(extent.len))
}

#[inline(never)]
pub(crate) fn resident(extent: Extent) -> Result<usize, Errno> {
    let (mut flags, page) = ([0u8; 512], page_size());
    sum_pages(extent, flags.len(), |first, len| {
        // SAFETY: the output has a byte for each page, and the call does not touch the range.
        unsafe { syscall!(SYS_mincore, first * page, len * page, flags.as_mut_ptr()) }?;
        Ok(flags.iter().take(len).map(|flag| usize::from(flag & 1)).sum())
    })
}

/// The same as `resident`, more slowly, with calls that every sandbox allows.
pub(super) fn present(files: &Files, extent: Extent) -> Option<usize> {
    in_page_tables(files, extent, PRESENT)
}

pub(super) fn written(files: &Files, extent: Extent) -> Option<usize> {
    in_page_tables(files, extent, EXCLUSIVE)
}

fn in_page_tables(files: &Files, extent: Extent, flag: u64) -> Option<usize> {
    let (file, mut bytes) = (files.open(c"/proc/self/pagemap").ok()?, [0u8; 4096]);
    let most = bytes.len() / ENTRY;
    let mut count = |first: usize, len: usize| {
        let bytes = bytes.get_mut(..len * ENTRY)?;
        file.read_at(bytes, first * ENTRY).ok().filter(|&read| read == len * ENTRY)?;
        let entries = bytes.as_chunks::<ENTRY>().0.iter();
        Some(entries.filter(|&&entry| u64::from_ne_bytes(entry) & flag != 0).count())
    };
    sum_pages(extent, most, |first, len| count(first, len).ok_or(())).ok()
}

/// Estimates how many bytes lie on pages that were written, from a few words of a few pages. Pages of zeroes count as
/// unwritten. It is for a process that may make no other query, and leaves the zero page mapped where it has read.
pub(super) fn written_by_reading(extent: Extent) -> usize {
    const PAGES: usize = 8;
    /// The first word, since that is what a program touches first, and others at each place in a record of 16 bytes.
    const OFFSETS: [usize; 4] = [0, 1028, 2056, 3084];
    let page = page_size();
    let pages = extent.len.div_ceil(page);
    let read = pages.min(PAGES);
    // A step that is no power of two stays out of line with the entries of a sparse table.
    let starts = (0..read).map(|index| extent.addr + (index * pages / read + index % (pages / read)) * page);
    let written = starts.filter(|start| OFFSETS.iter().any(|offset| is_nonzero(start + offset))).count();
    extent.len * written / read.max(1)
}

/// Lets the kernel read a word, since the program may have put a guard page there.
fn is_nonzero(addr: usize) -> bool {
    let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the call only compares the word with zero, since it is told to wake and to move no thread.
    unsafe { syscall!(SYS_futex, addr, operation, 0, 0, addr, 0) == Err(Errno(libc::EAGAIN)) }
}
