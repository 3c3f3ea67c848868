//! The allocator's own records and containers. They lie outside the MBlocks.
//!
//! A heap's records all come from its [`MetadataAllocator`], and link only to each other. They are
//! never freed singly, so a stale look-up reads old values rather than crashing. `'static` on a
//! record means "as long as that allocator": dropping a heap unmaps them all at once.

mod address_map;
mod allocator;
mod buckets;
mod field;
mod list;

pub(crate) use address_map::{ADDRESS_BITS, AddressMap, MBLOCK, MBLOCK_SHIFT};
pub(crate) use allocator::MetadataAllocator;
pub(crate) use buckets::Buckets;
pub(crate) use field::{Flag, Link, U8, U16, U32, U64, Word, Zeroable};
pub(crate) use list::{Chain, Chained, Linked, Links, List};
