//! The one thread that ticks all heaps while the program does not call them. It never allocates, and takes no signals.
//!
//! By default it exists only while the program has several threads of its own. Making a thread takes the C library's
//! locks, which the caller of an allocator may hold. So the helper starts only at these *safe moments*:
//!
//! - just after the program's own `pthread_create`, where `megablock-malloc` stands in for that;
//! - in a thread's first call from Rust, and when an explicit heap is built;
//! - in the call from Rust in which a shared library's heap is found to have grown large;
//! - in a constructor, in a thread's exit hook, and in a forked child's hook.
//!
//! A heap that has work only wakes it. [`Duty`] has the protocol.

use core::ffi::c_void;
use core::ptr;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::state::{self, AT_LOAD, SERVES_C, background};
use super::{gather, registry, users};
use crate::heap::Heap;
use crate::meta::TICK_MS;
use crate::settings::Background;
use crate::sync::{Duty, Job, Next, Wait, urgent_fork};
use crate::sys::{census, sandbox, side_stack, thread};

/// The bytes that a shared library's heap must have reached before it gets a helper by default. A process may load a
/// hundred such libraries, as Python does its extensions.
const LARGE_LIBRARY_HEAP: usize = 16 << 20;
/// The helper ends after this many ticks in a row with one thread and no new one. So a program that spawns and joins in
/// a loop keeps its helper.
const LONELY_TICKS: u32 = 2;
/// The milliseconds for which the helper parks while it depends on threads whose exit would not wake it.
const SHORT_PARK_MS: u64 = 500;
/// The milliseconds for which it parks otherwise. They run out only for users that exit without their hooks.
const LONG_PARK_MS: u64 = 10_000;
/// The most milliseconds that a call waits for the helper to end, or to leave the heaps.
const LONGEST_WAIT_MS: u64 = 2000;

static DUTY: Duty = Duty::new();
/// The kernel's id of the newest helper, which may have ended, or zero.
static ID: AtomicU32 = AtomicU32::new(0);
/// Set from the start of a helper until it has its name, without which a census takes it for one of the program's.
static IS_UNNAMED: AtomicBool = AtomicBool::new(false);
/// Set while the helper may be inside a heap.
static IS_WORKING: AtomicBool = AtomicBool::new(false);

/// For a heap that has work: says whether the helper will tick it.
pub(super) fn wake() -> bool {
    DUTY.wake()
}

/// Like `wake`, from a call of the program's that holds no lock. A library's heap may have grown large only after each
/// thread's first call, so this is its safe moment. It asks once, since a later thread will ask for itself.
pub(super) fn wake_from_call() -> bool {
    static HAS_ASKED: AtomicBool = AtomicBool::new(false);
    if wake() {
        return true;
    }
    if !is_in_a_plain_library() || HAS_ASKED.load(Relaxed) || !has_had_a_large_heap() {
        return false;
    }
    HAS_ASKED.store(true, Relaxed);
    start_if_wanted();
    wake()
}

/// At a safe moment: starts or keeps the helper, if the process should have one.
pub(crate) fn start_if_wanted() {
    let has_others = || !thread::has_always_been_alone() && program_threads().is_some_and(|count| count > 1);
    start_if(|| users::count() > 1 || has_others());
}

/// For a thread that has just made another.
#[cfg(feature = "malloc")]
pub(crate) fn note_new_thread() {
    start_if(|| true);
}

/// For the hook of a forked child, which has one thread.
pub(super) fn start_in_child() {
    start_if(|| false);
}

/// `has_threads` says whether the program has several. It comes last, since it may make system calls.
fn start_if(has_threads: impl FnOnce() -> bool) {
    let Some(at_load) = AT_LOAD.get() else { return };
    let is_wanted = match background() {
        Background::Never => false,
        _ if !has_a_heap() => false,
        Background::Always => true,
        Background::WithThreads => {
            (!is_in_a_plain_library() || DUTY.is_present() || has_had_a_large_heap()) && has_threads()
        }
    };
    if is_wanted {
        DUTY.summon(|| {
            sandbox::set_has_helper(true);
            IS_UNNAMED.store(true, SeqCst);
            let has_started = at_load.scheduling.spawn(run);
            if !has_started {
                IS_UNNAMED.store(false, SeqCst);
                sandbox::set_has_helper(false);
            }
            has_started
        });
    }
}

