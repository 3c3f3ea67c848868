//! The engine of an async reader: one `Reader`, and the task behind each of its requests.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};

use tokio::sync::oneshot::Sender;

use super::{PeerId, ReadCompletion, Reader};
use crate::driver::{Engine, dispose};
use crate::rdma::request::Owner;
use crate::rdma::{Completion, Connection, Error, Request};

pub(super) type Command = Box<dyn FnOnce(&mut Multiplexer) + Send>;
type Reply<T> = Box<dyn FnOnce(T) + Send>;

/// A connection's name among tasks, which they know before the reader has given it an id.
pub(super) type Key = u64;

/// An id that no reader knows.
pub(super) const NO_PEER: PeerId = PeerId { serial: u64::MAX, slot: usize::MAX };

struct Member {
    id: PeerId,
    /// The tasks that wait for the connection to end.
    watchers: Vec<Sender<Error>>,
    earlier: Earlier,
}

/// The requests that a connection had when it was taken over.
#[derive(Default)]
struct Earlier {
    done: VecDeque<Completion>,
    claims: VecDeque<Sender<Option<Completion>>>,
}

impl Earlier {
    /// A task's requests have a queue of their own, so whatever the connection gives or counts is an earlier one.
    fn serve(&mut self, connection: &mut Connection) {
        self.done.extend(std::iter::from_fn(|| connection.take_ready()));
        while let Some(claim) =
            self.claims.pop_front_if(|_| !self.done.is_empty() || connection.pending() == 0)
        {
            // A claim whose future was dropped leaves its completion to the next.
            if let Err(Some(done)) = claim.send(self.done.pop_front()) {
                self.done.push_front(done);
            }
        }
    }
}

pub(super) struct Multiplexer {
    /// It comes first, so that a drop stops the devices before it drops a grant that a reply holds.
    pub reader: Reader,
    members: BTreeMap<Key, Member>,
    /// The keys of both are the tags that the requests have while they are here.
    requests: HashMap<u64, Reply<Completion>>,
    reads: HashMap<u64, Reply<ReadCompletion>>,
    last_tag: u64,
}

impl Multiplexer {
    pub fn new(reader: Reader) -> Result<Self, Error> {
        reader.completion_fd()?;
        let (members, requests, reads) = Default::default();
        Ok(Self { reader, members, requests, reads, last_tag: 0 })
    }

    pub fn join(&mut self, key: Key, id: PeerId) {
        self.members.insert(key, Member { id, watchers: Vec::new(), earlier: Earlier::default() });
    }

    pub fn claim_earlier(&mut self, key: Key, sender: Sender<Option<Completion>>) {
        let Some(Member { earlier, .. }) = self.members.get_mut(&key) else { return };
        earlier.claims.retain(|claim| !claim.is_closed());
        earlier.claims.push_back(sender);
    }

    fn id_of(&self, key: Key) -> PeerId {
        self.members.get(&key).map_or(NO_PEER, |member| member.id)
    }

    pub fn connection(&mut self, key: Key) -> &mut Connection {
        let id = self.id_of(key);
        self.reader.connection(id).expect("a connection leaves after its last command").0
    }

    pub fn run(&mut self, key: Key, request: Request, reply: impl FnOnce(Completion) + Send + 'static) {
        let (given, tag) = (request.given_tag(), self.last_tag + 1);
        self.last_tag = tag;
        self.requests.insert(tag, Box::new(move |done| reply(Completion { tag: given, ..done })));
        self.connection(key).push(request.tag(tag).owned_by(Owner::Task));
    }

    pub fn read(
        &mut self,
        key: Key,
        push: impl FnOnce(&mut Reader, PeerId, u64),
        reply: impl FnOnce(ReadCompletion) + Send + 'static,
    ) {
        self.last_tag += 1;
        self.reads.insert(self.last_tag, Box::new(|done| reply(ReadCompletion { tag: 0, ..done })));
        let id = self.id_of(key);
        push(&mut self.reader, id, self.last_tag);
    }

    pub fn report_end(&mut self, key: Key, sender: Sender<Error>) {
        let Some(Member { watchers, .. }) = self.members.get_mut(&key) else { return };
        watchers.retain(|earlier| !earlier.is_closed());
        watchers.push(sender);
    }

    pub fn leave(&mut self, key: Key) {
        let Some(mut connection) = self.members.remove(&key).and_then(|member| self.reader.remove(member.id))
        else {
            return;
        };
        connection.submit();
        connection.disconnect();
        answer_all(&mut connection, &mut self.requests);
        dispose(connection);
    }
}

/// Returns whether the connection had any completion.
fn answer_all(connection: &mut Connection, requests: &mut HashMap<u64, Reply<Completion>>) -> bool {
    let mut has_any = false;
    while let Some(done) = connection.take_task_completion() {
        if let Some(reply) = requests.remove(&done.tag) {
            reply(done);
        }
        has_any = true;
    }
    has_any
}

impl Engine for Multiplexer {
    type Command = Command;

    fn push(&mut self, command: Command) {
        command(self);
    }

    fn turn(&mut self) -> bool {
        for member in self.members.values() {
            self.reader.connection(member.id).into_iter().for_each(|mut connection| connection.submit());
        }
        let (mut next, mut has_answered) = (self.reader.poll(), false);
        while let Some(done) = next {
            if let Some(reply) = self.reads.remove(&done.tag) {
                reply(done);
            }
            (next, has_answered) = (self.reader.take_ready(), true);
        }
        for Member { id, watchers, earlier } in self.members.values_mut() {
            let Some(connection) = self.reader.connection(*id) else { continue };
            has_answered |= answer_all(connection.0, &mut self.requests);
            earlier.serve(connection.0);
            if let Some(error) = connection.failure() {
                watchers.drain(..).for_each(|sender| _ = sender.send(error.clone()));
            }
        }
        has_answered
    }

    /// An open connection always has work: its keepalive.
    fn is_idle(&self) -> bool {
        self.members.is_empty() && self.reads.is_empty()
    }
}

impl AsFd for Multiplexer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
