//! Lists that are linked through their members, so that joining one never allocates.
#![allow(unsafe_code, reason = "declares the links zeroable")]

use core::{iter, ptr};

use super::{Link, Placed, Record, Zeroable};
use crate::sys::{OrAbort, invariant};

/// A member's place in a [`List`]. The lock of the list guards it.
pub(crate) struct Links<T> {
    previous: Link<T>,
    next: Link<T>,
}

// SAFETY: both fields are.
unsafe impl<T: 'static> Zeroable for Links<T> {}

impl<T> Links<T> {
    pub const fn new() -> Self {
        Self { previous: Link::new(), next: Link::new() }
    }

    /// A link that is free for other uses while the member is on no list.
    pub fn spare(&self) -> &Link<T> {
        &self.next
    }
}

impl<T: Sync> Links<T> {
    /// The member after this one. After the last comes the first.
    pub fn next(&self) -> Option<Record<T>> {
        self.next.record()
    }
}

pub(crate) trait Linked: Placed + Sized {
    fn links(&self) -> &Links<Self>;
}

/// A ring with constant-time insertion at both ends, and removal anywhere.
pub(crate) struct List<T>(Option<Record<T>>);

impl<T: Linked> List<T> {
    pub const EMPTY: Self = Self(None);

    #[inline]
    pub fn front(&self) -> Option<Record<T>> {
        self.0
    }

    #[inline]
    pub fn push_back(&mut self, member: &T) {
        let member = Record::of(member);
        let first = self.0.unwrap_or(member);
        let last = self.0.and_then(|first| first.links().previous.record()).unwrap_or(member);
        member.links().previous.set(Some(last));
        member.links().next.set(Some(first));
        last.links().next.set(Some(member));
        first.links().previous.set(Some(member));
        self.0 = Some(first);
    }

    #[inline]
    pub fn push_front(&mut self, member: &T) {
        self.push_back(member);
        self.0 = Some(Record::of(member));
    }

    #[inline]
    pub fn remove(&mut self, member: &T) {
        let previous = member.links().previous.record().or_abort("a member is linked");
        let next = member.links().next.record().or_abort("a member is linked");
        invariant!(self.0.is_some() && previous.links().next.is(member) && next.links().previous.is(member));
        previous.links().next.set(Some(next));
        next.links().previous.set(Some(previous));
        if self.is_front(member) {
            self.0 = if ptr::eq(&*next, member) { None } else { Some(next) };
        }
    }

    #[inline]
    fn is_front(&self, member: &T) -> bool {
        self.0.is_some_and(|first| ptr::eq(&*first, member))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        iter::successors(self.0.as_deref(), |&member| {
            member.links().next.get().filter(|next| !self.is_front(next))
        })
    }
}
