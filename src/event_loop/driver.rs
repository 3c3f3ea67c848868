//! Lets tasks share a queue: they post commands to an inbox, and one *driver* turns the queue.
//!
//! The driver is a task on the tokio runtime of the first command. When that task is dropped, as at shutdown, a
//! thread takes over until the queue is idle, and the next command starts a new driver. A queue is also dropped on
//! a thread. So no future, handle or runtime ever waits for a device in its drop. When the process exits, its
//! runtime may never run again, so the exit turns the queue itself.
#![allow(unsafe_code, reason = "lends the engine's descriptor, and registers it with tokio")]

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::dma::Generation;
use crate::failure::catch_panic;
use crate::pending::exit::{self, Unfinished, dispose};
use crate::sync::blocking::{Mutex, spawn_or_run};

/// A queue as its driver sees it. Its descriptor stays the same, and becomes readable when `turn` has work.
pub(crate) trait Engine: AsFd + Send + 'static {
    type Command: Send + 'static;

    /// As [`Unfinished::name`].
    const NAME: &'static str;

    fn push(&mut self, command: Self::Command);

    /// Starts what it can and answers what is done, without waiting. Returns whether to call again before sleeping.
    fn turn(&mut self) -> bool;

    /// Whether it needs no driver until the next command.
    fn is_idle(&self) -> bool;

    /// The work that must be done before the process exits, as [`Unfinished::left`] counts it.
    fn left(&self) -> usize;
}

struct Inbox<E: Engine> {
    commands: Vec<E::Command>,
    waker: Option<Waker>,
    has_driver: bool,
    is_closed: bool,
}

/// What a driver works on.
struct Core<E: Engine> {
    engine: E,
    /// It trades places with the inbox's vector, so that neither is allocated again.
    batch: Vec<E::Command>,
}

struct Shared<E: Engine> {
    inbox: Mutex<Inbox<E>>,
    /// It is locked before the inbox, and only the exit holds it while it sleeps. It is `None` only during the drop.
    core: Mutex<Option<Core<E>>>,
    fd: RawFd,
    /// The engine's `left` after its last turn, and the commands that have come out of the inbox since.
    left: AtomicUsize,
    generation: Generation,
}

/// What a turn has found.
#[derive(Clone, Copy)]
struct Turn {
    has_more: bool,
    is_idle: bool,
    is_closed: bool,
}

impl<E: Engine> Shared<E> {
    /// Gives the engine the inbox's commands, and returns whether the inbox is closed.
    fn deliver(&self, Core { engine, batch }: &mut Core<E>) -> bool {
        let mut inbox = self.inbox.lock();
        std::mem::swap(&mut inbox.commands, batch);
        self.left.store(engine.left() + batch.len(), Relaxed);
        let is_closed = inbox.is_closed;
        drop(inbox);
        for command in batch.drain(..) {
            // A command may wake a task, whose waker's panic must not cost the others their commands.
            catch_panic(|| engine.push(command));
        }
        is_closed
    }

    fn turn_engine(&self, engine: &mut E) -> bool {
        // A task's waker may panic, and the other tasks still need their answers.
        let has_more = catch_panic(|| engine.turn()).unwrap_or(true);
        self.left.store(engine.left(), Relaxed);
        has_more
    }

    fn with_core<R>(&self, work: impl FnOnce(&mut Core<E>) -> R) -> R {
        work(self.core.lock().as_mut().expect("only the drop takes the core"))
    }

    fn turn(&self) -> Turn {
        self.with_core(|core| {
            let is_closed = self.deliver(core);
            let has_more = self.turn_engine(&mut core.engine);
            Turn { has_more, is_idle: core.engine.is_idle(), is_closed }
        })
    }

    /// Ready once the inbox has changed since that turn.
    fn poll_inbox(&self, last: Turn, waker: &Waker) -> Poll<()> {
        let mut inbox = self.inbox.lock();
        if !inbox.commands.is_empty() || inbox.is_closed != last.is_closed {
            return Poll::Ready(());
        }
        inbox.waker = Some(waker.clone());
        Poll::Pending
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the engine keeps its descriptor, and lives as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }

    fn drive_on_thread(&self) {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).ok();
        let bell = Arc::new(Bell(bell));
        let waker = Waker::from(Arc::clone(&bell));
        loop {
            let turn = self.turn();
            if turn.has_more {
                continue;
            } else if turn.is_idle {
                let mut inbox = self.inbox.lock();
                if inbox.commands.is_empty() {
                    (inbox.waker, inbox.has_driver) = (None, false);
                    return;
                }
            } else if self.poll_inbox(turn, &waker).is_pending() {
                bell.sleep(self.fd());
            }
        }
    }
}

