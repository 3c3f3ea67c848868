//! A reader's connections: posts the segments that the scheduler chooses, and puts them back together as pieces.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::piece::{PeerId, Piece};
use super::scheduler::{Finished, Scheduler, Segment};
use crate::rdma::dc::{DcAddress, DcPath, Initiators, Route};
use crate::rdma::{Connection, Error, ErrorKind};

/// A peer has stalled once none of its READs has finished for this long, plus the time that their bytes would
/// take at `SLOWEST_RATE`. A congested network must not look like that, or the window would no longer protect it.
pub(super) const STALL_TIME: Duration = Duration::from_millis(100);
/// In bytes a second.
const SLOWEST_RATE: f64 = 10e6;

pub(super) struct Peer {
    pub id: PeerId,
    /// It comes before the pieces, so that a drop stops the device first.
    pub connection: Connection,
    /// Whether the reader's descriptor covers the connection's.
    pub is_watched: bool,
    pub bytes: u64,
    route: Option<Route>,
    /// The unfinished pieces, oldest first. The first one's number is `retired`.
    pieces: VecDeque<Piece>,
    retired: u64,
    in_flight: usize,
    bytes_in_flight: usize,
    /// When a check first found that nothing had finished since the one before.
    quiet_since: Option<Instant>,
    failure: Option<Error>,
}

pub(super) struct Transport {
    scheduler: Scheduler,
    segment: usize,
    initiators: Option<Initiators>,
    peers: Vec<Option<Peer>>,
    /// The peers that have segments in flight.
    active: BTreeSet<usize>,
    finished: VecDeque<(Piece, Result<(), Error>)>,
}

pub(super) fn removed() -> Error {
    Error::new(ErrorKind::Disconnected, "read", "the peer was removed")
}

impl Transport {
    pub fn new(window: usize, segment: usize) -> Self {
        let (peers, active, finished) = Default::default();
        Self { scheduler: Scheduler::new(window), segment, initiators: None, peers, active, finished }
    }

    pub fn dc_route(
        &mut self,
        connection: &Connection,
        target: DcAddress,
        path: DcPath,
    ) -> Result<Route, Error> {
        let initiators = self.initiators.take().map_or_else(|| Initiators::new(connection, path), Ok)?;
        self.initiators.insert(initiators).route(connection, target, path)
    }

    pub fn insert(&mut self, connection: Connection, route: Option<Route>) -> PeerId {
        // Counted over all readers, so that no reader takes another's id for one of its own.
        static PEERS: AtomicU64 = AtomicU64::new(0);
        let slot = self.peers.iter().position(Option::is_none).unwrap_or(self.peers.len());
        let id = PeerId { serial: PEERS.fetch_add(1, Relaxed), slot };
        self.peers.resize_with(self.peers.len().max(slot + 1), || None);
        self.scheduler.open(slot, self.segment.min(connection.max_message()));
        self.peers[slot] = Some(Peer {
            id,
            connection,
            is_watched: false,
            bytes: 0,
            route,
            pieces: VecDeque::new(),
            retired: 0,
            in_flight: 0,
            bytes_in_flight: 0,
            quiet_since: None,
            failure: None,
        });
        id
    }

