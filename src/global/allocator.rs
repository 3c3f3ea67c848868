//! The public face of the global heap, on any platform.
#![allow(unsafe_code, reason = "implements GlobalAlloc")]

use core::alloc::{GlobalAlloc, Layout};
use core::time::Duration;

use crate::base::backing::Backing;
#[allow(unused_imports, reason = "in some debug builds the calls are the type's own")]
use crate::process::Caller as _;
use crate::process::{self, ThisThread, controls};
use crate::settings::{Background, Settings};
use crate::stats::{Counters, Stats};

/// The global allocator.
///
/// ```
/// use megablock::{Backing, Megablock};
///
/// #[global_allocator]
/// static ALLOC: Megablock = Megablock::new().pages(Backing::Thp).reserve(16 << 20);
///
/// let numbers: Vec<u64> = (0..1_000_000).collect();
/// assert!(megablock::stats().total.in_use >= size_of_val(&*numbers));
/// ```
///
/// A process has one heap, which every `Megablock` value shares. It takes its settings from the
/// value that allocates first. Each setting has an environment variable, which wins.
///
/// Anywhere but on 64-bit Linux it forwards to the system allocator. The settings then have no effect, all
/// figures are zero, and [`Stats::uses_system`] is true.
#[derive(Clone, Copy, Debug)]
pub struct Megablock(Settings);

impl Megablock {
    /// An allocator with the default settings, which need no set-up and no privilege.
    #[must_use]
    pub const fn new() -> Self {
        Self(Settings::DEFAULT)
    }

    /// The backing to try first (`MEGABLOCK_PAGES`). The default is [`Backing::Thp`].
    ///
    /// When it cannot be had, the next one down is used, and [`stats`] says so and why.
    #[must_use]
    pub const fn pages(self, pages: Backing) -> Self {
        Self(Settings { pages, ..self.0 })
    }

    /// Faults this many bytes in at start, spread over the NUMA nodes, and never releases or splits
    /// them (`MEGABLOCK_RESERVE`). They are used before any other memory. The default is none.
    #[must_use]
    pub const fn reserve(self, bytes: usize) -> Self {
        Self(Settings { reserve: bytes, ..self.0 })
    }

    /// Prints [`stats`] to standard error at exit (`MEGABLOCK_STATS`). The default is off.
    #[must_use]
    pub const fn print_stats(self, print_stats: bool) -> Self {
        Self(Settings { print_stats, ..self.0 })
    }

    /// Whether there is always or never a helper thread to give memory back (`MEGABLOCK_BACKGROUND`).
    ///
    /// By default there is one only while the program has several threads of its own, and in a shared library only
    /// once its heap has reached 16 MiB. Without a helper the program's own calls do that work, so a program that
    /// goes idle should turn this on, or call [`trim_splitting_hugepages`]. The heap then makes only memory calls, as
    /// a sandbox wants.
    #[must_use]
    pub const fn background(self, background: bool) -> Self {
        Self(Settings { background: Background::from_switch(background), ..self.0 })
    }

    /// A soft limit on the heap's resident bytes (`MEGABLOCK_LIMIT`). Zero or `usize::MAX` is no limit.
    ///
    /// The default is 90% of the lowest memory limit of the process's cgroups, or none on hugetlb pages.
    /// Near the limit, the heap gives free memory back at once, apart from a few MiB. The limit never fails an
    /// allocation.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOC: megablock::Megablock = megablock::Megablock::new().limit(32 << 20);
    ///
    /// let beyond = vec![1u8; 64 << 20];
    /// drop(std::hint::black_box(beyond));
    /// assert!(megablock::stats().total.cached < 32 << 20);
    /// ```
    #[must_use]
    #[doc(alias = "GOMEMLIMIT")]
    pub const fn limit(self, bytes: usize) -> Self {
        Self(Settings { limit: Some(nonzero_limit(bytes)), ..self.0 })
    }

    /// Whether the heap may use small pages where memory is sparse (`MEGABLOCK_SPLIT`). The default is on.
    ///
    /// When it is off, a transparent hugepage goes back only whole, and every buffer gets hugepages.
    /// A program then takes few page faults, and may hold many times its live data.
    #[must_use]
    pub const fn split(self, split: bool) -> Self {
        Self(Settings { split, ..self.0 })
    }

    /// How long memory must stay unused before it goes back to the kernel (`MEGABLOCK_RELEASE_DELAY`).
    ///
    /// By default free hugepages go back at once until the program has come back for some, and then after 1.5 s to 8 s.
    /// A chosen delay is approximate: memory may stay up to 25% plus 1 s longer. A delay over one day turns release
    /// off. The limit and [`trim`] do not wait.
    #[must_use]
    #[doc(alias = "dirty_decay_ms", alias = "purge_delay")]
    pub const fn release_delay(self, delay: Duration) -> Self {
        Self(Settings { release_delay: Some(delay), ..self.0 })
    }

    /// Hands every call to the system allocator (`MEGABLOCK_SYSTEM`). The default is off.
    ///
    /// valgrind, heaptrack and the sanitizers then see each object. There is no heap, so the other
    /// settings have no effect and all figures are zero.
    #[must_use]
    pub const fn system(self, system: bool) -> Self {
        Self(Settings { system, ..self.0 })
    }
}

