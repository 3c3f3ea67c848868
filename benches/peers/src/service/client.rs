//! One connection to the cache, with one request in flight.

use std::io::{BufReader, Error, Read, Result, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use megablock_peers::cache::protocol::{Request, decode_len};

/// A server that hangs fails the run after this long.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Client {
    stream: BufReader<TcpStream>,
    buffer: Vec<u8>,
}

impl Client {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&(Ipv4Addr::LOCALHOST, port).into(), TIMEOUT)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        Ok(Self { stream: BufReader::with_capacity(64 << 10, stream), buffer: Vec::new() })
    }

    fn call(&mut self, request: Request, value: &[u8]) -> Result<&[u8]> {
        self.buffer.clear();
        request.encode(&mut self.buffer);
        self.buffer.extend_from_slice(value);
        self.stream.get_mut().write_all(&self.buffer)?;
        let mut len = [0; 4];
        self.stream.read_exact(&mut len)?;
        self.buffer.resize(decode_len(len)?, 0);
        self.stream.read_exact(&mut self.buffer)?;
        Ok(&self.buffer)
    }

    pub fn get(&mut self, key: u64) -> Result<Option<&[u8]>> {
        Ok(Some(self.call(Request::Get { key }, &[])?).filter(|value| !value.is_empty()))
    }

    pub fn set(&mut self, key: u64, value: &[u8]) -> Result<()> {
        self.call(Request::Set { key, len: value.len() }, value).map(drop)
    }

    pub fn evict(&mut self, percent: u8) -> Result<()> {
        self.call(Request::Evict { percent }, &[]).map(drop)
    }

    pub fn live_bytes(&mut self) -> Result<u64> {
        self.call(Request::LiveBytes, &[])?.try_into().map(u64::from_le_bytes).map_err(Error::other)
    }
}
