//! The real kernel behind the [`Kernel`] interface.
#![allow(unsafe_code, reason = "forwards the calls that destroy memory")]

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::file::Files;
use super::numa::{NodePolicy, PolicyError, Topology};
use super::ration::Ration;
use super::scheduling::Rank;
use super::syscall::syscall;
use super::windows::Windows;
use super::{
    Access, Backing, Errno, Extent, FallbackCause, Kernel, ThreadWord, cgroup, file, fork_canary, memory,
    names, process, remap, residency, sandbox, thp, thread,
};

const DEFAULT_MAX_MAPPINGS: usize = 65_530;
/// How long a thread's priority is trusted, in milliseconds.
const ANSWER_LIFE_MS: u64 = 20;
/// The same for the machine's THP mode. Reading that may take a thread, and only an administrator changes it.
const THP_MODE_LIFE_MS: u64 = 1000;
const STRICT_OVERCOMMIT: usize = 2;

/// Which queries the heap may make after its start. `docs/heap.md` lists the system calls of each.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Queries {
    Never,
    /// Only `mincore`, unless the process has a helper thread.
    WithHelper,
    #[cfg(feature = "dma")]
    Always,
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
    /// Whether no mapping has been made yet for objects, and for records.
    is_first_mapping: [AtomicBool; 2],
    max_mappings: usize,
    is_overcommit_strict: bool,
    /// Filters that services start with, such as systemd's `@system-service`, may kill on `mincore`.
    avoids_mincore: bool,
    pagemap_ration: Ration,
    /// Whether the machine's THP mode was `never` when it was last read, and until when to trust that.
    is_thp_off: AtomicBool,
    thp_mode_until_ms: AtomicU64,
    is_thp_off_for_process: AtomicBool,
    /// The last known limits of the cgroup and on addresses, or `usize::MAX`.
    memory_limit: AtomicUsize,
    address_limit: AtomicUsize,
    /// The last answer of `locks_new_mappings`.
    was_locking: AtomicBool,
    cpus: usize,
    queries: Queries,
}

/// Without `/sys` the answer is a hopeful no.
fn is_thp_off(files: &Files, size: usize) -> bool {
    thp::mode(files, size) == Some(thp::Mode::Never)
}

#[inline(never)]
fn count_cpus() -> usize {
    let mut cpus = [0u64; 128];
    // SAFETY: the set is writable for the stated size.
    let _ = unsafe { syscall!(SYS_sched_getaffinity, process::id(), size_of_val(&cpus), cpus.as_mut_ptr()) };
    cpus.iter().map(|word| word.count_ones() as usize).sum::<usize>().max(1)
}

impl Linux {
    pub fn detect() -> Self {
        file::for_setup(Self::read_facts)
    }

    #[inline(never)]
    fn read_facts(files: &Files) -> Self {
        let setting = |name| files.read_number(format_args!("/proc/sys/vm/{name}"));
        let (memory, swap) = memory::memory_and_swap();
        let thp_size = thp::size(files);
        Self {
            page_size: memory::page_size(),
            thp_size,
            memory,
            swap,
            topology: Topology::detect(),
            main_rank: Rank::of_thread(process::id()),
            windows: Windows::Heap,
            mapping_name: names::HEAP,
            is_first_mapping: [true, true].map(AtomicBool::new),
            max_mappings: setting("max_map_count").unwrap_or(DEFAULT_MAX_MAPPINGS),
            is_overcommit_strict: setting("overcommit_memory") == Some(STRICT_OVERCOMMIT),
            avoids_mincore: process::is_filtered(),
            pagemap_ration: Ration::default(),
            is_thp_off: is_thp_off(files, thp_size).into(),
            thp_mode_until_ms: (thread::now_ms() + THP_MODE_LIFE_MS).into(),
            is_thp_off_for_process: thp::is_disabled_for_process().into(),
            memory_limit: cgroup::memory_limit(files).unwrap_or(usize::MAX).into(),
            address_limit: process::address_limit().unwrap_or(usize::MAX).into(),
            was_locking: AtomicBool::new(false),
            cpus: count_cpus(),
            queries: Queries::WithHelper,
        }
    }

    /// For a program that has turned the helper thread off, as one in a sandbox does.
    pub fn with_memory_calls_only(self) -> Self {
        // The sandbox would judge the pools' `prctl` as it does the heap's, so they stop too.
        names::stop();
        Self { queries: Queries::Never, ..self }
    }

    /// For a program that has turned splitting off, as one does whose own filter kills on `mincore`.
    pub fn without_mincore(self) -> Self {
        Self { avoids_mincore: true, ..self }
    }

    /// Runs a query that reads files.
    fn read<T>(&self, ask: impl FnOnce(&Files) -> Option<T>) -> Option<T> {
        if self.allows_queries() { file::privately(ask) } else { None }
    }

