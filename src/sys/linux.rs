//! The real kernel behind the [`Kernel`] interface.
#![allow(unsafe_code, reason = "forwards the calls that destroy memory")]

use core::ffi::CStr;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::numa::{NodePolicy, PolicyError, Topology};
use super::scheduling::Rank;
use super::windows::Windows;
use super::{
    Access, Backing, Errno, Extent, FallbackCause, Kernel, cgroup, file, memory, names, process, residency,
    thp, thread, thread_word,
};

const DEFAULT_MAX_MAPPINGS: usize = 65_530;
/// How long the kernel's word on THP, and on a thread's priority, is trusted.
const ANSWER_LIFE_MS: u64 = 20;
const STRICT_OVERCOMMIT: usize = 2;

thread_word! {
    /// Whether the thread has a low priority, in the lowest bit, and above that until when to trust it.
    BackgroundAnswer
}

/// What a sandbox would not let the heap ask again after its start.
#[derive(Clone, Copy)]
struct Fixed {
    memory_limit: usize,
    thp: Result<(), FallbackCause>,
}

pub(crate) struct Linux {
    page_size: usize,
    thp_size: usize,
    memory: usize,
    swap: usize,
    topology: Topology,
    main_rank: Rank,
    windows: Windows,
    mapping_name: &'static CStr,
    max_mappings: usize,
    is_overcommit_strict: bool,
    /// Filters that services start with, such as systemd's `@system-service`, may kill on `mincore`.
    avoids_mincore: bool,
    has_thp_until_ms: AtomicU64,
    /// Set when the heap makes only the memory calls that `docs/heap.md` lists.
    fixed: Option<Fixed>,
}

impl Linux {
    pub fn detect() -> Self {
        let setting = |name| file::read_line(format_args!("/proc/sys/vm/{name}"), &mut [0; 32])?.parse().ok();
        let (memory, swap) = memory::memory_and_swap();
        Self {
            page_size: memory::page_size(),
            thp_size: thp::size(),
            memory,
            swap,
            topology: Topology::detect(),
            main_rank: Rank::of_thread(process::id()),
            windows: Windows::Heap,
            mapping_name: names::HEAP,
            max_mappings: setting("max_map_count").unwrap_or(DEFAULT_MAX_MAPPINGS),
            is_overcommit_strict: setting("overcommit_memory") == Some(STRICT_OVERCOMMIT),
            avoids_mincore: process::is_filtered(),
            has_thp_until_ms: AtomicU64::new(0),
            fixed: None,
        }
    }

    /// For a program that has turned the helper thread off, as one in a sandbox does.
    pub fn with_memory_calls_only(self) -> Self {
        // The sandbox would judge the pools' `prctl` as it does the heap's, so they stop too.
        names::stop();
        let memory_limit = cgroup::memory_limit().unwrap_or(usize::MAX);
        Self { fixed: Some(Fixed { memory_limit, thp: thp::available(self.thp_size) }), ..self }
    }

    /// For a program that has turned splitting off, as one does whose own filter kills on `mincore`.
    pub fn without_mincore(self) -> Self {
        Self { avoids_mincore: true, ..self }
    }

    /// Runs a query that a sandbox may forbid.
    fn unless_confined<T>(&self, ask: impl FnOnce() -> Option<T>) -> Option<T> {
        self.fixed.is_none().then(ask)?
    }

    /// For an explicit heap, which keeps what the process has found out, and has nodes and addresses of its own.
    pub fn for_explicit_heap(&self, policy: NodePolicy) -> Result<Self, PolicyError> {
        Ok(Self {
            topology: self.topology.with_policy(policy)?,
            windows: Windows::Scattered,
            has_thp_until_ms: AtomicU64::new(0),
            ..*self
        })
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// For the pools' MBlock layer, which must leave the heap's addresses to the heap. In a window the
    /// kernel places nothing of its own accord, not even in the gap that a pool leaves in a forked child.
    #[cfg(feature = "dma")]
    pub fn for_pools(self) -> Self {
        Self { windows: Windows::Pools, mapping_name: names::POOL, ..self }
    }
}

// SAFETY: private anonymous mappings are zeroed and exclusive, and a discard succeeds only where
// MADV_DONTNEED has been seen to zero them again.
unsafe impl Kernel for Linux {
    fn map(
        &self,
        hint: usize,
        len: usize,
        align: usize,
        backing: Backing,
        access: Access,
    ) -> Result<usize, Errno> {
        let addr = memory::map(hint, len, align, backing, access)?;
        if backing.hugetlb_size().is_none() {
            // Name it before any advice or fault: it can merge with its neighbours only once it has their name.
            names::set(Extent::new(addr, len), self.mapping_name);
        }
        Ok(addr)
    }

