//! The reads that have been pushed. Each peer's come out in order, whenever their pieces finish.

use std::collections::{BTreeMap, VecDeque};

use super::piece::{PeerId, ReadId};
use crate::dma::Buffers;
use crate::rdma::Error;

/// A read of a [`Reader`](super::Reader) that is done.
#[derive(Debug)]
#[non_exhaustive]
#[must_use = "the read may have failed"]
pub struct ReadCompletion {
    /// Whom it read from.
    pub peer: PeerId,
    /// The read's tag.
    pub tag: u64,
    /// The bytes that were read, which are all of the buffer's.
    pub result: Result<usize, Error>,
    /// The buffer of a read into the pool, whether or not the read succeeded.
    pub buffers: Buffers,
    /// For a read into GPU memory, how many of its bytes went through the pool rather than by dma-buf.
    pub staged: usize,
    /// Why bytes were staged, if any were, and what to change.
    pub staged_cause: Option<Error>,
}

impl ReadCompletion {
    pub(super) fn new(peer: PeerId, tag: u64, result: Result<usize, Error>) -> Self {
        Self { peer, tag, result, buffers: Buffers::None, staged: 0, staged_cause: None }
    }
}

struct Read {
    completion: ReadCompletion,
    /// Its pieces, and its ranges that have yet to become pieces.
    unfinished: usize,
}

#[derive(Default)]
struct Line {
    reads: VecDeque<Read>,
    /// The number of the first.
    retired: u64,
}

#[derive(Default)]
pub(super) struct Reads {
    /// Only peers with unfinished reads are here. A removed one stays until its copies to a GPU are done.
    lines: BTreeMap<PeerId, Line>,
    done: VecDeque<ReadCompletion>,
    pending: usize,
}

impl Reads {
    /// The reads whose completions have not been taken.
    pub fn pending(&self) -> usize {
        self.pending
    }

    pub fn has_done(&self) -> bool {
        !self.done.is_empty()
    }

    pub fn take(&mut self) -> Option<ReadCompletion> {
        self.done.pop_front().inspect(|_| self.pending -= 1)
    }

    /// Adds a read that fails at once.
    pub fn refuse(&mut self, peer: PeerId, tag: u64, error: Error, buffers: Buffers) {
        self.pending += 1;
        self.done.push_back(ReadCompletion { buffers, ..ReadCompletion::new(peer, tag, Err(error)) });
    }

    /// The id that the peer's next read will have.
    pub fn next_id(&self, peer: PeerId) -> ReadId {
        ReadId {
            peer,
            number: self.lines.get(&peer).map_or(0, |line| line.retired + line.reads.len() as u64),
        }
    }

    /// Adds a read, with the completion that it has unless a part fails. `finish` is due for each of its parts.
    pub fn add(&mut self, completion: ReadCompletion, parts: usize) {
        self.pending += 1;
        self.lines
            .entry(completion.peer)
            .or_default()
            .reads
            .push_back(Read { completion, unfinished: parts });
    }

    fn get(&mut self, id: ReadId) -> &mut Read {
        let line = self.lines.get_mut(&id.peer).expect("a read stays until its parts are finished");
        &mut line.reads[(id.number - line.retired) as usize]
    }

    #[cfg(feature = "gpu")]
    pub fn add_part(&mut self, id: ReadId) {
        self.get(id).unfinished += 1;
    }

    #[cfg(feature = "gpu")]
    pub fn has_failed(&mut self, id: ReadId) -> bool {
        self.get(id).completion.result.is_err()
    }

    /// Takes the result of one part. A read keeps its first error.
    pub fn finish(&mut self, id: ReadId, result: Result<(), Error>, buffers: Buffers) {
        let Read { completion, unfinished } = self.get(id);
        (*unfinished, completion.buffers) = (*unfinished - 1, buffers);
        if let (Ok(_), Err(error)) = (&completion.result, result) {
            completion.result = Err(error);
        }
        let line = self.lines.get_mut(&id.peer).expect("`get` has found it");
        while let Some(read) = line.reads.pop_front_if(|read| read.unfinished == 0) {
            line.retired += 1;
            self.done.push_back(read.completion);
        }
        if line.reads.is_empty() {
            self.lines.remove(&id.peer);
        }
    }
}
