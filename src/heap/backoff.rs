//! Picks ever fewer of one thread's objects for a costly look, while the looks find nothing.

use crate::meta::U32;

#[derive(Default)]
pub(super) struct Backoff {
    gap: U32,
    skipped: U32,
}

impl Backoff {
    /// Says whether to look at this object. The gap to the next look then grows by `1 / slowness`, up to `most`.
    #[inline]
    pub fn is_due(&self, slowness: u32, most: u32) -> bool {
        let (gap, is_due) = (self.gap.get(), self.skipped.get() >= self.gap.get() / slowness);
        self.skipped.set(if is_due { 0 } else { self.skipped.get() + 1 });
        if is_due {
            self.gap.set((gap + gap / slowness + 1).min(most * slowness));
        }
        is_due
    }

    /// A look has found something.
    pub fn reset(&self) {
        self.gap.set(0);
    }
}
