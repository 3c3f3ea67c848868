//! The random gaps between samples, and the chance of an object to be one.
//!
//! A gap is uniform from half of the mean to one and a half times it. That is wide enough not to fall in
//! step with a program's pattern. For bytes that are allocated in one stretch, the error is under a third
//! of that of exponential gaps.
//!
//! A thread's first gap is drawn as if it had been sampling for ever. So every object has the `chance`
//! for its size, whatever came before it, and a sample that stands for the inverse of that has no bias.

use crate::sys::{ThreadWord, thread};

/// Uniform from zero to one.
fn random() -> f64 {
    // The crate's own generator for each thread would allocate to find its seed.
    let state = ThreadWord::RandomState.get() as u64;
    // Each thread has a stack of its own.
    let seed = || thread::now_us().rotate_left(32) ^ (&raw const state).addr() as u64;
    let mut random = fastrand::Rng::with_seed(if state == 0 { seed() } else { state });
    let value = random.f64();
    ThreadWord::RandomState.set(random.get_seed() as usize);
    value
}

pub(super) fn next(mean: usize) -> usize {
    ((0.5 + random()) * mean as f64).round() as usize
}

pub(super) fn first(mean: usize) -> usize {
    first_at(random(), mean)
}

/// The inverse of `chance`.
fn first_at(chance: f64, mean: usize) -> usize {
    let means = if chance < 0.5 { chance } else { 1.5 - (2.0 * (1.0 - chance)).sqrt() };
    (means * mean as f64) as usize
}

/// The probability that so many bytes, anywhere in the stream, hold a point.
pub(super) fn chance(size: usize, mean: usize) -> f64 {
    let means = size as f64 / mean as f64;
    if means < 0.5 { means } else { 1.0 - (1.5 - means).max(0.0).powi(2) / 2.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chance_is_what_both_kinds_of_gap_give() {
        const MEAN: usize = 4096;
        const OBJECTS: usize = 2_000_000;
        for size in [400, 2048, 3000, 4096, 5500, 7000] {
            let is_hit = |point: &mut usize, object: usize| {
                let is_hit = *point < (object + 1) * size;
                while *point < (object + 1) * size {
                    *point += next(MEAN);
                }
                Some(is_hit)
            };
            let in_a_stream = (0..OBJECTS).scan(0, is_hit).filter(|&is_hit| is_hit).count();
            let at_the_start =
                (0..OBJECTS).filter(|&step| first_at(step as f64 / OBJECTS as f64, MEAN) < size);
            for hits in [in_a_stream, at_the_start.count()] {
                assert!(
                    (hits as f64 / chance(size, MEAN) / OBJECTS as f64 - 1.0).abs() < 0.01,
                    "{size}: {hits}"
                );
            }
        }
    }
}
