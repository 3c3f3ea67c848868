//! Buffers of kilobytes and megabytes.

use std::hint::black_box;
use std::ops::Range;

use fastrand::Rng;

use super::size;

/// Replaces buffers at random, and writes to each of their pages. One in eight starts zeroed.
pub(super) fn replace_buffers(live: usize, times: usize, shifts: Range<u32>) -> u64 {
    let (mut buffers, mut random) = (vec![Vec::new(); live], Rng::with_seed(5));
    let replace = |round: usize| {
        let len = size(&mut random, shifts.clone());
        let mut buffer = if round.is_multiple_of(8) { vec![0u8; len] } else { Vec::with_capacity(len) };
        buffer.clear();
        buffer.spare_capacity_mut().iter_mut().step_by(4096).for_each(|byte| _ = byte.write(1));
        std::mem::replace(&mut buffers[random.usize(..live)], black_box(buffer)).capacity() as u64
    };
    (0..times).map(replace).sum()
}

/// 1 KiB to 128 KiB.
pub fn medium() -> u64 {
    replace_buffers(2000, 1_500_000, 10..17)
}

/// 128 KiB to 32 MiB.
pub fn large() -> u64 {
    replace_buffers(32, 5000, 17..25)
}

/// Many short vectors that grow by turns, then a few long ones.
pub fn growing() -> u64 {
    let mut random = Rng::with_seed(6);
    let mut grow = |count: usize, pushes: usize| {
        let mut vectors = vec![Vec::new(); count];
        (0..pushes as u64).for_each(|value| vectors[random.usize(..count)].push([value; 4]));
        black_box(&vectors).iter().map(|vector| vector.len() as u64).sum::<u64>()
    };
    let shapes = [(100_000, 2_000_000), (500, 3_000_000), (3, 5_000_000), (1, 6_000_000)];
    (0..3).flat_map(|_| shapes).map(|(count, pushes)| grow(count, pushes)).sum()
}
