//! Millions of small objects that are freed in another order than they were made in.

use std::hint::black_box;

use fastrand::Rng;

use super::size;

/// Makes three million objects of 16 to 256 bytes, and drops them in random order without reading them.
pub fn frees() -> u64 {
    let mut random = Rng::with_seed(9);
    let mut objects: Vec<Box<[u8]>> = Vec::with_capacity(3_000_000);
    let round = |_| {
        objects.extend((0..3_000_000).map(|_| vec![1u8; size(&mut random, 4..8)].into()));
        random.shuffle(black_box(&mut objects));
        objects.drain(..).map(|object| object.len() as u64).sum::<u64>()
    };
    (0..4).map(round).sum()
}
