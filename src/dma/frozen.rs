//! A buffer that many owners may read.

use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;

use super::bounds::resolve;
use super::buf::sealed::Sealed;
use super::buf::{Buffer, DmaBuf};
use super::error::Error;
use super::region::Region;

/// A read-only part of a [`DmaBuf`], cheap to clone. The buffer goes back with its last part.
///
/// ```
/// # let pool = megablock::dma::DmaPool::builder().capacity(2 << 20).build()?;
/// let mut buf = pool.get(11)?;
/// buf.copy_from_slice(b"hello world");
/// let frozen = buf.freeze();
/// assert_eq!(&*frozen.slice(6..)?, b"world");
/// # Ok::<(), megablock::dma::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FrozenBuf {
    whole: Arc<DmaBuf>,
    part: Range<usize>,
}

impl FrozenBuf {
    /// A part of this part, at any offset.
    ///
    /// # Errors
    ///
    /// If the range is backwards or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let (skipped, len) = (self.part.start, self.part.len());
        let part = resolve(range, len).map_err(|_| Error::InvalidRange { len })?;
        Ok(Self { whole: Arc::clone(&self.whole), part: skipped + part.start..skipped + part.end })
    }

    /// The whole buffer, writable again.
    ///
    /// # Errors
    ///
    /// Gives this back if another clone or slice exists.
    pub fn thaw(self) -> Result<DmaBuf, Self> {
        Arc::try_unwrap(self.whole).map_err(|whole| Self { whole, part: self.part })
    }

    #[cfg(feature = "storage")]
    pub(super) fn is_inherited(&self) -> bool {
        self.whole.is_inherited()
    }
}

impl DmaBuf {
    /// Makes the buffer read-only, so that it can be cloned and sliced without a copy.
    #[must_use]
    pub fn freeze(self) -> FrozenBuf {
        self.into()
    }
}

impl From<DmaBuf> for FrozenBuf {
    fn from(buf: DmaBuf) -> Self {
        Self { part: 0..buf.len(), whole: Arc::new(buf) }
    }
}

impl Sealed for FrozenBuf {}

impl Buffer for FrozenBuf {
    #[inline]
    fn region(&self) -> &Region {
        self.whole.region()
    }
}

impl Deref for FrozenBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.whole[self.part.clone()]
    }
}

#[cfg(feature = "bytes")]
impl From<FrozenBuf> for bytes::Bytes {
    /// Makes no copy.
    fn from(buf: FrozenBuf) -> Self {
        Self::from_owner(buf)
    }
}

/// Advancing drops bytes from the front of this part alone.
#[cfg(feature = "bytes")]
impl bytes::Buf for FrozenBuf {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self
    }

    fn advance(&mut self, count: usize) {
        assert!(count <= self.len(), "cannot advance by {count} bytes, past a FrozenBuf's end");
        self.part.start += count;
    }

    /// Makes no copy.
    fn copy_to_bytes(&mut self, len: usize) -> bytes::Bytes {
        let start = self.part.start;
        self.advance(len);
        Self { whole: Arc::clone(&self.whole), part: start..start + len }.into()
    }
}
