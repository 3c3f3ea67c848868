//! Zeroes and copies large objects, without touching pages that need not be resident.
#![allow(unsafe_code, reason = "writes and discards objects")]

use core::ptr;

use crate::heap::arena::Taken;
use crate::heap::blocks::{BLOCK, BlockRange};
use crate::heap::shared::Shared;
use crate::mblock::Run;
use crate::meta::MBLOCK;
use crate::sys::{Extent, memory};

/// # Safety
///
/// The caller holds the range.
unsafe fn write_zeroes(extent: Extent) {
    // SAFETY: the caller holds the range.
    unsafe { ptr::write_bytes(extent.addr as *mut u8, 0, extent.len) };
}

/// Zeroes blocks by freeing their pages, if those are small pages. Says whether it did.
///
/// # Safety
///
/// The caller holds the blocks, and has no use for their contents.
pub(super) unsafe fn discard(shared: &Shared, blocks: BlockRange) -> bool {
    let extent = blocks.extent();
    let pages = extent.aligned_within(shared.kernel.page_size());
    let Some(pages) = pages.filter(|_| shared.mblocks.on_small_pages(extent).all(|is_small| is_small)) else {
        return false;
    };
    // SAFETY: the caller holds the blocks, and has no use for their contents.
    unsafe {
        let ends = [
            Extent::new(extent.addr, pages.addr - extent.addr),
            Extent::new(pages.end(), extent.end() - pages.end()),
        ];
        shared.kernel.discard(pages).map(|()| ends.map(|end| write_zeroes(end))).is_ok()
    }
}

/// Zeroes an object by freeing its whole hugepages, and writing to the rest. Says whether it did.
///
/// # Safety
///
/// The caller holds the blocks, and has no use for their contents.
pub(super) unsafe fn discard_hugepages(shared: &Shared, blocks: BlockRange) -> bool {
    let Some(page_heap) = shared.mblocks.page_heap_of(blocks.mblock()) else { return false };
    let extent = blocks.extent();
    let whole = blocks.whole().whole_granules(page_heap.context.granule);
    let all = Run::between(blocks.mblock(), extent.end().div_ceil(MBLOCK));
    // SAFETY: the hugepages lie in the caller's blocks, and so does what is written.
    unsafe {
        let is_discarded =
            whole.len > 0 && page_heap.may_discard(all) && shared.kernel.discard(whole.extent()).is_ok();
        if is_discarded {
            write_zeroes(Extent::new(extent.addr, whole.extent().addr - extent.addr));
            write_zeroes(Extent::new(whole.extent().end(), extent.end() - whole.extent().end()));
        }
        is_discarded
    }
}

/// Writes zeroes to the blocks that hold anything else.
///
/// # Safety
///
/// The caller holds the range, which is whole blocks.
unsafe fn clear_written_blocks(extent: Extent) {
    for block in (extent.addr..extent.end()).step_by(BLOCK).map(|addr| Extent::new(addr, BLOCK)) {
        // SAFETY: the caller holds the block. One that reads as zeroes stays so, even if the kernel takes an offered page.
        unsafe {
            if !memory::is_zero(block) {
                write_zeroes(block);
            }
        }
    }
}

/// Zeroes all that is not fresh. If the object `may_be_sparse` and lies on small pages, this leaves out what is zero already,
/// which would otherwise become resident. For others that would cost a second fault, when the program writes what was read.
///
/// # Safety
///
/// The caller has just taken the blocks.
pub(super) unsafe fn zero(shared: &Shared, Taken { blocks, fresh }: Taken, may_be_sparse: bool) {
    let ends = [blocks.head(), blocks.tail()].into_iter().zip(fresh);
    let used_ends = ends.filter_map(|(end, is_fresh)| end.filter(|_| !is_fresh)).map(BlockRange::extent);
    if may_be_sparse && shared.mblocks.on_small_pages(blocks.extent()).all(|is_small| is_small) {
        for extent in used_ends.chain(shared.mblocks.used_mblocks(blocks.whole())) {
            // SAFETY: the caller has just taken the blocks, so nothing else uses them.
            unsafe { clear_written_blocks(extent) };
        }
        return;
    }
    // SAFETY: the caller has just taken the blocks, so nothing else uses them.
    unsafe {
        for end in used_ends {
            write_zeroes(end);
        }
        shared.mblocks.zero(blocks.whole());
    }
}

/// Copies `len` bytes to memory that holds only zeroes, and skips blocks of zeroes.
///
/// # Safety
///
/// The caller holds both ranges, up to the next block boundary. They are apart, and start on a block.
pub(super) unsafe fn copy_sparsely(from: usize, to: usize, len: usize) {
    for offset in (0..len).step_by(BLOCK) {
        // SAFETY: the caller holds both blocks.
        unsafe {
            if !memory::is_zero(Extent::new(from + offset, BLOCK)) {
                ptr::copy_nonoverlapping((from + offset) as *const u8, (to + offset) as *mut u8, BLOCK);
            }
        }
    }
}

/// Copies `len` bytes, and skips blocks that the target has already, such as those of zeroes that neither has touched.
///
/// # Safety
///
/// As for `copy_sparsely`.
pub(super) unsafe fn copy_differences(from: usize, to: usize, len: usize) {
    for offset in (0..len).step_by(BLOCK) {
        // SAFETY: the caller holds both blocks, which are apart.
        unsafe { memory::copy_if_different(from + offset, to + offset, BLOCK) };
    }
}
