//! The fast path: one thread's stack of free objects of one class.
//!
//! The owner pushes and pops with plain loads and stores. Another thread can still empty the stack
//! of an owner that has gone quiet, in three steps:
//!
//! 1. It *closes* the bin, after which every push and pop fails and goes to the slow path.
//! 2. It makes every thread execute a fence.
//! 3. It reads `top`, and takes the objects below it.
//!
//! A pop lowers `top` before it reads `floor`. So it either sees the bin closed and backs off, or
//! its new `top` is seen in step 3. A push that was under way only adds above the `top` that was
//! read, and the owner finds that object later. Steps 1 and 3 and the slow path hold the lock of
//! the thread's cache.
//!
//! `shortcuts` repeats a pop and a push in assembly, and must change with them.
//!
//! Each push also counts down to the thread's next *poll*. Without that, a program whose few calls all hit the cache would
//! never let the scavenger run.
//!
//! While a profile is taken, the floor has `COUNTS` added to it. Each pop then fails its comparison, looks
//! again, and counts its bytes. So at other times profiles cost it nothing.
#![allow(unsafe_code, reason = "reads and writes slots through their addresses")]

use core::cell::UnsafeCell;
use core::mem::offset_of;
use core::ops::Range;

use super::countdown::Countdown;
use crate::heap::class::Class;
use crate::heap::class_map::{CLASS_MAP, Entry, MapView};
use crate::heap::tuning::MAX_DEPTH;
use crate::mblock::PROFILES;
use crate::meta::{MetadataAllocator, Record, Word, written};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicUsize, light_fence};
use crate::sys::Plain;
use crate::sys::memory::prefetch_line;

const SLOT: usize = size_of::<AtomicUsize>();
/// With this in the floor, `top - floor` is negative only if the bin is open and has an object.
const COUNTS: usize = (1 << 63) + 1;
/// The top of a bin that was never opened. Pops that race on a shared one lower it, and it must stay positive.
const UNOPENED: usize = 1 << 62;

/// # Safety
///
/// A slot lies at the address.
#[inline(always)]
unsafe fn read_slot(slot: usize) -> usize {
    // SAFETY: slots last as long as their heap.
    unsafe { &*(slot as *const AtomicUsize) }.read()
}

/// Each field is the address of a slot.
#[repr(C, align(32))]
pub(super) struct Bin {
    /// The first empty slot. Only the owner writes it.
    top: AtomicUsize,
    floor: AtomicUsize,
    ceiling: AtomicUsize,
}

/// All that the fast paths use.
#[repr(C, align(128))]
pub(crate) struct Bins {
    /// A free stays inline only for these addresses. They belong to the thread's node, and a sweep
    /// empties the range to get the thread's attention.
    start: Word,
    len: AtomicUsize,
    /// How many more pushes may succeed before a free takes the slow path.
    until_poll: UnsafeCell<isize>,
    /// The accepted range for a free that has no size. It shows only addresses that were accepted.
    view: MapView,
    countdown: Countdown,
    /// What the heap's gauge was last told that the bins may hold.
    pub(super) reported_capacity: Word,
    /// A bin for each class, and a last one for objects on their way back to their spans.
    pub(super) all: [Bin; Class::COUNT + 1],
}

/// The offsets in `Bins`, for assembly.
#[allow(dead_code, reason = "only some debug builds have `shortcuts`")]
pub(in crate::heap) struct Offsets {
    pub start: usize,
    pub len: usize,
    pub until_poll: usize,
    pub first_top: usize,
    pub first_floor: usize,
    pub first_ceiling: usize,
    pub bin_size: usize,
}

#[allow(dead_code, reason = "only some debug builds have `shortcuts`")]
pub(in crate::heap) const LAYOUT: Offsets = Offsets {
    start: offset_of!(Bins, start),
    len: offset_of!(Bins, len),
    until_poll: offset_of!(Bins, until_poll),
    first_top: offset_of!(Bins, all) + offset_of!(Bin, top),
    first_floor: offset_of!(Bins, all) + offset_of!(Bin, floor),
    first_ceiling: offset_of!(Bins, all) + offset_of!(Bin, ceiling),
    bin_size: size_of::<Bin>(),
};

