//! Turns a stream's events into a descriptor, with a thread that waits for each in turn.
//!
//! A host callback would need no thread. But it would hold the stream up, and never runs once the GPU has failed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Sender, unbounded};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::order::Event;

/// Dropping it leaves the thread to end by itself.
pub(super) struct Watcher {
    eventfd: Arc<EventFd>,
    events: Sender<Arc<Event>>,
    thread: JoinHandle<()>,
}

impl Watcher {
    /// The descriptor starts readable, so that the caller collects any earlier completions.
    pub fn new() -> io::Result<Self> {
        let eventfd =
            Arc::new(EventFd::from_value_and_flags(1, EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (signal, (events, inbox)) = (Arc::clone(&eventfd), unbounded::<Arc<Event>>());
        let watch = move || {
            for event in inbox {
                while event.wait().is_err() && !event.is_done() {
                    thread::sleep(Duration::from_millis(1));
                }
                _ = signal.write(1);
            }
        };
        Ok(Self {
            eventfd,
            events,
            thread: thread::Builder::new().name("megablock-gpu".into()).spawn(watch)?,
        })
    }

    /// An operation with no event is done already.
    pub fn watch(&self, event: Option<&Arc<Event>>) {
        match event {
            Some(event) => _ = self.events.send(Arc::clone(event)),
            None => _ = self.eventfd.write(1),
        }
    }

    pub fn clear(&self) {
        _ = self.eventfd.read();
    }

    /// Waits until every event has fired, and the thread has let go of the GPU.
    pub fn join(self) {
        drop(self.events);
        _ = self.thread.join();
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}
