//! Both sides of `megablock rdma-fc`. It is no part of the API.
//!
//! A client greets, and sends an `Offer` of 1 MiB. The server reads that again and again. Meanwhile it
//! sends `Notice`s, since a device answers for its process even when that has stopped.
#![allow(missing_docs, reason = "only the command uses it")]
#![cfg_attr(fuzzing, allow(dead_code, unused_imports, reason = "only the parsers are fuzzed"))]

mod client;
mod server;
pub mod wire;

use std::net::SocketAddr;
use std::time::Duration;

pub use client::offer;
pub use server::{Serving, serve};

use super::{DcPath, Endpoint, EndpointBuilder, Error};
use crate::dma::DmaPool;

/// What one iteration reads from one connection.
const LEN: usize = 1 << 20;

pub struct Common<'a> {
    pub endpoint: EndpointBuilder,
    pub connections: usize,
    pub dc: Option<DcPath>,
    /// How long a peer may be silent.
    pub patience: Duration,
    /// The logger. Its arguments are the verbosity that a line needs, and the line.
    pub log: &'a dyn Fn(u8, &str),
}

/// What became of one connection.
#[derive(Default)]
pub struct Outcome {
    pub peer: Option<SocketAddr>,
    pub bytes: u64,
    /// The bytes that this connection had moved when the first connection finished.
    pub bytes_at_first_finish: u64,
    pub time: Duration,
    pub error: Option<String>,
}

impl Common<'_> {
    /// Makes an endpoint whose pool has `buffers` buffers of `LEN` per connection, and room for
    /// messages.
    fn endpoint(&self, buffers: usize) -> Result<Endpoint, Error> {
        let capacity = self.connections * (buffers * LEN + (64 << 10)) + LEN;
        let pool = DmaPool::builder().capacity(capacity).lock(false).build()?;
        self.endpoint.clone().timeout(self.patience).build(&pool)
    }
}

fn message(pool: &DmaPool, bytes: &[u8]) -> Result<super::Request, Error> {
    let mut buf = pool.get(bytes.len())?;
    buf.copy_from_slice(bytes);
    Ok(super::Request::send(buf))
}
