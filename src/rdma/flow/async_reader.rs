//! Connections and readers that tokio tasks share.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use tokio::sync::oneshot::{Sender, channel};

use super::futures::{Receive, RunFuture, delivered, unanswered};
use super::mailbox::Mailbox;
use super::multiplexer::{Key, Multiplexer, NO_PEER};
use super::{PeerId, ReadCompletion, Reader, ReaderBuilder};
use crate::dma::{Buffer, DmaBuf};
use crate::event_loop::driver::Handle;
use crate::pending::Untaken;
use crate::pending::exit::dispose;
use crate::rdma::connection_grant::Unbound;
use crate::rdma::library::Libraries;
use crate::rdma::operation::Limits;
use crate::rdma::{
    Access, Completion, Connection, DcAddress, DcPath, Domain, Error, ForeignBuf, Grant, Refused, RemoteBuf,
    Request,
};

/// A [`Reader`] for tokio. The connections that are added to it share its window. Clones share it.
///
/// The first use spawns a task on its runtime, as for an [`AsyncQueue`](crate::storage::AsyncQueue).
#[derive(Clone)]
pub struct AsyncReader(Arc<Handle<Multiplexer>>);

struct Link {
    reader: AsyncReader,
    key: Key,
    /// It is `None` only during the drop.
    domain: Option<Domain>,
    addresses: [SocketAddr; 2],
    greeting: Vec<u8>,
    limits: Limits,
    messages: Arc<Mailbox>,
    earlier: Arc<Mailbox>,
    untaken: Arc<Untaken<Error>>,
    /// It is cleared by `disconnect`, since the program has then given its SENDs and WRITEs up.
    prints_loss: Arc<AtomicBool>,
}

/// A [`Connection`] that any number of tokio tasks share. Clones are cheap.
///
/// Each call queues its work at once, in the order of the calls, and returns a future that borrows nothing.
/// Dropping that never blocks: the work goes on, and its buffers then return to the pool. Once the last clone and
/// the last future have been dropped, the connection finishes its SENDs and WRITEs and ends, and the process does not
/// exit before that. [`close`](Self::close) waits for them, and reports their errors. Keepalives run meanwhile.
///
/// ```no_run
/// use megablock::rdma::{AsyncConnection, Endpoint, RemoteBuf, Request};
///
/// # async fn fetch(pool: megablock::dma::DmaPool) -> Result<(), Box<dyn std::error::Error>> {
/// let connection = Endpoint::new(&pool)?.connect_async("192.0.2.1:7471", b"").await?;
/// let connection = AsyncConnection::new(connection)?;
/// let receive = Request::receive(pool.get_async(RemoteBuf::ENCODED_LEN).await?);
/// let remote = RemoteBuf::from_bytes(&connection.run(receive).await.into_buffer()?)?;
/// let done = connection.read(pool.get_async(1 << 20).await?, remote).await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct AsyncConnection(Arc<Link>);

impl ReaderBuilder {
    /// Like [`build`](Self::build), for tokio.
    ///
    /// # Errors
    ///
    /// If a setting is zero, or no descriptor is left.
    pub fn build_async(&self) -> Result<AsyncReader, Error> {
        Ok(AsyncReader(Arc::new(Handle::new(Multiplexer::new(self.build()?)?))))
    }
}

impl AsyncReader {
    /// A reader with the default settings. [`ReaderBuilder::build_async`] takes others.
    ///
    /// # Errors
    ///
    /// If no descriptor is left.
    pub fn new() -> Result<Self, Error> {
        Reader::builder().build_async()
    }

    fn send(&self, command: impl FnOnce(&mut Multiplexer) + Send + 'static) {
        // In a forked child this drops the command, and so its future gets no answer.
        _ = self.0.send(Box::new(command));
    }

