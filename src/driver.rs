//! Lets tasks share a queue: they post commands to an inbox, and one *driver* owns the queue.
//!
//! The driver is a task on the tokio runtime of the first command. When that task is dropped, as at shutdown, a
//! thread takes over until the queue is idle, and then parks it for the next command. A queue is also dropped on
//! a thread. So no future, handle or runtime ever waits for a device in its drop.
#![allow(unsafe_code, reason = "registers descriptors with tokio")]

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::dma::Generation;
use crate::failure::catch_panic;
use crate::sync::blocking::{Mutex, spawn_or_run};

/// Drops a value on a thread, because that may wait for a device.
pub(crate) fn dispose(value: impl Send + 'static) {
    spawn_or_run("megablock-drop", move || drop(value));
}

/// A queue as its driver sees it. Its descriptor stays the same, and becomes readable when `turn` has work.
pub(crate) trait Engine: AsFd + Send + 'static {
    type Command: Send + 'static;

    fn push(&mut self, command: Self::Command);

    /// Starts what it can and answers what is done, without waiting. Returns whether to call again before sleeping.
    fn turn(&mut self) -> bool;

    /// Whether it needs no driver until the next command.
    fn is_idle(&self) -> bool;
}

struct Inbox<E: Engine> {
    commands: Vec<E::Command>,
    waker: Option<Waker>,
    /// The engine, while it has no driver.
    parked: Option<E>,
    is_closed: bool,
}

/// The way to an engine. Once this is dropped, the engine finishes its commands and is dropped too.
pub(crate) struct Handle<E: Engine> {
    inbox: Arc<Mutex<Inbox<E>>>,
    generation: Generation,
}

impl<E: Engine> Handle<E> {
    pub fn new(engine: E) -> Self {
        let inbox = Inbox { commands: Vec::new(), waker: None, parked: Some(engine), is_closed: false };
        Self { inbox: Arc::new(Mutex::new(inbox)), generation: Generation::current() }
    }

    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// A forked child gets the command back, since it has no driver.
    pub fn send(&self, command: E::Command) -> Result<(), E::Command> {
        if self.is_inherited() {
            return Err(command);
        }
        let mut inbox = self.inbox.lock();
        inbox.commands.push(command);
        let (waker, parked) = (inbox.waker.take(), inbox.parked.take());
        drop(inbox);
        waker.into_iter().for_each(Waker::wake);
        if let Some(engine) = parked {
            let task = Task(Some(Driver {
                engine,
                inbox: Arc::clone(&self.inbox),
                batch: Vec::new(),
                is_closed: false,
            }));
            // With no runtime the task is dropped, and so a thread takes over.
            _ = tokio::runtime::Handle::try_current().map(|runtime| runtime.spawn(task.run()));
        }
        Ok(())
    }
}

impl<E: Engine> Drop for Handle<E> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(Arc::clone(&self.inbox));
        }
        let mut inbox = self.inbox.lock();
        inbox.is_closed = true;
        let (waker, parked) = (inbox.waker.take(), inbox.parked.take());
        drop(inbox);
        parked.into_iter().for_each(dispose);
        waker.into_iter().for_each(Waker::wake);
    }
}

struct Driver<E: Engine> {
    engine: E,
    inbox: Arc<Mutex<Inbox<E>>>,
    /// It trades places with the inbox's vector, so that neither is allocated again.
    batch: Vec<E::Command>,
    is_closed: bool,
}

impl<E: Engine> Driver<E> {
    fn turn(&mut self) -> bool {
        let mut inbox = self.inbox.lock();
        std::mem::swap(&mut inbox.commands, &mut self.batch);
        self.is_closed = inbox.is_closed;
        drop(inbox);
        // A command may wake a task, whose waker's panic must not cost the others their commands.
        self.batch.drain(..).for_each(|command| _ = catch_panic(|| self.engine.push(command)));
        self.engine.turn()
    }

    fn poll_inbox(&self, waker: &Waker) -> Poll<()> {
        let mut inbox = self.inbox.lock();
        if !inbox.commands.is_empty() || inbox.is_closed != self.is_closed {
            return Poll::Ready(());
        }
        inbox.waker = Some(waker.clone());
        Poll::Pending
    }

