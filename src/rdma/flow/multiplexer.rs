//! The engine of an async reader: one `Reader`, and the task behind each of its requests.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tokio::sync::oneshot::Sender;

use super::mailbox::Mailbox;
use super::{PeerId, ReadCompletion, Reader};
use crate::event_loop::driver::Engine;
use crate::pending::exit::dispose;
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
    /// The completions of the requests that the connection had when it was taken over.
    earlier: Arc<Mailbox>,
    /// The tasks that wait until this many sends have finished.
    flushes: Vec<(u64, Sender<()>)>,
    /// Set once no task has the connection. It ends when its SENDs and WRITEs are done.
    is_leaving: bool,
}

impl Member {
    /// Returns whether the connection had any completion.
    fn serve(&mut self, connection: &mut Connection, requests: &mut Requests) -> bool {
        // This is read first, so that a flush is answered only after the requests that it covers.
        let finished =
            if self.flushes.is_empty() { 0 } else { connection.state().pair.send_counts().finished };
        let has_answered = requests.answer_all(connection);
        // A task's requests have a queue of their own, so whatever the connection gives is an earlier one.
        while let Some(done) = connection.take_ready() {
            self.earlier.deliver(done);
        }
        for (_, sender) in self.flushes.extract_if(.., |(end, _)| *end <= finished) {
            _ = sender.send(());
        }
        if let Some(error) = connection.failure() {
            for sender in self.watchers.drain(..) {
                _ = sender.send(error.clone());
            }
        }
        has_answered
    }
}

/// The tasks' own requests that are with the connections.
#[derive(Default)]
struct Requests {
    /// The key is the tag that a request has while it is here. The flag says whether it is a SEND or a WRITE.
    replies: HashMap<u64, (Reply<Completion>, bool)>,
    writes: usize,
}

impl Requests {
    /// Returns whether the connection had any completion.
    fn answer_all(&mut self, connection: &mut Connection) -> bool {
        let mut has_any = false;
        while let Some(done) = connection.take_task_completion() {
            if let Some((reply, is_write)) = self.replies.remove(&done.tag) {
                self.writes -= usize::from(is_write);
                reply(done);
            }
            has_any = true;
        }
        has_any
    }
}

pub(super) struct Multiplexer {
    /// It comes first, so that a drop stops the devices before it drops a grant that a reply holds.
    pub reader: Reader,
    members: BTreeMap<Key, Member>,
    requests: Requests,
    /// The key is the tag that a read has while it is here.
    reads: HashMap<u64, Reply<ReadCompletion>>,
    last_tag: u64,
}

impl Multiplexer {
    pub fn new(reader: Reader) -> Result<Self, Error> {
        reader.completion_fd()?;
        let (members, requests, reads) = Default::default();
        Ok(Self { reader, members, requests, reads, last_tag: 0 })
    }

    pub fn join(&mut self, key: Key, id: PeerId, earlier: Arc<Mailbox>) {
        self.members.insert(
            key,
            Member { id, watchers: Vec::new(), earlier, flushes: Vec::new(), is_leaving: false },
        );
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
        let is_write = request.is_user_write();
        self.requests
            .replies
            .insert(tag, (Box::new(move |done| reply(Completion { tag: given, ..done })), is_write));
        self.requests.writes += usize::from(is_write);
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

    /// Answers once the SENDs and WRITEs so far are done.
    pub fn flush(&mut self, key: Key, sender: Sender<()>) {
        let end = self.connection(key).state().pair.end_of_writes;
        if let Some(member) = self.members.get_mut(&key) {
            member.flushes.push((end, sender));
        }
    }

    pub fn leave(&mut self, key: Key) {
        if let Some(member) = self.members.get_mut(&key) {
            member.is_leaving = true;
        }
    }

    /// Ends the connections that are leaving and have nothing left to write. Returns whether there was any.
    fn remove_leavers(&mut self) -> bool {
        let has_left = |_: &Key, member: &mut Member| {
            member.is_leaving
                && self.reader.connection(member.id).is_none_or(|peer| peer.state().sends_left() == 0)
        };
        let leavers = Vec::from_iter(self.members.extract_if(.., has_left));
        for (_, member) in &leavers {
            if let Some(mut connection) = self.reader.remove(member.id) {
                connection.disconnect();
                self.requests.answer_all(&mut connection);
                dispose(connection);
            }
        }
        !leavers.is_empty()
    }
}

impl Engine for Multiplexer {
    type Command = Command;

    const NAME: &'static str = "an RDMA connection";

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
        for member in self.members.values_mut() {
            if let Some(connection) = self.reader.connection(member.id) {
                has_answered |= member.serve(connection.0, &mut self.requests);
            }
        }
        // The reads that a removal fails are answered in the next turn.
        has_answered | self.remove_leavers()
    }

    /// An open connection always has work: its keepalive.
    fn is_idle(&self) -> bool {
        self.members.is_empty() && self.reads.is_empty()
    }

    /// Reads count too, since one may have yet to call a GPU's driver.
    fn left(&self) -> usize {
        self.requests.writes + self.reads.len()
    }
}

impl AsFd for Multiplexer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
