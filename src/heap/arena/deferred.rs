//! Frees that found an arena's lock taken. Later holders of the lock finish them.
//!
//! They form a stack that is linked through the freed memory, so it needs no room of its own and
//! never fills, however long the holder is stalled. Apart from C's `free_tag`, this is the only time that
//! the heap writes to a free object.
#![allow(unsafe_code, reason = "links free objects")]

use super::LockedArena;
use crate::heap::blocks::{BlockRange, Blocks};
use crate::meta::{Gauge, written};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicUsize, urgent_fork};

/// A link's fields, from the lowest: the next address, the size in words or blocks, and which of those.
const SIZE: usize = 1 << 48;
const IS_BLOCKS: usize = 1 << 63;
const WORD: usize = size_of::<usize>();

#[derive(Clone, Copy)]
pub(in crate::heap) enum Freed {
    Object {
        addr: usize,
        size: usize,
    },
    /// They lie in one chunk.
    Blocks(BlockRange),
}

impl Freed {
    fn addr(self) -> usize {
        match self {
            Self::Object { addr, .. } => addr,
            Self::Blocks(blocks) => blocks.addr(),
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Object { size, .. } => size,
            Self::Blocks(blocks) => blocks.bytes(),
        }
    }

    /// # Safety
    ///
    /// The caller holds the memory, and has no use for its contents.
    unsafe fn link_to(self, next: usize) {
        let tag = match self {
            Self::Object { size, .. } => size / WORD * SIZE,
            Self::Blocks(blocks) => IS_BLOCKS + blocks.len().0 * SIZE,
        };
        // SAFETY: the caller holds the memory and needs none of it, and every class has room for an aligned word.
        unsafe { (self.addr() as *mut usize).write(tag + next) };
    }

    /// What was linked at `addr`, and the next address.
    ///
    /// # Safety
    ///
    /// The caller has taken the stack that `addr` is on.
    unsafe fn unlink(addr: usize) -> (Self, usize) {
        // SAFETY: the caller has taken the stack, so it holds the link that `link_to` wrote at `addr`.
        let link = unsafe { (addr as *const usize).read() };
        let size = link % IS_BLOCKS / SIZE;
        let freed = match link & IS_BLOCKS {
            0 => Self::Object { addr, size: size * WORD },
            _ => Self::Blocks(BlockRange::at(addr, Blocks(size))),
        };
        (freed, link % SIZE)
    }
}

#[derive(Default)]
#[repr(align(128))]
pub(in crate::heap) struct Deferred {
    top: AtomicUsize,
    /// On the stack, and taken from it but not finished.
    pub bytes: Gauge,
}

impl Deferred {
    /// # Safety
    ///
    /// The caller holds all of the memory, which is this arena's, and nothing uses it again.
    pub unsafe fn push(&self, mut all: impl Iterator<Item = Freed>) {
        let Some(bottom) = all.next() else { return };
        let mut top = bottom.addr();
        let mut bytes = bottom.bytes();
        for freed in all {
            // SAFETY: the caller gives up all of the memory.
            unsafe { freed.link_to(top) };
            top = freed.addr();
            bytes += freed.bytes();
        }
        // A forked child recounts, which a signal handler's must not do between these two steps.
        urgent_fork::add_blocker();
        self.bytes.add(bytes as isize);
        let link = |below| {
            // SAFETY: the caller gives up all of the memory.
            unsafe { bottom.link_to(below) };
            Some(top)
        };
        // Release: whoever takes the stack must see the links, and the program's writes.
        let _ = written(&self.top).fetch_update(Release, Relaxed, link);
        urgent_fork::remove_blocker();
    }
}

impl LockedArena<'_> {
    /// Finishes up to `most` deferred frees.
    #[inline(never)]
    pub(super) fn finish_deferred(&mut self, most: usize) {
        let deferred = &self.arena.deferred;
        let mut bytes = 0;
        let mut has_taken = false;
        for _ in 0..most {
            // A thread that frees as fast as this finishes must not keep it here.
            if self.state.backlog == 0 && !core::mem::replace(&mut has_taken, true) {
                self.state.backlog = written(&deferred.top).swap(0, Acquire);
            }
            if self.state.backlog == 0 {
                break;
            }
            // SAFETY: the backlog was taken from the stack, whose members are this arena's and are unused.
            unsafe {
                let (freed, next) = Freed::unlink(self.state.backlog);
                self.state.backlog = next;
                bytes += freed.bytes();
                match freed {
                    Freed::Object { addr, .. } => {
                        #[cfg(debug_assertions)]
                        crate::heap::marks::mark_free(addr);
                        self.give_own_objects(&[AtomicUsize::new(addr)]);
                    }
                    Freed::Blocks(blocks) => {
                        self.give_blocks(self.shared.page_map.chunk_at(blocks.addr()), blocks)
                    }
                }
            }
        }
        deferred.bytes.add(-(bytes as isize));
    }
}
