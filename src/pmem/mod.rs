//! Durable remote writes: once one is acknowledged, it survives the server's loss of power.
//!
//! **This module has run only on Soft-RoCE and emulated persistent memory so far.**
//!
//! ```no_run
//! use megablock::pmem::{Client, Server, Target};
//!
//! let server = Server::builder().start(Target::open("/dev/dax0.0")?, "192.0.2.1:7471")?;
//!
//! let mut client = Client::connect("192.0.2.1:7471")?;
//! client.push_write(4096, b"a record")?;
//! client.commit(0, 4104)?; // Durable on return, and never before the record.
//! # Ok::<(), megablock::pmem::Error>(())
//! ```
//!
//! The target holds the user's bytes and nothing else. RDMA traffic is neither authenticated nor
//! encrypted: whoever can connect can read and write all of it.

// `wire`, `session`, `persist` and `protocol` are the protocol. They touch neither a device nor the
// network, so `model` can run them on memory that loses power.
mod acceptor;
mod client;
mod cpu;
mod error;
mod link;
mod mapping;
#[cfg(any(test, fuzzing))]
pub(crate) mod model;
mod persist;
mod protocol;
#[cfg(feature = "cli")]
pub(crate) mod regions;
mod server;
mod session;
mod target;
mod wire;
mod worker;

pub use client::{Client, ClientBuilder, Ticket};
pub use error::{Error, ErrorKind};
pub use server::{Server, ServerBuilder};
pub use target::{Target, TargetKind, TargetOptions};
pub use wire::Method;
