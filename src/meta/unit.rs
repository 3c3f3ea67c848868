//! Lengths in blocks and in MBlocks. They are types of their own, so that neither can be taken for the other or for bytes.

use core::ops::{Add, Sub};

use super::MBLOCK;

/// The bytes of a block, the unit of spans and large objects. It does not depend on the kernel's page size.
pub(crate) const BLOCK: usize = 4096;
pub(crate) const BLOCKS_PER_MBLOCK: usize = MBLOCK / BLOCK;

macro_rules! units {
    ($($(#[$doc:meta])* $name:ident of $bytes:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[repr(transparent)]
        pub(crate) struct $name(pub usize);

        impl $name {
            pub const ZERO: Self = Self(0);
            pub const ONE: Self = Self(1);

            /// The most that fit in `bytes`.
            #[inline(always)]
            pub const fn within(bytes: usize) -> Self {
                Self(bytes / $bytes)
            }

            #[inline(always)]
            pub const fn bytes(self) -> usize {
                self.0.wrapping_mul($bytes)
            }
        }

        impl Add for $name {
            type Output = Self;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                Self(self.0 + other.0)
            }
        }

        impl Sub for $name {
            type Output = Self;

            #[inline(always)]
            fn sub(self, other: Self) -> Self {
                Self(self.0 - other.0)
            }
        }
    )*};
}

units! {
    /// A number of blocks.
    Blocks of BLOCK;
    /// A number of MBlocks.
    MBlocks of MBLOCK;
}

impl Blocks {
    /// The fewest that hold `bytes`.
    #[inline(always)]
    pub const fn covering(bytes: usize) -> Self {
        Self(bytes.div_ceil(BLOCK))
    }

    /// The fewest MBlocks that hold as much.
    #[inline(always)]
    pub const fn in_mblocks(self) -> MBlocks {
        MBlocks(self.0.div_ceil(BLOCKS_PER_MBLOCK))
    }
}

impl MBlocks {
    #[inline(always)]
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}
