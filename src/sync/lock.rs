//! Futex locks that never allocate, and a way to hold many of them across `fork`.
//!
//! A holder may be preempted for seconds. So an allocation or a free only tries for a lock, spins for
//! a moment, and then goes elsewhere.
#![allow(unsafe_code, reason = "a lock hands out its contents")]

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr;
use core::sync::atomic::AtomicPtr;

use super::observer::{Event, observe};
use super::switch::Ordering::{Acquire, Relaxed, Release};
use super::switch::{AtomicU32, UnsafeCell, futex_wait, futex_wake_one};
use super::urgent_fork;

/// After so many looks, which outlast a few page faults, the holder counts as stalled.
const LONG_SPIN: u32 = if cfg!(loom) { 0 } else { 2000 };
/// A thread that has nowhere else to go sleeps this long, and then looks everywhere again.
pub(crate) const RETRY_MS: u8 = 1;
/// How often a thread looks at a lock that is taken. That is a few microseconds, which outlasts a batch of frees.
const SHORT_SPIN: u32 = if cfg!(loom) { 0 } else { 200 };
/// A helper that waits for a lock looks this often, in milliseconds, whether a signal handler wants to fork.
const URGENT_FORK_POLL_MS: u64 = 2;

const FREE: u32 = 0;
const HELD: u32 = 1;
/// A thread has given up on this holder after a short spin, or after a long one. Others need not spin as long again.
const LATE: u32 = 2;
const OVERDUE: u32 = 3;
const HELD_WITH_SLEEPERS: u32 = 4;

/// How long a thread waits for a lock that is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Never,
    /// It spins for a few microseconds, since going elsewhere costs little more.
    Short,
    /// It spins for as long as any holder that is running needs.
    Long,
    /// It sleeps once, for up to this many milliseconds.
    Ms(u8),
    /// It waits until it has the lock, or until the holder may be a call that a signal handler has interrupted to fork.
    UnlessForking,
    Forever,
}

impl Wait {
    /// Whether the thread has time for other threads' work too.
    pub fn is_unbounded(self) -> bool {
        matches!(self, Self::UnlessForking | Self::Forever)
    }
}

struct RawLock {
    state: AtomicU32,
    /// The lock that a [`HeldLocks`] took before this one.
    held_before: AtomicPtr<RawLock>,
}

impl RawLock {
    #[inline]
    fn try_lock(&self) -> bool {
        observe(Event::Wrote(ptr::from_ref(self).addr()));
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn lock(&self, wait: Wait) -> bool {
        // The count comes first, so that no signal handler finds a lock of this thread's that it leaves out.
        urgent_fork::add_blocker();
        let is_taken = self.try_lock() || self.wait(wait);
        if !is_taken {
            urgent_fork::remove_blocker();
        }
        is_taken
    }

    #[cold]
    fn wait(&self, wait: Wait) -> bool {
        observe(Event::FoundTaken);
        match wait {
            Wait::Never => false,
            Wait::Short => self.spin(SHORT_SPIN, LATE) || self.give_up(LATE),
            Wait::Long => self.spin(LONG_SPIN, OVERDUE) || self.give_up(OVERDUE),
            Wait::Ms(ms) => {
                self.spin(SHORT_SPIN, LATE) || self.sleep(Some(ms.into())) || self.take_as_sleeper()
            }
            Wait::UnlessForking => {
                let mut is_taken = self.spin(SHORT_SPIN, LATE);
                while !is_taken && !urgent_fork::is_under_way() {
                    is_taken = self.sleep(Some(URGENT_FORK_POLL_MS));
                }
                is_taken || self.take_as_sleeper()
            }
            Wait::Forever => {
                if !self.spin(SHORT_SPIN, LATE) {
                    while !self.sleep(None) {}
                }
                true
            }
        }
    }

    /// Stops early once the state has reached `hopeless`.
    fn spin(&self, times: u32, hopeless: u32) -> bool {
        for _ in 0..times {
            core::hint::spin_loop();
            match self.state.load(Relaxed) {
                FREE if self.try_lock() => return true,
                state if state >= hopeless => break,
                _ => {}
            }
        }
        false
    }

    /// Raises the state to `verdict`. It takes the lock only if that has become free at the last moment.
    fn give_up(&self, verdict: u32) -> bool {
        let raise = |state| (HELD..verdict).contains(&state).then_some(verdict);
        self.state.fetch_update(Relaxed, Relaxed, raise) == Err(FREE) && self.try_lock()
    }

    /// A thread that was woken must pass that on to other sleepers, whether it gets the lock or not.
    fn take_as_sleeper(&self) -> bool {
        self.state.swap(HELD_WITH_SLEEPERS, Acquire) == FREE
    }

    fn sleep(&self, timeout_ms: Option<u64>) -> bool {
        let is_taken = self.take_as_sleeper();
        if !is_taken {
            observe(Event::Sleeps { is_bounded: timeout_ms.is_some() });
            futex_wait(&self.state, HELD_WITH_SLEEPERS, timeout_ms);
        }
        is_taken
    }

    #[inline]
    fn unlock(&self) {
        if self.state.swap(FREE, Release) == HELD_WITH_SLEEPERS {
            futex_wake_one(&self.state);
        }
        urgent_fork::remove_blocker();
    }
}

/// A lock that allocations or frees use. Its holder makes no system call.
pub(crate) type Mutex<T> = Lock<T, true>;

/// A lock whose holder may call the kernel. Allocations and frees have a way around it.
pub(crate) type SlowMutex<T> = Lock<T, false>;

pub(crate) type Guard<'a, T> = LockGuard<'a, T, true>;
pub(crate) type SlowGuard<'a, T> = LockGuard<'a, T, false>;

#[repr(C)]
pub(crate) struct Lock<T, const IS_BRIEF: bool> {
    raw: RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives the value to one thread at a time.
unsafe impl<T: Send, const IS_BRIEF: bool> Sync for Lock<T, IS_BRIEF> {}

/// loom's constructors are not `const`.
macro_rules! constructor {
    ($($constness:tt)?) => {
        pub $($constness)? fn new(value: T) -> Self {
            let raw = RawLock { state: AtomicU32::new(FREE), held_before: AtomicPtr::new(ptr::null_mut()) };
            Self { raw, value: UnsafeCell::new(value) }
        }
    };
}

impl<T, const IS_BRIEF: bool> Lock<T, IS_BRIEF> {
    #[cfg(not(loom))]
    constructor!(const);
    #[cfg(loom)]
    constructor!();

