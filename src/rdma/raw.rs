//! Pointers into the libraries.
#![allow(unsafe_code, reason = "lets them cross threads")]

/// A pointer that a library has given out.
pub(super) struct Raw<T>(pub *mut T);

// SAFETY: the libraries' objects may be used from any thread, and lock themselves.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: the libraries' objects lock themselves, so threads may share them.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}
