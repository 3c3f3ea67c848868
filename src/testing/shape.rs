//! The sizes of page, THP and address space that kernels are built with.
#![allow(unsafe_code, reason = "calls mincore")]

use crate::sys::{Extent, memory};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub page_size: usize,
    pub thp_size: usize,
    pub address_bits: u32,
}

impl Shape {
    /// x86-64, and most Arm servers.
    pub const USUAL: Self = Self { page_size: 4 * KIB, thp_size: 2 * MIB, address_bits: 47 };
    /// Many Arm boards.
    pub const NARROW: Self = Self { address_bits: 39, ..Self::USUAL };
    pub const PAGES_16K: Self = Self { page_size: 16 * KIB, thp_size: 32 * MIB, address_bits: 47 };
    pub const PAGES_64K: Self = Self { page_size: 64 * KIB, thp_size: 512 * MIB, address_bits: 48 };
}

/// A byte for each real page of a range, whose lowest bit says whether it is resident.
fn residency(extent: Extent) -> Vec<u8> {
    let mut flags = vec![0u8; extent.len / memory::page_size()];
    // SAFETY: the output has a byte for each page, and the call does not touch the range.
    assert_eq!(unsafe { libc::mincore(extent.addr as *mut _, extent.len, flags.as_mut_ptr()) }, 0);
    flags
}

/// The addresses of the real pages of a range that are resident.
pub(super) fn resident_pages(extent: Extent) -> impl Iterator<Item = usize> {
    let pages = (extent.addr..extent.end()).step_by(memory::page_size());
    pages.zip(residency(extent)).filter(|(_, flag)| flag & 1 == 1).map(|(page, _)| page)
}

/// The bytes of a range that lie on resident pages of `page_size`, which may be several real pages.
pub(super) fn resident(extent: Extent, page_size: usize) -> usize {
    let (start, real) = (extent.addr / page_size * page_size, memory::page_size());
    let len = extent.end().next_multiple_of(page_size) - start;
    let flags = residency(Extent::new(start, len));
    let pages = flags.chunks(page_size / real).filter(|parts| parts.iter().any(|flag| flag & 1 == 1));
    (pages.count() * page_size).min(extent.len)
}
