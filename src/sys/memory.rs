//! Thin wrappers of the calls that map, advise and unmap memory.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{c_int, c_void};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::errno::checked;
use super::{Backing, Errno, Extent};

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const MADV_COLD: c_int = 20;
const MADV_POPULATE_WRITE: c_int = 23;
const MADV_COLLAPSE: c_int = 25;

pub(crate) fn page_size() -> usize {
    // SAFETY: the call has no preconditions, and the kernel always supplies this entry.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

pub(super) fn total_memory() -> usize {
    // SAFETY: the struct is plain integers.
    let mut info: libc::sysinfo = unsafe { core::mem::zeroed() };
    // SAFETY: the pointer is to a live struct of the right type.
    match checked(|| unsafe { libc::sysinfo(&raw mut info) } as isize) {
        Ok(_) => (info.totalram as usize).saturating_mul(info.mem_unit as usize),
        Err(_) => usize::MAX,
    }
}

fn mmap(hint: usize, len: usize, protection: c_int, flags: c_int) -> Result<usize, Errno> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: no caller passes MAP_FIXED, so no existing mapping is replaced.
    checked(|| unsafe { libc::mmap(hint as *mut c_void, len, protection, flags, -1, 0) } as isize)
}

/// Maps `len + slack` bytes and keeps the first `len` that start at a multiple of `align`.
fn mmap_trimmed(
    hint: usize,
    (len, slack): (usize, usize),
    align: usize,
    protection: c_int,
    flags: c_int,
) -> Result<usize, Errno> {
    let padded = len.checked_add(slack).ok_or(Errno(libc::ENOMEM))?;
    let start = mmap(hint, padded, protection, flags)?;
    let addr = start.next_multiple_of(align);
    let tail = Extent::new(addr + len, start + padded - (addr + len));
    for spare in [Extent::new(start, addr - start), tail] {
        if spare.len > 0 {
            // SAFETY: this part of the new mapping is never handed out.
            let _ = unsafe { unmap(spare) };
        }
    }
    Ok(addr)
}

/// Maps zeroed memory at a multiple of `align`, at `hint` if possible.
///
/// A hugetlb mapping reserves its pages. That makes this process their owner, so that after `fork`
/// it is the child that loses a page when copy-on-write finds the pool empty.
pub(crate) fn map(hint: usize, len: usize, align: usize, backing: Backing) -> Result<usize, Errno> {
    let (flags, natural) = match backing.hugetlb_size() {
        Some(size) => (libc::MAP_HUGETLB | (size.ilog2() as c_int) << libc::MAP_HUGE_SHIFT, size),
        None => (0, page_size()),
    };
    let addr = mmap(hint, len, READ_WRITE, flags)?;
    if addr.is_multiple_of(align) {
        return Ok(addr);
    }
    // SAFETY: the mapping was just made and is not handed out.
    let _ = unsafe { unmap(Extent::new(addr, len)) };
    mmap_trimmed(0, (len, align - natural), align, READ_WRITE, flags)
}

/// # Safety
///
/// The caller owns the range, and nothing uses it again.
pub(crate) unsafe fn unmap(extent: Extent) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    checked(|| unsafe { libc::munmap(extent.addr as *mut c_void, extent.len) } as isize).map(drop)
}

/// # Safety
///
/// If the advice destroys contents, the caller owns the range and has no use for them.
unsafe fn madvise(extent: Extent, advice: c_int) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    checked(|| unsafe { libc::madvise(extent.addr as *mut c_void, extent.len, advice) } as isize).map(drop)
}

/// # Safety
///
/// The caller owns the range and has no use for its contents.
pub(crate) unsafe fn discard(extent: Extent) -> Result<(), Errno> {
    // SAFETY: the caller's promise.
    unsafe { madvise(extent, libc::MADV_DONTNEED) }
}

/// Writes zeroes without reading the memory into the CPU's caches, where the CPU has a way to.
///
/// # Safety
///
/// The caller owns the range, whose ends are multiples of 64 bytes.
pub(crate) unsafe fn stream_zeroes(extent: Extent) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise. The fence orders these stores like any others.
    unsafe {
        use core::arch::x86_64::{__m128i, _mm_setzero_si128, _mm_sfence, _mm_stream_si128};
        for line in (extent.addr..extent.end()).step_by(64).map(|addr| addr as *mut __m128i) {
            (0..4).for_each(|part| _mm_stream_si128(line.add(part), _mm_setzero_si128()));
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller's promise.
    unsafe {
        core::ptr::write_bytes(extent.addr as *mut u8, 0, extent.len);
    }
}

/// Whether `discard` zeroes memory. Some emulators report success and do nothing.
pub(super) fn discard_works() -> Result<bool, Errno> {
    let page = Extent::new(mmap(0, page_size(), READ_WRITE, 0)?, page_size());
    let byte = page.addr as *mut u8;
    // SAFETY: the page was just mapped, and nothing else knows of it.
    unsafe {
        byte.write_volatile(1);
        let works = discard(page).map(|()| byte.read_volatile() == 0);
        let _ = unmap(page);
        works
    }
}

/// Splits the THP under one small page at once. `discard` alone leaves the split for later, and the
/// whole THP charged to the cgroup until then.
pub(super) fn split(addr: usize) -> Result<(), Errno> {
    // SAFETY: this advice keeps contents.
    unsafe { madvise(Extent::new(addr, page_size()), MADV_COLD) }
}

pub(crate) fn populate(extent: Extent) -> Result<(), Errno> {
    loop {
        // SAFETY: this advice keeps contents.
        match unsafe { madvise(extent, MADV_POPULATE_WRITE) } {
            Err(Errno(libc::EINTR)) => {}
            result => return result,
        }
    }
}

pub(super) fn advise_thp(extent: Extent, wanted: bool) -> Result<(), Errno> {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: this advice keeps contents.
    unsafe { madvise(extent, advice) }
}

pub(super) fn collapse(extent: Extent) -> Result<(), Errno> {
    // SAFETY: this advice keeps contents.
    unsafe { madvise(extent, MADV_COLLAPSE) }
}

/// Grows `old` to `len` bytes at a multiple of `align` by moving page tables.
///
/// # Safety
///
/// The caller owns the range, and after success nothing uses its old addresses.
pub(crate) unsafe fn remap(old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
    static HAS_LOST_A_TARGET: AtomicBool = AtomicBool::new(false);
    let source = old.addr as *mut c_void;
    // A failed MREMAP_FIXED may or may not have unmapped its target, which then can be neither
    // used nor unmapped. So rule out its causes first. Growing in place answers EFAULT if the range
    // is more than one mapping, and the slack on the target proves that the limits have room.
    // SAFETY: without MREMAP_MAYMOVE the range stays, and only unmapped addresses are added.
    match checked(|| unsafe { libc::mremap(source, old.len, len, 0) } as isize) {
        Err(Errno(libc::ENOMEM)) if !HAS_LOST_A_TARGET.load(Relaxed) => {}
        result => return result,
    }
    let target = mmap_trimmed(hint, (len, len - old.len + align), align, READ_WRITE, 0)?;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the target is the mapping just made, and the caller gives up the source.
    checked(|| unsafe { libc::mremap(source, old.len, len, flags, target as *mut c_void) } as isize)
        // `vm.max_map_count` cannot be ruled out, so let that cost addresses only once.
        .inspect_err(|_| HAS_LOST_A_TARGET.store(true, Relaxed))
}