    fn link(&self, connection: &Connection) -> AsyncConnection {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        let limits = connection.state().pair.limits;
        AsyncConnection(Arc::new(Link {
            reader: self.clone(),
            key: KEYS.fetch_add(1, Relaxed),
            domain: Some(connection.domain().clone()),
            addresses: [connection.local_addr(), connection.peer_addr()],
            greeting: connection.greeting().into(),
            limits,
            messages: Mailbox::new(0),
            earlier: Mailbox::new(connection.pending()),
            untaken: Untaken::new(),
            prints_loss: Arc::new(AtomicBool::new(true)),
        }))
    }

    /// Takes a connection over. Requests that it has already are left to finish, and [`AsyncConnection::earlier`]
    /// gives their completions.
    #[must_use = "dropping it ends the connection"]
    pub fn add(&self, connection: Connection) -> AsyncConnection {
        let shared = self.link(&connection);
        let (key, earlier) = (shared.0.key, Arc::clone(&shared.0.earlier));
        self.send(move |engine| {
            let id = engine.reader.add(connection);
            engine.join(key, id, earlier);
        });
        shared
    }

    /// As [`Reader::add_dc`]. **DC has not run on real hardware.**
    ///
    /// # Errors
    ///
    /// As for `Reader::add_dc`.
    pub async fn add_dc(
        &self,
        connection: Connection,
        target: DcAddress,
        path: DcPath,
    ) -> Result<AsyncConnection, Box<Refused<Connection>>> {
        let shared = self.link(&connection);
        let earlier = Arc::clone(&shared.0.earlier);
        let add = move |engine: &mut Multiplexer, key, sender: Sender<_>| {
            _ = sender
                .send(engine.reader.add_dc(connection, target, path).map(|id| engine.join(key, id, earlier)));
        };
        shared.ask(add, |error| Err(Box::new(Refused { error, buffer: None }))).await.map(|()| shared)
    }
}

impl AsyncConnection {
    /// Takes a connection over, with a default reader of its own. [`AsyncReader::add`] shares one.
    ///
    /// # Errors
    ///
    /// If no descriptor is left.
    pub fn new(connection: Connection) -> Result<Self, Error> {
        Ok(AsyncReader::new()?.add(connection))
    }

    /// As [`Connection::domain`].
    #[must_use]
    pub fn domain(&self) -> &Domain {
        self.0.domain.as_ref().expect("only the drop takes the domain")
    }

    /// This side's address.
    #[must_use]
    pub fn local_addr(&self) -> SocketAddr {
        self.0.addresses[0]
    }