const fn nonzero_limit(bytes: usize) -> usize {
    if bytes == 0 { usize::MAX } else { bytes }
}

impl Default for Megablock {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: the heap lends each object, with the size and alignment asked for, to one caller at a
// time, and never unwinds.
#[allow(unused_unsafe, reason = "the heap takes any layout, and the system allocator does not")]
unsafe impl GlobalAlloc for Megablock {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout whose size is not zero.
        unsafe { ThisThread(&self.0).alloc(layout) }
    }

    #[inline(always)]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller passes a layout whose size is not zero.
        unsafe { ThisThread(&self.0).alloc_zeroed(layout) }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, object: *mut u8, layout: Layout) {
        // SAFETY: the caller gives up the object, which came from this heap with this layout.
        unsafe { ThisThread(&self.0).dealloc(object, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, object: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller holds the object, which is this heap's with this layout, and the new size is valid.
        unsafe { ThisThread(&self.0).realloc(object, layout, size) }
    }
}

/// The heap's totals, within microseconds on any heap.
///
/// It makes no system call, allocates nothing and takes no lock, so it suits every scrape or request.
/// Where the program writes what it allocates, `in_use` and `resident` are within 10% of the truth.
/// `resident` is too high below about 50 MiB, and by any capacity that is untouched, as a growing vector's is.
/// `in_use` may be off where over eight other threads have caches that are large beside it. All figures are
/// zero before the first allocation.
///
/// ```
/// # #[global_allocator]
/// # static ALLOC: megablock::Megablock = megablock::Megablock::new();
/// let table = std::hint::black_box(vec![1u8; 100 << 20]);
/// let counters = megablock::counters();
/// assert!(counters.in_use >= table.len() && counters.resident < 110 << 20);
/// ```
#[must_use]
#[doc(alias = "mallinfo", alias = "mallctl")]
pub fn counters() -> Counters {
    process::counters()
}

/// What the heap holds, in which sizes and on how full hugepages, and what the kernel really gave it.
///
/// It walks the heap and reads `/proc/self/smaps`, which takes milliseconds; [`counters`] does not. Other
/// threads go on meanwhile. It first waits for any trim, and for the heap's own work of giving memory back.
///
/// ```
/// # #[global_allocator]
/// # static ALLOC: megablock::Megablock = megablock::Megablock::new();
/// println!("{}", megablock::stats());
/// ```
#[must_use]
pub fn stats() -> Stats {
    process::stats()
}

/// Gives every free hugepage back to the kernel now, and returns how many bytes that was.
///
/// That happens by itself within seconds, unless a program with no helper thread sleeps. It first empties
/// every thread's cache, and ends the spare explicit heaps. A reserve stays, and so does a hugepage with any object on it.
///
/// In a program that has only one thread, it also does the remaining background work, for explicit heaps too,
/// which may split mostly empty hugepages. If a helper thread is left from a time with more threads, it ends that,
/// unless [`Megablock::background`] is on. So `unshare` can follow.
///
/// ```
/// # #[global_allocator]
/// # static ALLOC: megablock::Megablock = megablock::Megablock::new();
/// drop(std::hint::black_box(vec![1u8; 64 << 20]));
/// megablock::trim();
/// assert!(megablock::stats().total.cached < 8 << 20);
/// ```
pub fn trim() -> usize {
    process::trim(false)
}

/// Like [`trim`], and also gives back the free small pages of partly used transparent hugepages.
///
/// By itself the heap splits only the emptiest hugepages, after a wait. This splits all that are at
/// least an eighth free, even with [`Megablock::split`] off. hugetlb pages and a reserve are never split.
#[doc(alias = "malloc_trim")]
pub fn trim_splitting_hugepages() {
    process::trim(true);
}

/// Gives the free objects that the calling thread has cached back to the heap.
///
/// A thread may call this before a long sleep. The heap does the same for quiet threads by itself, once
/// their caches add up to much, but only where it may call `membarrier`.
#[doc(alias = "thread.tcache.flush", alias = "mi_collect")]
pub fn flush_thread_cache() {
    controls::flush_thread_cache();
}

/// Changes the [soft limit](Megablock::limit), and releases at once what that demands. Zero or `usize::MAX`
/// is no limit. This wins over the builder and the environment.
///
/// ```
/// # #[global_allocator]
/// # static ALLOC: megablock::Megablock = megablock::Megablock::new();
/// drop(std::hint::black_box(vec![1u8; 100 << 20]));
/// megablock::set_limit(64 << 20);
/// assert!(megablock::counters().resident < 64 << 20);
/// ```
#[doc(alias = "SetMemoryLimit")]
pub fn set_limit(bytes: usize) {
    controls::set_limit(Some(nonzero_limit(bytes)));
}

/// Undoes [`set_limit`]: the limit is the builder's, the environment's or the cgroup's again.
pub fn reset_limit() {
    controls::set_limit(None);
}

/// Changes the [release delay](Megablock::release_delay), also for memory that is free already. This wins
/// over the builder and the environment.
pub fn set_release_delay(delay: Duration) {
    controls::set_release_delay(Some(delay));
}

/// Undoes [`set_release_delay`].
pub fn reset_release_delay() {
    controls::set_release_delay(None);
}
