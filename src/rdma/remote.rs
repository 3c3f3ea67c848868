//! The descriptor of memory that a peer has granted.

use std::ops::RangeBounds;

use super::Error;
use crate::dma::bounds::resolve;

/// Names a range of a peer's memory. It is plain data: only the peer's device decides what it opens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RemoteBuf {
    address: u64,
    len: u64,
    key: u32,
}

impl RemoteBuf {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 20;

    /// For a peer that sends its address and `rkey` in a form of its own.
    #[must_use]
    pub const fn new(address: u64, len: u64, key: u32) -> Self {
        Self { address, len, key }
    }

    /// The address in the peer's process.
    #[must_use]
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[must_use]
    pub const fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    #[must_use]
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `rkey`.
    #[must_use]
    pub const fn key(&self) -> u32 {
        self.key
    }

    /// A part of the range.
    ///
    /// # Errors
    ///
    /// If that is backwards or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        let range = resolve(range, self.len).map_err(|asked| {
            Error::invalid(
                format_args!("reach {asked:?} of a peer's buffer"),
                format_args!("it has {} bytes", self.len),
            )
        })?;
        Ok(Self {
            address: self.address.wrapping_add(range.start),
            len: range.end - range.start,
            key: self.key,
        })
    }

    /// The address, the length and the key, each little-endian. This form will not change.
    #[must_use]
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16..].copy_from_slice(&self.key.to_le_bytes());
        bytes
    }

    /// Reads what `to_bytes` wrote.
    ///
    /// # Errors
    ///
    /// If the length is not [`ENCODED_LEN`](Self::ENCODED_LEN), or the range overflows.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let parse = || {
            let (address, rest) = bytes.split_first_chunk()?;
            let (len, key) = rest.split_first_chunk()?;
            let remote = Self::new(
                u64::from_le_bytes(*address),
                u64::from_le_bytes(*len),
                u32::from_le_bytes(key.try_into().ok()?),
            );
            remote.address.checked_add(remote.len).map(|_| remote)
        };
        parse().ok_or_else(|| {
            Error::invalid(
                "read a peer's descriptor",
                format_args!("these {} bytes are not one", bytes.len()),
            )
        })
    }
}