    /// The peer's address.
    #[must_use]
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.addresses[1]
    }

    /// As [`Connection::greeting`].
    #[must_use]
    pub fn greeting(&self) -> &[u8] {
        &self.0.greeting
    }

    fn is_inherited(&self) -> bool {
        self.0.reader.0.is_inherited()
    }

    /// Sends a command, and gives the future of its answer. That keeps the connection open.
    fn ask<T: Send + 'static, Command, Failed>(
        &self,
        command: Command,
        failed: Failed,
    ) -> impl Future<Output = T> + Send + Unpin + use<T, Command, Failed>
    where
        Command: FnOnce(&mut Multiplexer, Key, Sender<T>) + Send + 'static,
        Failed: Fn(Error) -> T + Send + Unpin,
    {
        let (key, (sender, mut receiver), kept) = (self.0.key, channel(), self.clone());
        self.0.reader.send(move |engine| command(engine, key, sender));
        poll_fn(move |context| {
            if kept.is_inherited() {
                return Poll::Ready(failed(unanswered()));
            }
            Pin::new(&mut receiver)
                .poll(context)
                .map(|answer| answer.unwrap_or_else(|_| failed(unanswered())))
        })
    }

    /// Queues a request, as [`Connection::push`] does, and gives its completion.
    ///
    /// Receiving is cancel-safe: if a receive's future is dropped, as by `select!` or `timeout`, its message goes to the
    /// next receive. The dropped one's buffer stays with the device until then, so it must be long enough for that
    /// message. A receive that is made after the drop gets the message copied into its own buffer, if it fits. In every
    /// other case the completion holds the buffer that the message arrived in.
    pub fn run(&self, request: Request) -> impl Future<Output = Completion> + Send + Unpin + use<> {
        let (tag, is_receive) = (request.given_tag(), request.is_receive());
        // A receive that is invalid fails at once, so it must not take a place in line.
        if is_receive && !self.is_inherited() && self.0.limits.allow(&request, self.domain()) {
            return RunFuture::Receive(self.receive(request));
        }
        let (untaken, prints_loss) = (Arc::clone(&self.0.untaken), Arc::clone(&self.0.prints_loss));
        let command = move |engine: &mut Multiplexer, key, sender: Sender<_>| {
            engine.run(key, request, move |done| {
                let is_loss = done.is_outgoing && prints_loss.load(Relaxed);
                let held = done.result.as_ref().err().map(|error| untaken.hold(error.clone(), is_loss));
                _ = sender.send((done, held));
            });
        };
        RunFuture::Other(delivered(
            self.ask(command, move |error| (Completion::without_buffers(tag, is_receive, error), None)),
        ))
    }

    fn receive(&self, request: Request) -> Receive<Self> {
        let (key, tag, mut unposted) = (self.0.key, request.given_tag(), Some(request));
        let place = self.0.messages.join(|| {
            let (request, messages) =
                (unposted.take().expect("this runs once"), Arc::clone(&self.0.messages));
            self.0.reader.send(move |engine| engine.run(key, request, move |done| messages.deliver(done)));
            true
        });
        let own = unposted.map(|request| request.finish(Ok(0)).buffers);
        Receive { place, own, tag, _connection: self.clone() }
    }

    /// Gives the next completion of a request that was pushed before the connection was taken over, such as a
    /// receive that was given to `accept`. It gives `None` once there are no more. Dropping the future loses nothing.
    pub fn earlier(&self) -> impl Future<Output = Option<Completion>> + Send + Unpin + use<> {
        let (place, kept) = ((!self.is_inherited()).then(|| self.0.earlier.join(|| false)), self.clone());
        poll_fn(move |context| {
            let _keeps_the_connection_open = &kept;
            place.as_ref().map_or(Poll::Ready(None), |place| place.poll(context.waker()))
        })
    }

    /// `on_done` runs after the read, and before its answer.
    fn read_with<Push, Done>(
        &self,
        push: Push,
        on_done: Done,
    ) -> impl Future<Output = ReadCompletion> + Send + Unpin + use<Push, Done>
    where
        Push: FnOnce(&mut Reader, PeerId, u64) + Send + 'static,
        Done: FnOnce() + Send + 'static,
    {
        let untaken = Arc::clone(&self.0.untaken);
        let command = move |engine: &mut Multiplexer, key, sender: Sender<_>| {
            engine.read(key, push, move |done| {
                on_done();
                let held = done.result.as_ref().err().map(|error| untaken.hold(error.clone(), false));
                _ = sender.send((done, held));
            });
        };
        delivered(self.ask(command, |error| (ReadCompletion::new(NO_PEER, 0, Err(error)), None)))
    }

    /// A flow-controlled read, as [`Reader::push`].
    pub fn read(
        &self,
        buf: DmaBuf,
        from: RemoteBuf,
    ) -> impl Future<Output = ReadCompletion> + Send + Unpin + use<> {
        self.read_with(move |reader, id, tag| reader.push(id, buf, from, tag), || ())
    }

    /// As [`Reader::push_foreign`].
    pub fn read_foreign(
        &self,
        buf: &ForeignBuf,
        from: RemoteBuf,
    ) -> impl Future<Output = ReadCompletion> + Send + Unpin + use<> {
        let (buf, kept) = (buf.clone(), buf.clone());
        self.read_with(
            move |reader, id, tag| reader.push_foreign(id, &buf, from, tag),
            || kept.into_last().into_iter().for_each(dispose),
        )
    }

    /// As [`Reader::push_gpu`].
    #[cfg(feature = "gpu")]
    pub fn read_gpu(
        &self,
        pinned: &crate::gpu::PinnedPool,
        buf: &crate::gpu::DeviceBuf,
        from: RemoteBuf,
    ) -> impl Future<Output = ReadCompletion> + Send + Unpin + use<> {
        // Freeing GPU memory and unpinning wait for the GPU, so the driver must not drop the last clone of either.
        let [(pinned, buf), kept] = [(); 2].map(|()| (pinned.clone(), buf.clone()));
        self.read_with(
            move |reader, id, tag| reader.push_gpu(id, &pinned, &buf, from, tag),
            || {
                kept.0.into_last().into_iter().for_each(dispose);
                kept.1.into_last().into_iter().for_each(dispose);
            },
        )
    }

    /// As [`Connection::grant`].
    pub fn grant(
        &self,
        buf: DmaBuf,
        access: Access,
    ) -> impl Future<Output = Result<Grant, Refused>> + Send + Unpin + use<> {
        self.grant_with(move |connection| connection.begin_grant(buf, access))
    }

    /// As [`Connection::grant_read`].
    pub fn grant_read<B: Buffer>(
        &self,
        buf: B,
    ) -> impl Future<Output = Result<Grant<B>, Refused<B>>> + Send + Unpin + use<B> {
        self.grant_with(move |connection| connection.begin_grant_read(buf))
    }

    fn grant_with<B: Buffer, Begin>(
        &self,
        begin: Begin,
    ) -> impl Future<Output = Result<Grant<B>, Refused<B>>> + Send + Unpin + use<B, Begin>
    where
        Begin: FnOnce(&mut Connection) -> Result<Unbound<B>, Refused<B>> + Send + 'static,
    {
        let command =
            move |engine: &mut Multiplexer, key, sender: Sender<_>| match begin(engine.connection(key)) {
                Ok(mut unbound) => match unbound.take_request() {
                    Some(bind) => engine
                        .run(key, bind, move |done| _ = sender.send(unbound.finish(done.result.map(drop)))),
                    None => _ = sender.send(unbound.finish(Ok(()))),
                },
                Err(refused) => _ = sender.send(Err(refused)),
            };
        self.ask(command, |error| Err(Refused { error, buffer: None }))
    }

    /// Waits for the SENDs and WRITEs that any clone has queued so far, and then ends the connection for all of them.
    ///
    /// # Errors
    ///
    /// An error that nobody has taken, because its future was dropped or has not been awaited: that of the first SEND or
    /// WRITE, if any has failed. A receive that the peer's leaving has ended does not count.
    #[doc(alias = "flush", alias = "finish")]
    pub async fn close(self) -> Result<(), Error> {
        Libraries::get()?;
        self.ask(|engine, key, sender| engine.flush(key, sender), drop).await;
        let untaken = self.0.untaken.take();
        let unclaimed = self.0.earlier.take_error().or(self.0.messages.take_error());
        self.disconnect();
        untaken.and(unclaimed.map_or(Ok(()), Err))
    }

    /// Ends the connection now. What is still pending fails, and its buffers come back.
    #[doc(alias = "discard", alias = "abort")]
    pub fn disconnect(&self) {
        let key = self.0.key;
        self.0.prints_loss.store(false, Relaxed);
        self.0.reader.send(move |engine| engine.connection(key).disconnect());
    }

    /// Waits until the connection has ended, and gives the reason.
    pub fn closed(&self) -> impl Future<Output = Error> + Send + Unpin + use<> {
        self.ask(|engine, key, sender| engine.report_end(key, sender), |error| error)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // The command takes the domain along, since its last clone deregisters the whole pool.
        let (key, domain) = (self.key, self.domain.take());
        self.reader.send(move |engine| {
            drop(domain);
            engine.leave(key);
        });
    }
}

impl fmt::Debug for AsyncReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncReader").finish_non_exhaustive()
    }
}

impl fmt::Debug for AsyncConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncConnection").field(&self.peer_addr()).finish()
    }
}
