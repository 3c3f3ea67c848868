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
    let mut estates = vec![vec![Vec::new(); 20_000]; 4];
    let generation = |generation: u64| {
        estates.rotate_left(1);
        thread::scope(|scope| {
            let heirs: Vec<_> = (estates.iter_mut().zip(generation * 4..))
                .map(|(estate, seed)| {
                    scope.spawn(move || replace_at_random(estate, 100_000, &mut Rng::with_seed(seed)))
                })
                .collect();
            heirs.into_iter().map(|heir| heir.join().unwrap()).sum::<u64>()
        })
    };
    (0..100).map(generation).sum()
}

/// Buffers of 40 KiB to 1 MiB, each of its own length, with a header and a trailer.
pub fn handed_buffers() -> u64 {
    let (sender, receiver) = mpsc::sync_channel::<Vec<Vec<u8>>>(4);
    let consumer = thread::spawn(move || receiver.iter().flatten().map(|buffer| u64::from(buffer[0])).sum());
    let mut random = Rng::with_seed(10);
    let mut buffer = |_| {
        let mut buffer = object(size(&mut random, 15..20).max(40 << 10));
        buffer.spare_capacity_mut().last_mut().map(|byte| byte.write(1));
        buffer
    };
    for _ in 0..30_000 {
        sender.send((0..64).map(&mut buffer).collect()).unwrap();
    }
    drop(sender);
    consumer.join().unwrap()
}
