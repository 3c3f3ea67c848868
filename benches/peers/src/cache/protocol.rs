//! The cache's messages. Numbers are little-endian.
//!
//! A request is a command byte, an argument of 8 bytes, a length of 4 bytes and that many bytes of
//! value. A reply is a length of 4 bytes and that many bytes. No value is empty, so an empty reply to
//! a `Get` is a miss.

use std::io::{Error, ErrorKind, Result};

pub const MAX_VALUE: usize = 1 << 20;
pub const HEADER_LEN: usize = 13;

#[derive(Clone, Copy)]
pub enum Request {
    Get {
        key: u64,
    },
    /// The value follows the header.
    Set {
        key: u64,
        len: usize,
    },
    /// Drops each value with this chance.
    Evict {
        percent: u8,
    },
    /// Asks for the total length of the values. The reply has 8 bytes.
    LiveBytes,
}

impl Request {
    pub fn encode(self, output: &mut Vec<u8>) {
        let (command, argument, len) = match self {
            Self::Get { key } => (b'G', key, 0),
            Self::Set { key, len } => (b'S', key, len),
            Self::Evict { percent } => (b'E', percent.into(), 0),
            Self::LiveBytes => (b'L', 0, 0),
        };
        output.push(command);
        output.extend(argument.to_le_bytes());
        output.extend((len as u32).to_le_bytes());
    }

    pub fn decode(header: [u8; HEADER_LEN]) -> Result<Self> {
        let [command, argument @ .., a, b, c, d] = header;
        match (command, u64::from_le_bytes(argument), decode_len([a, b, c, d])?) {
            (b'G', key, 0) => Ok(Self::Get { key }),
            (b'S', key, len @ 1..) => Ok(Self::Set { key, len }),
            (b'E', percent @ ..=100, 0) => Ok(Self::Evict { percent: percent as u8 }),
            (b'L', 0, 0) => Ok(Self::LiveBytes),
            _ => Err(Error::new(ErrorKind::InvalidData, format!("{header:02x?} is not a request"))),
        }
    }
}

pub fn encode_reply(reply: &[u8], output: &mut Vec<u8>) {
    output.extend((reply.len() as u32).to_le_bytes());
    output.extend_from_slice(reply);
}

/// A length is checked before anything is allocated for it.
pub fn decode_len(bytes: [u8; 4]) -> Result<usize> {
    match u32::from_le_bytes(bytes) as usize {
        len @ ..=MAX_VALUE => Ok(len),
        len => Err(Error::new(
            ErrorKind::InvalidData,
            format!("a value has {len} bytes; the limit is {MAX_VALUE}"),
        )),
    }
}