fn has_a_heap() -> bool {
    state::heap().is_some() || !registry::is_empty()
}

/// Whether this crate is in a shared library that is not the process's `malloc`.
pub(super) fn is_in_a_plain_library() -> bool {
    AT_LOAD.get().is_some_and(|at_load| !at_load.is_in_the_program) && !SERVES_C.get()
}

#[inline(never)]
fn has_had_a_large_heap() -> bool {
    let was_large = |heap: &Heap| gather::counters(heap, None).peak_resident >= LARGE_LIBRARY_HEAP;
    let mut has_found = state::heap().is_some_and(was_large);
    registry::for_each(Wait::Never, |heap| has_found |= was_large(heap));
    has_found
}

/// The program's threads by the kernel's account, up to `census::MANY`.
fn program_threads() -> Option<usize> {
    let most = census::upper_bound()?;
    if most <= 1 {
        return Some(most);
    }
    wait_while(|| IS_UNNAMED.load(SeqCst));
    census::count()
}

/// For the exit hook of a user, which no longer counts as one.
pub(super) fn note_exit() {
    if !DUTY.is_present() {
        // A library's heap may have grown large only after each thread's first call.
        if is_in_a_plain_library() && background() == Background::WithThreads {
            start_if(|| users::count() > 1 || program_threads() == Some(census::MANY));
        }
    } else if users::count() == 0 && may_be_the_last_thread() {
        end();
    } else if users::count() <= 1 {
        DUTY.wake();
    }
}

/// After `pthread_exit` in `main`, the C library ends the process on its last thread. If the helper has ended by then,
/// that comes at once, and the exit handlers run on a thread of the program's.
fn may_be_the_last_thread() -> bool {
    if !thread::is_main() {
        return census::has_main_thread_exited() == Some(true);
    }
    // Threads that `main` has just made may have yet to allocate. The count includes the caller.
    program_threads().is_none_or(|count| count <= fewest_threads())
}

/// The fewest threads that a program with a helper has.
fn fewest_threads() -> usize {
    if background() == Background::Always { 1 } else { 2 }
}

/// Whether the calling thread is the program's only one. Without a helper, only users count.
pub(super) fn is_caller_alone() -> bool {
    users::others() == 0 && !(DUTY.is_present() && program_threads().is_some_and(|count| count > 1))
}

pub(super) fn end_unless_always_wanted() {
    if background() != Background::Always {
        end();
    }
}

/// Ends the helper, and waits until the kernel no longer counts it as one of the process's threads.
fn end() {
    DUTY.dismiss();
    wait_while(|| DUTY.is_dismissed());
    // A new thread of the program's may have called the helper back.
    if !DUTY.is_present() {
        wait_until_gone(ID.swap(0, Relaxed));
        wait_while(side_stack::has_bare_thread);
    }
}

fn wait_until_gone(id: u32) {
    wait_while(|| id != 0 && thread::exists(id));
}

/// The wait has an end, since the id of a thread that ended long ago may be another's now.
fn wait_while(condition: impl Fn() -> bool) {
    let deadline_ms = thread::now_ms() + LONGEST_WAIT_MS;
    while condition() && thread::now_ms() < deadline_ms {
        thread::sleep_us(50);
    }
}

/// For an urgent fork that is under way: waits until the helper is out of the heaps.
pub(super) fn wait_until_paused() {
    wait_while(|| IS_WORKING.load(SeqCst));
}