    fn read_thp_mode(&self) {
        self.is_thp_off_for_process.store(thp::is_disabled_for_process(), Relaxed);
        let now_ms = thread::now_ms();
        if now_ms >= self.thp_mode_until_ms.load(Relaxed) {
            if let Some(is_off) = file::privately(|files| Some(is_thp_off(files, self.thp_size))) {
                self.is_thp_off.store(is_off, Relaxed);
            }
            self.thp_mode_until_ms.store(now_ms + THP_MODE_LIFE_MS, Relaxed);
        }
    }

    fn read_address_limit(&self) {
        self.address_limit.store(process::address_limit().unwrap_or(usize::MAX), Relaxed);
    }

    /// The first mappings are made as the heap starts, before the program can have confined itself.
    fn name(&self, extent: Extent, name: &CStr, is_first: &AtomicBool) {
        if is_first.swap(false, Relaxed) || self.allows_queries() {
            names::set(extent, name);
        }
    }

    /// For an explicit heap, which keeps what the process has found out, and has nodes and addresses of its own.
    pub fn for_explicit_heap(&self, policy: NodePolicy) -> Result<Self, PolicyError> {
        let kernel = Self {
            topology: self.topology.with_policy(policy)?,
            windows: Windows::Scattered,
            is_thp_off: self.is_thp_off.load(Relaxed).into(),
            thp_mode_until_ms: AtomicU64::new(0),
            is_thp_off_for_process: self.is_thp_off_for_process.load(Relaxed).into(),
            memory_limit: self.memory_limit.load(Relaxed).into(),
            address_limit: self.address_limit.load(Relaxed).into(),
            was_locking: AtomicBool::new(false),
            is_first_mapping: [true, true].map(AtomicBool::new),
            pagemap_ration: Ration::default(),
            ..*self
        };
        // Building a heap is a call of the program's own, and no allocation.
        if kernel.queries != Queries::Never {
            kernel.read_thp_mode();
            kernel.read_address_limit();
        }
        Ok(kernel)
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// For the pools' MBlock layer, which must leave the heap's addresses to the heap. In a window the
    /// kernel places nothing of its own accord, not even in the gap that a pool leaves in a forked child.
    #[cfg(feature = "dma")]
    pub fn for_pools(self) -> Self {
        Self { windows: Windows::Pools, mapping_name: names::POOL, queries: Queries::Always, ..self }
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
        let mapped = memory::map(hint, len, align, backing, access);
        if mapped.is_err() && backing.hugetlb_size().is_none() && self.queries != Queries::Never {
            // The program may have set a limit since the start.
            self.read_address_limit();
        }
        let addr = mapped?;
        if backing.hugetlb_size().is_none() {
            // Name it before any advice or fault: it can merge with its neighbours only once it has their name.
            self.name(Extent::new(addr, len), self.mapping_name, &self.is_first_mapping[0]);
        }
        Ok(addr)
    }

    fn allow_access(&self, extent: Extent) -> Result<(), Errno> {
        memory::allow_access(extent)
    }

    unsafe fn reset_attributes(&self, extent: Extent, backing: Backing) {
        let hugepages = extent.aligned_within(self.thp_size).filter(|_| backing.hugetlb_size().is_none());
        // SAFETY: the caller owns the range and has no use for its contents.
        unsafe { memory::reset_attributes(extent, hugepages) };
    }

    fn locks_new_mappings(&self) -> bool {
        let is_locking = memory::locks_future_mappings();
        self.was_locking.store(is_locking, Relaxed);
        is_locking
    }

    fn could_map(&self, len: usize) -> bool {
        memory::could_map(len)
    }

    fn window(&self, index: usize, count: usize) -> usize {
        self.windows.start(index, count)
    }

    fn map_metadata(&self, len: usize) -> Result<usize, Errno> {
        let addr = memory::map(0, len, 1, Backing::Small, Access::Now)?;
        self.name(Extent::new(addr, len), names::METADATA, &self.is_first_mapping[1]);
        // The tables are sparse: with THP set to `always`, each touch would cost a hugepage.
        let _ = memory::advise_thp(Extent::new(addr, len), false);
        Ok(addr)
    }

    unsafe fn unmap(&self, extent: Extent) -> Result<(), Errno> {
        // SAFETY: the caller owns the range, and nothing uses it again.
        unsafe { memory::unmap(extent) }
    }

    unsafe fn discard(&self, extent: Extent) -> Result<(), Errno> {
        // SAFETY: the caller owns the range and has no use for its contents.
        unsafe { memory::discard_verified(extent) }
    }

    unsafe fn offer(&self, extent: Extent) {
        // This fails on locked memory, which the kernel could not take anyway.
        // SAFETY: the caller has no use for the contents.
        let _ = unsafe { memory::free_lazily(extent) };
    }

    unsafe fn map_afresh(&self, extent: Extent) -> Result<(), Errno> {
        // Under strict overcommit the call may fail after it has unmapped the range. Under `mlockall` it
        // would fault the range in.
        if self.is_overcommit_strict || self.was_locking.load(Relaxed) {
            return Err(Errno(libc::EPERM));
        }
        // SAFETY: the caller owns the range, which holds nothing.
        unsafe { memory::map_afresh(extent) }?;
        self.name(extent, self.mapping_name, &self.is_first_mapping[0]);
        Ok(())
    }

    unsafe fn remap(&self, old: Extent, len: usize, hint: usize, align: usize) -> Result<usize, Errno> {
        // SAFETY: the caller owns the range, and after success nothing uses its old addresses.
        unsafe { remap::remap(old, len, hint, align) }
    }

    fn populate(&self, extent: Extent) -> Result<(), Errno> {
        memory::populate(extent)
    }

    unsafe fn time_fault(&self, addr: usize) -> u64 {
        let started = thread::now_us();
        // SAFETY: the caller owns the page, which holds only zeroes, so the write changes nothing.
        unsafe { (addr as *mut u8).write_volatile(0) };
        thread::now_us() - started
    }

    fn compaction_stalls(&self) -> Option<u64> {
        self.read(thp::compaction_stalls)
    }

    fn advise_thp(&self, extent: Extent, wanted: bool) -> Result<(), Errno> {
        memory::advise_thp(extent, wanted)
    }

    unsafe fn keep_mergeable(&self, extent: Extent) {
        // Mappings merge only if they share an `anon_vma`, and a mapping gets one at its first fault.
        // SAFETY: the caller has just mapped the range, so it has no contents to lose.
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
        if self.queries != Queries::Never && !self.avoids_mincore {
            match residency::resident(extent) {
                Ok(bytes) => return Some(bytes),
                // A part of the range is no longer mapped.
                Err(Errno(libc::ENOMEM)) => return None,
                Err(_) => {}
            }
        }
        self.pagemap_ration.spend(thread::now_us, || self.read(|files| residency::present(files, extent)))
    }

    fn written(&self, extent: Extent) -> usize {
        let exactly = || self.read(|files| residency::written(files, extent));
        self.pagemap_ration
            .spend(thread::now_us, exactly)
            .unwrap_or_else(|| residency::written_by_reading(extent))
    }

    fn note_fork(&self) {
        fork_canary::arm();
    }

    fn shares_pages(&self) -> bool {
        fork_canary::is_shared()
    }

    fn allows_queries(&self) -> bool {
        match self.queries {
            Queries::Never => false,
            Queries::WithHelper => sandbox::allows_queries(),
            #[cfg(feature = "dma")]
            Queries::Always => true,
        }
    }

    fn cpus(&self) -> usize {
        self.cpus
    }

    fn set_policy(&self, extent: Extent, node: u32) -> Result<(), Errno> {
        self.topology.place(extent, node)
    }

    fn thp_available(&self) -> Result<(), FallbackCause> {
        if self.allows_queries() {
            self.read_thp_mode();
        }
        if self.is_thp_off_for_process.load(Relaxed) {
            Err(FallbackCause::ThpDisabledForProcess)
        } else if self.is_thp_off.load(Relaxed) {
            Err(FallbackCause::ThpDisabled)
        } else {
            Ok(())
        }
    }

    fn hugetlb_available(&self, page: usize) -> Option<usize> {
        if self.queries == Queries::Never {
            return None;
        }
        // Only a program that has asked for hugetlb pages gets here, and its error should name the cause.
        file::privately(|files| {
            let kib = page >> 10;
            let count = |name| {
                files.read_number(format_args!("/sys/kernel/mm/hugepages/hugepages-{kib}kB/{name}_hugepages"))
            };
            Some(count("free")?.saturating_sub(count("resv")?).saturating_mul(page))
        })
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

    fn address_limit(&self) -> Option<usize> {
        if self.allows_queries() {
            self.read_address_limit();
        }
        Some(self.address_limit.load(Relaxed)).filter(|&limit| limit != usize::MAX)
    }

    fn memory_limit(&self) -> usize {
        self.memory_limit.load(Relaxed)
    }

    fn read_memory_limit(&self) {
        if let Some(limit) = self.read(cgroup::memory_limit) {
            self.memory_limit.store(limit, Relaxed);
        }
    }

    fn max_mappings(&self) -> usize {
        self.max_mappings
    }

    fn node(&self, position: usize) -> Option<u32> {
        self.topology.node(position)
    }

    fn is_background_thread(&self) -> bool {
        // The word has the answer in its lowest bit, and above that until when to trust it.
        let (answer, now_ms) = (ThreadWord::IsBackground.get(), thread::now_ms());
        let (valid_until_ms, mut is_background) = (answer as u64 / 2, answer % 2 == 1);
        if now_ms >= valid_until_ms && self.allows_queries() {
            is_background = Rank::of_thread(0).is_far_below(self.main_rank);
            ThreadWord::IsBackground.set((now_ms + ANSWER_LIFE_MS) as usize * 2 + usize::from(is_background));
        }
        is_background
    }

    fn current_cpu(&self) -> usize {
        thread::current_cpu().unwrap_or(0)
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
