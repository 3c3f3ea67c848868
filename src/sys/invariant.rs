//! Assertions for the core. They abort, since an allocator must not unwind.

use core::panic::Location;

use super::report::abort;

/// In builds with debug assertions, aborts unless the condition holds.
macro_rules! invariant {
    ($condition:expr) => {
        if cfg!(debug_assertions) {
            $crate::sys::OrAbort::or_abort($condition.then_some(()), stringify!($condition));
        }
    };
}

pub(crate) use invariant;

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
