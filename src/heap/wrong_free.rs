//! Ends the process for a free that would let the heap hand the same memory out twice.

use crate::sys::report::abort;

/// For a call of C's, whose name is `call`.
#[cold]
#[inline(never)]
pub(super) fn no_object(call: &str, addr: usize) -> ! {
    abort(format_args!(
        "{call}({addr:#x}): no object starts there; it was freed already, points inside an object, or is \
         from another allocator"
    ))
}

/// For memory on its way back to a span or a chunk, which may be long after the call that freed it.
#[cold]
#[inline(never)]
pub(super) fn not_lent(addr: usize) -> ! {
    abort(format_args!(
        "{addr:#x} was freed, but is not a live allocation: a double free, or an address inside an object"
    ))
}
