//! Queued and batched I/O.
//!
//! Each file uses only those before it: `request`, `memlock`, `fixed`, `ring`, `workers`, `scheduler`,
//! `builder`; and for tokio, `sync_order`, `dispatcher`, `async_queue`.

#[cfg(feature = "tokio")]
mod async_queue;
mod builder;
#[cfg(feature = "tokio")]
mod dispatcher;
mod fixed;
mod memlock;
mod request;
mod ring;
mod scheduler;
#[cfg(feature = "tokio")]
mod sync_order;
mod workers;

#[cfg(feature = "tokio")]
pub use async_queue::{AsyncQueue, RunFuture};
pub use builder::QueueBuilder;
pub use request::{Completion, Request};
pub use scheduler::Queue;
