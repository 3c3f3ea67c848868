//! The units of a reader's work. A *read* is what the user pushes. It has one or more *pieces*, each of which
//! lands in one registered range, and a piece is cut into *segments*, each of which is one READ.

use std::ops::Range;
use std::sync::Arc;

use crate::dma::DmaBuf;
#[cfg(feature = "gpu")]
use crate::gpu::{DeviceBuf, PinnedPool};
use crate::rdma::abi::Sge;
use crate::rdma::request::{Memory, Owner, Verb};
use crate::rdma::{Domain, Error, ForeignBuf, RemoteBuf, Request};

/// A connection of a [`Reader`](super::Reader).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId {
    pub(super) serial: u64,
    pub(super) slot: usize,
}

/// A peer's reads are numbered in the order in which they were pushed.
#[derive(Clone, Copy)]
pub(super) struct ReadId {
    pub peer: PeerId,
    pub number: u64,
}

/// The memory that a piece lands in. Each segment holds it too, for as long as the device may write.
pub(super) enum Sink {
    Host(Arc<DmaBuf>),
    Foreign(Arc<ForeignBuf>),
    /// On iWARP each segment is registered again, which needs the dma-buf itself.
    ForeignOnIwarp(ForeignBuf),
    #[cfg(feature = "gpu")]
    Gpu(Arc<DeviceBuf>),
    /// A buffer whose bytes are then copied to the GPU.
    #[cfg(feature = "gpu")]
    Staged(Arc<DmaBuf>, Box<Upload>),
}

/// Where staged bytes go.
#[cfg(feature = "gpu")]
#[derive(Clone)]
pub(super) struct Upload {
    pub pinned: PinnedPool,
    pub to: DeviceBuf,
}

pub(super) struct Piece {
    pub read: ReadId,
    pub from: RemoteBuf,
    /// The sink's address and `lkey`.
    pub address: u64,
    pub key: u32,
    pub sink: Sink,
}

impl Piece {
    /// Gives the buffer back if it is of another pool, or longer than the peer's range.
    pub fn into_host(
        read: ReadId,
        from: RemoteBuf,
        domain: &Domain,
        mut buf: DmaBuf,
        sink: impl FnOnce(Arc<DmaBuf>) -> Sink,
    ) -> Result<Self, (Error, DmaBuf)> {
        match from.slice(0..buf.len() as u64).and_then(|from| Ok((from, domain.key(&buf)?.local))) {
            Ok((from, key)) => {
                Ok(Self { read, from, address: buf.as_mut_ptr() as u64, key, sink: sink(Arc::new(buf)) })
            }
            Err(error) => Err((error, buf)),
        }
    }

    pub fn into_foreign(
        read: ReadId,
        from: RemoteBuf,
        domain: &Domain,
        buf: &ForeignBuf,
    ) -> Result<Self, Error> {
        let (from, Sge { addr: address, lkey: key, .. }) =
            (from.slice(0..buf.len() as u64)?, buf.sge(domain)?);
        let sink = if domain.device().is_iwarp {
            Sink::ForeignOnIwarp(buf.clone())
        } else {
            Sink::Foreign(Arc::new(buf.clone()))
        };
        Ok(Self { read, from, address, key, sink })
    }

    pub fn len(&self) -> usize {
        self.from.len() as usize
    }

    /// The READ of a range of the piece.
    pub fn segment(&self, range: Range<usize>) -> Request {
        const CHECKED: &str = "the scheduler stays within the piece";
        let from = self.from.slice(range.start as u64..range.end as u64).expect(CHECKED);
        let part =
            Sge { addr: self.address + range.start as u64, length: range.len() as u32, lkey: self.key };
        let memory = match &self.sink {
            Sink::Host(buf) => Memory::Part(Arc::clone(buf) as _, part),
            Sink::Foreign(buf) => Memory::Part(Arc::clone(buf) as _, part),
            Sink::ForeignOnIwarp(buf) => Memory::Foreign(buf.slice(range).expect(CHECKED)),
            #[cfg(feature = "gpu")]
            Sink::Gpu(buf) => Memory::Part(Arc::clone(buf) as _, part),
            #[cfg(feature = "gpu")]
            Sink::Staged(buf, _) => Memory::Part(Arc::clone(buf) as _, part),
        };
        Request::new(Verb::Read(from), memory, Owner::Reader)
    }
}
