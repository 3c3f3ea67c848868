//! Explicit heaps, and their ties to threads.
//!
//! | Part | Job |
//! |---|---|
//! | `recent` | remembers the bins that a thread has used last |
//! | `instance` | one heap with its kernel, and a cache for each thread number; makes and destroys it |
//! | `spare` | keeps a few small heaps that were dropped, for use again |
//! | `handle` | counts references, and gives a heap up with the last |

mod handle;
mod instance;
mod recent;
pub(crate) mod spare;

pub(crate) use handle::Handle;
pub(crate) use instance::{HeapSpec, Instance, METERED_LIMIT};