impl<E: Engine> Unfinished for Shared<E> {
    fn name(&self) -> &'static str {
        E::NAME
    }

    fn left(&self) -> usize {
        let inbox = self.inbox.lock();
        // Commands that come during the exit are no progress, so they count only while nothing else does.
        match self.left.load(Relaxed) {
            0 => usize::from(!inbox.commands.is_empty()),
            left => left,
        }
    }

    fn finish(&self) {
        self.with_core(|core| {
            self.deliver(core);
            loop {
                if self.turn_engine(&mut core.engine) {
                    continue;
                } else if core.engine.left() == 0 {
                    return;
                }
                Bell(None).sleep(self.fd());
            }
        });
    }
}

impl<E: Engine> Drop for Shared<E> {
    fn drop(&mut self) {
        dispose(self.core.lock().take());
    }
}

/// The way to an engine. Once this is dropped, the engine finishes its commands and is dropped too.
pub(crate) struct Handle<E: Engine>(Arc<Shared<E>>);

impl<E: Engine> Handle<E> {
    pub fn new(engine: E) -> Self {
        let shared = Arc::new(Shared {
            inbox: Mutex::new(Inbox {
                commands: Vec::new(),
                waker: None,
                has_driver: false,
                is_closed: false,
            }),
            fd: engine.as_fd().as_raw_fd(),
            core: Mutex::new(Some(Core { engine, batch: Vec::new() })),
            left: AtomicUsize::new(0),
            generation: Generation::current(),
        });
        exit::register(&shared);
        Self(shared)
    }

    pub fn is_inherited(&self) -> bool {
        self.0.generation.is_inherited()
    }

    /// A forked child gets the command back, since it has no driver.
    pub fn send(&self, command: E::Command) -> Result<(), E::Command> {
        if self.is_inherited() {
            return Err(command);
        }
        let mut inbox = self.0.inbox.lock();
        inbox.commands.push(command);
        let waker = inbox.waker.take();
        let had_driver = std::mem::replace(&mut inbox.has_driver, true);
        drop(inbox);
        if let Some(waker) = waker {
            waker.wake();
        }
        if !had_driver {
            let task = Task(Some(Arc::clone(&self.0)));
            // With no runtime the task is dropped, and so a thread takes over.
            if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                runtime.spawn(task.run());
            }
        }
        Ok(())
    }
}

impl<E: Engine> Drop for Handle<E> {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(Arc::clone(&self.0));
        }
        let mut inbox = self.0.inbox.lock();
        inbox.is_closed = true;
        let waker = inbox.waker.take();
        drop(inbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Wakes a driver's thread. Without a descriptor, the thread looks each millisecond.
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

/// A driver on tokio. It is `None` once the engine has had its last command.
struct Task<E: Engine>(Option<Arc<Shared<E>>>);

impl<E: Engine> Task<E> {
    async fn run(mut self) {
        if let Some(shared) = &self.0
            && drive(shared).await.is_ok()
        {
            self.0 = None;
        }
    }
}

async fn drive<E: Engine>(shared: &Shared<E>) -> io::Result<()> {
    // SAFETY: `shared` keeps the descriptor open, and outlives this variable.
    let fd = unsafe { register(shared.fd()) }?;
    let mut has_just_answered = false;
    loop {
        let turn = shared.turn();
        if turn.has_more {
            has_just_answered = true;
            let_others_run().await;
            continue;
        } else if turn.is_closed && turn.is_idle {
            return Ok(());
        }
        let is_command = poll_fn(|context| match poll_edge(&fd, context) {
            Poll::Pending => shared.poll_inbox(turn, context.waker()).map(|()| Ok(true)),
            ready => ready.map_ok(|()| false),
        });
        // Right after answers, a command comes from a task that another worker has taken. Waiting for
        // this worker's tasks would not add to its batch, and each yield wakes a worker.
        if is_command.await? & !std::mem::take(&mut has_just_answered) {
            let_others_run().await;
        }
    }
}

impl<E: Engine> Drop for Task<E> {
    fn drop(&mut self) {
        match self.0.take() {
            Some(shared) if shared.generation.is_inherited() => std::mem::forget(shared),
            Some(shared) => spawn_or_run("megablock-async", move || shared.drive_on_thread()),
            None => {}
        }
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
    // SAFETY: the caller keeps the descriptor open for as long as the result lives.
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
