//! What an allocation pattern is. A seed decides all of it.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// The bytes of a small page. It is fixed, so that a seed draws the same pattern on every machine.
pub const PAGE: usize = 4 * KIB;

pub struct Pattern {
    pub seed: u64,
    pub phases: Vec<Phase>,
    /// The value of `MEGABLOCK_LIMIT`, in bytes.
    pub limit: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Phase {
    pub call: Call,
    pub sizes: Sizes,
    pub writing: Writing,
    pub moment: Moment,
    pub lifetime: Lifetime,
    pub threads: usize,
    pub schedule: Schedule,
    pub freer: Freer,
    /// Forked children that run the phase one after another, in place of the parent.
    pub forks: usize,
    /// The sleep before the phase.
    pub pause: Duration,
    /// The objects that a thread allocates in a round, which is also the length of its window.
    pub objects: usize,
    pub rounds: usize,
}

impl Phase {
    /// The objects that go to the consumer in one message: about 1 MiB of them.
    pub fn message_len(&self) -> usize {
        (MIB / self.sizes.most).clamp(1, 256)
    }
}

/// The messages that may wait for the consumer.
pub const QUEUE_LEN: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Malloc,
    Calloc,
    /// `posix_memalign`, with this alignment.
    Aligned(usize),
    /// The object reaches its size in this many equal steps.
    ReallocBySteps(usize),
    ReallocByDoubling,
}

impl Call {
    /// The size that the first call asks for, on the way to `size`.
    pub fn first_size(self, size: usize) -> usize {
        match self {
            Self::ReallocBySteps(steps) => size.div_ceil(steps).max(16),
            Self::ReallocByDoubling => 16,
            Self::Malloc | Self::Calloc | Self::Aligned(_) => size,
        }
    }

    /// The size that follows `current`, on the way to `size`.
    pub fn next_size(self, current: usize, size: usize) -> usize {
        let growth = if self == Self::ReallocByDoubling { current } else { self.first_size(size) };
        size.min(current + growth)
    }
}

/// A log-uniform range of sizes. Equal ends make a fixed size.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub least: usize,
    pub most: usize,
}

impl Sizes {
    /// This many sizes, each as likely as any other.
    pub fn quantiles(self, count: usize) -> impl Iterator<Item = usize> {
        let ratio = self.most as f64 / self.least as f64;
        (0..count).map(move |index| {
            let fraction = (index as f64 + 0.5) / count as f64;
            (self.least as f64 * ratio.powf(fraction)) as usize
        })
    }
}

/// Which bytes of an object are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Writing {
    Nothing,
    FirstByte,
    /// The first 64 bytes.
    Header,
    /// This percentage, from the start.
    Prefix(u8),
    /// One byte in each `1 << shift`.
    Stride(u8),
    All,
}

impl Writing {
    /// The offset just after the last written byte.
    pub fn end(self, size: usize) -> usize {
        match self {
            Self::Nothing => 0,
            Self::FirstByte => 1,
            Self::Header => size.min(64),
            Self::Prefix(percent) => size * usize::from(percent) / 100,
            Self::Stride(shift) => ((size - 1) >> shift << shift) + 1,
            Self::All => size,
        }
    }

    /// The distance between written bytes.
    pub fn stride(self) -> usize {
        if let Self::Stride(shift) = self { 1 << shift } else { 1 }
    }
}

/// When an object is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    AtOnce,
    /// Once a batch of objects has been allocated.
    AfterBatch,
    /// After the last phase. Only objects that are kept for good wait so long.
    AtExit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Lifetime {
    FreedAtOnce,
    /// A new object replaces the oldest in the window.
    Fifo,
    /// A new object replaces any in the window.
    Random,
    /// A round's objects are freed at its end.
    Rounds,
    Kept,
    /// A round's objects are freed at its end, but one in this many is kept for good.
    Survivors(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Schedule {
    Concurrent,
    /// A thread starts when the one before it is done, and then sleeps until the phase ends.
    InTurn,
}

/// The thread that frees an object.
#[derive(Clone, Copy, PartialEq)]
pub enum Freer {
    Owner,
    /// One more thread, which does nothing else.
    Consumer,
    /// The owner, but the main thread frees what is left when the owner has exited.
    Heir,
}
