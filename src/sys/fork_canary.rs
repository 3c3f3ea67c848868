//! Says whether this process still shares pages with one that `fork` has made, or with its parent.
//!
//! One private page is written before a fork, and never afterwards, so the two processes share it until one of them
//! exits or calls `exec`. The kernel ignores `MADV_FREE` on a shared page. So if that advice and `MADV_PAGEOUT` turn the
//! page to zeroes, nobody else has it. This needs no file, and no call that a sandbox forbids.
#![allow(unsafe_code, reason = "reads and writes a page of its own")]

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicUsize};

use super::{Access, Backing, Extent, memory};

/// The page's address, or zero before the first fork.
static PAGE: AtomicUsize = AtomicUsize::new(0);

fn first_byte() -> Option<&'static AtomicU8> {
    // SAFETY: only the address of a page that is never unmapped is stored.
    unsafe { (PAGE.load(Relaxed) as *const AtomicU8).as_ref() }
}

/// One thread at a time calls this, just before it forks.
pub(super) fn arm() {
    if first_byte().is_none()
        && let Ok(page) = memory::map(0, memory::page_size(), 1, Backing::Small, Access::Now)
    {
        PAGE.store(page, Relaxed);
    }
    // A write would give this process a copy of a page that earlier children still share.
    if let Some(byte) = first_byte()
        && byte.load(Relaxed) == 0
    {
        byte.store(1, Relaxed);
    }
}

/// Where the kernel refuses the advice, as before Linux 5.4 or on locked memory, the answer is no.
pub(super) fn is_shared() -> bool {
    let Some(byte) = first_byte().filter(|byte| byte.load(Relaxed) != 0) else { return false };
    let page = Extent::new(byte.as_ptr().addr(), memory::page_size());
    // SAFETY: the page is this module's, and may turn to zeroes.
    let is_advised = unsafe { memory::free_lazily(page) }.and_then(|()| memory::page_out(page)).is_ok();
    is_advised && byte.load(Relaxed) != 0
}
