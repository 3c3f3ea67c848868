//! The real kernel behind the [`Kernel`] interface.
#![allow(unsafe_code, reason = "forwards the calls that destroy memory")]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::numa::{self, Topology};
use super::{
    Backing, Errno, Extent, FallbackCause, Kernel, cgroup, file, memory, process, residency, thp, thread,
};

const WINDOW_DISTANCE: usize = 1 << 40;
const WINDOW_LEN: usize = 256 << 30;
const DEFAULT_MAX_MAPPINGS: usize = 65_530;

pub(crate) struct Linux {
    thp_size: usize,
    topology: Topology,
    has_windows: bool,
    max_mappings: usize,
    /// Filters that services start with, such as systemd's `@system-service`, may kill on `mincore`.
    avoids_mincore: bool,
    /// When `MADV_DONTNEED` was last seen to work.
    discard_worked_ms: AtomicU64,
    /// Set when the cgroup's limit and the page tables are not to be read again after the start.
    fixed_limit: Option<usize>,
}

impl Linux {
    pub fn detect() -> Self {
        let max_mappings = file::read_line(format_args!("/proc/sys/vm/max_map_count"), &mut [0; 32])
            .and_then(|line| line.parse().ok());
        Self {
            thp_size: thp::size(),
            topology: Topology::detect(),
            has_windows: true,
            max_mappings: max_mappings.unwrap_or(DEFAULT_MAX_MAPPINGS),
            avoids_mincore: process::is_filtered(),
            discard_worked_ms: AtomicU64::new(u64::MAX),
            fixed_limit: None,
        }
    }

    /// For a program that has turned the helper thread off, as one in a sandbox does.
    pub fn without_polling(self) -> Self {
        Self { fixed_limit: Some(cgroup::memory_limit().unwrap_or(usize::MAX)), ..self }
    }

    /// For a program that has turned splitting off, as one does whose own filter kills on `mincore`.
    pub fn without_mincore(self) -> Self {
        Self { avoids_mincore: true, ..self }
    }

    /// A seccomp filter can come at any time, so the test is repeated wherever its cost does not show:
    /// once in each step of the coarse clock, and before each whole hugepage.
    fn check_discard(&self, len: usize) -> Result<(), Errno> {
        let now_ms = thread::now_ms();
        if len >= self.thp_size || self.discard_worked_ms.load(Relaxed) != now_ms {
            let works = memory::discard_works()?;
            self.discard_worked_ms.store(if works { now_ms } else { u64::MAX }, Relaxed);
            return if works { Ok(()) } else { Err(Errno(libc::ENOSYS)) };
        }
        Ok(())
    }

    /// For a second MBlock layer, which must leave the heap's addresses to the heap.
    #[cfg(feature = "dma")]
    pub fn without_windows(self) -> Self {
        Self { has_windows: false, ..self }
    }
}

// SAFETY: private anonymous mappings are zeroed and exclusive, and MADV_DONTNEED is used only once it
// has been seen to zero them again.
unsafe impl Kernel for Linux {
    fn map(&self, hint: usize, len: usize, align: usize, backing: Backing) -> Result<usize, Errno> {
        memory::map(hint, len, align, backing)
    }

    fn window(&self, index: usize) -> usize {
        // The kernel places mappings downwards from near the libraries, so far below them there is
        // room to grow upwards, and the distance keeps their randomisation.
        let libraries = if self.has_windows { (libc::mmap as *const ()).addr() } else { 0 };
        libraries.saturating_sub(WINDOW_DISTANCE + index * WINDOW_LEN) & !((1 << 30) - 1)
    }

    fn map_metadata(&self, len: usize) -> Result<usize, Errno> {
        let addr = memory::map(0, len, 1, Backing::Small)?;
        // The tables are sparse: with THP set to `always`, each touch would cost a hugepage.
        let _ = memory::advise_thp(Extent::new(addr, len), false);
        Ok(addr)
    }

    unsafe fn unmap(&self, extent: Extent) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { memory::unmap(extent) }
    }

    unsafe fn discard(&self, extent: Extent) -> Result<(), Errno> {
        self.check_discard(extent.len)?;
        // SAFETY: the caller's promise.
        unsafe { memory::discard(extent) }
    }

    unsafe fn remap(&self, old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        unsafe { memory::remap(old, len, hint, align) }
    }

    fn populate(&self, extent: Extent) -> Result<(), Errno> {
        memory::populate(extent)
    }

    fn advise_thp(&self, extent: Extent, wanted: bool) -> Result<(), Errno> {
        memory::advise_thp(extent, wanted)
    }

    unsafe fn keep_mergeable(&self, extent: Extent) {
        // Mappings merge only if they share an `anon_vma`, and a mapping gets one at its first fault.
        // SAFETY: the caller's promise.
        unsafe {
            (extent.addr as *const u8).read_volatile();
            let _ = memory::discard(extent);
        }
    }

    fn collapse(&self, extent: Extent) -> Result<(), Errno> {
        // Before Linux 6.1 this fails, and khugepaged does the same later.
        memory::collapse(extent)
    }

    fn split(&self, addr: usize) {
        // Before Linux 5.4 this fails, and the kernel splits the page once it is short of memory.
        let _ = memory::split(addr);
    }

    fn resident(&self, extent: Extent) -> Option<usize> {
        if self.avoids_mincore { residency::present(extent) } else { residency::resident(extent) }
    }

    fn written(&self, extent: Extent) -> Option<usize> {
        self.fixed_limit.is_none().then(|| residency::written(extent))?
    }

    fn prefer_node(&self, extent: Extent, node: u32) {
        if self.topology.is_numa() {
            let _ = numa::prefer(extent, node);
        }
    }

    fn thp_available(&self) -> Result<(), FallbackCause> {
        thp::available(self.thp_size)
    }

    fn hugetlb_available(&self, page: usize) -> Option<usize> {
        let count = |name| {
            let path = format_args!("/sys/kernel/mm/hugepages/hugepages-{}kB/{name}_hugepages", page >> 10);
            file::read_line(path, &mut [0; 32])?.parse::<usize>().ok()
        };
        Some(count("free")?.saturating_sub(count("resv")?).saturating_mul(page))
    }

    fn thp_size(&self) -> usize {
        self.thp_size
    }

    fn page_size(&self) -> usize {
        memory::page_size()
    }

    fn total_memory(&self) -> usize {
        memory::total_memory()
    }

    fn memory_limit(&self) -> Option<usize> {
        self.fixed_limit.or_else(cgroup::memory_limit)
    }

    fn max_mappings(&self) -> usize {
        self.max_mappings
    }

    fn node(&self, position: usize) -> Option<u32> {
        self.topology.node(position)
    }

    fn cpus(&self) -> usize {
        thread::usable_cpus().unwrap_or(usize::MAX)
    }

    fn current_node(&self) -> u32 {
        self.topology.current_node()
    }

    fn now_ms(&self) -> u64 {
        thread::now_ms()
    }

    fn fence_all_threads(&self) -> bool {
        thread::fence_all()
    }
}
