//! Containers that pass records between threads with no lock. loom models all of them.
#![allow(unsafe_code, reason = "turns stored pointers back into references")]

use core::marker::PhantomData;
use core::{iter, ptr};

use super::{Link, Placed, Record, written};
use crate::sync::AtomicPtr;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// The place of a record that one thread makes, and that others may then find.
pub(crate) struct Slot<T>(AtomicPtr<T>);

impl<T: Sync> Slot<T> {
    pub fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: only null and records are ever stored, and `T` may be shared.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn publish(&self, record: Record<T>) {
        written(&self.0).store(Record::as_ptr(record), Release);
    }
}

/// A record that can lie on a [`Stack`]. One that lies on several has a link for each `Kind`.
pub(crate) trait Stacked<Kind = ()>: Placed + Sized {
    fn below(&self) -> &Link<Self>;
}

/// Any thread may push. Members leave only all at once, which rules the ABA problem out.
pub(crate) struct Stack<T, Kind = ()>(Slot<T>, PhantomData<Kind>);

impl<T: Stacked<Kind>, Kind> Stack<T, Kind> {
    pub fn empty() -> Self {
        Self(Slot::empty(), PhantomData)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.0.load(Relaxed).is_null()
    }

    /// The member is not on the stack now.
    pub fn push(&self, member: &T) {
        let link = |top: *mut T| {
            // SAFETY: only null and records are ever stored.
            member.below().set(unsafe { top.as_ref() }.map(Record::of));
            Some(ptr::from_ref(member).cast_mut())
        };
        let _ = written(&self.0.0).fetch_update(Release, Acquire, link);
    }

    /// Empties the stack. Each member may be pushed again as soon as the iterator has given it.
    pub fn take_all(&self) -> impl Iterator<Item = &T> {
        // SAFETY: as in `push`.
        Self::from(unsafe { written(&self.0.0).swap(ptr::null_mut(), Acquire).as_ref() })
    }

    /// The members so far, newest first. If they are taken meanwhile, it gives any records, without end.
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        Self::from(self.0.get())
    }

    fn from(top: Option<&T>) -> impl Iterator<Item = &T> + Clone {
        iter::successors(top, |&member| member.below().get())
    }
}