/// For a forked child, which has no helper.
pub(super) fn forget() {
    DUTY.forget();
    ID.store(0, Relaxed);
    IS_UNNAMED.store(false, Relaxed);
    IS_WORKING.store(false, Relaxed);
    sandbox::set_has_helper(false);
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    if let Some(at_load) = AT_LOAD.get() {
        at_load.scheduling.settle_in(census::HELPER_NAME);
    }
    IS_UNNAMED.store(false, SeqCst);
    // A trim waits only for the newest helper, so that one outlives the one before.
    let before = ID.swap(thread::id(), Relaxed);
    if before != thread::id() {
        wait_until_gone(before);
    }
    let mut helper = Helper::default();
    DUTY.serve(&mut helper);
    if helper.is_last {
        // The program's exit handlers are about to run on this thread.
        thread::set_signal_mask(0);
    }
    ptr::null_mut()
}

/// Runs `work`, unless a signal handler is forking.
fn unless_forking_urgently<R>(work: impl FnOnce() -> Option<R>) -> Option<R> {
    // Either this thread sees the fork, or the fork sees the flag.
    IS_WORKING.store(true, SeqCst);
    let result = if urgent_fork::is_under_way() { None } else { work() };
    IS_WORKING.store(false, SeqCst);
    result
}

/// Visits each heap that `is_wanted` accepts. The result is `None` if an urgent fork has ended that early.
fn visit_heaps(is_wanted: impl Fn(&Heap) -> bool, mut visit: impl FnMut(&Heap)) -> Option<()> {
    unless_forking_urgently(|| {
        if let Some(heap) = state::heap().filter(|heap| is_wanted(heap)) {
            visit(heap);
        }
        registry::visit_each(&is_wanted, &mut visit)
    })
}

/// What the helper remembers from one round to the next.
#[derive(Default)]
struct Helper {
    /// The rounds in a row in which it has not been needed.
    lonely_ticks: u32,
    /// Whether the program had no thread left at the last round.
    is_last: bool,
    /// The last census that found enough threads. It holds while the kernel's total stays the same.
    last_census: Option<Census>,
}

#[derive(Clone, Copy)]
struct Census {
    upper_bound: usize,
    count: usize,
}

impl Helper {
    /// The program's threads, of which only the first two matter. It is `None` if the kernel will not tell.
    fn count_threads(&mut self) -> Option<usize> {
        // The bound includes this thread.
        let upper_bound = census::upper_bound()?.saturating_sub(1);
        // Users may have exited without their hooks, so the bound comes first.
        if upper_bound < fewest_threads() {
            return Some(upper_bound);
        }
        if users::count() >= fewest_threads() {
            return Some(users::count());
        }
        let known = self.last_census.filter(|census| census.upper_bound == upper_bound);
        let count = known.map(|census| census.count).or_else(census::count)?;
        self.last_census = (count >= fewest_threads()).then_some(Census { upper_bound, count });
        Some(count)
    }
}

impl Job for Helper {
    const PAUSE_MS: u64 = TICK_MS;

    fn take_over(&mut self) {
        *self = Self::default();
        sandbox::set_has_helper(true);
    }

    fn round(&mut self, was_summoned: bool) -> Next {
        let threads = self.count_threads();
        self.is_last = threads == Some(0);
        let is_needed = threads.unwrap_or_else(users::count) >= fewest_threads()
            && unless_forking_urgently(|| Some(has_a_heap())).unwrap_or(true);
        self.lonely_ticks = if is_needed || was_summoned { 0 } else { self.lonely_ticks + 1 };
        if self.is_last || self.lonely_ticks >= LONELY_TICKS || background() == Background::Never {
            return Next::End;
        }
        let mut has_work = false;
        let visited = visit_heaps(
            |heap| heap.scavenger.wants_helper(),
            |heap| has_work |= heap.scavenger.helper_tick(),
        );
        if has_work || visited.is_none() || !is_needed || was_summoned {
            Next::Round
        } else if users::count() >= fewest_threads() {
            Next::Park(LONG_PARK_MS)
        } else {
            Next::Park(SHORT_PARK_MS)
        }
    }

    fn hand_back(&mut self) {
        while visit_heaps(|_| true, |heap| heap.scavenger.helper_quits()).is_none() {
            thread::sleep_us(1000);
        }
        sandbox::set_has_helper(false);
    }
}
