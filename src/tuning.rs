//! Every tunable of the MBlock layer and the heap, with the reason for its value.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

// Locks.

/// How often a thread looks at a lock that is taken. The first figure, a few microseconds, outlasts a
/// batch of frees. After the second, which outlasts a few page faults, the holder counts as stalled.
pub(crate) const SHORT_SPIN: u32 = if cfg!(loom) { 0 } else { 200 };
pub(crate) const LONG_SPIN: u32 = if cfg!(loom) { 0 } else { 2000 };
/// A thread that has nowhere else to go sleeps this long, and then looks everywhere again.
pub(crate) const RETRY_MS: u8 = 1;
/// A helper that waits for a lock looks this often, in milliseconds, whether a signal handler wants to fork.
pub(crate) const URGENT_FORK_POLL_MS: u64 = 2;
/// A C call waits twice this long, in milliseconds, for a fork to end, and then takes memory apart from the heap.
/// Nearly every fork is over by then, unless it waits for a lock that the caller holds.
#[cfg(feature = "malloc")]
pub(crate) const FORK_WAIT_MS: u64 = 10;

// Taking memory from the kernel.

/// Records are mapped in steps. The first is small, since `mlockall` counts address space.
pub(crate) const FIRST_METADATA_STEP: usize = 512 * KIB;
pub(crate) const METADATA_STEP: usize = MIB;
/// A node has up to this many page heaps of each backing, each the home of some arenas. More arenas to
/// each would share a lock more, and fewer would leave more hugepages partly used.
pub(crate) const MAX_SHARDS: usize = if cfg!(loom) { 2 } else { 36 };
pub(crate) const ARENAS_PER_SHARD: usize = 8;
/// After this many runs from other page heaps, an arena grows its own.
pub(crate) const MAX_BORROWED: u32 = 8;
/// This much of a node's first THP memory lies on small pages, so that a tiny program stays tiny.
pub(crate) const STARTER: usize = 4 * MIB;
/// With less than this fraction resident, the starter grows for new chunks, up to the maximum. When a
/// sparse object outgrows it, its hugepages that are as empty stay small.
pub(crate) const NEARLY_EMPTY_DIVISOR: usize = 4;
pub(crate) const MAX_STARTER: usize = 16 * MIB;
/// Address space grows by this fraction of itself, which keeps system calls and mappings few.
pub(crate) const STEP_DIVISOR: usize = 4;
pub(crate) const MIN_STEP: usize = 16 * MIB;
pub(crate) const MAX_STEP: usize = 1024 * MIB;
/// hugetlb and locked memory are resident as soon as they are mapped, so their steps are much smaller.
pub(crate) const RESIDENT_STEP_DIVISOR: usize = 64;
/// A THP fault that takes longer than this may have compacted memory. If it did, new memory lies on
/// small pages for the second figure, and the scavenger collapses it.
pub(crate) const SLOW_FAULT_US: u64 = 1000;
pub(crate) const STALL_PAUSE_MS: u64 = 2000;
/// Threads leave collapses to the scavenger for as long, once others have run for this long and for a
/// quarter of the time.
pub(crate) const BUSY_THREADS_US: u64 = 2000;
/// Spans get hugepages of their own only where those are no larger than this.
pub(crate) const MAX_GRANULE_APART: usize = 2 * MIB;
/// Hugepages that were split are collapsed as they go back into dense use, up to this much of one
/// request. The rest of it may never be touched.
pub(crate) const MOST_TO_WARM: usize = 64 * MIB;
/// Changes of advice may take this fraction of `vm.max_map_count`, and half as much again each time
/// that the heap doubles from there.
pub(crate) const MAPPINGS_DIVISOR: usize = 16;
/// Where nodes' mappings interleave, a thread looks this far each way for the addresses of its own.
pub(crate) const LOCAL_STRETCH: usize = 32 * MIB;

// Giving whole hugepages back.

