//! The reader's public face: what can be pushed, and the ways to wait.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::PeerConnection;
use super::events::Events;
use super::piece::{PeerId, Piece, Sink};
use super::reads::{ReadCompletion, Reads};
use super::transport::{STALL_TIME, Transport};
#[cfg(feature = "gpu")]
use super::{piece::Upload, staging::Staging};
use crate::dma::{Buffers, DmaBuf, Generation};
#[cfg(feature = "gpu")]
use crate::gpu::{DeviceBuf, PinnedPool};
use crate::rdma::completion_fd::CompletionFd;
use crate::rdma::dc::{DcAddress, DcPath};
use crate::rdma::{Connection, Domain, Error, ForeignBuf, Refused, RemoteBuf, sleep};

/// The most rounds of work in one poll of an event loop, which has other things to do too.
const ROUNDS_PER_POLL: usize = 16;

/// Pulls large data from many connections, without flooding the network or this host.
///
/// A read is cut into segments, and only a window of them is in flight over all peers, who take
/// turns. The window stays full from one read to the next. A peer that stalls gives its places in the
/// window up, and one that fails takes only its own reads with it. Each peer's reads finish in order.
///
/// ```no_run
/// # use megablock::rdma::{Connection, Reader, RemoteBuf};
/// # fn pull(offers: Vec<(Connection, RemoteBuf)>, pool: megablock::dma::DmaPool) -> Result<(), Box<dyn std::error::Error>> {
/// let mut reader = Reader::builder().build()?;
/// for (connection, remote) in offers {
///     let peer = reader.add(connection);
///     reader.push(peer, pool.get(1 << 20)?, remote, 0);
/// }
/// while let Some(done) = reader.wait() {
///     println!("{:?} gave {} bytes", done.peer, done.result?);
/// }
/// # Ok(()) }
/// ```
pub struct Reader {
    transport: Transport,
    #[cfg(feature = "gpu")]
    staging: Staging,
    reads: Reads,
    completion_fd: OnceLock<CompletionFd>,
    events: Events,
    generation: Generation,
}

impl Reader {
    pub(super) fn new(window: usize, segment: usize) -> Self {
        Self {
            transport: Transport::new(window, segment),
            #[cfg(feature = "gpu")]
            staging: Staging::new(window.saturating_mul(segment)),
            reads: Reads::default(),
            completion_fd: OnceLock::new(),
            events: Events::new(),
            generation: Generation::current(),
        }
    }

    /// Takes a connection over.
    #[must_use]
    pub fn add(&mut self, connection: Connection) -> PeerId {
        self.wake();
        self.transport.insert(connection, None)
    }

    /// Like `add`, but reads go to the peer's [`DcTarget`](crate::rdma::DcTarget), through a pool of up
    /// to 64 initiators that all such peers share. **DC has not run on real hardware.**
    ///
    /// # Errors
    ///
    /// Unless the connection is on an mlx5 device, and has the port and the path of the other such peers.
    /// The connection then comes back, and `add` can take it.
    pub fn add_dc(
        &mut self,
        connection: Connection,
        target: DcAddress,
        path: DcPath,
    ) -> Result<PeerId, Box<Refused<Connection>>> {
        self.wake();
        match self.transport.dc_route(&connection, target, path) {
            Ok(route) => Ok(self.transport.insert(connection, Some(route))),
            Err(error) => Err(Box::new(Refused { error, buffer: Some(connection) })),
        }
    }

