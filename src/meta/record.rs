//! How one record of a heap refers to another.
//!
//! All records of a heap last until it is destroyed, which no lifetime can name. So a record holds a [`Record`] or a
//! [`Table`], and each reference to the target borrows from that. In the end every reference borrows from the handle
//! that keeps the heap alive.
#![allow(unsafe_code, reason = "turns stored pointers back into references")]

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

/// A type whose values all lie in a heap's metadata.
///
/// # Safety
///
/// Each value stays in its place until its heap is destroyed.
pub(crate) unsafe trait Placed: Sync {}

/// A shared pointer to something that lasts as long as its heap. Whoever destroys the heap promises that none is used
/// again.
pub(crate) struct Record<T: ?Sized>(NonNull<T>);

// SAFETY: it stands for a shared reference.
unsafe impl<T: ?Sized + Sync> Send for Record<T> {}
// SAFETY: it stands for a shared reference.
unsafe impl<T: ?Sized + Sync> Sync for Record<T> {}

impl<T: ?Sized> Clone for Record<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Record<T> {}

impl<T: ?Sized> Deref for Record<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the target lasts as long as its heap, and no `Record` is used after that.
        unsafe { self.0.as_ref() }
    }
}

/// These are no methods, so that they hide none of the target's.
impl<T: ?Sized> Record<T> {
    /// # Safety
    ///
    /// The target lasts until the last use of the result and its copies.
    #[inline(always)]
    pub const unsafe fn new(target: &T) -> Self {
        Self(NonNull::from_ref(target))
    }

    #[inline(always)]
    pub fn of(target: &T) -> Self
    where
        T: Placed,
    {
        Self(NonNull::from_ref(target))
    }

    pub const fn from_static(target: &'static T) -> Self {
        Self(NonNull::from_ref(target))
    }

    /// A part of the target.
    #[inline(always)]
    pub fn map<U: ?Sized>(this: Self, part: impl FnOnce(&T) -> &U) -> Record<U> {
        Record(NonNull::from_ref(part(&this)))
    }

    #[inline(always)]
    pub fn filter_map<U: ?Sized>(this: Self, part: impl FnOnce(&T) -> Option<&U>) -> Option<Record<U>> {
        Some(Record(NonNull::from_ref(part(&this)?)))
    }

    #[inline(always)]
    pub fn as_ptr(this: Self) -> *mut T {
        this.0.as_ptr()
    }

    /// # Safety
    ///
    /// The heap is not destroyed while the reference is in use.
    #[inline(always)]
    pub unsafe fn borrow<'a>(this: Self) -> &'a T {
        // SAFETY: the caller keeps the heap alive.
        unsafe { this.0.as_ref() }
    }
}

impl<T> Record<[T]> {
    /// As `slice::chunks`.
    pub fn chunks(this: Self, len: usize) -> impl Iterator<Item = Self> {
        (0..).map_while(move |index| Self::filter_map(this, |all| all.chunks(len).nth(index)))
    }
}

impl<T> Default for Record<[T]> {
    fn default() -> Self {
        Self(NonNull::slice_from_raw_parts(NonNull::dangling(), 0))
    }
}

/// An array in a heap's metadata that one record owns. It keeps that record small enough to pass over the stack.
pub(crate) struct Table<T, const N: usize>(NonNull<[T; N]>);

// SAFETY: it stands for an exclusive reference.
unsafe impl<T: Send, const N: usize> Send for Table<T, N> {}
// SAFETY: it stands for an exclusive reference.
unsafe impl<T: Sync, const N: usize> Sync for Table<T, N> {}

impl<T, const N: usize> Table<T, N> {
    /// # Safety
    ///
    /// The array lasts as long as the heap, and nothing else refers to it.
    pub(super) unsafe fn new(array: &mut [T; N]) -> Self {
        Self(NonNull::from_mut(array))
    }
}

impl<T, const N: usize> Deref for Table<T, N> {
    type Target = [T; N];

    #[inline(always)]
    fn deref(&self) -> &[T; N] {
        // SAFETY: the array lasts as long as the record that owns it.
        unsafe { self.0.as_ref() }
    }
}

impl<T, const N: usize> DerefMut for Table<T, N> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T; N] {
        // SAFETY: the array lasts as long as the record that owns it, and nothing else refers to it.
        unsafe { self.0.as_mut() }
    }
}
