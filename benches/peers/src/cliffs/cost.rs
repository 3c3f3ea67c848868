//! Estimates a phase's time on glibc and its memory. The estimates use no clock, so a seed always
//! gets the same amount of work. Where a peer does far more than glibc, a part of that is charged too,
//! so that no pattern takes it many seconds.

use crate::pattern::{Call, Freer, KIB, Lifetime, MIB, PAGE, Phase, QUEUE_LEN, Schedule};

/// Nanoseconds to fault a small page in and to release it, in a virtual machine.
const FAULT: f64 = 3500.0;
/// Nanoseconds to allocate, check and free an object that is in the processor's cache.
const CALL: f64 = 50.0;
/// Nanoseconds more for an object in a window that is larger than the processor's cache.
const CACHE_MISSES: f64 = 250.0;
/// Nanoseconds for a system call that changes a mapping.
const MAPPING: f64 = 4000.0;
/// Nanoseconds to write or copy a byte.
const BYTE: f64 = 0.1;
/// Nanoseconds to write one byte that is far from the last.
const LONE_BYTE: f64 = 15.0;
/// Nanoseconds to start and join a thread.
const THREAD: f64 = 80_000.0;
/// Nanoseconds to send a message to the consumer and wake it.
const MESSAGE: f64 = 8000.0;
/// Nanoseconds to fork and reap a child.
const FORK: f64 = 2_000_000.0;

/// Nanoseconds for each byte of an alignment. mimalloc takes fresh memory for a large one.
const ALIGNMENT_BYTE: f64 = 0.03;
/// Nanoseconds for each byte of an object that glibc grows with `mremap`. jemalloc copies it.
const REMAPPED_BYTE: f64 = 0.2;

/// jemalloc releases an object of these bytes or more as soon as it is freed.
const OVERSIZE: usize = 8 * MIB;
/// glibc maps an object of these bytes or more afresh each time.
const ALWAYS_MAPPED: usize = 32 * MIB;
/// glibc may map or trim an object of these bytes or more.
const SOMETIMES_MAPPED: usize = 128 * KIB;
/// The arenas that glibc has on two cores. Threads that run in turn reuse their memory.
const ARENAS: usize = 16;
/// The bytes of the benchmark's own record of an object.
const RECORD: f64 = size_of::<crate::object::Object>() as f64;

/// A figure that varies with the size that an object draws.
struct Spread {
    mean: f64,
    deviation: f64,
    most: f64,
}

impl Spread {
    fn of(phase: &Phase, figure: fn(&Phase, usize) -> f64) -> Self {
        let values: Vec<_> = phase.sizes.quantiles(64).map(|size| figure(phase, size)).collect();
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        Self { mean, deviation: variance.sqrt(), most: figure(phase, phase.sizes.most) }
    }

    /// A sum over this many objects that is seldom exceeded.
    fn high_sum(&self, count: f64) -> f64 {
        (count * self.mean + 3.0 * self.deviation * count.sqrt()).min(count * self.most)
    }
}

fn capacity(phase: &Phase, size: usize) -> f64 {
    match phase.call {
        Call::Aligned(alignment) => size.next_multiple_of(alignment) as f64,
        _ => size as f64,
    }
}

/// The object's share of the small pages that are written. An allocator's header counts as one.
fn touched(phase: &Phase, size: usize) -> f64 {
    let pages = phase.writing.end(size).div_ceil(phase.writing.stride().max(PAGE)).max(1);
    capacity(phase, size).min((pages * PAGE) as f64) + RECORD
}

/// The bytes that glibc itself clears or copies.
fn moved(phase: &Phase, size: usize) -> f64 {
    match phase.call {
        _ if size >= ALWAYS_MAPPED => 0.0,
        Call::Malloc | Call::Aligned(_) => 0.0,
        Call::Calloc | Call::ReallocBySteps(_) | Call::ReallocByDoubling => size as f64,
    }
}

/// Nanoseconds of page faults, when the object's memory is new.
fn faults(phase: &Phase, size: usize) -> f64 {
    touched(phase, size).max(moved(phase, size) / 2.0) / PAGE as f64 * FAULT
}