/// The period of the scavenger.
pub(crate) const TICK_MS: u64 = 250;
/// Memory goes back once it has stayed unused for this many ticks. Faulting it in again costs far
/// more than using it, so the wait grows, up to the second figure, for a program that keeps doing that.
pub(crate) const IDLE_TICKS: usize = 6;
pub(crate) const MAX_IDLE_TICKS: usize = 32;
/// A longer delay than this, one day, means never.
pub(crate) const MAX_DELAY_TICKS: u32 = (86_400_000 / TICK_MS) as u32;
/// Taking back less than this does not make the wait grow.
pub(crate) const WORTH_REGRETTING: usize = 4 * MIB;
/// The scavenger, and so the helper thread, starts when this much is free. It stops below the second.
pub(crate) const WORTH_RELEASING: usize = 4 * MIB;
pub(crate) const WORTH_FINISHING: usize = 2 * MIB;
/// The longest that a trim waits for the helper thread to end.
pub(crate) const HELPER_EXIT_MS: u64 = 2000;
/// A forked child, or a C program, may count on having one thread. It gets a helper only for this much.
pub(crate) const WORTH_A_SECOND_THREAD: usize = 16 * MIB;
/// Free memory may not suit new requests. When the heap grows past it, some goes back at once, rather
/// than let the heap exceed its highest use by more than this fraction and a floor. The floor is lower
/// for whole hugepages than for pages that need a split.
pub(crate) const OVERSHOOT_DIVISOR: usize = 5;
pub(crate) const OVERSHOOT_FLOOR: usize = 8 * MIB;
pub(crate) const GROWTH_SLACK_FLOOR: usize = 32 * MIB;
/// The most that one system call releases, which bounds how long the kernel holds its own locks.
pub(crate) const RELEASE_PIECE: usize = 64 * MIB;
/// A stretch of released addresses this long is unmapped, which frees its page tables and its
/// charge against `ulimit -v`. Shorter ones stay, or the mappings would multiply.
pub(crate) const WORTH_UNMAPPING: usize = 64 * MIB;
/// Under `ulimit -v` or `ulimit -d`, the heap keeps unused addresses up to this fraction of the limit. That is 64 MiB
/// of 1 GiB, as much as glibc may keep.
pub(crate) const SPARE_ADDRESSES_DIVISOR: usize = 16;
/// The heap asks for that limit whenever a page heap has this many more bytes free than at the last check.
pub(crate) const ADDRESS_CHECK_STEP: usize = 8 * MIB;
/// A call that must unmap for that limit waits this many milliseconds for a lock, which outlasts a tick of the helper.
pub(crate) const ADDRESS_WAIT_MS: u8 = 250;
/// From this size in bytes glibc always unmaps a freed object, so a program may free one with a guard page in it.
pub(crate) const ALWAYS_UNMAPPED_BY_GLIBC: usize = 32 * MIB;
/// Under strict overcommit, `fork` first unmaps unused addresses if they are this fraction of memory.
pub(crate) const WORTH_UNMAPPING_DIVISOR: usize = 32;
/// From this size, used memory is zeroed by replacing its pages, since part may never be touched.
pub(crate) const WORTH_REPLACING: usize = 128 * MIB;
/// From this size, zeroes are written past the CPU's caches, in which they would not stay anyway.
pub(crate) const WORTH_STREAMING: usize = 16 * MIB;
/// An arena tells the heap's gauges of a change once it is this large. The step doubles, up to the
/// second figure, while changes only undo each other, so that a steady load writes no shared line.
pub(crate) const GAUGE_STEP: usize = 256 * KIB;
pub(crate) const MAX_GAUGE_STEP: usize = 8 * MIB;

// Splitting and collapsing.

