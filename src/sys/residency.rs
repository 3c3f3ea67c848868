//! Asks the kernel which pages of a range exist.
#![allow(unsafe_code, reason = "calls mincore")]

use core::ffi::c_void;

use super::Extent;
use super::errno::checked;
use super::file::File;
use super::memory::page_size;

/// The size of an entry of `/proc/self/pagemap`, and its flags: there is a page, and only we map it.
const ENTRY: usize = 8;
const PRESENT: u64 = 1 << 63;
const EXCLUSIVE: u64 = 1 << 56;

/// Sums `count` over pieces of at most `most` pages, given by their first page and their length.
fn sum_pages(
    extent: Extent,
    most: usize,
    mut count: impl FnMut(usize, usize) -> Option<usize>,
) -> Option<usize> {
    let page = page_size();
    let (first, end) = (extent.addr / page, extent.end().div_ceil(page));
    let pages: Option<usize> = (first..end).step_by(most).map(|from| count(from, most.min(end - from))).sum();
    Some((pages? * page).min(extent.len))
}

pub(crate) fn resident(extent: Extent) -> Option<usize> {
    let (mut flags, page) = ([0u8; 2048], page_size());
    sum_pages(extent, flags.len(), |first, len| {
        let (start, output) = ((first * page) as *mut c_void, flags.as_mut_ptr());
        // SAFETY: the output has a byte for each page, and the call does not touch the range.
        checked(|| unsafe { libc::mincore(start, len * page, output) } as isize).ok()?;
        Some(flags.iter().take(len).map(|flag| usize::from(flag & 1)).sum())
    })
}

/// The same as `resident`, more slowly, with calls that every sandbox allows.
pub(super) fn present(extent: Extent) -> Option<usize> {
    in_page_tables(extent, PRESENT)
}

pub(super) fn written(extent: Extent) -> Option<usize> {
    in_page_tables(extent, EXCLUSIVE)
}

fn in_page_tables(extent: Extent, flag: u64) -> Option<usize> {
    let (file, mut bytes) = (File::open(c"/proc/self/pagemap").ok()?, [0u8; 2048]);
    sum_pages(extent, bytes.len() / ENTRY, |first, len| {
        let bytes = bytes.get_mut(..len * ENTRY)?;
        file.read_at(bytes, first * ENTRY).ok().filter(|&read| read == len * ENTRY)?;
        let entries = bytes.as_chunks::<ENTRY>().0.iter();
        Some(entries.filter(|&&entry| u64::from_ne_bytes(entry) & flag != 0).count())
    })
}
