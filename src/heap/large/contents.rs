//! Zeroes and copies large objects, without touching pages that need not be resident.
#![allow(unsafe_code, reason = "writes and discards objects")]

use core::ptr;

use crate::heap::arena::Taken;
use crate::heap::blocks::{BLOCK, Blocks};
use crate::heap::shared::Shared;
use crate::sys::Extent;

/// Whether blocks that were just taken are known to hold only zeroes.
pub(super) fn is_fresh(shared: &Shared, Taken { blocks, fresh }: Taken) -> bool {
    [blocks.head(), blocks.tail()].into_iter().zip(fresh).all(|(end, is_fresh)| end.is_none() || is_fresh)
        && blocks.whole().indices().all(|mblock| shared.mblocks.was_zeroed(mblock))
}

/// # Safety
///
/// The caller holds the range.
unsafe fn write_zeroes(extent: Extent) {
    // SAFETY: the caller's promise.
    unsafe { ptr::write_bytes(extent.addr as *mut u8, 0, extent.len) };
}

/// Zeroes blocks by freeing their pages, if those are small pages. Says whether it did.
///
/// # Safety
///
/// The caller holds the blocks, and has no use for their contents.
pub(super) unsafe fn discard(shared: &Shared, blocks: Blocks) -> bool {
    let extent = blocks.extent();
    let pages = extent.aligned_within(shared.kernel.page_size());
    let Some(pages) = pages.filter(|_| shared.mblocks.on_small_pages(extent).all(|is_small| is_small)) else {
        return false;
    };
    // SAFETY: the caller's promise.
    unsafe {
        let ends = [
            Extent::new(extent.addr, pages.addr - extent.addr),
            Extent::new(pages.end(), extent.end() - pages.end()),
        ];
        shared.kernel.discard(pages).map(|()| ends.map(|end| write_zeroes(end))).is_ok()
    }
}

/// Writes zeroes to all that is not fresh.
///
/// # Safety
///
/// The caller has just taken the blocks.
pub(super) unsafe fn zero(shared: &Shared, Taken { blocks, fresh }: Taken) {
    let ends = [blocks.head(), blocks.tail()].into_iter().zip(fresh);
    // SAFETY: the caller's promise.
    unsafe {
        ends.filter_map(|(end, is_fresh)| end.filter(|_| !is_fresh))
            .for_each(|end| write_zeroes(end.extent()));
        shared.mblocks.zero(blocks.whole());
    }
}

/// Copies `len` bytes to memory that holds only zeroes, and skips blocks of zeroes.
///
/// # Safety
///
/// The caller holds both ranges, up to the next block boundary. They are apart, and start on a block.
pub(super) unsafe fn copy_sparsely(from: usize, to: usize, len: usize) {
    static ZEROES: [u8; BLOCK] = [0; BLOCK];
    for offset in (0..len).step_by(BLOCK) {
        // The bytes may be uninitialised, which only code that the optimiser cannot see may compare.
        let source = core::hint::black_box((from + offset) as *const u8);
        // SAFETY: the caller's promise.
        unsafe {
            if libc::memcmp(source.cast(), ZEROES.as_ptr().cast(), BLOCK) != 0 {
                ptr::copy_nonoverlapping(source, (to + offset) as *mut u8, BLOCK);
            }
        }
    }
}
