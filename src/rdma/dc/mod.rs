//! The Dynamically Connected transport of mlx5 devices. None of it has run on such a device.
//!
//! A few initiators read from any number of targets. Each peer still has a reliable connection,
//! which carries its address and tells when it dies.

mod initiator_pool;
mod initiators;
mod port;
mod target;

pub(super) use initiators::{Initiators, Route};
pub use port::DcPath;
pub use target::{DcAddress, DcTarget};
