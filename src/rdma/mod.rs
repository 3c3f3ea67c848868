//! RDMA in safe Rust: pool memory that is registered once, reliable connections, and flow control.
//!
//! **This module has run only on Soft-RoCE so far**, not on an RDMA card.
//!
//! ```no_run
//! use megablock::dma::DmaPool;
//! use megablock::rdma::{Endpoint, RemoteBuf, Request};
//!
//! let pool = DmaPool::builder().lock(false).build()?;
//! // The peer has granted a buffer, and sends its descriptor.
//! let receives = [pool.get(RemoteBuf::ENCODED_LEN)?];
//! let mut connection = Endpoint::new(&pool)?.connect_receiving("192.0.2.1:7471", b"hello", receives)?;
//! let message = connection.wait().ok_or("idle")?.into_buffer()?;
//! let remote = RemoteBuf::from_bytes(&message)?;
//!
//! connection.push(Request::read(pool.get(4096)?, remote));
//! let data = connection.wait().ok_or("idle")?.into_buffer()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An [`Endpoint`] makes [`Connection`]s. A peer can reach only what has a [`Grant`]. A [`Reader`]
//! pulls from many connections at once. RDMA traffic is neither authenticated nor encrypted.

mod abi;
mod access;
mod cm;
mod completion_fd;
#[cfg(test)]
mod conformance;
mod connecting;
mod connection;
mod connection_grant;
mod connection_state;
mod cq;
mod dc;
mod device;
mod domain;
mod endpoint;
mod error;
mod flow;
mod foreign;
mod grant;
mod library;
mod listener;
mod mr;
mod operation;
mod ordering;
#[cfg(megablock_pretend)]
mod pretend;
mod queue_pair;
mod raw;
mod remote;
mod request;
mod settings;
mod window;

pub use access::Access;
pub use connecting::Connecting;
pub use connection::Connection;
pub use dc::{DcAddress, DcPath, DcTarget};
pub use device::{DeviceInfo, PortInfo, devices};
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use error::{Error, ErrorKind};
#[cfg(feature = "tokio")]
pub use flow::{AsyncConnection, AsyncReader};
pub use flow::{PeerConnection, PeerId, ReadCompletion, Reader, ReaderBuilder};
pub use foreign::ForeignBuf;
pub use grant::{Grant, Refused};
pub use listener::{Incoming, Listener};
pub use remote::RemoteBuf;
pub use request::{Completion, Request};
pub use settings::EndpointBuilder;
#[allow(unused_imports, reason = "for the layers above, which may be off")]
pub(crate) use {completion_fd::sleep, grant::from_refused, mr::Mr};

crate::event_loop::raw_fd::raw_fd_from_as_fd!(Connecting, Connection, Listener, Reader);
