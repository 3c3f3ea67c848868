//! Grows a mapping by moving its page tables, to an address with a given alignment.
#![allow(unsafe_code, reason = "moves memory")]

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::memory::{self, READ_WRITE};
use super::{Errno, Extent, libc_own};

/// Grows `old` to `len` bytes at a multiple of `align`, at `hint` if it has to move and that is free.
///
/// # Safety
///
/// The caller owns the range, and after success nothing uses its old addresses.
pub(super) unsafe fn remap(old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
    static HAS_LOST_A_TARGET: AtomicBool = AtomicBool::new(false);
    if !memory::may_grow(len, len - old.len) {
        return Err(Errno(libc::ENOMEM));
    }
    // A failed MREMAP_FIXED may or may not have unmapped its target, which then can be neither
    // used nor unmapped. So rule out its causes first. Growing in place answers EFAULT if the range
    // is more than one mapping, and the slack on the target proves that the limits have room.
    // SAFETY: without MREMAP_MAYMOVE the range stays, and only unmapped addresses are added.
    match unsafe { libc_own::mremap(old, len, 0, 0) } {
        Err(Errno(libc::ENOMEM)) if !HAS_LOST_A_TARGET.load(Relaxed) => {}
        result => return result,
    }
    let protection = if memory::locks_future_mappings() { libc::PROT_NONE } else { READ_WRITE };
    let slack = len - old.len + align;
    let Ok(target) = memory::mmap_trimmed(hint, (len, slack), align, protection, libc::MAP_NORESERVE) else {
        // SAFETY: the caller gives up the old addresses.
        return unsafe { remap_without_target(old, len, align) };
    };
    // SAFETY: the target is the mapping just made, and the caller gives up the source.
    unsafe { libc_own::mremap(old, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, target) }
        // `vm.max_map_count` cannot be ruled out, so let that cost addresses only once.
        .inspect_err(|_| HAS_LOST_A_TARGET.store(true, Relaxed))
}

/// Lets the kernel choose the place. Under `ulimit -v` only the growth then counts, and not a target beside the source.
///
/// # Safety
///
/// As for `remap`.
unsafe fn remap_without_target(old: Extent, len: usize, align: usize) -> Result<usize, Errno> {
    // SAFETY: the caller gives up the old addresses, and the new mapping is longer than its contents by `align`.
    unsafe {
        let start = libc_own::mremap(old, len + align, libc::MREMAP_MAYMOVE, 0)?;
        Ok(align_contents(Extent::new(start, len + align), old.len, align))
    }
}

/// Moves the first `used` bytes of a mapping up to a multiple of `align`, and unmaps `align` bytes around the
/// part that is kept. From Linux 6.7 the kernel has mostly chosen such an address already.
///
/// # Safety
///
/// The caller owns the mapping, which is at least `used + align` long. Those two are multiples of the page size.
unsafe fn align_contents(mapping: Extent, used: usize, align: usize) -> usize {
    let addr = mapping.addr.next_multiple_of(align);
    let (shift, page) = (addr - mapping.addr, memory::page_size());
    if shift > 0 {
        for source in (mapping.addr..mapping.addr + used).step_by(page).rev() {
            // SAFETY: both pages lie in the mapping and are apart, and the target's contents have moved already.
            unsafe { memory::copy_if_different(source, source + shift, page) };
        }
    }
    let end = addr + mapping.len - align;
    for spare in [Extent::new(mapping.addr, shift), Extent::new(end, mapping.end() - end)] {
        if spare.len > 0 {
            // SAFETY: this part of the mapping is not handed on.
            let _ = unsafe { memory::unmap(spare) };
        }
    }
    addr
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::sys::{Access, Backing};

    #[test]
    fn contents_that_land_off_the_alignment_move_up_to_it() {
        const ALIGN: usize = 2 << 20;
        let page = memory::page_size();
        for offset in [0, page, ALIGN / 2, ALIGN - page] {
            let start = memory::map(0, 5 * ALIGN, ALIGN, Backing::Small, Access::Now).unwrap();
            let value = |index: usize| if index.is_multiple_of(3) { index + 1 } else { 0 };
            let word = |first: usize, index: usize| (first + index * page + 8) as *mut usize;
            let pages = 0..2 * ALIGN / page;
            // SAFETY: all of this lies in the mapping, which only this test knows.
            unsafe {
                pages.clone().for_each(|index| word(start + offset, index).write(value(index)));
                let addr = align_contents(Extent::new(start + offset, 4 * ALIGN), 2 * ALIGN, ALIGN);
                assert!(addr.is_multiple_of(ALIGN));
                assert!(pages.clone().all(|index| word(addr, index).read() == value(index)));
                assert!(pages.take(ALIGN / page).all(|index| word(addr + 2 * ALIGN, index).read() == 0));
                memory::unmap(Extent::new(addr, 3 * ALIGN)).unwrap();
            }
        }
    }
}
