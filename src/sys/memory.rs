//! Thin wrappers of the calls that map, advise and unmap memory.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use super::syscall::syscall;
use super::{Access, Backing, Errno, Extent, libc_own, process};

pub(super) const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const MADV_COLD: c_int = 20;
const MADV_PAGEOUT: c_int = 21;
const MADV_POPULATE_WRITE: c_int = 23;
const MADV_COLLAPSE: c_int = 25;
const MADV_GUARD_REMOVE: c_int = 103;

/// The machine's memory and swap, once they are known.
static LARGEST_MAPPING: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn page_size() -> usize {
    process::auxiliary_value(libc::AT_PAGESZ)
}

/// The sizes of the machine's memory and of its swap space.
pub(super) fn memory_and_swap() -> (usize, usize) {
    // SAFETY: the struct is plain integers.
    let mut info: libc::sysinfo = unsafe { core::mem::zeroed() };
    // SAFETY: the pointer is to a live struct of the right type.
    let is_known = unsafe { syscall!(SYS_sysinfo, &raw mut info) }.is_ok();
    let bytes = |units| (units as usize).saturating_mul(info.mem_unit as usize);
    let (memory, swap) = (bytes(info.totalram), bytes(info.totalswap));
    LARGEST_MAPPING.store(memory.saturating_add(swap), Relaxed);
    if is_known { (memory, swap) } else { (usize::MAX, 0) }
}

fn mmap(hint: usize, len: usize, protection: c_int, flags: c_int) -> Result<usize, Errno> {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: no caller passes MAP_FIXED, so no existing mapping is replaced.
    unsafe { syscall!(SYS_mmap, hint, len, protection, flags, -1i32, 0) }
}

/// Maps `len + slack` bytes and keeps the first `len` that start at a multiple of `align`.
pub(super) fn mmap_trimmed(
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
pub(super) fn map(
    hint: usize,
    len: usize,
    align: usize,
    backing: Backing,
    access: Access,
) -> Result<usize, Errno> {
    let (flags, natural) = match backing.hugetlb_size() {
        Some(size) => (libc::MAP_HUGETLB | (size.ilog2() as c_int) << libc::MAP_HUGE_SHIFT, size),
        // Heuristic overcommit refuses only a mapping beyond all memory and swap. `fork` applies that
        // to mappings that have merged, unless they have this flag. Strict overcommit ignores it.
        None if len <= LARGEST_MAPPING.load(Relaxed) => (libc::MAP_NORESERVE, page_size()),
        None => (0, page_size()),
    };
    let protection = if access == Access::Now { READ_WRITE } else { libc::PROT_NONE };
    let addr = mmap(hint, len, protection, flags)?;
    if addr.is_multiple_of(align) {
        return Ok(addr);
    }
    // SAFETY: the mapping was just made and is not handed out.
    let _ = unsafe { unmap(Extent::new(addr, len)) };
    mmap_trimmed(0, (len, align - natural), align, protection, flags)
}

/// Makes a mapping readable and writable.
pub(super) fn allow_access(extent: Extent) -> Result<(), Errno> {
    // SAFETY: more access changes no contents.
    unsafe { syscall!(SYS_mprotect, extent.addr, extent.len, READ_WRITE) }.map(drop)
}

/// Takes back guard pages, and the advice that keeps memory from a forked child or a core dump. If the program has
/// unmapped a part or mapped a file over it, the range is mapped afresh.
///
/// # Safety
///
/// The caller owns the range and has no use for its contents. `hugepages` is the part of it that whole hugepages
/// cover, unless it lies on hugetlb pages.
pub(super) unsafe fn reset_attributes(extent: Extent, hugepages: Option<Extent>) {
    // SAFETY: the caller has no use for the contents, in a forked child either.
    unsafe {
        // Only private anonymous memory takes this advice. It would split a hugepage that it covers in part.
        let wipe = hugepages.map(|hugepages| madvise(hugepages, libc::MADV_WIPEONFORK));
        let keep = madvise(extent, libc::MADV_KEEPONFORK);
        let has_file = wipe == Some(Err(Errno(libc::EINVAL))) && keep.is_ok();
        let has_hole = keep == Err(Errno(libc::ENOMEM));
        if has_file || has_hole {
            let _ = map_afresh(extent);
            return;
        }
    }
    let _ = allow_access(extent);
    for advice in [MADV_GUARD_REMOVE, libc::MADV_DOFORK, libc::MADV_DODUMP] {
        // SAFETY: each advice keeps contents. A kernel that does not know one has nothing of it to take back.
        let _ = unsafe { madvise(extent, advice) };
    }
}

/// Whether the kernel would now grant this much memory. Nothing is faulted in.
pub(super) fn could_map(len: usize) -> bool {
    let protection = if locks_future_mappings() { libc::PROT_NONE } else { READ_WRITE };
    // SAFETY: the mapping was just made and is not handed out.
    mmap(0, len, protection, 0).map(|addr| unsafe { unmap(Extent::new(addr, len)) }).is_ok()
}

/// Whether a mapping with `MAP_NORESERVE` may grow to `len` bytes by `more`. The kernel does not check that itself.
pub(super) fn may_grow(len: usize, more: usize) -> bool {
    len <= LARGEST_MAPPING.load(Relaxed) || could_map(more)
}

/// Whether `mlockall(MCL_FUTURE)` is in force. No call says so, but locked pages cannot be discarded.
pub(super) fn locks_future_mappings() -> bool {
    let Ok(addr) = mmap(0, page_size(), READ_WRITE, 0) else { return false };
    let page = Extent::new(addr, page_size());
    // SAFETY: the page was just mapped, and nothing else knows of it.
    unsafe {
        let is_locked = discard(page) == Err(Errno(libc::EINVAL));
        let _ = unmap(page);
        is_locked
    }
}

/// # Safety
///
/// The caller owns the range, and nothing uses it again.
pub(crate) unsafe fn unmap(extent: Extent) -> Result<(), Errno> {
    // SAFETY: the caller owns the range, and nothing uses it again.
    unsafe { libc_own::munmap(extent) }.map(drop)
}

/// # Safety
///
/// If the advice destroys contents, the caller owns the range and has no use for them.
unsafe fn madvise(extent: Extent, advice: c_int) -> Result<(), Errno> {
    // SAFETY: if the advice destroys contents, the caller owns the range and has no use for them.
    unsafe { libc_own::madvise(extent, advice) }.map(drop)
}

/// # Safety
///
/// The caller owns the range and has no use for its contents.
pub(crate) unsafe fn discard(extent: Extent) -> Result<(), Errno> {
    // SAFETY: the caller owns the range and has no use for its contents.
    unsafe { madvise(extent, libc::MADV_DONTNEED) }
}

/// Lets the kernel take the pages when it needs memory. A page that is written first stays.
///
/// # Safety
///
/// The caller owns the range and has no use for its contents.
pub(super) unsafe fn free_lazily(extent: Extent) -> Result<(), Errno> {
    // SAFETY: the caller has no use for the contents.
    unsafe { madvise(extent, libc::MADV_FREE) }
}

pub(super) fn page_out(extent: Extent) -> Result<(), Errno> {
    // SAFETY: this advice keeps contents, except those that `free_lazily` has given up.
    unsafe { madvise(extent, MADV_PAGEOUT) }
}

/// Replaces a range by a new mapping, which has no page tables and no advice.
///
/// # Safety
///
/// The caller owns the range and has no use for its contents.
pub(super) unsafe fn map_afresh(extent: Extent) -> Result<(), Errno> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED;
    // SAFETY: the caller owns all that the mapping replaces.
    unsafe { syscall!(SYS_mmap, extent.addr, extent.len, READ_WRITE, flags, -1i32, 0) }.map(drop)
}

