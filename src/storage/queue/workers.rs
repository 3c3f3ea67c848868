//! The engine for where io_uring is forbidden: a few threads that make blocking system calls.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use parking_lot::Mutex;

use super::request::{Completion, Operation};

const MAX_THREADS: usize = 16;

struct Shared {
    operations: Mutex<Receiver<Operation>>,
    completions: Sender<Completion>,
    eventfd: Arc<OnceLock<EventFd>>,
}

pub(super) struct Workers {
    /// Dropping this sender tells the threads to finish, so it is `None` only during the drop.
    operations: Option<Sender<Operation>>,
    completions: Receiver<Completion>,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Shared {
    fn work(&self) {
        let next = || self.operations.lock().recv();
        while let Ok(operation) = next() {
            let _ = self.completions.send(operation.complete());
            // Pairs with the fence in `Queue::completion_fd`.
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            self.eventfd.get().map(|eventfd| eventfd.write(1));
        }
    }
}

impl Workers {
    pub fn new(eventfd: Arc<OnceLock<EventFd>>) -> Self {
        let ((operations, inbox), (outbox, completions)) = (channel(), channel());
        let shared = Arc::new(Shared { operations: Mutex::new(inbox), completions: outbox, eventfd });
        Self { operations: Some(operations), completions, shared, threads: Vec::new() }
    }

    /// `running` counts this operation too. Where no thread can start, the caller does the work.
    pub fn start(&mut self, operation: Operation, running: usize, done: &mut VecDeque<Completion>) {
        if self.threads.len() < running.min(MAX_THREADS) {
            let shared = Arc::clone(&self.shared);
            self.threads
                .extend(thread::Builder::new().name("megablock-io".into()).spawn(move || shared.work()));
        }
        match self.operations.as_ref().filter(|_| !self.threads.is_empty()) {
            Some(operations) => operations.send(operation).expect("`shared` has the receiver"),
            None => done.push_back(operation.complete()),
        }
    }

    pub fn reap(&mut self, wait: Option<Duration>, done: &mut VecDeque<Completion>) {
        done.extend(wait.and_then(|time| self.completions.recv_timeout(time).ok()));
        done.extend(self.completions.try_iter());
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.operations = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
        // A channel would leak the rest if dropping one of these ran a waker that panics.
        drop(Vec::from_iter(self.completions.try_iter()));
    }
}