// SAFETY: only the owner reaches the countdowns, and the parts of the view that are no atomics. On bins that are
// never opened, nothing writes those.
unsafe impl Sync for Bins {}

/// loom's constructors are not `const`.
macro_rules! constructors {
    ($($constness:ident)?; $all:expr) => {
        impl Bin {
            $($constness)? fn closed() -> Self {
                Self { top: AtomicUsize::new(UNOPENED), floor: AtomicUsize::new(usize::MAX), ceiling: AtomicUsize::new(0) }
            }
        }

        impl Bins {
            /// Closed bins never touch a slot or count, so any number of threads may share them.
            pub $($constness)? fn closed() -> Self {
                let view = MapView::unused();
                let start = Word::new(0);
                let len = AtomicUsize::new(0);
                let countdown = Countdown::new();
                Self { start, len, until_poll: UnsafeCell::new(0), view, countdown, reported_capacity: Word::new(0), all: $all }
            }
        }
    };
}

#[cfg(not(loom))]
constructors!(const; [const { Bin::closed() }; _]);
#[cfg(loom)]
constructors!(; core::array::from_fn(|_| Bin::closed()));

impl Bins {
    /// Closed bins for a thread. They are most of a small stack, so they are built in place.
    pub(super) fn place(metadata: &MetadataAllocator, view: MapView) -> Option<Record<Self>> {
        let place = metadata.room_for::<Self>()?;
        // SAFETY: the memory is this function's alone and lasts, and each field is written before it is shared.
        unsafe {
            (&raw mut (*place).start).write(Word::new(0));
            (&raw mut (*place).len).write(AtomicUsize::new(0));
            (&raw mut (*place).until_poll).write(UnsafeCell::new(0));
            (&raw mut (*place).view).write(view);
            (&raw mut (*place).countdown).write(Countdown::new());
            (&raw mut (*place).reported_capacity).write(Word::new(0));
            for index in 0..=Class::COUNT {
                (&raw mut (*place).all[index]).write(Bin::closed());
            }
            // A new field must be written above too.
            let Self { start: _, len: _, until_poll: _, view: _, countdown: _, reported_capacity: _, all: _ } =
                &*place;
            Some(Record::new(&*place))
        }
    }

    #[inline(always)]
    pub(in crate::heap) fn accepts(&self, object: usize) -> bool {
        object.wrapping_sub(self.start.get()) < self.len.read()
    }

    pub(in crate::heap) fn accept(&self, addresses: Range<usize>) {
        self.start.set(addresses.start);
        written(&self.len).store(addresses.len(), Relaxed);
    }

    /// Any thread may call this.
    pub(super) fn accept_nothing(&self) {
        written(&self.len).store(0, Relaxed);
        if CLASS_MAP {
            self.view.shut();
        }
    }

