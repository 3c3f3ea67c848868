//! Keeps pools' memory out of forked children, and tells what a child has inherited.
//!
//! A child inherits buffers but not their memory. So that they never name anything else, a fork hook
//! covers each region's addresses with a mapping that cannot be touched, and that nothing unmaps.
#![allow(unsafe_code, reason = "registers fork hooks, which advise and map memory")]

use std::cell::UnsafeCell;
use std::collections::LinkedList;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::threads;
use crate::sys::process::at_fork;
use crate::sys::report::abort;
use crate::sys::{Errno, Extent, ThreadWord, memory};

/// Tells whether something was made in this process or in one that it was forked from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(usize);

impl Generation {
    pub fn current() -> Self {
        // Naming the constructor keeps it linked, and calling it serves a caller in an earlier one.
        std::hint::black_box(&CONSTRUCTOR)();
        Self(threads::forks())
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != threads::forks()
    }
}

type Regions = MutexGuard<'static, LinkedList<Extent>>;

/// Every region of this process. Nothing is allocated or freed under the lock, since a thread that forks
/// may already hold the allocator's locks when it waits for this one.
fn regions() -> Regions {
    static REGIONS: Mutex<LinkedList<Extent>> = Mutex::new(LinkedList::new());
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread's word counts the calls and forks in which it wants the lock. Above one, a signal handler has
/// interrupted such a call to fork, and must leave the list alone.
const HOLDS: ThreadWord = ThreadWord::PoolRegionHolds;

fn change_regions<R>(change: impl FnOnce(&mut LinkedList<Extent>) -> R) -> R {
    HOLDS.add(1);
    let result = change(&mut regions());
    HOLDS.add(-1);
    result
}

/// Keeps a range out of children until it is dropped, which must be before the range is unmapped.
pub(super) struct DontFork(Extent);

impl DontFork {
    pub fn new(extent: Extent) -> Result<Self, Errno> {
        // A fork would make the pages copy-on-write, and leave a device with the child's.
        memory::dont_fork(extent)?;
        let mut node = LinkedList::from([extent]);
        change_regions(|regions| regions.append(&mut node));
        Ok(Self(extent))
    }
}

impl Drop for DontFork {
    fn drop(&mut self) {
        let node = change_regions(|regions| {
            let position = regions.iter().position(|&extent| extent == self.0).expect("`new` listed it");
            let mut node = regions.split_off(position);
            regions.append(&mut node.split_off(1));
            node
        });
        drop(node);
    }
}

/// The lock of `regions`, from the start of a fork to its end.
struct Held(UnsafeCell<Option<Regions>>);

// SAFETY: only the thread that holds the lock uses the cell.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// Hooks that are registered early run last before a fork and first after it, so the program's own
/// hooks find the child's addresses covered.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static CONSTRUCTOR: extern "C" fn() = register_hooks;

extern "C" fn register_hooks() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // A thread gives its number back in an exit hook.
        crate::sys::loader::pin_this_library();
        // SAFETY: the later hooks need only that `before` has run on their thread.
        unsafe { at_fork(before, in_parent, in_child) };
    }
}

extern "C" fn before() {
    HOLDS.add(1);
    if HOLDS.get() > 1 {
        return;
    }
    let regions = regions();
    // With its fork support on, libibverbs takes this advice back whenever it deregisters a range.
    regions.iter().for_each(|&extent| _ = memory::dont_fork(extent));
    // SAFETY: this thread holds the lock.
    unsafe { *HELD.0.get() = Some(regions) };
}

/// Ends a fork, and hands `finish` the list if `before` has taken it.
///
/// # Safety
///
/// `before` has run on this thread.
unsafe fn end_fork(finish: impl FnOnce(Regions)) {
    // SAFETY: at a count of one, this thread holds the lock, until after the cell is empty.
    if let Some(regions) = (HOLDS.get() == 1).then(|| unsafe { (*HELD.0.get()).take() }).flatten() {
        finish(regions);
    }
    HOLDS.add(-1);
}

unsafe extern "C" fn in_parent() {
    // SAFETY: the C library has called `before`.
    unsafe { end_fork(drop) };
}

unsafe extern "C" fn in_child() {
    threads::after_fork();
    // SAFETY: the C library has called `before`.
    unsafe { end_fork(cover_all) };
}

fn cover_all(mut regions: Regions) {
    for &extent in regions.iter() {
        // SAFETY: the addresses are a pool's, and its buffers must not be touched here.
        if unsafe { memory::cover(extent) }.is_err() {
            abort(format_args!("cannot reserve a DMA pool's addresses in a forked child; check `ulimit -v`"));
        }
    }
    // The child's own children inherit the covers like any other mapping.
    std::mem::forget(std::mem::take(&mut *regions));
}
