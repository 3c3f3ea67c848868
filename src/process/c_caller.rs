//! The calling thread, when the call has come through `malloc` or one of its relatives.
//!
//! The C library and its loader allocate with their own locks held, and while a thread is half made or half
//! gone. Starting the helper there could deadlock. So each slow path notes where its call came from.
#![allow(unsafe_code, reason = "vouches that a thread's cache is its own")]

use core::alloc::Layout;
use core::ops::RangeInclusive;
use std::sync::OnceLock;

use super::fork_gate::Pass;
use super::thread::start_caching;
use super::{ThisThread, heap, own_cache, uses_system};
use crate::heap::{Bins, Caller, Context, Heap};
use crate::meta::{Flag, U32};
use crate::settings::Settings;
use crate::sys::loader::LibcCode;
use crate::sys::{ThreadWord, process};
use crate::tuning::WORTH_A_SECOND_THREAD;

/// Where a call came from: its return address, which only assembly can pass, or one of the constants.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Origin(usize);

impl Origin {
    /// For a function that the C library never calls.
    pub const PROGRAM: Self = Self(1);
    /// For a function to which a program's own `malloc` may forward the C library's calls.
    pub const UNKNOWN: Self = Self(2);

    /// A return address within `code` says nothing about who has called that.
    #[inline(always)]
    #[must_use]
    pub fn unless_within(self, code: RangeInclusive<*const u8>) -> Self {
        if (code.start().addr()..=code.end().addr()).contains(&self.0) { Self::UNKNOWN } else { self }
    }

    fn may_be_libc(self) -> bool {
        let is_outside = || LIBC.get().and_then(Option::as_ref).is_some_and(|libc| !libc.contains(self.0));
        self.0 != Self::PROGRAM.0 && (self.0 == Self::UNKNOWN.0 || !is_outside())
    }
}

/// The origin of the outermost slow path that is under way, or zero.
const CURRENT_ORIGIN: ThreadWord = ThreadWord::Origin;

static LIBC: OnceLock<Option<LibcCode>> = OnceLock::new();
static HAS_CALLED: Flag = Flag::new(false);
/// The process that the fork hooks last saw. A child of `vfork` or of a raw `clone` has another id.
static PROCESS: U32 = U32::new(0);

pub(super) fn on_load() {
    note_process();
    LIBC.get_or_init(LibcCode::find);
}

pub(super) fn note_process() {
    PROCESS.set(process::id().cast_unsigned());
}

/// Whether the first allocation came through `malloc`.
pub(super) fn has_called() -> bool {
    HAS_CALLED.get()
}

pub(super) fn may_be_inside_libc() -> bool {
    CURRENT_ORIGIN.get() != 0 && Origin(CURRENT_ORIGIN.get()).may_be_libc()
}

pub(super) fn may_start_helper() -> bool {
    let is_worth_it = |heap: &Heap| heap.caches.owners.get() > 1 || heap.size() >= WORTH_A_SECOND_THREAD;
    CURRENT_ORIGIN.get() == 0
        || (!may_be_inside_libc() && heap().is_some_and(is_worth_it) && !is_unseen_child())
}

/// A helper that such a child started would die with it, perhaps while it held a lock that the parent needs.
fn is_unseen_child() -> bool {
    super::SETTINGS.get().is_some_and(|settings| settings.background)
        && PROCESS.get() != process::id().cast_unsigned()
}

/// Starts the heap if need be, and says whether all calls go to the next `malloc` instead.
#[inline]
pub(crate) fn forwards() -> bool {
    heap().is_none() && start()
}

#[cold]
fn start() -> bool {
    if !HAS_CALLED.get() {
        HAS_CALLED.set(true);
        // If the program is Rust's and has a `Megablock`, that must start the heap, since it has the settings.
        let layout = Layout::new::<u8>();
        // SAFETY: the size is not zero, and the object is freed as it was made.
        unsafe {
            let object = core::hint::black_box(std::alloc::alloc(layout));
            (!object.is_null()).then(|| std::alloc::dealloc(object, layout));
        }
    }
    super::start(&Settings::DEFAULT).is_none() && uses_system()
}

/// With `FREES`, the call only gives memory back.
#[derive(Clone, Copy)]
pub(crate) struct CCaller<const FREES: bool>;

impl<const FREES: bool> CCaller<FREES> {
    /// Runs a slow path. The profiler's allocations inside it keep its origin.
    #[inline(always)]
    pub fn enter<R>(origin: Origin, slow_path: impl FnOnce(Self) -> R) -> R {
        let outer = CURRENT_ORIGIN.get();
        CURRENT_ORIGIN.set(if outer == 0 { origin.0 } else { outer });
        let result = slow_path(Self);
        CURRENT_ORIGIN.set(outer);
        result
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
    pub fn take(origin: Origin, slow_path: impl FnOnce(Self, Source) -> *mut u8) -> *mut u8 {
        // A call inside another, such as the profiler's, must not keep a fork waiting for that one.
        let is_nested = CURRENT_ORIGIN.get() != 0;
        let pass = if is_nested { None } else { Pass::try_take().or_else(wait_for_fork) };
        let source = if is_nested || pass.is_some() { Source::Heap } else { Source::Apart };
        let object = Self::enter(origin, |caller| slow_path(caller, source));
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

// SAFETY: as for `ThisThread`, whose heap and cache it gives.
unsafe impl<const FREES: bool> Caller for CCaller<FREES> {
    #[inline(always)]
    fn bins(self) -> &'static Bins {
        ThisThread(&Settings::DEFAULT).bins()
    }

    #[inline(always)]
    fn bins_inline(self) -> Option<&'static Bins> {
        ThisThread(&Settings::DEFAULT).bins_inline()
    }

    #[inline]
    fn context(self) -> Option<Context> {
        let heap = heap()?;
        // An exiting thread frees after its hooks have run, so a cache that it got then would never come back.
        let new_cache = || (!(FREES && may_be_inside_libc())).then(|| start_caching(heap))?;
        Some((heap, own_cache().or_else(new_cache)))
    }
}