/// A range of this many bytes does not stay in a core's share of the CPU's caches.
pub(crate) const BEYOND_CPU_CACHES: usize = 16 << 20;

/// Writes zeroes without reading the memory into the CPU's caches, where the CPU has a way to.
///
/// # Safety
///
/// The caller owns the range, whose ends are multiples of 64 bytes.
pub(crate) unsafe fn stream_zeroes(extent: Extent) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller owns the range, which is whole lines, and the fence orders these stores like any others.
    unsafe {
        use core::arch::x86_64::{__m128i, _mm_setzero_si128, _mm_sfence, _mm_stream_si128};
        for line in (extent.addr..extent.end()).step_by(64).map(|addr| addr as *mut __m128i) {
            for part in 0..4 {
                _mm_stream_si128(line.add(part), _mm_setzero_si128());
            }
        }
        _mm_sfence();
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller owns the range.
    unsafe {
        core::ptr::write_bytes(extent.addr as *mut u8, 0, extent.len);
    }
}

/// From this size in bytes glibc always maps an object by itself. So a program may free one with a guard page in it,
/// and may count on a zeroed one costing only what it touches.
pub(crate) const ALWAYS_UNMAPPED_BY_GLIBC: usize = 32 << 20;

/// Whether up to 4 KiB hold only zeroes.
///
/// # Safety
///
/// The caller may read the range.
pub(crate) unsafe fn is_zero(extent: Extent) -> bool {
    static ZEROES: [u8; 4096] = [0; _];
    // The bytes may be uninitialised, which only code that the optimiser cannot see may compare.
    let source = core::hint::black_box(extent.addr as *const u8);
    // SAFETY: the caller may read the one range, and the length is within the other.
    unsafe { libc::memcmp(source.cast(), ZEROES.as_ptr().cast(), extent.len.min(ZEROES.len())) == 0 }
}

