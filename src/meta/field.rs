//! Fields of shared records.
//!
//! Records are reached from many threads, and each says which lock
//! guards it. The fields are relaxed atomics: they compile to plain moves and need no `unsafe`.
#![allow(unsafe_code, reason = "turns stored pointers back into references")]

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicU64, AtomicUsize,
};

use super::Record;
use crate::sync::observer::{Event, observe};
use crate::sys::Plain;

/// Every write to a record passes here, so that tests can count those to shared cache lines.
#[inline(always)]
pub(crate) fn written<T>(field: &T) -> &T {
    if cfg!(any(test, fuzzing)) {
        observe(Event::Wrote(ptr::from_ref(field).addr()));
    }
    field
}

/// A type that fresh pages already hold.
///
/// # Safety
///
/// All-zero bytes are a valid value, and all of the value's bytes lie in atomics or padding.
pub(crate) unsafe trait Zeroable: Sync + 'static {}

// SAFETY: an array is its elements.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

macro_rules! fields {
    ($($name:ident: $atomic:ident of $value:ty;)*) => {$(
        #[derive(Default)]
        pub(crate) struct $name($atomic);

        impl $name {
            #[allow(dead_code, reason = "not every width needs it")]
            pub const fn new(value: $value) -> Self {
                Self($atomic::new(value))
            }

            #[inline(always)]
            pub fn get(&self) -> $value {
                self.0.read()
            }

            #[inline(always)]
            pub fn set(&self, value: $value) {
                written(&self.0).write(value);
            }

            /// For a field that other threads read: their copy of its cache line stays valid.
            #[inline(always)]
            #[allow(dead_code, reason = "not every width needs it")]
            pub fn set_if_changed(&self, value: $value) {
                if self.get() != value {
                    self.set(value);
                }
            }
        }

        // SAFETY: an atomic integer or flag.
        unsafe impl Zeroable for $name {}
    )*};
}

fields! {
    Flag: AtomicBool of bool;
    U8: AtomicU8 of u8;
    U16: AtomicU16 of u16;
    U32: AtomicU32 of u32;
    U64: AtomicU64 of u64;
    Word: AtomicUsize of usize;
}

impl Word {
    /// Keeps the higher value, and returns it.
    pub fn raise_to(&self, value: usize) -> usize {
        let old = self.get();
        value.max(if value > old { written(&self.0).fetch_max(value, Relaxed) } else { old })
    }
}

/// An amount that many threads change, with no lock. It may be a little out of date.
#[derive(Default)]
pub(crate) struct Gauge(AtomicIsize);

impl Gauge {
    #[inline]
    pub fn get(&self) -> usize {
        self.signed().max(0) as usize
    }

    /// It is negative where losses have been reported before the gains.
    #[inline]
    pub fn signed(&self) -> isize {
        self.0.load(Relaxed)
    }

    /// No other thread may be changing it.
    pub fn reset(&self) {
        self.add(-self.signed());
    }

    pub fn add(&self, amount: isize) {
        if amount != 0 {
            written(&self.0).fetch_add(amount, Relaxed);
        }
    }
}

/// An `Option<Record<T>>` in a record. Setting it publishes its target.
pub(crate) struct Link<T>(AtomicPtr<T>);

// SAFETY: null is `None`.
unsafe impl<T: 'static> Zeroable for Link<T> {}

impl<T> Link<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }
}

impl<T: Sync> Link<T> {
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: only null and records are ever stored, and `T` may be shared. `None` is null, and unlike `as_ref` this
        // takes no call in a debug build.
        unsafe { core::mem::transmute::<*mut T, Option<&T>>(self.0.acquire()) }
    }

    #[inline(always)]
    pub fn set(&self, value: Option<Record<T>>) {
        written(&self.0).publish(if let Some(record) = value {
            Record::as_ptr(record)
        } else {
            ptr::null_mut()
        });
    }

    #[inline(always)]
    pub fn record(&self) -> Option<Record<T>> {
        let Some(target) = self.get() else { return None };
        // SAFETY: only records are ever stored.
        Some(unsafe { Record::new(target) })
    }

    pub fn take(&self) -> Option<Record<T>> {
        // SAFETY: only null and records are ever stored.
        unsafe { written(&self.0).swap(ptr::null_mut(), Acquire).as_ref().map(|target| Record::new(target)) }
    }

    /// Does nothing if another thread has come first.
    pub fn set_if_none(&self, value: Record<T>) {
        let value = Record::as_ptr(value);
        let _ = written(&self.0).compare_exchange(ptr::null_mut(), value, Release, Relaxed);
    }

    #[inline(always)]
    pub fn is(&self, value: &T) -> bool {
        ptr::eq(self.0.load(Relaxed), value)
    }
}
