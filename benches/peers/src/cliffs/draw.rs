//! Draws a pattern from a seed.

use std::time::Duration;

use fastrand::Rng;

use crate::budget::{self, Budget};
use crate::pattern::{Call, Freer, Lifetime, MIB, Moment, Pattern, Phase, Schedule, Sizes, Writing};

/// The bytes of the largest object.
const LARGEST: usize = 256 * MIB;
/// No pattern exceeds this, by the cost model.
const CEILING: Budget = Budget { nanos: 300e6, touched: (400 * MIB) as f64, capacity: (4096 * MIB) as f64 };

fn log_uniform(random: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * (most as f64 / least as f64).powf(random.f64())).round() as usize
}

fn chance(random: &mut Rng, percent: u8) -> bool {
    random.u8(..100) < percent
}

fn call(random: &mut Rng) -> Call {
    match random.u8(..100) {
        0..40 => Call::Malloc,
        40..62 => Call::Calloc,
        62..76 => Call::Aligned(1 << random.u8(6..=21)),
        76..88 => Call::ReallocBySteps(log_uniform(random, 4, 256)),
        _ => Call::ReallocByDoubling,
    }
}

fn sizes(random: &mut Rng) -> Sizes {
    let size = log_uniform(random, 16, LARGEST);
    let (least, most) = match random.u8(..100) {
        0..20 => (size.next_power_of_two(), size.next_power_of_two()),
        20..45 => (size, size),
        45..85 => (size / log_uniform(random, 2, 32), size),
        _ => (log_uniform(random, 16, size), size),
    };
    Sizes { least: least.max(16), most }
}

fn writing(random: &mut Rng) -> Writing {
    match random.u8(..100) {
        0..6 => Writing::Nothing,
        6..16 => Writing::FirstByte,
        16..26 => Writing::Header,
        26..44 => Writing::Prefix(random.u8(10..=90)),
        44..56 => Writing::Stride(12),
        56..63 => Writing::Stride(16),
        63..70 => Writing::Stride(20),
        _ => Writing::All,
    }
}

fn lifetime(random: &mut Rng) -> Lifetime {
    match random.u8(..100) {
        0..18 => Lifetime::FreedAtOnce,
        18..34 => Lifetime::Fifo,
        34..52 => Lifetime::Random,
        52..72 => Lifetime::Rounds,
        72..85 => Lifetime::Kept,
        _ => Lifetime::Survivors(log_uniform(random, 2, 100)),
    }
}

fn threads(random: &mut Rng) -> usize {
    match random.u8(..100) {
        0..52 => 1,
        52..86 => random.usize(2..=8),
        86..94 => log_uniform(random, 9, 100),
        _ => log_uniform(random, 100, 1400).min(1000),
    }
}

/// A phase whose count of objects is still only a wish.
fn phase(random: &mut Rng, previous: Option<&Phase>) -> Phase {
    let mut phase = Phase {
        call: call(random),
        sizes: sizes(random),
        writing: writing(random),
        moment: Moment::AtOnce,
        lifetime: lifetime(random),
        threads: threads(random),
        schedule: if chance(random, 35) { Schedule::InTurn } else { Schedule::Concurrent },
        freer: Freer::Owner,
        forks: if chance(random, 7) { random.usize(1..=8) } else { 0 },
        pause: Duration::ZERO,
        objects: if chance(random, 60) { 1 << 20 } else { log_uniform(random, 2, 4096) },
        rounds: 1,
    };
    if let Some(previous) = previous {
        follow(random, previous, &mut phase);
    }
    if phase.lifetime == Lifetime::FreedAtOnce {
        phase.objects = 1;
    } else if phase.lifetime == Lifetime::Kept && chance(random, 25) {
        phase.moment = Moment::AtExit;
    } else if chance(random, 25) {
        phase.moment = Moment::AfterBatch;
    }
    let has_window = matches!(phase.lifetime, Lifetime::Fifo | Lifetime::Random);
    if phase.lifetime != Lifetime::Kept && chance(random, 18) {
        phase.freer = Freer::Consumer;
    } else if has_window && phase.threads > 1 && phase.schedule == Schedule::Concurrent && chance(random, 40)
    {
        phase.freer = Freer::Heir;
    }
    phase
}

/// Makes a phase a change of habit: most often it keeps the sizes of the one before.
fn follow(random: &mut Rng, previous: &Phase, phase: &mut Phase) {
    match random.u8(..100) {
        0..35 => {
            phase.sizes = previous.sizes;
            phase.call = previous.call;
        }
        35..55 => {
            phase.sizes = previous.sizes;
            phase.writing = previous.writing;
        }
        55..65 => phase.sizes = previous.sizes,
        _ => {}
    }
    if chance(random, 40) {
        phase.lifetime = previous.lifetime;
    }
    if chance(random, 70) {
        phase.threads = previous.threads;
        phase.schedule = previous.schedule;
    }
    if chance(random, 10) {
        phase.pause = Duration::from_millis(random.u64(20..=200));
    }
}

pub fn pattern(seed: u64) -> Pattern {
    let random = &mut Rng::with_seed(seed);
    let count = random.usize(1..=3);
    let nanos = log_uniform(random, 50, 200) as f64 * 1e6 / count as f64;
    let mut room = Budget { nanos: CEILING.nanos / count as f64, ..CEILING };
    let mut phases = Vec::new();
    let mut most_touched = 0.0_f64;
    while phases.len() < count {
        // Each later phase is left some room.
        let share = if phases.len() + 1 < count { 0.75 } else { 1.0 };
        let ceiling = Budget { touched: room.touched * share, capacity: room.capacity * share, ..room };
        let capacity = ceiling.capacity / log_uniform(random, 1, 16) as f64;
        let target = Budget { nanos, capacity, ..ceiling };
        let Some((phase, estimate)) = budget::fit(phase(random, phases.last()), target, ceiling) else {
            continue;
        };
        most_touched = most_touched.max(CEILING.touched - room.touched + estimate.touched);
        room.touched -= estimate.kept_touched;
        room.capacity -= estimate.kept_capacity;
        phases.push(phase);
    }
    let limit_in_mib = (most_touched * (1.1 + 0.3 * random.f64())) as usize / MIB + 8;
    let limit = if chance(random, 12) { Some(limit_in_mib * MIB) } else { None };
    Pattern { seed, phases, limit }
}
