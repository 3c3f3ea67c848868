//! The threaded workloads for any number of threads. Each thread has the same work however many there
//! are, so on an allocator that scales perfectly the time stays the same.

use std::sync::mpsc;
use std::thread;

use fastrand::Rng;

use super::{buffers, object, programs, replace_at_random, size, threads};

/// The program's second argument.
fn count() -> usize {
    std::env::args().nth(2).and_then(|count| count.parse().ok()).unwrap_or(1)
}

fn on_each_thread<T: Send>(inputs: impl Iterator<Item = T>, work: impl Fn(T) -> u64 + Sync) -> u64 {
    thread::scope(|scope| {
        let workers: Vec<_> = inputs.map(|input| scope.spawn(|| work(input))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}

pub fn own_objects() -> u64 {
    on_each_thread(0..count() as u64, |seed| {
        replace_at_random(&mut vec![Vec::new(); 50_000], 10_000_000, &mut Rng::with_seed(seed))
    })
}

pub fn own_buffers() -> u64 {
    on_each_thread(0..count(), |_| buffers::replace_buffers(500, 500_000, 10..17))
}

/// The threads form a ring. Each sends batches to the next, and frees those of the one before.
fn ring(batches: usize, len: usize, make: fn(&mut Rng) -> Vec<u8>) -> u64 {
    const IN_FLIGHT: usize = 4;
    let (mut senders, receivers): (Vec<_>, Vec<_>) =
        (0..count()).map(|_| mpsc::channel::<Vec<Vec<u8>>>()).unzip();
    senders.rotate_left(1);
    on_each_thread(senders.into_iter().zip(receivers).zip(0..), |((sender, receiver), seed)| {
        let mut random = Rng::with_seed(seed);
        let turn = |number| {
            if number < batches {
                sender.send((0..len).map(|_| make(&mut random)).collect()).unwrap();
            }
            let received = if number >= IN_FLIGHT { receiver.recv().unwrap() } else { Vec::new() };
            received.into_iter().map(|object| u64::from(object[0])).sum::<u64>()
        };
        (0..batches + IN_FLIGHT).map(turn).sum()
    })
}

pub fn handed_objects() -> u64 {
    ring(10_000, 1000, |random| object(size(random, 3..9)))
}

pub fn handed_buffers() -> u64 {
    ring(10_000, 64, threads::buffer)
}

pub fn inherit() -> u64 {
    threads::inherit_on(count())
}

pub fn regex() -> u64 {
    programs::regex_on(count())
}