    fn run_on_thread(mut self) {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok();
        let bell = Arc::new(Bell(bell));
        let waker = Waker::from(Arc::clone(&bell));
        loop {
            // A task's waker may panic, and the other tasks still need their answers.
            if catch_panic(|| self.turn()) != Some(false) {
                continue;
            } else if self.engine.is_idle() {
                let mut inbox = self.inbox.lock();
                if inbox.commands.is_empty() {
                    inbox.waker = None;
                    if !inbox.is_closed {
                        inbox.parked = Some(self.engine);
                    }
                    return;
                }
            } else if self.poll_inbox(&waker).is_pending() {
                bell.sleep(self.engine.as_fd());
            }
        }
    }
}

/// Wakes a driver's thread. If no descriptor was left for that, the thread looks each millisecond.
struct Bell(Option<EventFd>);

impl Bell {
    fn sleep(&self, engine: BorrowedFd<'_>) {
        let fds = self.0.iter().map(AsFd::as_fd).chain([engine]);
        let timeout = if self.0.is_some() { PollTimeout::NONE } else { 1u8.into() };
        _ = poll(&mut Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN))), timeout);
        self.0.as_ref().map(EventFd::read);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.as_ref().map(|eventfd| eventfd.write(1));
    }
}

/// A driver on tokio. It is `None` only during the drop.
struct Task<E: Engine>(Option<Driver<E>>);

impl<E: Engine> Task<E> {
    async fn run(mut self) -> io::Result<()> {
        let Some(driver) = &mut self.0 else { return Ok(()) };
        // SAFETY: the engine keeps its descriptor, and `self` outlives this variable.
        let fd = unsafe { register(driver.engine.as_fd()) }?;
        let mut has_just_answered = false;
        loop {
            if driver.turn() {
                has_just_answered = true;
                let_others_run().await;
                continue;
            } else if driver.is_closed && driver.engine.is_idle() {
                return Ok(());
            }
            let (waiting, fd) = (&mut *driver, &fd);
            let is_command = poll_fn(move |context| match poll_edge(fd, context) {
                Poll::Pending => waiting.poll_inbox(context.waker()).map(|()| Ok(true)),
                ready => ready.map_ok(|()| false),
            });
            // Right after answers, a command comes from a task that another worker has taken. Waiting for
            // this worker's tasks would not add to its batch, and each yield wakes a worker.
            if is_command.await? & !std::mem::take(&mut has_just_answered) {
                let_others_run().await;
            }
        }
    }
}

impl<E: Engine> Drop for Task<E> {
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(|driver| spawn_or_run("megablock-async", || driver.run_on_thread()));
    }
}

/// Goes to the back of the run queue, so that the tasks that are ready add to the next batch. Unlike tokio's
/// `yield_now`, it costs no `epoll_wait`.
async fn let_others_run() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// # Safety
///
/// The descriptor stays open for as long as the result lives.
unsafe fn register(fd: BorrowedFd<'_>) -> io::Result<AsyncFd<RawFd>> {
    // SAFETY: the caller's promise.
    Ok(unsafe { AsyncFd::register_with_interest(fd.as_raw_fd(), Interest::READABLE) }?)
}

/// Ready once the descriptor has become readable since the last time.
fn poll_edge(fd: &AsyncFd<RawFd>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
    fd.poll_read_ready(context).map_ok(|mut readiness| readiness.clear_ready())
}

/// Waits until a descriptor is readable. It may return early.
#[cfg(any(feature = "gpu", feature = "rdma"))]
pub(crate) async fn readable(fd: impl AsFd) -> io::Result<()> {
    // The copy lets the program watch the descriptor too, and keeps it open even if this future is forgotten.
    let own = fd.as_fd().try_clone_to_owned()?;
    // SAFETY: `own` outlives this variable.
    let registered = unsafe { register(own.as_fd()) }?;
    poll_fn(|context| poll_edge(&registered, context)).await
}
