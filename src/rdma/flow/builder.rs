//! A reader's settings, and their limits.

use super::Reader;
use crate::rdma::Error;

const MAX_WINDOW: usize = 1 << 16;

/// The settings of a [`Reader`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder {
    max_read_size: usize,
    max_outstanding_reads: usize,
}

impl Default for ReaderBuilder {
    fn default() -> Self {
        Self { max_read_size: 32_768, max_outstanding_reads: 8 }
    }
}

impl ReaderBuilder {
    /// The most bytes in one READ. The default is 32768. It is lowered to each device's limit.
    pub fn max_read_size(self, max_read_size: usize) -> Self {
        Self { max_read_size, ..self }
    }

    /// The most READs in flight over all connections. The default is 8, and it is lowered to 65536.
    /// What a device cannot take at once waits. The READs of a peer that has stalled do not count.
    pub fn max_outstanding_reads(self, max_outstanding_reads: usize) -> Self {
        Self { max_outstanding_reads, ..self }
    }

    /// Makes a reader with no peers.
    ///
    /// # Errors
    ///
    /// If a setting is zero.
    pub fn build(&self) -> Result<Reader, Error> {
        if self.max_read_size == 0 || self.max_outstanding_reads == 0 {
            return Err(Error::invalid(
                "make a reader",
                "max_read_size and max_outstanding_reads must be at least 1",
            ));
        }
        Ok(Reader::new(self.max_outstanding_reads.min(MAX_WINDOW), self.max_read_size))
    }
}

impl Reader {
    /// The default settings: eight READs of up to 32768 bytes.
    pub fn builder() -> ReaderBuilder {
        ReaderBuilder::default()
    }
}
