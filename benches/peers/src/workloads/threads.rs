//! Objects that are freed by another thread than the one that made them.

use std::sync::mpsc;
use std::thread;

use fastrand::Rng;

use super::{object, replace_at_random, size};

pub fn producer_consumer() -> u64 {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(16);
    let consumer =
        thread::spawn(move || receiver.iter().flatten().map(|message| u64::from(message[0])).sum());
    let mut random = Rng::with_seed(4);
    for _ in 0..15_000 {
        sender.send((0..1000).map(|_| object(size(&mut random, 3..9))).collect()).unwrap();
    }
    drop(sender);
    consumer.join().unwrap()
}

/// Generations of four threads. Each works on the objects that an exited thread left.
pub fn inherit() -> u64 {
    inherit_on(4)
}

pub(super) fn inherit_on(threads: usize) -> u64 {
    let mut estates = vec![vec![Vec::new(); 20_000]; threads];
    let generation = |generation: u64| {
        estates.rotate_left(1);
        thread::scope(|scope| {
            let heirs: Vec<_> = (estates.iter_mut().zip(generation * threads as u64..))
                .map(|(estate, seed)| {
                    scope.spawn(move || replace_at_random(estate, 100_000, &mut Rng::with_seed(seed)))
                })
                .collect();
            heirs.into_iter().map(|heir| heir.join().unwrap()).sum::<u64>()
        })
    };
    (0..100).map(generation).sum()
}

/// A buffer of 40 KiB to 1 MiB, with a header and a trailer.
pub(super) fn buffer(random: &mut Rng) -> Vec<u8> {
    let mut buffer = object(size(random, 15..20).max(40 << 10));
    if let Some(last) = buffer.spare_capacity_mut().last_mut() {
        last.write(1);
    }
    buffer
}

pub fn handed_buffers() -> u64 {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(4);
    let consumer = thread::spawn(move || receiver.iter().flatten().map(|buffer| u64::from(buffer[0])).sum());
    let mut random = Rng::with_seed(10);
    for _ in 0..30_000 {
        sender.send((0..64).map(|_| buffer(&mut random)).collect()).unwrap();
    }
    drop(sender);
    consumer.join().unwrap()
}