/// A THP is split only when this many sixteenths of it are idle, and collapsed when no more than
/// the second fraction is missing. The gap between them, and the delay, keep it from flapping.
pub(crate) const SPLIT_SIXTEENTHS: usize = 4;
pub(crate) const COLLAPSE_DIVISOR: usize = 8;
pub(crate) const COLLAPSE_DELAY_TICKS: u32 = 8;
/// A heap with this many times as much free between its objects as in them is far from dense, though few of its
/// pages may be empty. Then this many sixteenths are enough.
pub(crate) const HOLLOW_FACTOR: usize = 2;
pub(crate) const HOLLOW_SPLIT_SIXTEENTHS: usize = 2;
/// Idle pages that make up this fraction of what is in use, or the minimum, split nothing.
pub(crate) const IDLE_ALLOWANCE_DIVISOR: usize = 16;
pub(crate) const MIN_IDLE_ALLOWANCE: usize = MIB;
/// How long one tick may split and collapse: on the helper thread, and inside a call of the program's.
pub(crate) const HELPER_BUDGET_MS: u64 = 50;
pub(crate) const CALLER_BUDGET_MS: u64 = 8;
/// With this much on small pages that the program could fill at any time, the scavenger keeps looking.
pub(crate) const WORTH_WATCHING: usize = 8 * MIB;
/// The longest pause between looks, while the program allocates and while it does not.
pub(crate) const BUSY_LOOK_TICKS: u32 = 4;
pub(crate) const MAX_LOOK_TICKS: u32 = 16;

// The limit.

/// The heap's share of a cgroup's limit. Stacks, code, sockets and page tables count against that too.
pub(crate) const CGROUP_PERCENT: usize = 90;
pub(crate) const LIMIT_REFRESH_MS: u64 = 1000;
/// From this share of the limit, new large objects get small pages, and a collapse may add nothing.
pub(crate) const NEAR_LIMIT_PERCENT: usize = 88;
/// For this long after a peak, the heap assumes that the rest of the process may need as much.
pub(crate) const PEAK_LIFE_MS: u64 = 10_000;
/// Memory that must go back at once goes in steps of this fraction of the heap, or the minimum.
pub(crate) const RECLAIM_STEP_DIVISOR: usize = 64;
pub(crate) const MIN_RECLAIM_STEP: usize = 2 * MIB;
/// Over the limit, a call waits for a thread that is releasing, unless that stalls for this long.
pub(crate) const RELEASE_STALL_MS: u8 = 4;
/// A search that finds too little is not repeated for this many times as long as it took.
pub(crate) const SEARCH_PAUSE_FACTOR: u64 = 200;
/// Such memory comes from hugepages with at least this many sixteenths free, in one pass for each figure.
pub(crate) const RECLAIM_SIXTEENTHS: [usize; 3] = [8, SPLIT_SIXTEENTHS, 0];

// Untouched capacity.

/// Each doubling of sizes remembers this many samples. It is dense if on average this much of them is
/// touched: below that, hugepages would cost over half as much again as small pages.
pub(crate) const SAMPLES: usize = 4;
pub(crate) const DENSE_PERCENT: usize = 63;
/// Of an object of two hugepages or more, only this much is sampled. It is twice what a collapse lets
/// be missing, or the scavenger would fill it in.
pub(crate) const SAMPLE_WINDOW: usize = 512 * KIB;
/// A sample with this much touched is not measured again.
pub(crate) const SETTLED_PERCENT: usize = 88;
/// Below this, an object is worth system calls that keep stale pages out of it.
pub(crate) const SPARSE_PERCENT: usize = 25;
/// Small pages cost ten times as much to fault in, so a dense size is sampled rarely. The growth
/// between samples starts at the minimum, rises by the factor, and stays below the fraction of the
/// heap. That bounds what a change of habit can waste. A sample also expires.
pub(crate) const MIN_SAMPLE_GAP: usize = 16 * MIB;
pub(crate) const SAMPLE_GAP_FACTOR: usize = 4;
pub(crate) const SAMPLE_GAP_DIVISOR: usize = 6;
pub(crate) const SAMPLE_LIFE_MS: u64 = 1000;
/// Reusing sparse memory may cause this many system calls and faults at once, and this many more each
/// millisecond. That is about 3% of a core.
pub(crate) const INSPECTION_BURST: u64 = 2048;
pub(crate) const INSPECTIONS_PER_MS: u64 = 8;
/// After this many of a thread's inspections in a row have found no stale pages, it starts to skip
/// objects, and in the end looks at one in the second figure.
pub(crate) const INSPECTION_SLOWNESS: u32 = 16;
pub(crate) const MAX_INSPECTION_GAP: u32 = 128;
/// For this long after the budget has not been enough, sparse objects are aligned to about their size.
pub(crate) const HURRY_MS: u64 = 1000;
/// From this size, discarding sparse memory is always cheaper than writing zeroes to it.
pub(crate) const WORTH_DISCARDING: usize = 256 * KIB;
/// An object that grows by at most this factor is expected to go on as it has been used.
pub(crate) const MAX_ORGANIC_GROWTH: usize = 4;
/// Of the objects that grow out of their class, at least one in this many is put on small pages, to
/// see whether it is full when it grows again. After this many in a row were not, all of them are.
pub(crate) const MAX_REGROWTH_GAP: u32 = 1024;
pub(crate) const EMPTY_REGROWTHS: u8 = 2;

