//! The engine of an async queue: feeds a `Queue`, and answers the task behind each request.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use tokio::sync::oneshot::Sender;

use super::sync_order::{SyncOrder, Write};
use super::{Completion, Queue, Request};
use crate::dma::Buffers;
use crate::driver::Engine;
use crate::storage::Error;
use crate::storage::job::Action;

/// Where a request's completion goes.
struct Reply {
    sender: Sender<Completion>,
    /// The user's tag. In the queue, a request's tag is its slot.
    tag: u64,
    write: Option<Write>,
}

pub(super) struct Dispatcher {
    queue: Queue,
    /// The queue gets no more than it can start, so that reads that nobody waits for can still be discarded.
    backlog: VecDeque<(Request, Reply)>,
    held_syncs: SyncOrder<(Request, Reply)>,
    slots: Vec<Option<Reply>>,
    free_slots: Vec<usize>,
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
            failure: None,
        })
    }

    /// If the future has been dropped, this drops the buffers.
    fn answer(&mut self, Reply { sender, tag, write }: Reply, completion: Completion) {
        if let Some(write) = write {
            self.held_syncs.finish(write, |sync| self.backlog.push_back(sync));
        }
        _ = sender.send(Completion { tag, ..completion });
    }

    fn feed(&mut self) {
        while !self.free_slots.is_empty()
            && let Some((request, reply)) = self.backlog.pop_front()
        {
            if let Some(error) = self.failure.clone() {
                self.answer(reply, request.fail(error));
            } else if !(request.action() == Action::Read && reply.sender.is_closed())
                && let Some(slot) = self.free_slots.pop()
            {
                self.slots[slot] = Some(reply);
                self.queue.push(request.tag(slot as u64).without_barrier());
            }
        }
    }

    fn finish(&mut self, completion: Completion) {
        let slot = completion.tag as usize;
        if let Some(reply) = self.slots[slot].take() {
            self.free_slots.push(slot);
            self.answer(reply, completion);
        }
    }
}

impl Engine for Dispatcher {
    type Command = (Request, Sender<Completion>);

    fn push(&mut self, (request, sender): Self::Command) {
        let (file, action) = (request.file().0.identity, request.action());
        let write = matches!(action, Action::Write | Action::Allocate { .. })
            .then(|| self.held_syncs.add_write(file));
        let reply = Reply { sender, tag: request.given_tag(), write };
        if action.is_sync() {
            self.backlog.extend(self.held_syncs.add_sync(file, (request, reply)));
        } else {
            self.backlog.push_back((request, reply));
        }
    }

    fn turn(&mut self) -> bool {
        self.feed();
        if self.failure.is_some() {
            return false;
        }
        let first = self.queue.poll();
        let has_news = !matches!(first, Ok(None));
        self.failure = first.map(|first| first.into_iter().for_each(|done| self.finish(done))).err();
        while let Some(completion) = self.queue.take_ready() {
            self.finish(completion);
        }
        if let Some(error) = self.failure.clone() {
            // The kernel may still use these requests' buffers, so the queue keeps them.
            for tag in 0..self.slots.len() as u64 {
                self.finish(Completion { tag, result: Err(error.clone()), buffers: Buffers::None });
            }
        }
        has_news
    }

    fn is_idle(&self) -> bool {
        self.backlog.is_empty() && self.free_slots.len() == self.slots.len()
    }
}

impl AsFd for Dispatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}
