//! Atomic loads and stores that stay one instruction in a user's debug build.
//!
//! Cargo builds a dependency with no optimisation there. Each of `core`'s atomic operations is then two calls and a
//! `match` on its ordering, and an allocation has a dozen. On x86-64 a `mov` is an acquiring load or a releasing store, and
//! the compiler moves no other access across assembly that may touch memory.
#![allow(unsafe_code, reason = "loads and stores in assembly")]

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

pub(crate) trait Plain {
    type Value;

    /// A relaxed load.
    fn read(&self) -> Self::Value;
    /// An acquiring load.
    fn acquire(&self) -> Self::Value;
    /// A relaxed store.
    fn write(&self, value: Self::Value);
    /// A releasing store.
    fn publish(&self, value: Self::Value);
}

/// Implements `Plain` with the type's own operations.
macro_rules! by_orderings {
    ($(<$generic:ident>)? for $atomic:ty: $value:ty) => {
        impl$(<$generic>)? Plain for $atomic {
            type Value = $value;

            #[inline(always)]
            fn read(&self) -> $value {
                self.load(Relaxed)
            }

            #[inline(always)]
            fn acquire(&self) -> $value {
                self.load(Acquire)
            }

            #[inline(always)]
            fn write(&self, value: $value) {
                self.store(value, Relaxed);
            }

            #[inline(always)]
            fn publish(&self, value: $value) {
                self.store(value, Release);
            }
        }
    };
}

/// Implements `Plain` for a type that `$load` and `$store` move to and from a register of the class `$class`.
macro_rules! plain {
    ($(<$generic:ident>)? for $atomic:ty: $value:ty, $class:ident, $load:literal, $store:literal) => {
        #[cfg(not(all(debug_assertions, target_arch = "x86_64", not(miri))))]
        by_orderings!($(<$generic>)? for $atomic: $value);

        #[cfg(all(debug_assertions, target_arch = "x86_64", not(miri)))]
        impl$(<$generic>)? Plain for $atomic {
            type Value = $value;

            #[inline(always)]
            fn read(&self) -> $value {
                let value;
                // SAFETY: the reference is aligned, so this is an atomic load of its target.
                unsafe { core::arch::asm!($load, out($class) value, in(reg) self, options(nostack, preserves_flags)) };
                value
            }

            #[inline(always)]
            fn acquire(&self) -> $value {
                self.read()
            }

            #[inline(always)]
            fn write(&self, value: $value) {
                // SAFETY: the reference is aligned, so this is an atomic store to its target.
                unsafe { core::arch::asm!($store, in($class) value, in(reg) self, options(nostack, preserves_flags)) };
            }

            #[inline(always)]
            fn publish(&self, value: $value) {
                self.write(value);
            }
        }
    };
}

plain!(for AtomicU8: u8, reg_byte, "mov {0}, [{1}]", "mov [{1}], {0}");
plain!(for AtomicU16: u16, reg, "mov {0:x}, [{1}]", "mov [{1}], {0:x}");
plain!(for AtomicU32: u32, reg, "mov {0:e}, [{1}]", "mov [{1}], {0:e}");
plain!(for AtomicU64: u64, reg, "mov {0}, [{1}]", "mov [{1}], {0}");
plain!(for AtomicUsize: usize, reg, "mov {0}, [{1}]", "mov [{1}], {0}");
plain!(<T> for AtomicPtr<T>: *mut T, reg, "mov {0}, [{1}]", "mov [{1}], {0}");
by_orderings!(for AtomicBool: bool);
#[cfg(loom)]
by_orderings!(for loom::sync::atomic::AtomicUsize: usize);
