//! The buffers that a queued operation owns.

use super::buf::DmaBuf;
use super::frozen::FrozenBuf;

/// The memory of a request. A buffer, or a `Vec` of them for vectored I/O, converts into it.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Buffers {
    /// The request moves no data.
    #[default]
    None,
    /// One buffer.
    One(DmaBuf),
    /// Buffers that are filled or written in turn.
    Many(Vec<DmaBuf>),
    /// One shared buffer, which can only be written out.
    Frozen(FrozenBuf),
    /// Shared buffers that are written in turn.
    ManyFrozen(Vec<FrozenBuf>),
    /// `Bytes` that are written in turn: one, if the request was given one.
    #[cfg(feature = "bytes")]
    Bytes(Vec<bytes::Bytes>),
}

impl Buffers {
    /// The buffer of a request that was given one [`DmaBuf`]. Anything else is dropped, and gives `None`;
    /// [`try_into_one`](Self::try_into_one) keeps it.
    #[must_use]
    pub fn into_one(self) -> Option<DmaBuf> {
        self.try_into_one().ok()
    }

    /// The buffer of a request that was given one [`DmaBuf`].
    ///
    /// # Errors
    ///
    /// Gives anything else back.
    pub fn try_into_one(self) -> Result<DmaBuf, Self> {
        if let Self::One(buf) = self { Ok(buf) } else { Err(self) }
    }

    /// The buffers of a request that was given any number of [`DmaBuf`]s.
    ///
    /// # Errors
    ///
    /// Gives shared buffers back.
    pub fn try_into_vec(self) -> Result<Vec<DmaBuf>, Self> {
        match self {
            Self::None => Ok(Vec::new()),
            Self::One(buf) => Ok(vec![buf]),
            Self::Many(bufs) => Ok(bufs),
            shared => Err(shared),
        }
    }

    /// Every buffer of a pool, frozen if it was not. `Bytes` are dropped; `into_bytes` keeps them.
    #[must_use]
    pub fn into_frozen(self) -> Vec<FrozenBuf> {
        match self {
            Self::None => Vec::new(),
            Self::One(buf) => vec![buf.freeze()],
            Self::Many(bufs) => bufs.into_iter().map(DmaBuf::freeze).collect(),
            Self::Frozen(buf) => vec![buf],
            Self::ManyFrozen(bufs) => bufs,
            #[cfg(feature = "bytes")]
            Self::Bytes(_) => Vec::new(),
        }
    }

    /// Every buffer of any request, with no copy.
    #[cfg(feature = "bytes")]
    #[must_use]
    pub fn into_bytes(self) -> Vec<bytes::Bytes> {
        match self {
            Self::Bytes(all) => all,
            pooled => pooled.into_frozen().into_iter().map(Into::into).collect(),
        }
    }

    /// Whether any of them was got before this process was forked, and so has no memory here.
    #[cfg(feature = "storage")]
    pub(crate) fn any_is_inherited(&self) -> bool {
        match self {
            Self::None => false,
            Self::One(buf) => buf.is_inherited(),
            Self::Many(bufs) => bufs.iter().any(DmaBuf::is_inherited),
            Self::Frozen(buf) => buf.is_inherited(),
            Self::ManyFrozen(bufs) => bufs.iter().any(FrozenBuf::is_inherited),
            // Their owners are hidden, so those of an inherited pool fault as they would for any other reader.
            #[cfg(feature = "bytes")]
            Self::Bytes(_) => false,
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Buffers {
            fn from(buffers: $from) -> Self {
                Self::$variant(buffers)
            }
        }
    )*};
}

conversions!(DmaBuf => One, Vec<DmaBuf> => Many, FrozenBuf => Frozen, Vec<FrozenBuf> => ManyFrozen);

#[cfg(feature = "bytes")]
conversions!(Vec<bytes::Bytes> => Bytes);

#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffers {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::Bytes(vec![bytes])
    }
}
