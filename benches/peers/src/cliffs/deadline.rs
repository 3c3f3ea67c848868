//! Ends a pattern that hangs.

/// Seconds after which a pattern counts as hung.
const DEADLINE: u32 = 60;

/// Makes a signal end this process at the deadline. A forked child does not inherit it.
pub fn set() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::alarm(DEADLINE) };
}