    /// The bytes in the open bins. Any thread may call this, and gets a hint.
    pub(super) fn bytes_held(&self) -> usize {
        let height =
            |bin: &Bin| bin.top.load(Relaxed).saturating_sub(bin.floor.load(Relaxed) & !COUNTS) / SLOT;
        let classes = (0..).map_while(Class::from_index);
        // A bin that is moving to new slots may show any height.
        let size = |height, class: Class| if height <= MAX_DEPTH { height * class.size() } else { 0 };
        self.all.iter().zip(classes).map(|(bin, class)| size(height(bin), class)).sum()
    }

    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline(always)]
    pub unsafe fn countdown(&self) -> &Countdown {
        &self.countdown
    }

    /// Takes an object. While a profile is taken it counts `size` bytes, and fails if a sample is due.
    ///
    /// It prefetches the next object. In an old heap that lies in a hole which no cache has, as in aged-roxmltree.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bins, or they are never opened.
    #[inline(always)]
    pub(in crate::heap) unsafe fn pop(&self, class: Class, size: usize) -> Option<usize> {
        // SAFETY: the caller owns the bins, and only a pop from an open bin counts. Such a bin has a slot before each
        // of its own.
        unsafe {
            let Some(slot) = self.all[class.index()].pop_slot(|| self.countdown().spend(size)) else {
                return None;
            };
            prefetch_line(read_slot(slot - SLOT));
            Some(read_slot(slot))
        }
    }

    /// Like `pop`, for an allocation whose bytes an earlier pop may have counted and refused.
    ///
    /// # Safety
    ///
    /// As for `pop`.
    #[inline(always)]
    pub(in crate::heap) unsafe fn pop_again(&self, class: Class, size: usize) -> Option<usize> {
        // SAFETY: as in `pop`.
        unsafe {
            self.all[class.index()].pop(|| !self.countdown().is_spent() && self.countdown().spend(size))
        }
    }

    /// # Safety
    ///
    /// As for `pop`.
    pub(in crate::heap) unsafe fn pop_uncounted(&self, class: Class) -> Option<usize> {
        // SAFETY: the calling thread owns the bins, or they are never opened.
        unsafe { self.all[class.index()].pop(|| true) }
    }

    /// # Safety
    ///
    /// As for `pop`. The object is of this class, and nothing else uses it again.
    #[inline(always)]
    pub(in crate::heap) unsafe fn push(&self, class: Class, object: usize) -> bool {
        // SAFETY: the caller gives up an object of this class, and owns the bins unless they are never opened.
        unsafe {
            if self.accepts(object)
                && let Some(vacancy) = self.vacancy(class)
            {
                vacancy.fill(object);
                return true;
            }
        }
        false
    }

    /// Room for an object that is accepted, unless the bin is full or a poll is due.
    ///
    /// # Safety
    ///
    /// As for `pop`.
    #[inline(always)]
    pub(in crate::heap) unsafe fn vacancy(&self, class: Class) -> Option<Vacancy<'_>> {
        let Some(vacancy) = self.all[class.index()].vacancy() else { return None };
        // SAFETY: the bin is open, so the thread owns the bins.
        let until_poll = unsafe { &mut *self.until_poll.get() };
        *until_poll = until_poll.wrapping_sub(1);
        if *until_poll >= 0 { Some(vacancy) } else { None }
    }

    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline]
    pub(super) unsafe fn is_poll_due(&self) -> bool {
        // SAFETY: only the owner reaches the countdown.
        unsafe { *self.until_poll.get() < 0 }
    }

    /// # Safety
    ///
    /// The calling thread owns the bins.
    pub(super) unsafe fn poll_after(&self, pushes: u32) {
        // SAFETY: only the owner reaches the countdown.
        unsafe { *self.until_poll.get() = pushes as isize };
    }

    /// # Safety
    ///
    /// The calling thread owns the bins.
    #[inline]
    pub(super) unsafe fn poll_within(&self, pushes: u32) {
        // SAFETY: only the owner reaches the countdown.
        unsafe { *self.until_poll.get() = (*self.until_poll.get()).min(pushes as isize) };
    }
}

/// For frees that have no size. Each requires that the calling thread owns the bins, or that they are never opened.
impl Bins {
    /// The class map's entry for an address that the thread may cache, if the view shows it.
    #[inline(always)]
    pub(in crate::heap) unsafe fn entry_at(&self, object: usize) -> Option<Entry<'_>> {
        self.view.entry_at(object)
    }

    /// Makes the view show an address, if that is accepted.
    #[inline(always)]
    pub(in crate::heap) unsafe fn look_at(&self, object: usize) {
        let accepted = self.start.get()..self.start.get().saturating_add(self.len.load(Relaxed));
        if accepted.contains(&object) {
            self.view.move_to(object, accepted);
        }
    }

    /// Whether an object seems to lie in an open bin. A sweep may be taking it out.
    #[inline]
    pub(in crate::heap) unsafe fn may_hold(&self, class: Class, object: usize) -> bool {
        let bin = &self.all[class.index()];
        let floor = bin.floor.load(Relaxed) & !COUNTS;
        let top = bin.top.load(Relaxed);
        // SAFETY: only the owner moves a bin to other slots, and the floor of a closed bin lies above any top.
        (floor..top).step_by(SLOT).any(|slot| unsafe { read_slot(slot) } == object)
    }
}

