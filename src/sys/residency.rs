//! Asks the kernel which pages of a range exist.
#![allow(unsafe_code, reason = "calls mincore")]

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
    let (mut flags, page) = ([0u8; 256], page_size());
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
