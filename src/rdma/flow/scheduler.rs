//! Which READ to post next. It is a pure state machine: it has no clock and makes no call.
//!
//! Peers take turns, one segment each. A peer holds at most its share of the window, and while
//! there are other peers never all of it. The READs of a peer that has stalled leave the window, and that
//! peer gets no more until one of them finishes.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub peer: usize,
    /// The number that `push` gave.
    pub request: u64,
    pub range: Range<usize>,
}

/// A request that has no segment left to issue or in flight.
pub(super) struct Finished {
    pub peer: usize,
    /// Whether every byte was read.
    pub is_whole: bool,
}

struct Job {
    len: usize,
    issued: usize,
    in_flight: usize,
    has_failed: bool,
}

#[derive(Default)]
struct Peer {
    /// The unfinished requests, oldest first. The first one's number is `retired`.
    jobs: VecDeque<Job>,
    retired: u64,
    /// How many of `jobs` have nothing left to issue.
    issued: usize,
    in_flight: usize,
    segment: usize,
    is_open: bool,
    is_stalled: bool,
}

pub(super) struct Scheduler {
    window: usize,
    /// Without those of stalled peers.
    in_flight: usize,
    peers: Vec<Peer>,
    /// The peers that have something to issue, the next one first.
    turns: VecDeque<usize>,
    open: usize,
    /// The peers that have something to issue or in flight.
    busy: usize,
    finished: VecDeque<Finished>,
}

impl Scheduler {
    pub fn new(window: usize) -> Self {
        Self {
            window,
            in_flight: 0,
            peers: Vec::new(),
            turns: VecDeque::new(),
            open: 0,
            busy: 0,
            finished: VecDeque::new(),
        }
    }

    /// Opens a peer, whose segments have at most this length. Its number is new, or that of a closed
    /// peer that has no request left.
    pub fn open(&mut self, peer: usize, segment: usize) {
        self.peers.resize_with(self.peers.len().max(peer + 1), Peer::default);
        self.peers[peer] = Peer { segment, is_open: true, ..Peer::default() };
        self.open += 1;
    }

    /// A peer's requests are numbered from 0, and finish in that order.
    pub fn push(&mut self, number: usize, len: usize) {
        let peer = &mut self.peers[number];
        self.busy += usize::from(peer.jobs.is_empty());
        let was_waiting = peer.issued < peer.jobs.len();
        peer.jobs.push_back(Job {
            len,
            issued: if peer.is_open { 0 } else { len },
            in_flight: 0,
            has_failed: !peer.is_open,
        });
        if !was_waiting && peer.skip_issued() {
            self.turns.push_back(number);
        }
        self.retire(number);
    }

    fn share(&self) -> usize {
        let most = if self.open > 1 { self.window - 1 } else { self.window };
        self.window.div_ceil(self.busy.max(1)).min(most).max(1)
    }

    pub fn next(&mut self) -> Option<Segment> {
        if self.in_flight >= self.window {
            return None;
        }
        // Skipped peers keep their places in the queue. Each has a READ in flight, so the scan is
        // short.
        let place = self
            .turns
            .iter()
            .position(|&peer| !self.peers[peer].is_stalled && self.peers[peer].in_flight < self.share())?;
        let number = self.turns.remove(place)?;
        let peer = &mut self.peers[number];
        let (request, job) = (peer.retired + peer.issued as u64, &mut peer.jobs[peer.issued]);
        let range = job.issued..job.issued + peer.segment.min(job.len - job.issued);
        (job.issued, job.in_flight) = (range.end, job.in_flight + 1);
        (peer.in_flight, self.in_flight) = (peer.in_flight + 1, self.in_flight + 1);
        if peer.skip_issued() {
            self.turns.push_back(number);
        }
        Some(Segment { peer: number, request, range })
    }

    /// Whether a peer waits for its turn while another has work.
    pub fn has_competition(&self) -> bool {
        self.busy > 1 && !self.turns.is_empty()
    }

    /// Takes a peer's READs in flight out of the window, until one of them finishes.
    pub fn stall(&mut self, number: usize) {
        let peer = &mut self.peers[number];
        if peer.in_flight > 0 && !std::mem::replace(&mut peer.is_stalled, true) {
            self.in_flight -= peer.in_flight;
        }
    }

    /// Takes the result of a segment of that request. A failure closes the peer.
    pub fn complete(&mut self, number: usize, request: u64, is_success: bool) {
        let peer = &mut self.peers[number];
        if std::mem::take(&mut peer.is_stalled) {
            self.in_flight += peer.in_flight;
        }
        let job = &mut peer.jobs[(request - peer.retired) as usize];
        (job.in_flight, job.has_failed) = (job.in_flight - 1, job.has_failed || !is_success);
        (peer.in_flight, self.in_flight) = (peer.in_flight - 1, self.in_flight - 1);
        if is_success { self.retire(number) } else { self.close(number) }
    }

    /// Fails all that the peer has not issued. What is in flight must still be completed.
    pub fn close(&mut self, number: usize) {
        let peer = &mut self.peers[number];
        self.open -= usize::from(std::mem::take(&mut peer.is_open));
        for job in peer.jobs.iter_mut().filter(|job| job.issued < job.len) {
            (job.issued, job.has_failed) = (job.len, true);
        }
        peer.skip_issued();
        self.turns.retain(|&other| other != number);
        self.retire(number);
    }

