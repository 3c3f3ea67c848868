//! Counts each object against a hard limit that is too small to count in MBlocks.

use core::alloc::Layout;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::blocks::BLOCK;
use super::class::Class;

/// The bytes that are left.
#[repr(align(128))]
pub(crate) struct Meter(AtomicUsize);

fn size_taken(layout: Option<Layout>) -> usize {
    layout.map_or(0, |layout| Class::of(layout).map_or(layout.size().next_multiple_of(BLOCK), Class::size))
}

impl Meter {
    pub fn new(limit: usize) -> Self {
        Self(limit.into())
    }

    /// Runs `call`, which replaces an object by another or gives null, unless the limit has no room for that.
    pub fn replace(
        &self,
        old: Option<Layout>,
        new: Layout,
        call: impl FnOnce() -> *mut u8,
    ) -> Option<*mut u8> {
        let old = size_taken(old);
        let new = size_taken(Some(new));
        let more = new.saturating_sub(old);
        self.0.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(more)).ok()?;
        let object = call();
        let unused = if object.is_null() { more } else { old.saturating_sub(new) };
        if unused > 0 {
            self.0.fetch_add(unused, Relaxed);
        }
        Some(object)
    }

    #[cold]
    pub fn note_freed(&self, layout: Layout) {
        self.0.fetch_add(size_taken(Some(layout)), Relaxed);
    }
}
