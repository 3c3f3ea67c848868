//! The tunables of the heap, each with its unit and the workload that set it.
//!
//! Workloads with a hyphenated name are those of `benches/peers`, and "patterns" are those of its cliff hunter.

use crate::meta::Ticks;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The places that any search or estimate looks at, which bounds its time: arenas for a thread, thread caches for the
/// counters, and parts of a large object for the predictor.
pub(crate) const PROBES: usize = 8;

// The controller.

/// Free memory goes back once it has stayed unused for this long. That outlasts the pauses of rounds.
pub(crate) const DECAY: Ticks = Ticks::from_ms(1500);
/// Refaults make that time grow up to this, which stays below jemalloc's 10 s.
pub(crate) const MAX_DECAY: Ticks = Ticks::from_ms(8000);
/// The free bytes for which the scavenger starts. It stops below half of that, which no free releases at once.
pub(crate) const WORTH_RELEASING: usize = 4 * MIB;
/// A heap keeps this fraction of its dense memory as free hugepages before any refault, so that trees and serde-json
/// do not pay for their first drop.
pub(crate) const KEPT_DIVISOR: usize = 4;
/// The bytes of free hugepages that need not be offered to the kernel. A temporary of this size costs no system call.
pub(crate) const UNOFFERED: usize = 8 * MIB;
/// That floor doubles with every so many offers or forced releases in a tick. They cost a few milliseconds in the patterns that pass
/// sparse buffers between threads.
pub(crate) const CALLS_PER_DOUBLING: usize = 32;
/// A heap that has to grow may exceed its highest use by this fraction of what was dense. With less, large-buffers
/// refaults, and with more, growing-vectors keeps its old buffers.
/// In a cgroup, holes may take this fraction of the heap or of the room.
pub(crate) const OVERSHOOT_DIVISOR: usize = 8;
/// The heap's percentage of a cgroup's limit. Stacks, code, sockets and page tables count against that too.
pub(crate) const CGROUP_PERCENT: usize = 90;
/// An arena reports a change of this many bytes. The step doubles while changes only undo each other, so that
/// own-objects writes no shared cache line.
pub(crate) const GAUGE_STEP: usize = 256 * KIB;

// The walker.

/// A THP is split only when this many sixteenths of it are idle. With fewer, churn-big-heap would lose its hugepages.
pub(crate) const SPLIT_SIXTEENTHS: usize = 4;
/// A hugepage is collapsed when no more than this fraction is missing. The gap to a split keeps it from flapping.
pub(crate) const COLLAPSE_DIVISOR: usize = 8;
/// Idle pages that make up this fraction of what is in use split nothing. It sets the last few percent of cache-shift.
pub(crate) const IDLE_ALLOWANCE_DIVISOR: usize = 32;
/// The walker takes at most this fraction of one core. That splits the 700 MiB of cache-eviction in about 4 s.
pub(crate) const WORK_SHARE_DIVISOR: u64 = 6;
/// The milliseconds for which the scavenger may hold up one call of the program's: by a walk, or by a stall near the limit.
pub(crate) const CALL_BUDGET_MS: u8 = 5;
/// A walk that only watches is followed by a rest of this many times its length, and one that waits by a tenth of that.
/// So sleepers, and a program that has reserved terabytes, cost under 1% of a core.
pub(crate) const REST_FACTOR: u64 = 200;
/// The longest pause between cheap walks that only watch, and so the time in which filled buffers get hugepages.
pub(crate) const MAX_WATCH_PAUSE: Ticks = Ticks::from_ms(4000);
/// With no helper, a busy thread polls the scavenger after this many frees. That costs churn under 2%.
pub(crate) const FREES_PER_POLL: u32 = 127;
/// When no work is left to the program's calls, a thread polls once in this many frees. That is a prime, so that each
/// free of a loop has its turn.
pub(crate) const FREES_PER_RARE_POLL: u32 = 4093;

// The predictor.

/// Memory is dense if this percentage of it is touched. Below that, hugepages would cost over 1.4 times its memory.
pub(crate) const DENSE_PERCENT: usize = 70;
/// Below this percentage, large objects are rounded up and recycled, so that handed-buffers touches the same pages again.
pub(crate) const SPARSE_PERCENT: usize = 25;
/// The bytes that may get hugepages before anything is known to be dense.
pub(crate) const FIRST_CREDIT: usize = 8 * MIB;
/// The credit grows by this fraction of what has been seen to be dense, which bounds what a change of habit wastes.
pub(crate) const CREDIT_DIVISOR: usize = 3;
/// What a busy heap has learnt is good for this many milliseconds. It then samples a dense group again, counts an
/// unfinished sample as it is, and with a helper reads the cgroup's limit again.
pub(crate) const EVIDENCE_LIFE_MS: u64 = 1000;
/// A sample that is not dense yet counts at this scan. With one, threads that fill buffers side by side seem sparse.
pub(crate) const SCANS_OF_A_SAMPLE: u8 = 4;
/// The bytes that are sampled of an object on hugepages. It is twice what a collapse lets be missing, or the walker
/// would fill the part in.
pub(crate) const SAMPLED_PART: usize = 512 * KIB;
/// Faulting a small page in takes this many times as long as writing zeroes to one: 902 and 30 ms for each GiB.
pub(crate) const FAULT_TO_ZEROING_PRICE: usize = 30;

