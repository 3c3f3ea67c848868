//! The allocator's own records and containers. They lie outside the MBlocks.
//!
//! A heap's records all come from its [`MetadataAllocator`], and link only to each other. They are
//! never freed singly, so a stale look-up reads old values rather than crashing. Dropping a heap
//! unmaps them all at once, so no reference to one is `'static`; see [`Record`].

mod address_map;
mod allocator;
mod buckets;
mod field;
mod list;
mod record;
mod shared;
mod tick;
mod unit;

pub(crate) use address_map::{ADDRESS_BITS, AddressMap, MBLOCK, MBLOCK_SHIFT, Root, seed_from_address};
#[allow(unused_imports, reason = "only some debug builds have `shortcuts`")]
pub(crate) use address_map::{LEAF_LEN, ROOT_LEN};
pub(crate) use allocator::{MetadataAllocator, Reach};
pub(crate) use buckets::Buckets;
pub(crate) use field::{Flag, Gauge, Link, U8, U16, U32, U64, Word, Zeroable, written};
pub(crate) use list::{Linked, Links, List};
pub(crate) use record::{Placed, Record, Table};
pub(crate) use shared::{Slot, Stack, Stacked};
pub(crate) use tick::{TICK_MS, Tick, TickField, Ticks};
pub(crate) use unit::{BLOCK, BLOCKS_PER_MBLOCK, Blocks, MBlocks};
