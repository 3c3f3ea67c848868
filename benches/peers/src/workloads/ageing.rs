//! Gives a heap the history of a service that has run for long, before a workload starts on it.

use fastrand::Rng;

use super::{object, size};

const OBJECTS: usize = 2_500_000;

/// Makes objects of 16 to 256 bytes, and frees half of them in a random order. Returns the others.
pub fn age_heap() -> Vec<Vec<u8>> {
    let mut random = Rng::with_seed(30);
    let mut objects: Vec<_> = (0..OBJECTS).map(|_| object(size(&mut random, 4..8))).collect();
    random.shuffle(&mut objects);
    objects.truncate(OBJECTS / 2);
    objects
}