// Caches.

/// On a larger machine, all caches of one kind may hold this many bytes for each CPU.
pub(crate) const CACHE_PER_CPU: usize = 8 * MIB;
/// Busy bins, and sparse objects of which little is resident, may take this many times as much. The arenas' stacks may
/// take twice that, which holds what handed-buffers has in flight.
pub(crate) const FAVOURED_CACHE_FACTOR: usize = 4;
/// The objects of a thread's first batch. Eight fill whole cache lines, so that two threads' batches share none.
pub(crate) const FIRST_BATCH: usize = if cfg!(loom) { 1 } else { 8 };
/// The most bytes of that batch, which sets the memory of idle-threads.
pub(crate) const FIRST_BATCH_BYTES: usize = 2 * KIB;
/// Batches double with use up to this many objects, which sets the speed of producer-consumer.
pub(crate) const MAX_BATCH: usize = if cfg!(loom) { 2 } else { 128 };
/// A bin that keeps running full and then empty doubles its depth, up to this many objects or four spans. That keeps the
/// temporaries of crate-rhai's interpreter in the cache.
pub(crate) const MAX_DEPTH: usize = if cfg!(loom) { 4 } else { 1024 };
/// While the bins of all threads are at their limit, one must miss this often to grow. So a thousand threads that each
/// pass once through every class keep nothing.
pub(crate) const MISSES_TO_GROW: u8 = 32;
/// The bytes of the largest object that is cached. Beyond that, filling a buffer dwarfs getting it.
pub(crate) const MAX_CACHED_LARGE: usize = 4 * MIB;
/// The large objects of each class that an arena keeps. That covers the batches of handed-buffers.
pub(crate) const LARGE_STACK_DEPTH: usize = 32;
/// A cache hands a freed object straight out again, so a sparse span never empties. While holes make up this fraction of
/// what is in use, frees bypass the caches for a while. cache-shrink needs that.
pub(crate) const COMPACTING_DIVISOR: usize = 8;
/// The frees that each thread then sends to their spans in each tick. That costs it about 1 ms.
pub(crate) const FREES_TO_BYPASS: u32 = 16_384;
/// How long that pauses after it has changed nothing, as under churn-big-heap.
pub(crate) const COMPACTION_PAUSE: Ticks = Ticks::from_ms(60_000);

// Arenas.

/// The arenas that share a page heap. More would share its lock more, and fewer would leave more hugepages partly used.
pub(crate) const ARENAS_PER_SHARD: usize = 8;
/// A thread leaves a shared arena once it has met others there this often. So the busy threads of inherit share no lock.
pub(crate) const COLLISIONS_TO_MOVE: u32 = 16;
/// It must also have taken this many bytes, so that the quiet threads of idle-threads share spans.
pub(crate) const BYTES_TO_MOVE: usize = 128 * KIB;
/// The arenas for each CPU that threads have met on. Any more are made only for a thread that finds others stalled.
pub(crate) const ARENAS_PER_CPU: usize = 2;
/// An arena that gave out nothing for this many milliseconds serves other threads before the heap grows. That saves a
/// quarter of the memory where one thread's holes would fit another's objects.
pub(crate) const QUIET_MS: u64 = 30;
/// A thread reads the clock for that once in so many requests.
pub(crate) const REQUESTS_PER_CLOCK: u32 = 8;
/// The bytes that a thread may take from busy arenas in its life, rather than grow the heap. That helps the short-lived
/// threads of inherit, and ends in a steady state.
pub(crate) const MAX_STOLEN: usize = 4 * MIB;
/// The most deferred frees that one call finishes for other threads, which bounds its time.
pub(crate) const DEFERRED_PER_LOCK: usize = 256;

// Spans and large objects.

/// The bytes that a span aims at. Longer ones cost less to make, and shorter ones empty sooner.
pub(crate) const SPAN_BYTES: usize = 32 * KIB;
/// The lists into which spans are sorted by fullness. More would mean more moves between them.
pub(crate) const SPAN_LISTS: usize = 4;
/// From this size in bytes an object has whole 2 MiB pages to itself, so that it can grow by `mremap`.
pub(crate) const REMAPPABLE: usize = 16 * MIB;
/// C's `realloc` leaves a large object in place while no more than this fraction is spare, and grows one by at least as
/// much, since C programs often grow in small steps.
pub(crate) const REALLOC_SLACK_DIVISOR: usize = 8;

// Explicit heaps.

/// A program may have a thousand explicit heaps, or a hundred libraries with a heap each. For those, the amounts that
/// are worth releasing or offering are shifted down by this.
pub(crate) const ONE_OF_MANY_SHIFT: u8 = 4;
