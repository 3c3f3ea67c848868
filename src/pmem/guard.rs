//! Lets the process outlive an access to a mapped target whose page has gone.
//!
//! A flush instruction has no system call that could do its work and return an error, so persistent memory is
//! touched directly, and a page that has gone raises SIGBUS. The handler then marks the guard as broken and puts
//! anonymous memory in the page's place. The instruction runs again and succeeds, and the request fails
//! because of the mark. An access that does not fault costs nothing.
#![allow(unsafe_code, reason = "passes on the promise about the target's mapping")]

use std::io;
use std::ops::Range;

use super::guarded_range::GuardedRange;
use super::sigbus::Handler;

/// Turns each bus error in one range into a mark.
pub(super) struct Guard {
    range: GuardedRange,
    _handler: Handler,
}

impl Guard {
    /// # Safety
    ///
    /// As for [`GuardedRange::new`].
    pub unsafe fn new(range: Range<usize>, granule: usize) -> io::Result<Self> {
        let handler = Handler::install()?;
        // SAFETY: the caller owns the mapping until the guard is dropped, and no reference points into it.
        Ok(Self { range: unsafe { GuardedRange::new(range, granule) }, _handler: handler })
    }

    /// Whether any access so far, by any thread, may have missed the target.
    pub fn is_broken(&self) -> bool {
        self.range.is_broken()
    }
}
