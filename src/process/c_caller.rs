//! The calling thread, when the call has come through `malloc` or one of its relatives.
//!
//! The C library and its loader allocate with their own locks held, and while a thread is half made or half
//! gone. So such a call never starts the helper, and its frees are slow to take a cache.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::alloc::Layout;

use super::fork_gate::Pass;
use super::locals::{self, in_c_call, is_in_c_call};
use super::state::{SERVES_C, heap, uses_system};
use super::thread::start_caching;
use crate::heap::{Bins, Caller, Heap, OwnCache, ThreadHeap};
use crate::settings::Settings;
use crate::sys::ThreadWord;

/// A thread that only frees gets a cache after this many frees. The C library makes a few after a thread's exit hooks,
/// for the stacks of earlier threads, and a cache that those took would never come back.
const FREES_BEFORE_A_CACHE: usize = 256;

/// Starts the heap if need be, and says whether all calls go to the next `malloc` instead.
#[inline]
pub(crate) fn forwards() -> bool {
    heap().is_none() && start()
}

#[cold]
fn start() -> bool {
    if !SERVES_C.get() {
        SERVES_C.set(true);
        // If the program is Rust's and has a `Megablock`, that must start the heap, since it has the settings.
        let layout = Layout::new::<u8>();
        // SAFETY: the size is not zero, and the object is freed as it was made.
        in_c_call(|| unsafe {
            let object = core::hint::black_box(std::alloc::alloc(layout));
            if !object.is_null() {
                std::alloc::dealloc(object, layout);
            }
        });
    }
    super::start::start(&Settings::DEFAULT).is_none() && uses_system()
}

/// With `FREES`, the call only gives memory back.
#[derive(Clone, Copy)]
pub(crate) struct CCaller<const FREES: bool>;

impl<const FREES: bool> CCaller<FREES> {
    /// Runs a slow path.
    #[inline(always)]
    pub fn enter<R>(slow_path: impl FnOnce(Self) -> R) -> R {
        in_c_call(|| slow_path(Self))
    }
}

/// What a slow path may use for memory.
pub(crate) enum Source {
    Heap,
    /// A fork has the heap's locks, and may be waiting for this thread.
    Apart,
}

impl CCaller<false> {
    /// Runs a slow path that takes memory.
    #[inline(always)]
    pub fn take(slow_path: impl FnOnce(Self, Source) -> *mut u8) -> *mut u8 {
        // A call inside another, such as the profiler's, must not keep a fork waiting for that one.
        let is_nested = is_in_c_call();
        let pass = if is_nested { None } else { Pass::try_take().or_else(wait_for_fork) };
        let source = if is_nested || pass.is_some() { Source::Heap } else { Source::Apart };
        let object = Self::enter(|caller| slow_path(caller, source));
        drop(pass);
        object
    }
}

#[cold]
fn wait_for_fork() -> Option<Pass> {
    Pass::take_soon().or_else(|| {
        // A fork of a large process is slow, but not stuck. Any `mmap` blocks until the kernel has copied the address
        // space, so this one keeps that time from counting.
        heap()?.mblocks.kernel().could_map(1);
        Pass::take_soon()
    })
}

// SAFETY: there is one heap, and a cache is in one thread's locals from `start_caching` until that thread retires it.
unsafe impl<const FREES: bool> Caller for CCaller<FREES> {
    #[inline(always)]
    fn bins(&self) -> &Bins {
        locals::own_bins()
    }

    #[inline(always)]
    fn bins_inline(&self) -> Option<&Bins> {
        locals::own_bins_inline()
    }

    #[inline]
    fn thread_heap(&self) -> Option<ThreadHeap<'_>> {
        let heap = heap()?;
        let new_cache = || if FREES { start_caching_for_frees(heap) } else { start_caching(heap) };
        Some(ThreadHeap { heap, cache: locals::own_cache().or_else(new_cache) })
    }
}

#[cold]
fn start_caching_for_frees(heap: &Heap) -> Option<OwnCache<'static>> {
    ThreadWord::UncachedFrees.add(1);
    if ThreadWord::UncachedFrees.get() > FREES_BEFORE_A_CACHE { start_caching(heap) } else { None }
}
