//! Reads into GPU memory that the card cannot reach: each piece lands in the pool, and is copied on from there.
//!
//! A peer gets buffers only as it needs them, so the memory that this takes does not depend on the reads' lengths.
//! One that has none and can get none waits in the pool's line, like any other request.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::piece::{PeerId, Piece, ReadId, Sink, Upload};
use super::reads::Reads;
use super::transport::{Transport, removed};
use crate::dma::{self, ALIGNMENT, Buffers, DmaBuf, DmaPool, GetFuture};
use crate::gpu::{DeviceBuf, DeviceInfo, Stream};
use crate::rdma::{Error, RemoteBuf};

/// A piece has a peer's share of the window's bytes, within these bounds.
const MIN_PIECE: usize = 32 << 10;
const MAX_PIECE: usize = 4 << 20;
/// One piece arrives, the next keeps the window full, and the last is being copied.
const PIECES_PER_PEER: usize = 3;
/// After this long in the pool's line, a peer asks for one block instead of a whole piece.
const PATIENCE: Duration = Duration::from_millis(100);

/// A range of a read that has no buffers yet.
struct Waiting {
    read: ReadId,
    from: RemoteBuf,
    upload: Upload,
}

#[derive(Default)]
struct Backlog {
    waiting: VecDeque<Waiting>,
    /// The bytes of the pool that the peer's pieces have.
    held: usize,
    /// The request for the first waiting range's buffer, while the pool has none.
    in_line: Option<InLine>,
}

struct InLine {
    request: GetFuture,
    len: usize,
    since: Instant,
}

struct Copier {
    gpu: &'static DeviceInfo,
    stream: Stream,
    /// The read and the held bytes of each copy on the stream.
    copies: VecDeque<(ReadId, usize)>,
}

pub(super) struct Staging {
    window_bytes: usize,
    /// Only peers that wait for buffers or hold some are here.
    peers: BTreeMap<PeerId, Backlog>,
    copiers: Vec<Copier>,
}

/// A buffer of `len` bytes, or of as many as the pool has.
fn get_up_to(pool: &DmaPool, mut len: usize) -> Result<DmaBuf, dma::Error> {
    loop {
        match pool.get(len) {
            Err(error) if error.is_full() && len > ALIGNMENT => len = (len / 2).next_multiple_of(ALIGNMENT),
            result => return result,
        }
    }
}

/// Like `get_up_to`, and waits in line for up to `timeout`. The reader looks again after a moment, so it needs no waker.
fn poll_buffer(
    line: &mut Option<InLine>,
    pool: &DmaPool,
    len: usize,
    timeout: Duration,
) -> Poll<Result<DmaBuf, dma::Error>> {
    let join = |len: usize, since| InLine { request: pool.get_async(len), len, since };
    let waiter = match line {
        Some(waiter) => waiter,
        None => line.insert(match get_up_to(pool, len) {
            Ok(buf) => return Poll::Ready(Ok(buf)),
            // Where others wait too, buffers come and go, and so a whole piece will come.
            Err(dma::Error::Exhausted { waiting: 1.., .. }) => join(len, Instant::now()),
            Err(_) => join(len.min(ALIGNMENT), Instant::now()),
        }),
    };
    let (waited, poll) =
        (waiter.since.elapsed(), Pin::new(&mut waiter.request).poll(&mut Context::from_waker(Waker::noop())));
    if poll.is_pending() && waited >= timeout {
        return Poll::Ready(Err(dma::Error::TimedOut { len: waiter.len, timeout }));
    } else if poll.is_pending() && waited >= PATIENCE && waiter.len > ALIGNMENT {
        *waiter = join(ALIGNMENT, waiter.since);
    }
    poll
}

impl Staging {
    pub fn new(window_bytes: usize) -> Self {
        Self { window_bytes, peers: BTreeMap::new(), copiers: Vec::new() }
    }

    /// Adds a range that is not empty, which counts as one part of its read.
    pub fn push(&mut self, read: ReadId, from: RemoteBuf, upload: Upload) {
        self.peers.entry(read.peer).or_default().waiting.push_back(Waiting { read, from, upload });
    }

    pub fn is_waiting(&self, peer: PeerId) -> bool {
        self.peers.get(&peer).is_some_and(|backlog| !backlog.waiting.is_empty())
    }

    /// Whether a peer waits for the pool, which no descriptor signals.
    pub fn is_in_line(&self) -> bool {
        self.peers.values().any(|backlog| backlog.in_line.is_some())
    }

