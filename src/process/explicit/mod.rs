//! Explicit heaps, and their ties to threads.
//!
//! | Part | Job |
//! |---|---|
//! | `recent` | remembers the bins that a thread has used last |
//! | `instance` | one heap with its kernel, and a cache for each thread number; makes and destroys it |
//! | `handle` | counts references, and destroys a heap with the last |

mod handle;
mod instance;
mod recent;

pub(crate) use handle::Handle;
pub(crate) use instance::{HeapSpec, Instance, METERED_LIMIT};
