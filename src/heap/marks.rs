//! In debug builds, a small object carries a mark while it is free, so that a double free shows.
#![allow(unsafe_code, reason = "wipes free objects")]

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK};
use super::chunk::Chunk;
use super::span::Span;

/// The mark depends on the address, so that a copy of free memory does not look free.
pub(super) fn free_mark(object: usize) -> usize {
    object.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ 0x6D65_6761_626C_6F6B
}

/// A mark that outlived its span could be copied away as spare capacity, and later copied back.
///
/// # Safety
///
/// The span lies in the chunk, and all of its objects are free.
pub(super) unsafe fn wipe_free_marks(chunk: &Chunk, span: &Span) {
    let extent = span.blocks().extent();
    for object in (extent.addr..extent.end()).step_by(span.class().size()) {
        let block = object / BLOCK % BLOCKS_PER_MBLOCK;
        // A released page holds no mark, and a write would fault it in.
        if !chunk.released.contains(block..block + 1) {
            // SAFETY: the caller passes a span whose objects are all free, and each has room for an aligned word.
            unsafe { (object as *mut usize).write_volatile(0) };
        }
    }
}