    /// The descriptors that signal the end of a copy.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.copiers.iter().map(|copier| copier.stream.as_fd())
    }

    /// Gives buffers to the peers in turn, and returns whether any range moved on.
    pub fn admit(&mut self, transport: &mut Transport, reads: &mut Reads) -> bool {
        let share = (self.window_bytes / self.peers.len().max(1)).clamp(MIN_PIECE, MAX_PIECE);
        let mut has_moved = false;
        loop {
            let mut has_admitted = false;
            for Backlog { waiting, held, in_line } in self.peers.values_mut() {
                let Some(next) = waiting.front_mut() else { continue };
                let (read, pool) = (next.read, next.upload.pinned.pool());
                // However small the pool, a peer that stalls must leave most of it to the others.
                let longest = share.min(pool.max_buffer_len() / 8);
                let len = longest.min(next.upload.to.len());
                let piece = match transport.peer(read.peer).map(|peer| &peer.connection) {
                    Some(_) if *held >= PIECES_PER_PEER * longest => continue,
                    Some(connection) if connection.failure().is_none() && !reads.has_failed(read) => {
                        let buf = match *held {
                            0 => poll_buffer(in_line, pool, len, connection.timeout()),
                            // One of the peer's own buffers will come back.
                            _ => get_up_to(pool, len).map_or(Poll::Pending, |buf| Poll::Ready(Ok(buf))),
                        };
                        let Poll::Ready(buf) = buf else { continue };
                        buf.map_err(|error| {
                            Error::from(error).advising("it is to stage a read into GPU memory")
                        })
                        .and_then(|buf| next.cut(buf, connection.domain()))
                    }
                    ended => Err(ended
                        .and_then(|connection| connection.failure().cloned())
                        .unwrap_or_else(removed)),
                };
                *in_line = None;
                let result = piece.map(|piece| {
                    *held += piece.len().next_multiple_of(ALIGNMENT);
                    reads.add_part(read);
                    transport.push(piece);
                });
                if result.is_err() || next.from.is_empty() {
                    waiting.pop_front();
                    reads.finish(read, result, Buffers::None);
                }
                has_admitted = true;
            }
            if !has_admitted {
                self.peers.retain(|_, backlog| backlog.held > 0 || !backlog.waiting.is_empty());
                return has_moved;
            }
            has_moved = true;
        }
    }

    /// Takes a piece that has come off the network, and starts its copy.
    pub fn upload(
        &mut self,
        read: ReadId,
        buf: Arc<DmaBuf>,
        upload: &Upload,
        result: Result<(), Error>,
        reads: &mut Reads,
    ) {
        let held = upload.to.len().next_multiple_of(ALIGNMENT);
        let started = result.and_then(|()| {
            let copier = self.copier_for(&upload.to)?;
            // A segment keeps the buffer only if the device could not be stopped, and then the piece has failed.
            let buf = Arc::into_inner(buf).ok_or_else(removed)?;
            copier.stream.upload(&upload.pinned, buf, &upload.to);
            copier.copies.push_back((read, held));
            Ok(())
        });
        if started.is_err() {
            release(&mut self.peers, read, held);
            reads.finish(read, started, Buffers::None);
        }
    }

    fn copier_for(&mut self, buf: &DeviceBuf) -> Result<&mut Copier, Error> {
        let gpu = buf.gpu_info();
        let index = self
            .copiers
            .iter()
            .position(|copier| std::ptr::eq(copier.gpu, gpu))
            .unwrap_or(self.copiers.len());
        if index == self.copiers.len() {
            let stream = buf.open_gpu()?.stream()?;
            stream.completion_fd()?;
            self.copiers.push(Copier { gpu, stream, copies: VecDeque::new() });
        }
        Ok(&mut self.copiers[index])
    }

    /// Takes the copies that are done, and returns whether there was any.
    pub fn reap(&mut self, reads: &mut Reads) -> bool {
        let mut has_any = false;
        for Copier { stream, copies, .. } in &mut self.copiers {
            while let Some(done) = stream.poll() {
                let (read, held) = copies.pop_front().expect("the stream has the same copies");
                release(&mut self.peers, read, held);
                reads.finish(read, done.result.map(drop).map_err(Into::into), Buffers::None);
                has_any = true;
            }
        }
        has_any
    }
}

fn release(peers: &mut BTreeMap<PeerId, Backlog>, read: ReadId, held: usize) {
    peers.get_mut(&read.peer).expect("a peer stays while it holds buffers").held -= held;
}

impl Waiting {
    /// Makes a piece of the start of the range, as long as the buffer.
    fn cut(&mut self, buf: DmaBuf, domain: &crate::rdma::Domain) -> Result<Piece, Error> {
        let len = buf.len();
        let upload = Box::new(Upload { to: self.upload.to.slice(..len)?, ..self.upload.clone() });
        let piece = Piece::into_host(self.read, self.from, domain, buf, |buf| Sink::Staged(buf, upload));
        (self.from, self.upload.to) = (self.from.slice(len as u64..)?, self.upload.to.slice(len..)?);
        piece.map_err(|(error, _)| error)
    }
}
