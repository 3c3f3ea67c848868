//! Serves the cache over TCP, with one task for each connection.

use std::io::{self, Result};
use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::protocol::{HEADER_LEN, Request, encode_reply};
use super::store::Store;

/// Each connection reserves this much for its input and for its output.
const BUFFER_LEN: usize = 64 << 10;

async fn answer(stream: TcpStream, store: Arc<Store>) -> Result<()> {
    stream.set_nodelay(true)?;
    let (mut stream, mut output) =
        (BufReader::with_capacity(BUFFER_LEN, stream), Vec::with_capacity(BUFFER_LEN));
    while !stream.fill_buf().await?.is_empty() {
        let mut header = [0; HEADER_LEN];
        stream.read_exact(&mut header).await?;
        output.clear();
        match Request::decode(header)? {
            Request::Get { key } => store.get(key, |value| encode_reply(value, &mut output)),
            Request::Set { key, len } => {
                let mut value = Vec::with_capacity(len);
                while let missing @ 1.. = len - value.len() {
                    if (&mut stream).take(missing as u64).read_buf(&mut value).await? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                }
                store.set(key, value.into());
                encode_reply(&[], &mut output);
            }
            Request::Evict { percent } => {
                // The sweep is long, and would hold up the other connections of this worker.
                let store = Arc::clone(&store);
                tokio::task::spawn_blocking(move || store.evict(percent)).await?;
                encode_reply(&[], &mut output);
            }
            Request::LiveBytes => encode_reply(&(store.live_bytes() as u64).to_le_bytes(), &mut output),
        }
        stream.write_all(&output).await?;
    }
    Ok(())
}

async fn accept(listener: TcpListener) {
    let store = Arc::new(Store::default());
    while let Ok((stream, _)) =
        listener.accept().await.inspect_err(|error| eprintln!("cannot accept: {error}"))
    {
        let answering = answer(stream, Arc::clone(&store));
        tokio::spawn(async {
            answering.await.inspect_err(|error| eprintln!("closing a connection: {error}"))
        });
    }
}

/// Prints the loopback port that the kernel chose, and serves until standard input closes. The server
/// therefore ends even if its driver is killed.
pub fn serve() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_io().build()?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
    println!("{}", listener.local_addr()?.port());
    runtime.spawn(accept(listener));
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
