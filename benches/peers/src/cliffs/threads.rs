//! Runs a phase on its threads. They have all exited when it returns.

use std::sync::{Barrier, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};

use fastrand::Rng;

use crate::object::Object;
use crate::pattern::{Freer, KIB, Phase, QUEUE_LEN, Schedule};
use crate::worker::{Remains, Worker};

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> ScopedJoinHandle<'scope, T> {
    thread::Builder::new().stack_size(256 * KIB).spawn_scoped(scope, work).expect("a thread can start")
}

fn run_alone(mut worker: Worker) -> Remains {
    worker.run();
    worker.end_round();
    worker.finish()
}

fn run_workers<'a>(phase: &Phase, new_worker: impl Fn(usize) -> Worker<'a> + Sync) -> Vec<Remains> {
    if phase.threads == 1 {
        return vec![run_alone(new_worker(0))];
    }
    let all = Barrier::new(phase.threads);
    let turn_over = Barrier::new(2);
    let work = |index| match phase.schedule {
        Schedule::Concurrent => {
            all.wait();
            let mut worker = new_worker(index);
            worker.run();
            // All windows are full at once, so the peak does not depend on the kernel's scheduler.
            all.wait();
            if phase.freer != Freer::Heir {
                worker.end_round();
            }
            worker.finish()
        }
        Schedule::InTurn => {
            let remains = run_alone(new_worker(index));
            turn_over.wait();
            all.wait();
            remains
        }
    };
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for index in 0..phase.threads {
            threads.push(spawn(scope, move || work(index)));
            if phase.schedule == Schedule::InTurn {
                turn_over.wait();
            }
        }
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    })
}

/// Returns each thread's objects that are kept for good.
pub fn run(phase: &Phase, seed: u64) -> Vec<Vec<Object>> {
    let sizes: Vec<_> = phase.sizes.quantiles(1024).collect();
    let mut random = Rng::with_seed(seed);
    let seeds: Vec<_> = (0..phase.threads).map(|_| random.u64(..)).collect();
    let remains = if phase.freer == Freer::Consumer {
        let (sender, receiver) = mpsc::sync_channel(QUEUE_LEN);
        thread::scope(|scope| {
            let consumer = spawn(scope, move || {
                for message in receiver {
                    drop(message);
                }
            });
            let remains =
                run_workers(phase, |index| Worker::new(phase, &sizes, seeds[index], Some(sender.clone())));
            drop(sender);
            consumer.join().expect("a panic ends the process");
            remains
        })
    } else {
        run_workers(phase, |index| Worker::new(phase, &sizes, seeds[index], None))
    };
    let mut all_kept = Vec::new();
    for Remains { window, kept } in remains {
        drop(window);
        all_kept.push(kept);
    }
    all_kept
}
