//! The programs that are measured. Each is seeded, and returns a checksum of its work, which must
//! be the same on every allocator.

mod ageing;
mod buffers;
mod collections;
mod documents;
mod faults;
mod footprint;
mod idle;
mod latency;
mod objects;
mod programs;
mod runtimes;
mod scaling;
mod scripts;
mod services;
mod shuffled;
mod threads;

pub use ageing::age_heap;
use fastrand::Rng;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// Time and peak memory, which enter the geometric means.
    Time,
    /// Time and peak memory of a program on a real crate, always in Cargo's default release profile.
    Crate,
    /// The same, on a heap that `age_heap` has left full of holes. The ageing is not timed.
    Aged,
    /// The memory that is resident at the end.
    Footprint,
    /// The 99.9th percentile of one allocation, which the workload returns in place of a checksum.
    Latency,
    /// Resident memory over time. The checksum is the bytes that are live at the end.
    Service,
    /// Minor page faults in a round, which the workload returns in place of a checksum.
    Faults,
    /// Time and peak memory with 1, 2, 4 and more threads, up to one for each core.
    Scaling,
    /// Microseconds of CPU time in an idle second, which the workload returns in place of a checksum.
    Idle,
}

impl Measure {
    /// The name that selects all the workloads with this measure.
    pub fn group(self) -> &'static str {
        match self {
            Self::Time => "timed",
            Self::Crate => "crates",
            Self::Aged => "aged",
            Self::Footprint => "footprints",
            Self::Latency => "latencies",
            Self::Service => "services",
            Self::Faults => "faults",
            Self::Scaling => "scaling",
            Self::Idle => "idle",
        }
    }

    pub fn has_checksum(self) -> bool {
        !matches!(self, Self::Latency | Self::Faults | Self::Idle)
    }

    /// Only times vary enough to need several runs.
    pub fn is_repeated(self) -> bool {
        matches!(self, Self::Time | Self::Latency | Self::Scaling) || self.is_on_a_crate()
    }

    pub fn is_on_a_crate(self) -> bool {
        matches!(self, Self::Crate | Self::Aged)
    }
}

pub struct Workload {
    pub name: &'static str,
    pub measure: Measure,
    pub run: fn() -> u64,
}

const fn timed(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Time, run }
}

const fn real_crate(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Crate, run }
}

const fn aged(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Aged, run }
}

const fn footprint(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Footprint, run }
}

const fn service(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Service, run }
}

const fn scaled(name: &'static str, run: fn() -> u64) -> Workload {
    Workload { name, measure: Measure::Scaling, run }
}

pub const ALL: &[Workload] = &[
    timed("churn", objects::churn),
    timed("churn-big-heap", objects::churn_big_heap),
    timed("shuffled-frees", shuffled::frees),
    timed("trees", objects::trees),
    timed("string-maps", objects::string_maps),
    timed("producer-consumer", threads::producer_consumer),
    timed("handed-buffers", threads::handed_buffers),
    timed("inherit", threads::inherit),
    timed("medium-buffers", buffers::medium),
    timed("large-buffers", buffers::large),
    timed("growing-vectors", buffers::growing),
    timed("serde-json", programs::json),
    timed("syn", programs::syntax_trees),
    timed("regex-threads", programs::regex_threads),
    real_crate("crate-serde-json", programs::json),
    real_crate("crate-syn", programs::syntax_trees),
    real_crate("crate-regex", programs::regex_threads),
    real_crate("crate-toml-edit", documents::manifests),
    real_crate("crate-pulldown-cmark", documents::markdown),
    real_crate("crate-roxmltree", documents::feeds),
    real_crate("crate-rhai", scripts::orders),
    real_crate("crate-indexmap", collections::inverted_index),
    real_crate("crate-petgraph", collections::graphs),
    real_crate("crate-rayon", runtimes::word_counts),
    real_crate("crate-tokio", runtimes::small_tasks),
    aged("aged-serde-json", programs::json),
    aged("aged-syn", programs::syntax_trees),
    aged("aged-regex", programs::regex_threads),
    aged("aged-toml-edit", documents::manifests),
    aged("aged-pulldown-cmark", documents::markdown),
    aged("aged-roxmltree", documents::feeds),
    aged("aged-rhai", scripts::orders),
    aged("aged-indexmap", collections::inverted_index),
    aged("aged-petgraph", collections::graphs),
    aged("aged-rayon", runtimes::word_counts),
    aged("aged-tokio", runtimes::small_tasks),
    footprint("after-peak", footprint::after_peak),
    footprint("scattered", footprint::scattered),
    footprint("idle-threads", footprint::idle_threads),
    footprint("trivial", footprint::trivial),
    Workload { name: "latency-small", measure: Measure::Latency, run: latency::small },
    Workload { name: "latency-mixed", measure: Measure::Latency, run: latency::mixed },
    service("cache-eviction", services::cache_eviction),
    service("cache-shift", services::cache_shift),
    service("cache-shrink", services::cache_shrink),
    service("request-records", services::request_records),
    service("idle-connections", services::idle_connections),
    service("presized-maps", services::presized_maps),
    Workload { name: "rounds", measure: Measure::Faults, run: faults::rounds },
    Workload { name: "sleepers", measure: Measure::Idle, run: idle::sleepers },
    scaled("own-objects", scaling::own_objects),
    scaled("own-buffers", scaling::own_buffers),
    scaled("ring-objects", scaling::handed_objects),
    scaled("ring-buffers", scaling::handed_buffers),
    scaled("heirs", scaling::inherit),
    scaled("regexes", scaling::regex),
];

/// A size from `1 << shifts.start` to `1 << shifts.end`, each doubling as likely as any other.
fn size(random: &mut Rng, shifts: std::ops::Range<u32>) -> usize {
    let bits = random.u64(..);
    let least = 1 << (shifts.start + (((bits >> 32) * u64::from(shifts.end - shifts.start)) >> 32) as u32);
    least + (bits as usize & (least - 1))
}

/// The size of a value in a cache: 64 bytes to 64 KiB, and one time in 200 up to 256 KiB.
pub fn cache_value_size(random: &mut Rng) -> usize {
    let shifts = if random.u8(..200) == 0 { 16..18 } else { 6..16 };
    size(random, shifts)
}

/// A buffer of this capacity whose first byte is written.
fn object(capacity: usize) -> Vec<u8> {
    let mut object = Vec::with_capacity(capacity);
    object.push(capacity as u8);
    object
}

/// Replaces objects of 8 to 512 bytes at random, reading each before it is dropped.
fn replace_at_random(objects: &mut [Vec<u8>], times: usize, random: &mut Rng) -> u64 {
    let replace = |_| {
        let slot = &mut objects[random.usize(..objects.len())];
        std::mem::replace(slot, object(size(random, 3..9))).first().map_or(0, |&byte| u64::from(byte))
    };
    (0..times).map(replace).sum()
}
