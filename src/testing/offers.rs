//! The pages that the simulated kernel has been offered, as by `MADV_FREE`.
//!
//! The kernel may take such a page until it is written again. The simulation sees no writes, so it fills each offered
//! page with one byte, and takes only a page that still holds nothing else. A page of zeroes keeps its zeroes.
#![allow(unsafe_code, reason = "writes and discards offered pages")]

use std::collections::BTreeMap;

use super::shape;
use crate::sys::{Extent, memory};

/// No test writes this byte.
const FILLER: u8 = 0xAA;
/// The most pages that the kernel takes during one system call.
const BATCH: usize = 64;

#[derive(Default)]
pub(crate) struct Offers {
    /// The byte that each offered page was filled with, by the page's address. These are real pages.
    pages: BTreeMap<usize, u8>,
    /// While this is set, the kernel takes some pages at each chance. It is the state of the generator that picks them.
    pub pressure: Option<u64>,
}

/// # Safety
///
/// The page is mapped, and no other thread is using it.
unsafe fn holds_only(page: usize, byte: u8) -> bool {
    // SAFETY: the caller promises that the page may be read.
    let bytes = unsafe { core::slice::from_raw_parts(page as *const u8, memory::page_size()) };
    bytes[0] == byte && bytes[1..] == bytes[..bytes.len() - 1]
}

impl Offers {
    /// # Safety
    ///
    /// The range is mapped, and its owner has no use for its contents. It stays mapped until `remove`.
    pub(super) unsafe fn add(&mut self, extent: Extent) {
        for page in shape::resident_pages(extent) {
            // SAFETY: the page lies in the range, whose contents may be lost.
            unsafe {
                let byte = if holds_only(page, 0) { 0 } else { FILLER };
                (page as *mut u8).write_bytes(byte, memory::page_size());
                self.pages.insert(page, byte);
            }
        }
    }

    /// Forgets the offers in a range, and returns them.
    pub(super) fn remove(&mut self, extent: Extent) -> Vec<(usize, u8)> {
        let removed: Vec<_> =
            self.pages.range(extent.addr..extent.end()).map(|(&page, &byte)| (page, byte)).collect();
        for (page, _) in &removed {
            self.pages.remove(page);
        }
        removed
    }

    /// Offered pages stay offered when `mremap` moves them.
    pub(super) fn follow_move(&mut self, old: Extent, new_addr: usize) {
        for (page, byte) in self.remove(old) {
            self.pages.insert(page - old.addr + new_addr, byte);
        }
    }

    /// Ends the offers in a range, and frees those of their pages that have not been written. Returns these pages.
    pub(super) fn take(&mut self, extent: Extent) -> Vec<usize> {
        let mut taken = Vec::new();
        for (page, byte) in self.remove(extent) {
            // SAFETY: an offered page is mapped, and one thread at a time uses a simulated kernel that takes pages.
            if unsafe { holds_only(page, byte) } {
                taken.push(page);
            }
        }
        for run in taken.chunk_by(|page, next| page + memory::page_size() == *next) {
            // SAFETY: the pages were offered, and have not been written since.
            unsafe { memory::discard(Extent::new(run[0], run.len() * memory::page_size())) }.unwrap();
        }
        taken
    }

    /// The range that the kernel takes next, if it is short of memory.
    pub(super) fn pick(&mut self) -> Option<Extent> {
        let state = self.pressure.as_mut()?;
        let (&first, _) = self.pages.first_key_value()?;
        let (&last, _) = self.pages.last_key_value()?;
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let random = (*state >> 24) as usize;
        let (&start, _) = self.pages.range(first + random % (last - first + 1)..).next()?;
        Some(Extent::new(start, (1 + random % BATCH) * memory::page_size()))
    }
}