    /// Waits for as long as it takes.
    #[inline]
    pub fn lock(&self) -> LockGuard<'_, T, IS_BRIEF> {
        self.raw.lock(Wait::Forever);
        self.guard()
    }

    #[inline]
    pub fn try_lock(&self, wait: Wait) -> Option<LockGuard<'_, T, IS_BRIEF>> {
        self.raw.lock(wait).then(|| self.guard())
    }

    /// A hint.
    pub fn is_taken(&self) -> bool {
        self.raw.state.load(Relaxed) != FREE
    }

    #[inline]
    fn guard(&self) -> LockGuard<'_, T, IS_BRIEF> {
        observe(Event::Locked { is_brief: IS_BRIEF });
        LockGuard(self, PhantomData)
    }
}

pub(crate) struct LockGuard<'a, T, const IS_BRIEF: bool>(&'a Lock<T, IS_BRIEF>, PhantomData<&'a mut T>);

impl<T, const IS_BRIEF: bool> Deref for LockGuard<'_, T, IS_BRIEF> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        self.0.value.with_mut(|value| unsafe { &*value })
    }
}

impl<T, const IS_BRIEF: bool> DerefMut for LockGuard<'_, T, IS_BRIEF> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        self.0.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T, const IS_BRIEF: bool> Drop for LockGuard<'_, T, IS_BRIEF> {
    #[inline]
    fn drop(&mut self) {
        observe(Event::Unlocks { is_brief: IS_BRIEF });
        self.0.raw.unlock();
    }
}

/// Any number of held locks, chained through themselves. Dropping it unlocks them, newest first.
pub(crate) struct HeldLocks<'a>(Option<&'a RawLock>);

impl<'a> HeldLocks<'a> {
    pub const fn new() -> Self {
        Self(None)
    }

    pub fn hold<T, const IS_BRIEF: bool>(&mut self, mutex: &'a Lock<T, IS_BRIEF>) {
        mutex.raw.lock(Wait::Forever);
        self.chain(&mutex.raw);
    }

    /// Takes over a lock that the caller has.
    pub fn keep<T>(&mut self, guard: SlowGuard<'a, T>) {
        observe(Event::Unlocks { is_brief: false });
        self.chain(&core::mem::ManuallyDrop::new(guard).0.raw);
    }

    fn chain(&mut self, lock: &'a RawLock) {
        let before = self.0.replace(lock).map_or(ptr::null(), ptr::from_ref);
        lock.held_before.store(before.cast_mut(), Relaxed);
    }
}

impl Drop for HeldLocks<'_> {
    fn drop(&mut self) {
        while let Some(lock) = self.0 {
            // SAFETY: `hold` stored null or a lock that outlives this, and nobody else can while we hold it.
            self.0 = unsafe { lock.held_before.load(Relaxed).as_ref() };
            lock.unlock();
        }
    }
}