// Thread caches.

/// A thread's first batch of a class. Eight objects fill whole cache lines, so that two threads'
/// batches share none. Batches double with use, and a thread keeps at most two.
pub(crate) const FIRST_BATCH: usize = if cfg!(loom) { 1 } else { 8 };
pub(crate) const FIRST_BATCH_BYTES: usize = 2 * KIB;
/// The longest batch, in objects and in bytes. Four objects are allowed whatever their size.
pub(crate) const MAX_BATCH: usize = if cfg!(loom) { 2 } else { 128 };
pub(crate) const MAX_BATCH_BYTES: usize = 32 * KIB;
pub(crate) const ALLOWED_BATCH: usize = 4;
/// A bin that keeps running full belongs to a thread that only frees, and then keeps nothing back.
pub(crate) const OVERFLOWS_TO_EMPTY: u8 = 8;
/// A thread remembers the last lengths of large object that it freed, and keeps one object of each
/// that it then asks for this often. Beyond the longest, filling a buffer dwarfs getting it.
pub(crate) const LARGE_CACHE_SLOTS: usize = if cfg!(loom) { 2 } else { 8 };
pub(crate) const REQUESTS_TO_KEEP: usize = if cfg!(any(loom, fuzzing)) { 1 } else { 4 };
pub(crate) const MAX_CACHED_LARGE: usize = 4 * MIB;
/// A thread that frees this many sparse or other arenas' large objects in this time recycles them. At lower
/// rates the arenas' locks cost it under 2%, and exact lengths waste nothing.
pub(crate) const FREES_TO_RECYCLE: u32 = if cfg!(any(loom, fuzzing)) { 1 } else { 1024 };
pub(crate) const RECYCLE_WITHIN_MS: u64 = 16;
/// It passes them on in batches of at most this many, or this much.
pub(crate) const RECYCLED_BATCH: usize = if cfg!(loom) { 2 } else { 16 };
pub(crate) const RECYCLED_BATCH_BYTES: usize = 4 * MIB;
/// An arena's depot holds up to this many of each class, and this much in all.
pub(crate) const DEPOT_DEPTH: usize = 32;
pub(crate) const DEPOT_BYTES: usize = 64 * MIB;
/// A request may get an object of up to this many classes above its own.
pub(crate) const DEPOT_REACH: usize = 2;
/// The scavenger starts when all thread caches together may hold more than this.
pub(crate) const WORTH_SWEEPING: usize = 16 * MIB;
/// A cache tells the heap's gauge of its capacity once that has changed by a quarter, and by this much.
pub(crate) const CAPACITY_STEP: usize = 8 * KIB;
/// A cache hands a freed object straight out again, so a sparse span never empties. While this much
/// of the heap, and this fraction of what is in use, is free in spans and chunks, each thread's first
/// frees after a sweep go back to their spans instead. That costs a thread about 1 ms a tick.
pub(crate) const WORTH_COMPACTING: usize = 8 * MIB;
pub(crate) const COMPACTING_DIVISOR: usize = 8;
pub(crate) const FREES_TO_BYPASS: u32 = 16_384;
/// That pauses if the free space stays within this fraction while half of what is in use is replaced.
pub(crate) const FUTILE_DIVISOR: usize = 16;
pub(crate) const COMPACTION_PAUSE_MS: u64 = 60_000;

// Arenas.