    /// A peer's connection, for messages and grants. Their completions stay with the connection.
    pub fn connection(&mut self, peer: PeerId) -> Option<PeerConnection<'_>> {
        let readers_fd = self.completion_fd.get().filter(|_| !self.generation.is_inherited());
        self.transport.peer_mut(peer).map(|peer| PeerConnection(&mut peer.connection, readers_fd))
    }

    /// The bytes that have arrived from a peer so far, counted by segment.
    #[must_use]
    pub fn bytes_read(&self, peer: PeerId) -> u64 {
        self.transport.peer(peer).map_or(0, |peer| peer.bytes)
    }

    /// Gives a connection back. If it still has reads, it is ended first, and they fail.
    pub fn remove(&mut self, id: PeerId) -> Option<Connection> {
        #[cfg(feature = "gpu")]
        let has_reads = self.staging.is_waiting(id);
        #[cfg(not(feature = "gpu"))]
        let has_reads = false;
        let connection = self.transport.remove(id, has_reads)?;
        self.own_fd().inspect(|fd| fd.unwatch(connection.fds()));
        self.take_pieces();
        self.wake();
        Some(connection)
    }

    /// The number of reads that were pushed and whose completions have not been taken.
    #[must_use]
    pub fn pending(&self) -> usize {
        self.reads.pending()
    }

    fn domain_of(&self, id: PeerId) -> Result<&Domain, Error> {
        let peer = self
            .transport
            .peer(id)
            .ok_or_else(|| Error::invalid("read", "that peer is not this reader's"))?;
        Ok(peer.connection.domain())
    }

    /// Fills `buf` from the start of a peer's range. It starts at the next poll or wait, and gives
    /// one completion, with `tag`, even if it is invalid.
    pub fn push(&mut self, id: PeerId, buf: DmaBuf, from: RemoteBuf, tag: u64) {
        let piece = match self.domain_of(id) {
            Ok(domain) => Piece::into_host(self.reads.next_id(id), from, domain, buf, Sink::Host),
            Err(error) => Err((error, buf)),
        };
        match piece {
            Ok(piece) => self.push_whole(piece, tag),
            Err((error, buf)) => self.reads.refuse(id, tag, error, buf.into()),
        }
    }

    /// Like `push`, into another device's memory. It is never staged.
    pub fn push_foreign(&mut self, id: PeerId, buf: &ForeignBuf, from: RemoteBuf, tag: u64) {
        match self
            .domain_of(id)
            .and_then(|domain| Piece::into_foreign(self.reads.next_id(id), from, domain, buf))
        {
            Ok(piece) => self.push_whole(piece, tag),
            Err(error) => self.reads.refuse(id, tag, error, Buffers::None),
        }
    }

    fn push_whole(&mut self, piece: Piece, tag: u64) {
        self.reads.add(ReadCompletion::new(piece.read.peer, tag, Ok(piece.len())), 1);
        self.transport.push(piece);
    }

    /// Like `push`, into GPU memory: by dma-buf where the card and the GPU can, and otherwise staged through
    /// `pinned`, which is the endpoint's pool. The completion says how much was [staged](ReadCompletion::staged),
    /// and why. **The dma-buf route has not run on real hardware.**
    ///
    /// The first read into an allocation registers all of its whole pages, until it is freed. A read does not wait
    /// for your kernels, and those that you launch after its completion see its bytes.
    #[cfg(feature = "gpu")]
    #[doc(alias = "GPUDirect")]
    pub fn push_gpu(&mut self, id: PeerId, pinned: &PinnedPool, buf: &DeviceBuf, from: RemoteBuf, tag: u64) {
        if let Err(error) = self.try_push_gpu(id, pinned, buf, from, tag) {
            self.reads.refuse(id, tag, error, Buffers::None);
        }
    }

    #[cfg(feature = "gpu")]
    fn try_push_gpu(
        &mut self,
        id: PeerId,
        pinned: &PinnedPool,
        buf: &DeviceBuf,
        from: RemoteBuf,
        tag: u64,
    ) -> Result<(), Error> {
        use super::gpu_pages::{Reach, outside_whole_pages, reach};
        let (domain, read, len) = (self.domain_of(id)?, self.reads.next_id(id), buf.len());
        let from = from.slice(0..len as u64)?;
        domain.pd().device.libraries.check_process()?;
        buf.check_usable()?;
        if !domain.pool().is_same(pinned.pool()) {
            return Err(Error::invalid(
                "stage a read",
                "the pinned pool is not the endpoint's; pin that one",
            ));
        }
        let (Reach { range, address, key }, refusal) = match reach(domain, buf) {
            Ok(reach) => (reach, None),
            Err(error) => (Reach { range: 0..0, address: 0, key: 0 }, Some(error)),
        };
        let part = |range: std::ops::Range<usize>| {
            Ok::<_, Error>((from.slice(range.start as u64..range.end as u64)?, buf.slice(range)?))
        };
        let (direct, ends) = (part(range.clone())?, [part(0..range.start)?, part(range.end..len)?]);
        let ends = Vec::from_iter(ends.into_iter().filter(|(from, _)| !from.is_empty()));
        let staged_cause = (!ends.is_empty()).then(|| refusal.unwrap_or_else(outside_whole_pages));
        let completion = ReadCompletion {
            staged: len - range.len(),
            staged_cause,
            ..ReadCompletion::new(id, tag, Ok(len))
        };
        self.reads.add(completion, 1 + ends.len());
        // An empty piece finishes at once.
        self.transport.push(Piece {
            read,
            from: direct.0,
            address,
            key,
            sink: Sink::Gpu(Arc::new(direct.1)),
        });
        ends.into_iter()
            .for_each(|(from, to)| self.staging.push(read, from, Upload { pinned: pinned.clone(), to }));
        Ok(())
    }

    /// Moves the reads on, and takes a completion if one is ready.
    #[must_use = "the operation may have failed"]
    pub fn poll(&mut self) -> Option<ReadCompletion> {
        let Some(fd) = self.completion_fd.get().filter(|_| !self.generation.is_inherited()) else {
            return self.wait_timeout(Duration::ZERO);
        };
        if !self.reads.has_done() {
            self.events.attend(fd, &mut self.transport);
            let is_settled = (0..ROUNDS_PER_POLL).any(|_| !self.drive(false));
            match self.own_fd() {
                Some(fd) if is_settled => {
                    self.events.rest(fd, &self.transport, self.copy_fds(), self.longest_sleep())
                }
                _ => self.wake(),
            }
        }
        self.reads.take()
    }

    /// Takes a completion that an earlier call has collected, and starts nothing.
    #[must_use = "the operation may have failed"]
    pub fn take_ready(&mut self) -> Option<ReadCompletion> {
        self.reads.take()
    }

    /// Sleeps until there is a completion. It gives `None` only when nothing is pending.
    #[must_use = "the operation may have failed"]
    pub fn wait(&mut self) -> Option<ReadCompletion> {
        self.wait_timeout(Duration::MAX)
    }

    /// Like `wait`, and also gives `None` after `timeout`. The READs in flight then go on.
    #[must_use = "the operation may have failed"]
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<ReadCompletion> {
        let (start, mut is_prepared) = (Instant::now(), false);
        loop {
            let has_moved = self.drive(is_prepared);
            if self.reads.has_done() || self.pending() == 0 || start.elapsed() >= timeout {
                self.wake();
                return self.reads.take();
            } else if is_prepared && !has_moved {
                let longest = self.longest_sleep();
                let ticks = self.transport.active_connections().map(Connection::tick);
                let fds = self.transport.active_connections().flat_map(Connection::fds);
                sleep(
                    fds.chain(self.transport.dc_fd()).chain(self.copy_fds()),
                    ticks.fold(timeout.saturating_sub(start.elapsed()).min(longest), Duration::min),
                );
            }
            is_prepared = !has_moved && !is_prepared;
        }
    }

    /// A descriptor for an event loop. When it is readable, and after pushing, call [`poll`](Self::poll) until that
    /// gives `None`. It may be readable for nothing.
    ///
    /// It covers all of the peers' connections, whose keepalives then run too. After a poll, their `take_ready`
    /// has the completions of their own requests.
    ///
    /// # Errors
    ///
    /// If there is no descriptor left.
    pub fn completion_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        CompletionFd::get_or_make(&self.completion_fd, [])
    }

    /// A forked child shares the descriptor, and must leave it to its parent.
    fn own_fd(&self) -> Option<&CompletionFd> {
        self.completion_fd.get().filter(|_| !self.generation.is_inherited())
    }

    fn wake(&self) {
        self.own_fd().inspect(|fd| fd.wake());
    }

    fn longest_sleep(&self) -> Duration {
        #[cfg(feature = "gpu")]
        if self.staging.is_in_line() {
            return super::events::MOMENT;
        }
        if self.transport.has_competition() { STALL_TIME } else { Duration::MAX }
    }

    fn copy_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        #[cfg(feature = "gpu")]
        return self.staging.fds();
        #[cfg(not(feature = "gpu"))]
        std::iter::empty()
    }

    /// Returns whether any segment or copy finished or started.
    fn drive(&mut self, prepares_to_sleep: bool) -> bool {
        let has_moved = self.transport.reap(prepares_to_sleep) | self.take_pieces();
        #[cfg(feature = "gpu")]
        let has_moved = has_moved
            | self.staging.reap(&mut self.reads)
            | self.staging.admit(&mut self.transport, &mut self.reads);
        has_moved | self.transport.post()
    }

    /// Passes on the pieces that have come off the network, and returns whether there was any.
    fn take_pieces(&mut self) -> bool {
        let mut has_any = false;
        while let Some((Piece { read, sink, .. }, result)) = self.transport.take_finished() {
            match sink {
                // If the device could not be stopped, a leaked segment still holds the buffer, and none is returned.
                Sink::Host(buf) => self.reads.finish(
                    read,
                    result,
                    Arc::into_inner(buf).map(Buffers::One).unwrap_or_default(),
                ),
                #[cfg(feature = "gpu")]
                Sink::Staged(buf, upload) => self.staging.upload(read, buf, &upload, result, &mut self.reads),
                _ => self.reads.finish(read, result, Buffers::None),
            }
            has_any = true;
        }
        has_any
    }
}

/// The descriptor of [`Reader::completion_fd`]. It panics where that would fail, so call that first to be safe.
impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completion_fd().unwrap_or_else(|error| panic!("{error}"))
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader")
            .field("peers", &self.transport.peers().count())
            .field("pending", &self.pending())
            .finish()
    }
}
