//! What the scavenger has decided or measured, for the other parts to read with no lock. Only the scavenger writes here.

use crate::meta::{Flag, U8, U64, Word};

#[repr(align(128))]
pub(super) struct Guidance {
    headroom: Word,
    tolerance: Word,
    untouched: Word,
    /// When the limit is next checked even if nothing has changed, in milliseconds. It is zero with no limit.
    limit_due_ms: U64,
    is_compacting: Flag,
    is_sharing_pages: Flag,
    /// Counts forks, and wraps around.
    generation: U8,
    avoids_inherited: Flag,
    has_address_limit: Flag,
}

impl Guidance {
    pub fn new() -> Self {
        Self {
            headroom: Word::new(usize::MAX),
            tolerance: Word::new(usize::MAX),
            untouched: Word::new(0),
            limit_due_ms: U64::new(0),
            is_compacting: Flag::new(false),
            is_sharing_pages: Flag::new(false),
            generation: U8::new(0),
            avoids_inherited: Flag::new(false),
            has_address_limit: Flag::new(false),
        }
    }

    /// How many bytes the heap may grow by before it reaches its limit.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.headroom.get()
    }

    /// How many more free bytes each arena may have before the limit needs a check.
    pub fn tolerance(&self) -> usize {
        self.tolerance.get()
    }

    #[inline]
    pub fn has_limit(&self) -> bool {
        self.limit_due_ms.get() != 0
    }

    /// Whether the limit should be read again, since it may have changed.
    #[inline]
    pub fn is_limit_due(&self, now_ms: u64) -> bool {
        (1..=now_ms).contains(&self.limit_due_ms.get())
    }

    pub fn set_room(&self, headroom: usize, tolerance: usize, limit_due_ms: u64) {
        self.headroom.set_if_changed(headroom);
        self.tolerance.set_if_changed(tolerance);
        self.limit_due_ms.set_if_changed(limit_due_ms);
    }

    pub fn set_no_limit(&self) {
        self.set_room(usize::MAX, usize::MAX, 0);
    }

    /// The bytes of objects that had no pages at the last walk.
    pub fn untouched(&self) -> usize {
        self.untouched.get()
    }

    pub fn set_untouched(&self, bytes: usize) {
        self.untouched.set_if_changed(bytes);
    }

    /// Whether addresses count against a limit such as `ulimit -v`, so that none should be wasted.
    #[inline]
    pub fn has_address_limit(&self) -> bool {
        self.has_address_limit.get()
    }

    pub fn set_has_address_limit(&self, has_limit: bool) {
        self.has_address_limit.set_if_changed(has_limit);
    }

    /// Whether frees should bypass the thread caches for a while.
    pub fn is_compacting(&self) -> bool {
        self.is_compacting.get()
    }

    pub fn set_compacting(&self, is_compacting: bool) {
        self.is_compacting.set_if_changed(is_compacting);
    }

    /// Whether a fork's other process may still share the heap's pages, so that a write to a new one copies it.
    #[inline]
    pub fn is_sharing_pages(&self) -> bool {
        self.is_sharing_pages.get()
    }

    pub fn note_fork(&self) {
        self.generation.set(self.generation.get().wrapping_add(1));
        self.is_sharing_pages.set(true);
        self.avoids_inherited.set(true);
    }

    pub fn end_sharing(&self) {
        self.is_sharing_pages.set(false);
        self.stop_avoiding_inherited();
    }

    /// What a new span remembers, so that it counts as inherited after the next fork.
    #[inline]
    pub fn generation(&self) -> u8 {
        self.generation.get()
    }

    /// Whether the holes of inherited spans should stay unused. Filling one would copy a whole page.
    #[inline]
    pub fn avoids_inherited(&self) -> bool {
        self.avoids_inherited.get()
    }

    pub fn stop_avoiding_inherited(&self) {
        self.avoids_inherited.set_if_changed(false);
    }
}