/// Nanoseconds for each use of an object, with the faults that glibc takes each time.
fn work(phase: &Phase, size: usize) -> f64 {
    let calls = match phase.call {
        Call::ReallocBySteps(_) => size.div_ceil(phase.call.first_size(size)) as f64,
        Call::ReallocByDoubling => (size as f64 / 8.0).log2(),
        Call::Aligned(_) => 3.0,
        Call::Malloc | Call::Calloc => 1.0,
    };
    let end = phase.writing.end(size);
    let writes = match phase.writing.stride() {
        1 => end as f64 * BYTE,
        stride => end.div_ceil(stride) as f64 * LONE_BYTE,
    };
    let refaults = match size {
        ALWAYS_MAPPED.. => faults(phase, size) + (calls + 1.0) * MAPPING,
        OVERSIZE.. => 0.3 * faults(phase, size) + MAPPING,
        SOMETIMES_MAPPED.. if phase.lifetime != Lifetime::FreedAtOnce => 0.1 * faults(phase, size),
        _ => 0.0,
    };
    let on_peers = match phase.call {
        Call::Aligned(alignment) => alignment as f64 * ALIGNMENT_BYTE,
        Call::ReallocBySteps(_) | Call::ReallocByDoubling if size >= ALWAYS_MAPPED => {
            size as f64 * REMAPPED_BYTE
        }
        _ => 0.0,
    };
    calls * CALL + writes + moved(phase, size) * BYTE + refaults + on_peers
}

pub struct Estimate {
    pub nanos: f64,
    /// The most bytes in written pages at a time, over all threads and forks.
    pub touched: f64,
    /// The most bytes that are allocated at a time.
    pub capacity: f64,
    /// The bytes in written pages, if no thread or fork reuses another's memory.
    pub unshared: f64,
    /// The bytes in written pages that outlive the phase.
    pub kept_touched: f64,
    /// The allocated bytes that outlive the phase.
    pub kept_capacity: f64,
}

/// The figures of one object of a phase. They do not depend on its counts of objects and rounds.
pub struct Model {
    touched: Spread,
    capacity: Spread,
    faults: f64,
    work: f64,
}

impl Model {
    pub fn of(phase: &Phase) -> Self {
        Self {
            touched: Spread::of(phase, touched),
            capacity: Spread::of(phase, capacity),
            faults: Spread::of(phase, faults).mean,
            work: Spread::of(phase, work).mean,
        }
    }

    pub fn estimate(&self, phase: &Phase) -> Estimate {
        let threads = phase.threads as f64;
        let processes = phase.forks.max(1) as f64;
        let window = phase.objects as f64;
        let all = window * phase.rounds as f64 * threads;
        let running = if phase.schedule == Schedule::Concurrent { threads } else { 1.0 };
        let kept = match phase.lifetime {
            Lifetime::Kept => all,
            Lifetime::Survivors(one_in) => all / one_in as f64,
            _ => 0.0,
        };
        let queued = match phase.freer {
            Freer::Consumer => phase.message_len() as f64 * (running + QUEUE_LEN as f64 + 1.0),
            Freer::Owner | Freer::Heir => 0.0,
        };
        let passing = (window * running + queued).min(all - kept);
        let live = passing + kept * processes;
        let kept_by_parent = if phase.forks == 0 { kept } else { 0.0 };

        let arenas = running.max(phase.threads.min(ARENAS) as f64);
        let fresh = match phase.lifetime {
            // glibc trims its heap at the end of each round.
            Lifetime::Rounds if window * self.capacity.mean > SOMETIMES_MAPPED as f64 => all,
            _ => all.min(window * arenas + queued + kept),
        };
        let mut each = self.work;
        if window * running > 4096.0 {
            each += CACHE_MISSES;
        }
        if phase.freer == Freer::Consumer {
            each += 2.0 * CALL + MESSAGE / phase.message_len() as f64;
        }
        let in_one_process = all * each + fresh * self.faults + threads * THREAD;
        Estimate {
            nanos: processes * in_one_process + phase.forks as f64 * FORK,
            touched: self.touched.high_sum(live),
            capacity: self.capacity.high_sum(live),
            unshared: self.touched.high_sum(window * threads * processes),
            kept_touched: self.touched.high_sum(kept_by_parent),
            kept_capacity: self.capacity.high_sum(kept_by_parent),
        }
    }
}