    fn retire(&mut self, number: usize) {
        let peer = &mut self.peers[number];
        while let Some(job) = peer.jobs.pop_front_if(|job| job.issued == job.len && job.in_flight == 0) {
            (peer.retired, peer.issued) = (peer.retired + 1, peer.issued - 1);
            self.busy -= usize::from(peer.jobs.is_empty());
            self.finished.push_back(Finished { peer: number, is_whole: !job.has_failed });
        }
    }

    pub fn take_finished(&mut self) -> Option<Finished> {
        self.finished.pop_front()
    }
}

impl Peer {
    /// Returns whether anything is left to issue.
    fn skip_issued(&mut self) -> bool {
        self.issued += self.jobs.range(self.issued..).take_while(|job| job.issued == job.len).count();
        self.issued < self.jobs.len()
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn with_peers(window: usize, peers: usize, segment: usize) -> Scheduler {
        let mut scheduler = Scheduler::new(window);
        (0..peers).for_each(|peer| scheduler.open(peer, segment));
        scheduler
    }

    #[test]
    fn the_bounds_hold_and_each_byte_is_read_once_whatever_the_order_and_the_failures() {
        for seed in 0..300 {
            let mut random = Rng::with_seed(seed);
            let (window, peers, segment) = (random.usize(1..12), random.usize(1..7), random.usize(1..9));
            let mut scheduler = with_peers(window, peers, segment);
            let (mut reads, mut finished, mut failed) =
                (vec![Vec::<Vec<u8>>::new(); peers], vec![0; peers], vec![false; peers]);
            let mut flying = Vec::<Segment>::new();
            for step in 0.. {
                if step < 200 && random.u8(..3) == 0 {
                    let (peer, len) = (random.usize(..peers), random.usize(..40));
                    scheduler.push(peer, len);
                    reads[peer].push(vec![0; len]);
                } else if !flying.is_empty() {
                    let (done, is_success) =
                        (flying.swap_remove(random.usize(..flying.len())), random.u8(..) > 1);
                    reads[done.peer][done.request as usize][done.range]
                        .iter_mut()
                        .for_each(|count| *count += u8::from(is_success));
                    failed[done.peer] |= !is_success;
                    scheduler.complete(done.peer, done.request, is_success);
                } else if step > 200 {
                    break;
                }
                while let Some(next) = scheduler.next() {
                    assert!((1..=segment).contains(&next.range.len()) && !failed[next.peer]);
                    flying.push(next);
                }
                assert!(flying.len() <= window);
                // The pipe is full, unless all who could fill it have their share.
                assert!(
                    flying.len() == window
                        || scheduler
                            .turns
                            .iter()
                            .all(|&peer| scheduler.peers[peer].in_flight >= scheduler.share())
                );
                while let Some(Finished { peer, is_whole }) = scheduler.take_finished() {
                    let counts = &reads[peer][finished[peer]];
                    assert!(
                        !flying
                            .iter()
                            .any(|other| (other.peer, other.request) == (peer, finished[peer] as u64))
                    );
                    assert!(
                        if is_whole { counts.iter().all(|&count| count == 1) } else { failed[peer] },
                        "seed {seed}"
                    );
                    finished[peer] += 1;
                }
            }
            assert!(reads.iter().map(Vec::len).eq(finished) && scheduler.busy == 0, "seed {seed}");
        }
    }

    #[test]
    fn equal_peers_never_differ_by_more_than_one_segment() {
        for (window, peers) in (1..20).flat_map(|window| (1..20).map(move |peers| (window, peers))) {
            let (mut scheduler, mut flying, mut turns) =
                (with_peers(window, peers, 4), VecDeque::new(), vec![0; peers]);
            (0..peers * 50).for_each(|request| scheduler.push(request % peers, 12));
            for _ in 0..100 {
                flying.extend(std::iter::from_fn(|| scheduler.next()).inspect(|next| turns[next.peer] += 1));
                assert_eq!(flying.len(), window, "the pipe stays full from one request to the next");
                assert!(turns.iter().max().unwrap() - turns.iter().min().unwrap() <= 1, "{turns:?}");
                flying
                    .pop_front()
                    .into_iter()
                    .for_each(|done| scheduler.complete(done.peer, done.request, true));
            }
        }
    }

    #[test]
    fn peers_that_stalled_with_the_whole_window_hold_no_later_peer_up() {
        for window in 1..10 {
            let (mut scheduler, mut stuck) = (Scheduler::new(window), Vec::new());
            for peer in 0..5 {
                scheduler.open(peer, 1);
                scheduler.push(peer, 1000);
                let started = Vec::from_iter(std::iter::from_fn(|| scheduler.next()));
                assert!(!started.is_empty() && started.iter().all(|next| next.peer == peer));
                stuck.extend(started);
                (0..2).for_each(|_| scheduler.stall(peer));
            }
            // When they come back, their READs count again.
            while let Some(done) = stuck.pop() {
                scheduler.complete(done.peer, done.request, true);
            }
            assert_eq!(std::iter::from_fn(|| scheduler.next()).count(), window);
        }
    }

    #[test]
    fn a_stalled_peer_leaves_room_even_if_it_started_alone() {
        for (is_alone_at_first, room) in [(true, 1), (false, 4)] {
            let mut scheduler = with_peers(8, 2, 1);
            scheduler.push(0, 1000);
            while is_alone_at_first && scheduler.next().is_some() {}
            scheduler.push(1, 100);
            while scheduler.take_finished().is_none() {
                let others: Vec<_> =
                    std::iter::from_fn(|| scheduler.next()).filter(|next| next.peer == 1).collect();
                assert_eq!(others.len(), room);
                others.iter().for_each(|done| scheduler.complete(1, done.request, true));
            }
        }
    }
}