    fn allow_access(&self, extent: Extent) -> Result<(), Errno> {
        memory::allow_access(extent)
    }

    fn locks_new_mappings(&self) -> bool {
        memory::locks_future_mappings()
    }

    fn could_map(&self, len: usize) -> bool {
        memory::could_map(len)
    }

    fn window(&self, index: usize, count: usize) -> usize {
        self.windows.start(index, count)
    }

    fn map_metadata(&self, len: usize) -> Result<usize, Errno> {
        let addr = memory::map(0, len, 1, Backing::Small, Access::Now)?;
        names::set(Extent::new(addr, len), names::METADATA);
        // The tables are sparse: with THP set to `always`, each touch would cost a hugepage.
        let _ = memory::advise_thp(Extent::new(addr, len), false);
        Ok(addr)
    }

    unsafe fn unmap(&self, extent: Extent) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { memory::unmap(extent) }
    }

    unsafe fn discard(&self, extent: Extent) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { memory::discard_verified(extent) }
    }

    unsafe fn remap(&self, old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
        // SAFETY: the caller's promise.
        unsafe { memory::remap(old, len, hint, align) }
    }

    fn populate(&self, extent: Extent) -> Result<(), Errno> {
        memory::populate(extent)
    }

    unsafe fn time_fault(&self, addr: usize) -> u64 {
        let started = thread::now_us();
        // SAFETY: the caller's promise.
        unsafe { (addr as *mut u8).write_volatile(0) };
        thread::now_us() - started
    }

    fn compaction_stalls(&self) -> Option<u64> {
        self.unless_confined(thp::compaction_stalls)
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
        let measure = if self.avoids_mincore { residency::present } else { residency::resident };
        self.unless_confined(|| measure(extent))
    }

    fn written(&self, extent: Extent) -> Option<usize> {
        self.unless_confined(|| residency::written(extent))
    }

    fn set_policy(&self, extent: Extent, node: u32) -> Result<(), Errno> {
        self.topology.place(extent, node)
    }

    fn thp_available(&self) -> Result<(), FallbackCause> {
        match (&self.fixed, thread::now_ms()) {
            (Some(fixed), _) => fixed.thp,
            (None, now_ms) if now_ms < self.has_thp_until_ms.load(Relaxed) => Ok(()),
            (None, now_ms) => thp::available(self.thp_size)
                .map(|()| self.has_thp_until_ms.store(now_ms + ANSWER_LIFE_MS, Relaxed)),
        }
    }

    fn hugetlb_available(&self, page: usize) -> Option<usize> {
        let count = |name| {
            let path = format_args!("/sys/kernel/mm/hugepages/hugepages-{}kB/{name}_hugepages", page >> 10);
            file::read_line(path, &mut [0; 32])?.parse::<usize>().ok()
        };
        self.unless_confined(|| Some(count("free")?.saturating_sub(count("resv")?).saturating_mul(page)))
    }

    fn thp_size(&self) -> usize {
        self.thp_size
    }

    fn page_size(&self) -> usize {
        self.page_size
    }

    fn total_memory(&self) -> usize {
        self.memory
    }

    fn total_swap(&self) -> usize {
        self.swap
    }

    fn is_overcommit_strict(&self) -> bool {
        self.is_overcommit_strict
    }

    fn limits_addresses(&self) -> bool {
        self.is_overcommit_strict || process::has_address_limit()
    }

    fn memory_limit(&self) -> Option<usize> {
        self.fixed.as_ref().map_or_else(cgroup::memory_limit, |fixed| Some(fixed.memory_limit))
    }

    fn max_mappings(&self) -> usize {
        self.max_mappings
    }

    fn node(&self, position: usize) -> Option<u32> {
        self.topology.node(position)
    }

    fn is_background_thread(&self) -> bool {
        let (answer, now_ms) = (BackgroundAnswer::get(), thread::now_ms());
        let (valid_until_ms, mut is_background) = (answer as u64 / 2, answer % 2 == 1);
        if now_ms >= valid_until_ms && self.fixed.is_none() {
            is_background = Rank::of_thread(0).is_far_below(self.main_rank);
            BackgroundAnswer::set((now_ms + ANSWER_LIFE_MS) as usize * 2 + usize::from(is_background));
        }
        is_background
    }

    fn current_cpu(&self) -> usize {
        thread::current_cpu().unwrap_or(0)
    }

    fn current_node(&self) -> u32 {
        self.topology.current_node()
    }

    fn others_cpu_us(&self) -> u64 {
        thread::others_cpu_us()
    }

    fn now_ms(&self) -> u64 {
        thread::now_ms()
    }

    fn fence_all_threads(&self) -> bool {
        thread::fence_all()
    }
}
