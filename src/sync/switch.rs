//! The primitives that loom replaces under `--cfg loom`.

#[cfg(not(loom))]
pub(crate) use real::*;

#[cfg(loom)]
pub(crate) use model::*;

#[cfg(not(loom))]
mod real {
    pub(crate) use crate::sys::thread::{futex_wait, futex_wake_one};
    pub(crate) use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize, Ordering, fence};

    /// The free half of a fence pair whose other half is `Kernel::fence_all_threads`.
    #[inline(always)]
    pub(crate) fn light_fence() {
        // SAFETY: there is no instruction. Unlike `compiler_fence`, this takes no call in a debug build.
        #[cfg(all(debug_assertions, target_arch = "x86_64", not(miri)))]
        #[allow(unsafe_code, reason = "empty assembly")]
        unsafe {
            core::arch::asm!("", options(nostack, preserves_flags));
        }
        #[cfg(not(all(debug_assertions, target_arch = "x86_64", not(miri))))]
        core::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub const fn new(value: T) -> Self {
            Self(core::cell::UnsafeCell::new(value))
        }

        #[cfg(feature = "dma")]
        #[inline(always)]
        pub fn with<R>(&self, access: impl FnOnce(*const T) -> R) -> R {
            access(self.0.get())
        }

        #[inline(always)]
        pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
            access(self.0.get())
        }
    }
}

#[cfg(loom)]
mod model {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize, Ordering, fence};

    /// Together, the two halves act as two full fences.
    pub(crate) fn light_fence() {
        fence(Ordering::SeqCst);
    }

    loom::lazy_static! {
        static ref SLEEPERS: std::sync::Mutex<Vec<(usize, loom::thread::Thread)>> = Default::default();
    }

    /// Really parks, so that a lost wake-up shows as a deadlock. No timeout ever ends.
    pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, _: Option<u64>) {
        // Like the kernel, see the newest value: only a read-modify-write is sure to.
        if word.fetch_add(0, Ordering::Relaxed) == expected {
            let me = (core::ptr::from_ref(word).addr(), loom::thread::current());
            if let Ok(mut sleepers) = SLEEPERS.lock() {
                sleepers.push(me);
            }
            loom::thread::park();
        }
    }

    pub(crate) fn futex_wake_one(word: &AtomicU32) {
        let sleeper = SLEEPERS.lock().ok().and_then(|mut sleepers| {
            let index = sleepers.iter().position(|(on, _)| *on == core::ptr::from_ref(word).addr())?;
            Some(sleepers.remove(index).1)
        });
        sleeper.inspect(loom::thread::Thread::unpark);
    }
}
