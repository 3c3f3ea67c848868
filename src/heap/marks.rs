//! In debug builds, a small object carries a mark while it is free, so that a double free shows.
//!
//! Each function requires a small object that is mapped. Every class has room for an aligned word. The accesses are atomic,
//! since to a compiler a freed object is dead.
#![allow(unsafe_code, reason = "reads and writes free objects")]

use core::sync::atomic::AtomicUsize;

use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK};
use super::chunk::Chunk;
use super::span::Span;
use crate::sys::Plain;

pub(super) const MARK_FACTOR: usize = 0x9E37_79B9_7F4A_7C15;
pub(super) const MARK_MASK: usize = 0x6D65_6761_626C_6F6B;

/// The mark depends on the address, so that a copy of free memory does not look free.
#[inline(always)]
fn free_mark(object: usize) -> usize {
    object.wrapping_mul(MARK_FACTOR) ^ MARK_MASK
}

#[inline(always)]
unsafe fn first_word<'a>(object: usize) -> &'a AtomicUsize {
    // SAFETY: the object is mapped, and starts with an aligned word.
    unsafe { &*(object as *const AtomicUsize) }
}

#[inline(always)]
pub(super) unsafe fn is_marked_free(object: usize) -> bool {
    // SAFETY: the caller passes a small object that is mapped.
    unsafe { first_word(object) }.read() == free_mark(object)
}

/// Puts the mark on an object whose contents nothing needs.
#[inline(always)]
pub(super) unsafe fn mark_free(object: usize) {
    // SAFETY: the caller passes a small object that is mapped.
    unsafe { first_word(object) }.write(free_mark(object));
}

/// Takes any mark off an object whose contents nothing needs.
#[inline(always)]
pub(super) unsafe fn unmark(object: usize) {
    // SAFETY: the caller passes a small object that is mapped.
    unsafe { first_word(object) }.write(0);
}

/// A mark that outlived its span could be copied away as spare capacity, and later copied back.
///
/// # Safety
///
/// The span lies in the chunk, and all of its objects are free.
pub(super) unsafe fn wipe_free_marks(chunk: &Chunk, span: &Span) {
    let extent = span.blocks().extent();
    let size = span.class().size();
    let may_be_released = chunk.has_idle.get();
    let end = extent.end();
    let mut object = extent.addr;
    while object < end {
        // A released page holds no mark, and a write would fault it in.
        if !(may_be_released && is_released(chunk, object)) {
            // SAFETY: the caller passes a span whose objects are all free.
            unsafe { unmark(object) };
        }
        object += size;
    }
}

fn is_released(chunk: &Chunk, object: usize) -> bool {
    let block = object / BLOCK % BLOCKS_PER_MBLOCK;
    chunk.released.contains(block..block + 1)
}