    pub fn peer(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id.slot)?.as_ref().filter(|peer| peer.id == id)
    }

    pub fn peer_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id.slot)?.as_mut().filter(|peer| peer.id == id)
    }

    pub fn peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().flatten()
    }

    pub fn peers_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.iter_mut().flatten()
    }

    /// The connections that have segments in flight.
    pub fn active_connections(&self) -> impl Iterator<Item = &Connection> {
        self.active.iter().flat_map(|&slot| &self.peers[slot]).map(|peer| &peer.connection)
    }

    pub fn dc_fd(&self) -> Option<BorrowedFd<'_>> {
        self.initiators.as_ref().map(Initiators::fd)
    }

    /// Ends the connection first if it has pieces, or if `has_reads`.
    pub fn remove(&mut self, id: PeerId, has_reads: bool) -> Option<Connection> {
        let peer = self.peer_mut(id)?;
        if has_reads || !peer.pieces.is_empty() {
            peer.connection.disconnect();
            peer.failure = peer.connection.failure().cloned();
            let error = peer.failure.clone()?;
            self.initiators.iter_mut().for_each(|initiators| initiators.cancel(id.slot, &error));
        }
        self.scheduler.close(id.slot);
        self.collect();
        self.peers[id.slot].take().map(|peer| peer.connection)
    }

    pub fn push(&mut self, piece: Piece) {
        let (id, len) = (piece.read.peer, piece.len());
        match self.peer_mut(id) {
            Some(peer) => {
                peer.pieces.push_back(piece);
                self.scheduler.push(id.slot, len);
            }
            None => self.finished.push_back((piece, Err(removed()))),
        }
    }

    pub fn take_finished(&mut self) -> Option<(Piece, Result<(), Error>)> {
        self.finished.pop_front()
    }

    fn for_each_active(&mut self, mut step: impl FnMut(&mut Peer)) {
        self.active.iter().for_each(|&slot| self.peers[slot].iter_mut().for_each(&mut step));
    }

    /// Collects what is done, and returns whether any segment was. `arms` also readies the descriptors for a sleep.
    pub fn reap(&mut self, arms: bool) -> bool {
        let step = if arms { Connection::prepare_to_sleep } else { Connection::drive };
        self.for_each_active(|peer| step(&mut peer.connection));
        self.initiators.iter_mut().for_each(|initiators| initiators.drive(arms));
        self.collect()
    }

    /// Readies the DC initiators' descriptor alone for a sleep.
    pub fn arm_dc(&mut self) {
        self.initiators.iter_mut().for_each(|initiators| initiators.drive(true));
    }

    /// Fills the window, and returns whether any segment started.
    pub fn post(&mut self) -> bool {
        if self.has_competition() {
            self.find_stalls(Instant::now());
        }
        let mut has_any = false;
        while let Some(segment) = self.scheduler.next() {
            self.start(segment);
            has_any = true;
        }
        self.for_each_active(|peer| peer.connection.submit());
        self.initiators.iter_mut().for_each(Initiators::submit);
        has_any
    }

    /// Whether one peer's stall could hold another up, so that the caller must come back within `STALL_TIME`.
    pub fn has_competition(&self) -> bool {
        self.scheduler.has_competition()
    }

    fn find_stalls(&mut self, now: Instant) {
        for &slot in &self.active {
            let Some(peer) = &mut self.peers[slot] else { continue };
            let quiet = now - *peer.quiet_since.get_or_insert(now);
            if quiet >= STALL_TIME
                && (quiet - STALL_TIME).as_secs_f64() * SLOWEST_RATE >= peer.bytes_in_flight as f64
            {
                self.scheduler.stall(slot);
            }
        }
    }

    fn start(&mut self, Segment { peer: slot, request, range }: Segment) {
        let peer = self.peers[slot].as_mut().expect("a peer that is removed has nothing to issue");
        (peer.in_flight, peer.bytes_in_flight) = (peer.in_flight + 1, peer.bytes_in_flight + range.len());
        let read = peer.pieces[(request - peer.retired) as usize].segment(range).tag(request);
        match peer.route.as_ref().zip(self.initiators.as_mut()) {
            Some((route, initiators)) => initiators.push(slot, route, read),
            None => peer.connection.push(read),
        }
        self.active.insert(slot);
    }

    /// Takes the segments that are done, and then the pieces. Returns whether there was any segment.
    fn collect(&mut self) -> bool {
        let mut has_any = false;
        self.active.retain(|&slot| {
            let Some(peer) = &mut self.peers[slot] else { return false };
            if let Some((initiators, error)) = self.initiators.as_mut().zip(peer.connection.failure()) {
                initiators.cancel(slot, error);
            }
            while let Some(done) =
                peer.connection.take_reader_completion().or_else(|| self.initiators.as_mut()?.take(slot))
            {
                self.scheduler.complete(slot, done.tag, done.result.is_ok());
                let len = done.result.unwrap_or_else(|error| {
                    peer.failure.get_or_insert(error);
                    0
                });
                (peer.bytes, peer.bytes_in_flight) = (peer.bytes + len as u64, peer.bytes_in_flight - len);
                (peer.in_flight, peer.quiet_since, has_any) = (peer.in_flight - 1, None, true);
            }
            peer.in_flight > 0
        });
        while let Some(Finished { peer: slot, is_whole }) = self.scheduler.take_finished() {
            let peer = self.peers[slot].as_mut().expect("a peer is removed only after its pieces");
            let piece = peer.pieces.pop_front().expect("the scheduler has the same pieces");
            peer.retired += 1;
            let result = if is_whole { Ok(()) } else { Err(peer.failure.clone().unwrap_or_else(removed)) };
            self.finished.push_back((piece, result));
        }
        has_any
    }
}