/// Copies bytes unless the target has them already, so that zeroes take no page.
///
/// # Safety
///
/// The caller owns both ranges, which are apart.
pub(crate) unsafe fn copy_if_different(from: usize, to: usize, len: usize) {
    // The bytes may be uninitialised, which only code that the optimiser cannot see may compare.
    let (source, target) = core::hint::black_box((from as *const u8, to as *mut u8));
    // SAFETY: the caller owns both ranges.
    unsafe {
        if libc::memcmp(source.cast(), target.cast(), len) != 0 {
            core::ptr::copy_nonoverlapping(source, target, len);
        }
    }
}

/// Keeps a range resident.
#[cfg(feature = "dma")]
pub(crate) fn lock(extent: Extent) -> Result<(), Errno> {
    // SAFETY: locking changes no contents.
    unsafe { syscall!(SYS_mlock, extent.addr, extent.len) }.map(drop)
}

/// The calling thread's minor page faults so far.
#[cfg(feature = "dma")]
pub(crate) fn page_faults() -> Option<usize> {
    // SAFETY: the record is plain integers, and the call only fills it.
    unsafe {
        let mut usage: libc::rusage = core::mem::zeroed();
        syscall!(SYS_getrusage, libc::RUSAGE_THREAD, &raw mut usage).ok()?;
        usize::try_from(usage.ru_minflt).ok()
    }
}

/// Starts to load the cache line at an address, which may be any.
#[inline(always)]
pub(crate) fn prefetch_line(addr: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint.
    unsafe {
        core::arch::x86_64::_mm_prefetch(addr as *const i8, core::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch is only a hint.
    unsafe {
        core::arch::asm!("prfm pstl1keep, [{0}]", in(reg) addr, options(nostack, preserves_flags, readonly));
    }
    let _ = addr;
}

/// Starts to take over every cache line of a range, where the CPU has a way to.
#[cfg(feature = "dma")]
#[inline]
pub(crate) fn prefetch_for_write(extent: Extent) {
    for addr in (extent.addr..extent.end()).step_by(64) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is only a hint.
        unsafe {
            core::arch::asm!("prefetchw [{0}]", in(reg) addr, options(nostack, preserves_flags, readonly));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch is only a hint.
        unsafe {
            core::arch::asm!("prfm pstl1keep, [{0}]", in(reg) addr, options(nostack, preserves_flags, readonly));
        }
        let _ = addr;
    }
}

/// Like `discard`, but fails where that would report success and do nothing, as under some emulators and filters.
///
/// # Safety
///
/// As for `discard`.
pub(super) unsafe fn discard_verified(extent: Extent) -> Result<(), Errno> {
    static HAS_WORKED: AtomicBool = AtomicBool::new(false);
    let verify = || discard_works()?.then_some(()).ok_or(Errno(libc::ENOSYS));
    if !HAS_WORKED.load(Relaxed) {
        verify()?;
        HAS_WORKED.store(true, Relaxed);
    }
    // SAFETY: the caller owns the range and has no use for its contents.
    unsafe { discard(extent) }?;
    // A seccomp filter can come to any thread at any time. It never goes, so asking afterwards leaves no gap.
    if discard_reaches_the_kernel() { Ok(()) } else { verify() }
}

/// The kernel refuses an unaligned address before it takes any lock. A filter that feigns success does not.
fn discard_reaches_the_kernel() -> bool {
    // SAFETY: the range is empty.
    unsafe { discard(Extent::new(1, 0)) == Err(Errno(libc::EINVAL)) }
}

/// Whether `discard` zeroes a new page.
fn discard_works() -> Result<bool, Errno> {
    let page = Extent::new(mmap(0, page_size(), READ_WRITE, 0)?, page_size());
    // SAFETY: the page was just mapped, and nothing else knows of it.
    unsafe {
        let byte = page.addr as *mut u8;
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

/// Leaves a range out of forked children. Where the kernel can, which is not for hugetlb, it also gives
/// them zeroes in place of its contents should somebody take that advice back.
#[cfg(feature = "dma")]
pub(crate) fn dont_fork(extent: Extent) -> Result<(), Errno> {
    // SAFETY: neither advice changes this process's contents.
    unsafe {
        let _ = madvise(extent, libc::MADV_WIPEONFORK);
        madvise(extent, libc::MADV_DONTFORK)
    }
}

/// Replaces whatever lies in a range by a mapping that has no pages and cannot be touched.
///
/// # Safety
///
/// The caller owns the range and has no use for its contents.
#[cfg(feature = "dma")]
pub(crate) unsafe fn cover(extent: Extent) -> Result<(), Errno> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller owns the range and has no use for its contents.
    unsafe { syscall!(SYS_mmap, extent.addr, extent.len, libc::PROT_NONE, flags, -1i32, 0) }.map(drop)
}

pub(super) fn collapse(extent: Extent) -> Result<(), Errno> {
    // SAFETY: this advice keeps contents.
    unsafe { madvise(extent, MADV_COLLAPSE) }
}