/// Threads share an arena until one has met others there this often, and has taken this much.
/// Quiet threads then share spans, and busy ones do not share a lock.
pub(crate) const COLLISIONS_TO_MOVE: u32 = 16;
pub(crate) const BYTES_TO_MOVE: usize = 128 * KIB;
/// That makes up to this many arenas for each CPU that threads have met on. Beyond them, an arena is
/// made only for a thread that finds others stalled.
pub(crate) const ARENAS_PER_CPU: usize = 2;
pub(crate) const MAX_ARENAS_PER_NODE: usize = if cfg!(loom) { 2 } else { 576 };
/// A thread that looks for another arena looks at this many, and goes on from there the next time.
pub(crate) const ARENA_PROBES: usize = 8;
/// An arena that gave out nothing for this long serves other threads before the heap grows. It reads
/// the clock once in this many requests.
pub(crate) const QUIET_MS: u64 = 30;
pub(crate) const REQUESTS_PER_CLOCK: u32 = 8;
/// Rather than grow the heap, a thread also takes from a busy arena that has this much free. It takes
/// at most the second figure in its life, which helps short-lived threads and ends in a steady state.
pub(crate) const WORTH_INTRUDING: usize = MIB;
pub(crate) const MAX_INTRUSION: usize = 4 * MIB;
/// The most deferred frees that one call finishes for other threads.
pub(crate) const DEFERRED_PER_LOCK: usize = 256;

// Spans and large objects.

/// Spans aim at this size. Longer ones cost less to make; shorter ones empty sooner.
pub(crate) const SPAN_BYTES: usize = 32 * KIB;
pub(crate) const MIN_SPAN_OBJECTS: usize = 4;
/// Spans are sorted by fullness into this many lists. More would mean more moves between them.
pub(crate) const SPAN_LISTS: usize = 4;
/// Scattered frees load this many span records at once.
pub(crate) const PREFETCHED_SPANS: usize = 32;
/// From this size an object has whole 2 MiB pages to itself, so that it can grow by `mremap`.
pub(crate) const REMAPPABLE: usize = 16 * MIB;

// C's calls.

/// Whether the global heap can find a small object's class from its address alone.
pub(crate) const CLASS_MAP: bool = cfg!(any(feature = "malloc", all(test, not(loom)), fuzzing));
/// `realloc` leaves a small object where it is while it stays over half full, and a large one while no more
/// than this fraction is spare. A large one grows by at least as much, since C programs often grow in small steps.
pub(crate) const REALLOC_SLACK_DIVISOR: usize = 8;

// Counters.

/// The counters read at most this many arenas, and this many thread caches among the first so many that
/// are listed. They estimate the rest from those, which bounds their time.
pub(crate) const COUNTED_ARENAS: usize = 32;
pub(crate) const COUNTED_CACHES: usize = 8;
pub(crate) const SEARCHED_CACHES: usize = 32;

// Explicit heaps.

/// Under a hard limit below this, small and large objects share hugepages.
pub(crate) const TIGHT_LIMIT: usize = 32 * MIB;
/// A hard limit below this is too small to count in MBlocks, so it counts each object. Its memory lies on
/// small pages, in no more addresses than the second figure.
pub(crate) const METERED_LIMIT: usize = 4 * MIB;
pub(crate) const METERED_ADDRESSES: usize = 16 * MIB;
/// A program may have a thousand explicit heaps, so each leaves less alone: the amounts that are worth releasing,
/// finishing and sweeping, and the idle allowance, are shifted down by this.
pub(crate) const EXPLICIT_SHIFT: u8 = 4;
/// This many threads at a time may have caches in explicit heaps. Any more take a lock for each call.
pub(crate) const MAX_NUMBERED_THREADS: usize = 1 << 15;
/// Threads count their handles on this many cache lines.
pub(crate) const COUNT_SHARDS: usize = if cfg!(loom) { 2 } else { 16 };

// Profiles.

/// Whether the heap has the code that samples allocations.
pub(crate) const PROFILES: bool = cfg!(any(feature = "profile", fuzzing, loom));
/// Samples are rare, so their node needs only enough arenas and shards to get around a stalled thread.
pub(crate) const PROFILE_ARENAS: usize = if cfg!(loom) { 1 } else { 16 };
pub(crate) const PROFILE_SHARDS: usize = if cfg!(loom) { 1 } else { 2 };
