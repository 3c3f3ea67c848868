//! Ties the queues of the I/O layers to event loops: `driver` for tokio, and `raw_fd` for any other.

#[cfg(feature = "tokio")]
pub(crate) mod driver;
pub(crate) mod raw_fd;
