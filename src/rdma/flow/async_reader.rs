//! Connections and readers that tokio tasks share.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use tokio::sync::oneshot::{Sender, channel};

use super::multiplexer::{Key, Multiplexer, NO_PEER};
use super::{PeerId, ReadCompletion, Reader, ReaderBuilder};
use crate::dma::{Buffer, Buffers, DmaBuf};
use crate::driver::{Handle, dispose};
use crate::rdma::connection_grant::Unbound;
use crate::rdma::library::Libraries;
use crate::rdma::{
    Access, Completion, Connection, DcAddress, DcPath, Domain, Error, ErrorKind, ForeignBuf, Grant, Refused,
    RemoteBuf, Request,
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
}

/// A [`Connection`] that any number of tokio tasks share. Clones are cheap.
///
/// Each call queues its work at once, in the order of the calls, and returns a future that borrows nothing.
/// Dropping that never blocks: the work goes on, and its buffers then return to the pool. The connection ends,
/// and fails what is pending, once the last clone and the last future have been dropped. Keepalives run meanwhile.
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

/// The error of a command that got no answer.
fn unanswered() -> Error {
    let lost = || Error::new(ErrorKind::Other, "finish a request", "the connection's driver panicked");
    Libraries::get().err().unwrap_or_else(lost)
}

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
        AsyncConnection(Arc::new(Link {
            reader: self.clone(),
            key: KEYS.fetch_add(1, Relaxed),
            domain: Some(connection.domain().clone()),
            addresses: [connection.local_addr(), connection.peer_addr()],
            greeting: connection.greeting().into(),
        }))
    }

    /// Takes a connection over. Requests that it has already are left to finish, and [`AsyncConnection::earlier`]
    /// gives their completions.
    #[must_use = "dropping it ends the connection"]
    pub fn add(&self, connection: Connection) -> AsyncConnection {
        let shared = self.link(&connection);
        let key = shared.0.key;
        self.send(move |engine| {
            let id = engine.reader.add(connection);
            engine.join(key, id);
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
        let add = move |engine: &mut Multiplexer, key, sender: Sender<_>| {
            _ = sender.send(engine.reader.add_dc(connection, target, path).map(|id| engine.join(key, id)));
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
            if kept.0.reader.0.is_inherited() {
                return Poll::Ready(failed(unanswered()));
            }
            Pin::new(&mut receiver)
                .poll(context)
                .map(|answer| answer.unwrap_or_else(|_| failed(unanswered())))
        })
    }

    /// Queues a request, as [`Connection::push`] does, and gives its completion.
    ///
    /// A receive cannot be taken back from the device. If its future is dropped, it still takes the next message,
    /// which is then lost. So keep the future across a timeout, by awaiting `&mut future`.
    pub fn run(&self, request: Request) -> impl Future<Output = Completion> + Send + Unpin + use<> {
        let (tag, is_receive) = (request.given_tag(), request.is_receive());
        self.ask(
            move |engine, key, sender| engine.run(key, request, |done| _ = sender.send(done)),
            move |error| Completion {
                tag,
                result: Err(error),
                buffers: Buffers::None,
                is_receive,
                immediate: None,
                is_write: false,
            },
        )
    }

    /// Gives the next completion of a request that was pushed before the connection was taken over, such as a
    /// receive that was given to `accept`. It gives `None` once there are no more.
    pub fn earlier(&self) -> impl Future<Output = Option<Completion>> + Send + Unpin + use<> {
        self.ask(|engine, key, sender| engine.claim_earlier(key, sender), |_| None)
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
        let command = move |engine: &mut Multiplexer, key, sender: Sender<_>| {
            engine.read(key, push, |done| {
                on_done();
                _ = sender.send(done);
            });
        };
        self.ask(command, |error| ReadCompletion::new(NO_PEER, 0, Err(error)))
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

    /// Ends the connection. What is still pending fails, and its buffers come back.
    pub fn disconnect(&self) {
        let key = self.0.key;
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
