//! The global heap, and its ties to threads, `fork` and exit. `explicit` has the same for other heaps.

#[cfg(feature = "malloc")]
pub(crate) mod c_caller;
pub(crate) mod controls;
mod ending;
mod exit;
pub(crate) mod explicit;
pub(crate) mod fork;
#[cfg(feature = "malloc")]
mod fork_gate;
mod gather;
mod helper;
mod helper_thread;
mod load;
mod thread;

use std::sync::OnceLock;

use controls::Changes;
pub(crate) use thread::{ThisThread, fix_thread_words, own_cache};

pub(crate) use crate::heap::Caller;
use crate::heap::{Heap, Policy};
use crate::mblock::MBlocks;
use crate::meta::{Flag, Link};
use crate::settings::Settings;
use crate::stats::{Counters, Size, Stats};
use crate::sync::{SlowMutex, Wait};
use crate::sys::{Linux, report, side_stack};

static HEAP: Link<Heap> = Link::new();
static STARTING: SlowMutex<Changes> = SlowMutex::new(Changes::NONE);
static USES_SYSTEM: Flag = Flag::new(false);
/// These are only set with `STARTING` held, so nothing waits on them, in a forked child or elsewhere.
static KERNEL: OnceLock<Linux> = OnceLock::new();
static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// The heap, if anything was ever allocated from it.
#[inline]
pub(crate) fn heap() -> Option<&'static Heap> {
    HEAP.get()
}

/// Whether the first allocation has handed all calls to the system allocator.
#[inline]
pub(crate) fn uses_system() -> bool {
    USES_SYSTEM.get()
}

/// Makes the heap with these settings, unless another thread just has, or they ask for none.
#[cold]
fn start(settings: &Settings) -> Option<&'static Heap> {
    if uses_system() {
        return None;
    }
    load::keep_linked();
    let changes = STARTING.lock();
    if HEAP.get().is_some() || uses_system() {
        return HEAP.get();
    }
    #[cfg(feature = "malloc")]
    if load::origin().is_none() {
        crate::sys::process::find_environment_early();
    }
    let settings = SETTINGS.get_or_init(|| settings.overridden_by_environment());
    settings.print_stats.then(exit::print_stats_at_exit);
    if settings.system {
        USES_SYSTEM.set(true);
        return None;
    }
    let mblocks = MBlocks::for_heap(KERNEL.get_or_init(|| detect_kernel(settings)))?;
    let start_helper = if settings.background { helper::start } else { || false };
    let policy = Policy {
        may_split: settings.split,
        start_helper,
        ..Policy::DEFAULT
    };
    let heap = Heap::new(mblocks, settings.pages, policy)?;
    changes.apply(heap, settings);
    reserve(mblocks, settings);
    HEAP.set(Some(heap));
    Some(heap)
}

fn detect_kernel(settings: &Settings) -> Linux {
    let kernel = if settings.background { Linux::detect() } else { Linux::detect().with_memory_calls_only() };
    if settings.split { kernel } else { kernel.without_mincore() }
}

fn reserve(mblocks: &MBlocks, settings: &Settings) {
    let (wanted, total) = (Size(settings.reserve), Size(mblocks.kernel().total_memory()));
    if wanted.0 > total.0 {
        report::warn(format_args!(
            "cannot reserve {wanted}: the machine has {total}; lower MEGABLOCK_RESERVE"
        ));
    } else if let got = Size(mblocks.reserve(wanted.0, settings.pages))
        && got.0 < wanted.0
    {
        report::warn(format_args!(
            "reserved {got} of {wanted}: the kernel refused more; lower MEGABLOCK_RESERVE or raise `ulimit -v`"
        ));
    }
}

/// Empties the caches, releases free hugepages, and if `splits`, free pages too. Returns the bytes of
/// the hugepages. A program that has one thread has only that afterwards.
#[allow(unsafe_code, reason = "vouches that the thread's cache is its own")]
pub(crate) fn trim(splits: bool) -> usize {
    // SAFETY: the cache is this thread's. This works even where `membarrier` is refused.
    let own = own_cache().inspect(|cache| _ = unsafe { cache.empty(Wait::Forever) });
    let is_alone = heap().is_none_or(|heap| heap.caches.owners.get() <= own.iter().len());
    if is_alone && explicit::numbers::has_no_other_holder() {
        explicit::helper::finish();
    }
    let Some(heap) = heap() else { return 0 };
    let released = heap.scavenger.trim();
    if splits {
        heap.scavenger.release_free_pages();
    }
    if is_alone {
        heap.scavenger.finish();
        helper::THREAD.stop();
        helper_thread::wait_while(side_stack::has_bare_thread);
    }
    released
}

/// Runs `work`, whose allocations no profile counts.
#[cfg(feature = "profile")]
#[allow(unsafe_code, reason = "vouches that the thread's cache is its own")]
pub(crate) fn unprofiled<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: the cache is this thread's until it exits.
    let _paused = own_cache().map(|cache| unsafe { cache.bins.countdown() }.pause());
    work()
}

/// Runs `work`, which takes the dynamic loader's lock. Waiting for that could deadlock, and a child that was
/// forked meanwhile would find it taken for good. So this gives up if it is taken, and holds `fork` off.
#[cfg(feature = "profile")]
pub(crate) fn unless_loader_is_busy<R>(work: impl FnOnce() -> R) -> Option<R> {
    let _no_fork = STARTING.try_lock(Wait::Ms(crate::tuning::RETRY_MS))?;
    load::origin().is_none_or(|origin| !origin.loader.is_busy()).then(work)
}

pub(crate) fn counters() -> Counters {
    heap().map(|heap| gather::counters(heap, own_cache())).unwrap_or_default()
}

pub(crate) fn stats() -> Stats {
    heap().map_or(Stats { uses_system: uses_system(), ..Stats::default() }, gather::stats)
}

/// Whether the C library may have made this call, and so may hold any of its locks.
#[cfg(feature = "profile")]
pub(crate) fn may_be_inside_libc() -> bool {
    #[cfg(feature = "malloc")]
    return c_caller::may_be_inside_libc();
    #[cfg(not(feature = "malloc"))]
    false
}
