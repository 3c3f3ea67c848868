//! What buffers have in common with slices: they compare and hash as their bytes do.

use std::borrow::{Borrow, BorrowMut};
use std::hash::{Hash, Hasher};

use super::buf::DmaBuf;
use super::frozen::FrozenBuf;

macro_rules! like_a_slice {
    ($($buffer:ty),*) => {$(
        impl AsRef<[u8]> for $buffer {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl Borrow<[u8]> for $buffer {
            fn borrow(&self) -> &[u8] {
                self
            }
        }

        impl<Other: AsRef<[u8]> + ?Sized> PartialEq<Other> for $buffer {
            fn eq(&self, other: &Other) -> bool {
                **self == *other.as_ref()
            }
        }

        impl Eq for $buffer {}

        impl Hash for $buffer {
            fn hash<H: Hasher>(&self, state: &mut H) {
                (**self).hash(state);
            }
        }

        like_a_slice!(@compare $buffer: [u8], &[u8], Vec<u8>);
    )*};
    (@compare $buffer:ty: $($bytes:ty),*) => {$(
        impl PartialEq<$buffer> for $bytes {
            fn eq(&self, buffer: &$buffer) -> bool {
                buffer == self
            }
        }
    )*};
}

like_a_slice!(DmaBuf, FrozenBuf);

impl AsMut<[u8]> for DmaBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl BorrowMut<[u8]> for DmaBuf {
    fn borrow_mut(&mut self) -> &mut [u8] {
        self
    }
}
