//! The engine of an async queue: feeds a `Queue`, and answers the task behind each request.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use tokio::sync::oneshot::Sender;

use super::finished::Finished;
use super::sync_order::{SyncOrder, Write};
use super::{Completion, Queue, Request};
use crate::dma::Buffers;
use crate::event_loop::driver::Engine;
use crate::storage::Error;
use crate::storage::step::Action;

pub(super) enum Command {
    Run(Request, Sender<Finished>),
    Discard,
    /// It is answered once the writes, syncs and allocations that came before it are done.
    Flush(Sender<()>),
}

/// Where a request's completion goes.
struct Reply {
    sender: Sender<Finished>,
    /// The user's tag. In the queue, a request's tag is its slot.
    tag: u64,
    /// How many requests came before it.
    number: u64,
    weight: usize,
    write: Option<Write>,
}

struct Flush {
    sender: Sender<()>,
    /// The number of the first request that came after it.
    end: u64,
    /// The weight of the earlier requests that are not done.
    weight: usize,
}

pub(super) struct Dispatcher {
    queue: Queue,
    /// The queue gets no more than it can start, so that reads that nobody waits for can still be discarded.
    backlog: VecDeque<(Request, Reply)>,
    held_syncs: SyncOrder<(Request, Reply)>,
    slots: Vec<Option<Reply>>,
    free_slots: Vec<usize>,
    flushes: Vec<Flush>,
    requests: u64,
    /// The sum of the weights of the requests that have no answer yet.
    weight: usize,
    /// Set once the queue itself has failed.
    failure: Option<Error>,
}

impl Dispatcher {
    pub fn new(mut queue: Queue, depth: usize) -> Result<Self, Error> {
        queue.completion_fd()?;
        let (slots, free_slots) = ((0..depth).map(|_| None).collect(), (0..depth).collect());
        Ok(Self {
            queue,
            backlog: VecDeque::new(),
            held_syncs: SyncOrder::new(),
            slots,
            free_slots,
            flushes: Vec::new(),
            requests: 0,
            weight: 0,
            failure: None,
        })
    }

    fn add(&mut self, request: Request, sender: Sender<Finished>) {
        let (file, action) = (request.file().0.identity, request.action());
        let write = matches!(action, Action::Write | Action::Allocate { .. })
            .then(|| self.held_syncs.add_write(file));
        let reply = Reply {
            sender,
            tag: request.given_tag(),
            number: self.requests,
            weight: request.weight(),
            write,
        };
        self.requests += 1;
        self.weight += reply.weight;
        if action.is_sync() {
            self.backlog.extend(self.held_syncs.add_sync(file, (request, reply)));
        } else {
            self.backlog.push_back((request, reply));
        }
    }

    /// If the future has been dropped, this drops the buffers.
    fn answer(&mut self, Reply { sender, tag, number, weight, write }: Reply, mut finished: Finished) {
        if let Some(write) = write {
            self.held_syncs.finish(write, |sync| self.backlog.push_back(sync));
        }
        self.weight -= weight;
        for flush in self.flushes.iter_mut().filter(|flush| number < flush.end) {
            flush.weight -= weight;
        }
        finished.completion.tag = tag;
        _ = sender.send(finished);
    }

    fn discard(&mut self) {
        let mut requests = std::mem::take(&mut self.backlog);
        requests.extend(self.held_syncs.withdraw());
        for (request, reply) in requests {
            self.answer(reply, request.discard());
        }
    }

    fn feed(&mut self) {
        while !self.free_slots.is_empty()
            && let Some((request, reply)) = self.backlog.pop_front()
        {
            if let Some(error) = self.failure.clone() {
                let mut failed = request.fail(error);
                failed.hold_error(&self.queue.untaken);
                self.answer(reply, failed);
            } else if !(request.action() == Action::Read && reply.sender.is_closed())
                && let Some(slot) = self.free_slots.pop()
            {
                self.slots[slot] = Some(reply);
                self.queue.push(request.tag(slot as u64).without_barrier());
            }
        }
    }

    fn finish(&mut self, finished: Finished) {
        let slot = finished.completion.tag as usize;
        if let Some(reply) = self.slots[slot].take() {
            self.free_slots.push(slot);
            self.answer(reply, finished);
        }
    }

    /// Returns whether anything has finished or failed.
    fn collect(&mut self) -> bool {
        self.failure = self.queue.collect().err();
        let mut has_news = self.failure.is_some();
        while let Some(finished) = self.queue.take_finished() {
            self.finish(finished);
            has_news = true;
        }
        if let Some(error) = self.failure.clone() {
            // The kernel may still use these requests' buffers, so the queue keeps them.
            for slot in 0..self.slots.len() {
                let Some(Reply { weight, .. }) = self.slots[slot] else { continue };
                let completion =
                    Completion { tag: slot as u64, result: Err(error.clone()), buffers: Buffers::None };
                let mut failed = Finished { weight, ..Finished::bare(completion) };
                failed.hold_error(&self.queue.untaken);
                self.finish(failed);
            }
        }
        has_news
    }
}

impl Engine for Dispatcher {
    type Command = Command;

    const NAME: &'static str = "a file's queue";

    fn push(&mut self, command: Command) {
        match command {
            Command::Run(request, sender) => self.add(request, sender),
            Command::Discard => self.discard(),
            Command::Flush(sender) => {
                self.flushes.push(Flush { sender, end: self.requests, weight: self.weight })
            }
        }
    }

    fn turn(&mut self) -> bool {
        self.feed();
        let has_news = self.failure.is_none() && self.collect();
        for flush in self.flushes.extract_if(.., |flush| flush.weight == 0) {
            _ = flush.sender.send(());
        }
        has_news
    }

    fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.free_slots.len() == self.slots.len()
    }

    fn left(&self) -> usize {
        self.weight
    }
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}
