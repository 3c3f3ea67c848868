//! Assertions for the core. They abort, since an allocator must not unwind.

use core::panic::Location;

use super::report::abort;

/// Aborts unless the condition holds, in this crate's unit tests, in fuzzing, and with `--cfg megablock_invariants`. A user's debug build
/// does not pay for it.
macro_rules! invariant {
    ($condition:expr) => {
        if cfg!(any(test, fuzzing, megablock_invariants)) {
            $crate::sys::OrAbort::or_abort($condition.then_some(()), stringify!($condition));
        }
    };
}

/// Tells the optimiser that the condition holds, which the caller's `unsafe` block vouches for. In a debug build that
/// would be a call.
macro_rules! assume {
    ($condition:expr) => {
        if cfg!(debug_assertions) {
            $crate::sys::invariant!($condition);
        } else {
            core::hint::assert_unchecked($condition);
        }
    };
}

pub(crate) use {assume, invariant};

/// For look-ups that cannot fail. The branch is there anyway, so every build checks it.
pub(crate) trait OrAbort<T> {
    fn or_abort(self, expected: &'static str) -> T;
}

impl<T> OrAbort<T> for Option<T> {
    #[inline(always)]
    #[track_caller]
    fn or_abort(self, expected: &'static str) -> T {
        match self {
            Some(value) => value,
            None => broken(expected),
        }
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn broken(expected: &str) -> ! {
    let place = Location::caller();
    abort(format_args!("the heap is corrupt, by a bad free or a bug: at {place}, expected that {expected}"))
}
