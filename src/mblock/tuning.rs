//! The tunables of the MBlock layer, each with its unit and the reason for its value.

const MIB: usize = 1 << 20;

/// The most page heaps that a node has of each backing. That is one for every eight arenas on 144 CPUs.
pub(crate) const MAX_SHARDS: usize = if cfg!(loom) { 2 } else { 36 };
/// Those of the node on which a profile's samples lie. Samples are rare, so these need only get around a stalled thread.
pub(crate) const PROFILE_SHARDS: usize = if cfg!(loom) { 1 } else { 2 };
/// The runs that an arena takes from other page heaps before it grows its own. Otherwise own-buffers shares one lock.
pub(crate) const MAX_BORROWED: u32 = 8;
/// The bytes of a node's first THP memory that lie on small pages, so that a tiny program stays tiny.
pub(crate) const INITIAL_REGION: usize = 4 * MIB;
/// A heap of fewer bytes is *slight*: one hugepage is over 3% of it, so it gives up a little speed to need one fewer. Below half
/// of this, a shard's spans and dense objects share hugepages, and free memory waits for the longest decay time.
pub(crate) const SLIGHT_HEAP: usize = 64 * MIB;
/// A slight heap starts a hugepage on small pages only after a pause of at least this many milliseconds, since a wrong guess
/// takes about one. That lowers the peak of crate-indexmap.
pub(crate) const CREEP_PAUSE_MS: u64 = 10;
/// Growth after a pause of this many milliseconds is the next of a program's bursts, whose memory should stay whole and warm.
pub(crate) const BURST_PAUSE_MS: u64 = 1500;
/// Address space grows by this fraction of itself, which keeps system calls and mappings few.
pub(crate) const STEP_DIVISOR: usize = 4;
/// A heap of fewer bytes is small, and makes few system calls: a step has at least this size, and the heap asks the kernel
/// nothing that glibc's would not. Its caches may hold as much.
pub(crate) const SMALL_HEAP: usize = 16 * MIB;
/// The most bytes of a step, which strict overcommit charges for.
pub(crate) const MAX_STEP: usize = 1024 * MIB;
/// hugetlb and locked memory are resident as soon as they are mapped, so they grow by this smaller fraction.
pub(crate) const RESIDENT_STEP_DIVISOR: usize = 64;
/// A THP fault that takes more microseconds than this may have compacted memory. An ordinary one takes about 170.
pub(crate) const SLOW_FAULT_US: u64 = 1000;
/// After faults that did compact, new memory lies on small pages for this many milliseconds.
pub(crate) const STALL_PAUSE_MS: u64 = 2000;
/// Changes of advice may take this fraction of `vm.max_map_count`, and half as much again each time that the heap
/// doubles from there.
pub(crate) const MAPPINGS_DIVISOR: usize = 16;
/// Where nodes' mappings interleave, a thread looks this many bytes each way for the addresses of its own.
pub(crate) const LOCAL_STRETCH: usize = 32 * MIB;
/// The most bytes that one system call releases, which bounds how long the kernel holds its own locks.
pub(crate) const RELEASE_PIECE: usize = 64 * MIB;
/// A stretch of released addresses of this many bytes is unmapped, which frees its page tables and its charge against
/// `ulimit -v`. Shorter ones stay, or the mappings would multiply.
pub(crate) const WORTH_UNMAPPING: usize = 64 * MIB;
/// Under `ulimit -v` or `ulimit -d`, the heap keeps unused addresses up to this fraction of the limit. That is 64 MiB
/// of 1 GiB, as much as glibc may keep.
pub(crate) const SPARE_ADDRESSES_DIVISOR: usize = 16;