/// The first empty slot of an open bin.
pub(in crate::heap) struct Vacancy<'a> {
    bin: &'a Bin,
    slot: usize,
}

impl Vacancy<'_> {
    /// # Safety
    ///
    /// The calling thread owns the bin, and has not used it since it found the vacancy. The object is of the bin's
    /// class, and nothing else uses it again.
    #[inline(always)]
    pub unsafe fn fill(self, object: usize) {
        // SAFETY: the address was below the ceiling of an open bin, so this is one of its slots, which last.
        unsafe { &*(self.slot as *const AtomicUsize) }.write(object);
        // Whoever takes the object must see the slot, and the program's writes to it.
        self.bin.top.publish(self.slot + SLOT);
    }
}

impl Bin {
    /// # Safety
    ///
    /// The calling thread owns the bin, or the bin is never opened.
    #[inline(always)]
    unsafe fn pop(&self, count: impl FnOnce() -> bool) -> Option<usize> {
        // SAFETY: the caller owns the bin, and the result is one of its slots.
        unsafe { if let Some(slot) = self.pop_slot(count) { Some(read_slot(slot)) } else { None } }
    }

    /// Takes the top object, and gives the address of its slot.
    ///
    /// # Safety
    ///
    /// As for `pop`.
    #[inline(always)]
    unsafe fn pop_slot(&self, count: impl FnOnce() -> bool) -> Option<usize> {
        let top = self.top.read();
        let slot = top.wrapping_sub(SLOT);
        // A sweep that reads this value must see the slots that earlier pushes wrote.
        self.top.publish(slot);
        light_fence();
        let floor = self.floor.read();
        if top <= floor && !(PROFILES && top.wrapping_sub(floor).cast_signed() < 0 && count()) {
            self.top.publish(top);
            return None;
        }
        // `top` was above the floor of an open bin, so this is one of its slots.
        Some(slot)
    }

    /// # Safety
    ///
    /// As for `pop`. The object is of the bin's class, and nothing else uses it again.
    #[inline(always)]
    pub(super) unsafe fn push(&self, object: usize) -> bool {
        let Some(vacancy) = self.vacancy() else { return false };
        // SAFETY: the caller owns the bin, and gives up the object.
        unsafe { vacancy.fill(object) };
        true
    }

    #[inline(always)]
    fn vacancy(&self) -> Option<Vacancy<'_>> {
        let slot = self.top.read();
        if slot < self.ceiling.read() { Some(Vacancy { bin: self, slot }) } else { None }
    }

    /// Lets the fast path use `slots`, whose first `len` hold objects. With `counts`, pops count their bytes.
    ///
    /// # Safety
    ///
    /// The calling thread owns the bin, and those slots, which are a record, hold free objects that suit it.
    /// A spare slot lies before them,
    /// so that a pop can read the next one without asking whether there is one.
    pub(super) unsafe fn open(&self, slots: &[AtomicUsize], len: usize, counts: bool) {
        let Range { start, end } = slots.as_ptr_range();
        self.top.store(start as usize + len.min(slots.len()) * SLOT, Release);
        self.floor.store(start as usize + if PROFILES && counts { COUNTS } else { 0 }, Relaxed);
        self.ceiling.store(end as usize, Relaxed);
    }

    pub(super) fn close(&self) {
        self.floor.store(usize::MAX, Relaxed);
        self.ceiling.store(0, Relaxed);
    }

    /// The position of `top` in the slots that the bin was last opened on.
    pub(super) fn height(&self, slots: &[AtomicUsize]) -> usize {
        (self.top.load(Acquire).saturating_sub(slots.as_ptr() as usize) / SLOT).min(slots.len())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn pops_that_race_on_a_shared_bin_never_count() {
        let bin = Bin::closed();
        // What a pop that has yet to back off leaves for another to see.
        bin.top.fetch_sub(2 * SLOT, Relaxed);
        // SAFETY: the bin is never opened.
        assert_eq!(unsafe { bin.pop(|| panic!("it counted")) }, None);
    }
}
