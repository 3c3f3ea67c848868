//! Counts what would limit the heap on a large machine. With `--nocapture` each test prints its table.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;
use crate::sync::observer::{Event, observing};
use crate::sys::Linux;

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    /// Sizes lie between these powers of two.
    shifts: (u32, u32),
    /// How many objects a thread makes at each turn. It keeps those of four turns.
    burst: usize,
    /// Whether every other thread only frees, and frees its neighbour's objects.
    is_handed_on: bool,
    /// A heap that may not split has no sparse buffers, so it recycles none.
    may_split: bool,
}

const OBJECTS: Load =
    Load { name: "own small objects", shifts: (3, 9), burst: 1000, is_handed_on: false, may_split: true };
const BUFFERS: Load = Load { name: "own buffers", shifts: (15, 18), burst: 16, may_split: false, ..OBJECTS };
const LOADS: [Load; 6] = [
    OBJECTS,
    BUFFERS,
    Load { name: "own buffers, recycled", may_split: true, ..BUFFERS },
    Load { name: "handed small objects", is_handed_on: true, ..OBJECTS },
    Load { name: "handed buffers", burst: 32, is_handed_on: true, ..BUFFERS },
    Load { name: "handed buffers, recycled", burst: 32, is_handed_on: true, may_split: true, ..BUFFERS },
];

/// Each thread's objects, with their sizes.
type Estates = Vec<Mutex<Vec<(usize, usize)>>>;

impl Load {
    /// Returns the number of calls.
    fn turn(self, thread: Thread, number: usize, estates: &Estates, random: &mut fastrand::Rng) -> usize {
        let estate = &estates[if self.is_handed_on { number & !1 } else { number }];
        let is_maker = number.is_multiple_of(2);
        let (makes, frees) = (!self.is_handed_on || is_maker, !self.is_handed_on || !is_maker);
        let mut old = Vec::new();
        let mut objects = estate.lock().unwrap();
        while frees && objects.len() > 3 * self.burst {
            let index = if self.is_handed_on { objects.len() - 1 } else { random.usize(..objects.len()) };
            old.push(objects.swap_remove(index));
        }
        let count = if makes && objects.len() < 5 * self.burst { self.burst } else { 0 };
        drop(objects);
        old.iter().for_each(|&(object, size)| free(thread, size, [object]));
        let make = |_| {
            let least = 1 << random.u32(self.shifts.0..self.shifts.1);
            let size = random.usize(least + 1..=2 * least);
            (thread.alloc(bytes(size)) as usize, size)
        };
        let new: Vec<_> = (0..count).map(make).collect();
        estate.lock().unwrap().extend(new);
        count + old.len()
    }
}

/// For each cache line of the locks and records: who wrote it last, and how often that has changed.
#[derive(Default)]
struct Lines(HashMap<usize, (usize, usize)>);

impl Lines {
    fn note_write(&mut self, addr: usize, writer: usize) {
        let (last, handovers) = self.0.entry(addr / 64).or_insert((writer, 0));
        *handovers += usize::from(core::mem::replace(last, writer) != writer);
    }
}

/// Threads take turns, each on a CPU of its own, on two nodes and under a limit. Returns, for the steady
/// state and a million calls, how often any line changes hands, and how often the busiest does.
fn shared_writes(load: Load, count: usize) -> [usize; 2] {
    const TURNS: usize = 48;
    Simulated::run(&[0, 1], |kernel| {
        kernel.machine().start_under_limit(1 << 40);
        kernel.machine().cpus = count;
        // The buffers of 256 threads take about 8 GiB, and a refusal would empty every cache.
        kernel.machine().address_limit = 16 << 30;
        let policy = Policy { may_split: load.may_split, wake_helper: || true, ..Policy::DEFAULT };
        let heap = new_heap_with(kernel, Backing::Thp, policy);
        let threads: Vec<_> = (0..count).map(|_| Thread::new(heap).unwrap()).collect();
        let (estates, mut random) =
            ((0..count).map(|_| Mutex::default()).collect(), fastrand::Rng::with_seed(1));
        let writer = Rc::new(Cell::new(0));
        let mut run = |turns: usize| -> usize {
            let turn = |step: usize| {
                let number = step % count;
                writer.set(number);
                kernel.machine().current_cpu = number;
                kernel.machine().current_node = (2 * number / count) as u32;
                load.turn(threads[number], number, &estates, &mut random)
            };
            (0..turns * count).map(turn).sum()
        };
        // The stacks of buffers take long to reach their steady heights.
        let own_buffers = load.burst < 100 && !load.is_handed_on;
        run(if own_buffers {
            40
        } else if load.burst < 100 {
            20
        } else {
            3
        } * TURNS);
        let lines = Rc::new(RefCell::new(Lines::default()));
        let (noted, current) = (Rc::clone(&lines), Rc::clone(&writer));
        let observer = move |event| {
            if let Event::Wrote(addr) = event {
                noted.borrow_mut().note_write(addr, current.get());
            }
        };
        let calls = observing(observer, || run(TURNS));
        let handovers =
            || lines.borrow().0.values().map(|&(_, handovers)| handovers).collect::<Vec<_>>().into_iter();
        [handovers().sum(), handovers().max().unwrap_or(0)].map(|count| count * 1_000_000 / calls)
    })
}

/// A line that all threads wrote would be as busy, for each call, however many threads there are.
/// Below one call in 5,000, what shows is the first arena, from which the first objects still drain.
/// A total below one in 1,000 is two dozen writes in the smallest run, which is too few for a ratio.
#[test]
fn no_cache_line_is_written_by_all_threads() {
    println!("| Load | Threads | Lines that change hands, per million calls | The busiest line |");
    let mut failures = Vec::new();
    for load in LOADS {
        let [few, many] = [16, 256].map(|threads| {
            let [all, busiest] = shared_writes(load, threads);
            println!("| {} | {threads} | {all} | {busiest} |", load.name);
            [all, busiest]
        });
        if many[0] > (2 * few[0]).max(1000) || many[1] > (few[1] / 3).max(200) {
            failures.push((load.name, few, many));
        }
    }
    assert_eq!(failures, []);
}

#[test]
fn real_threads_beside_a_restless_helper_find_locks_taken_and_all_but_never_sleep() {
    const THREADS: usize = 8;
    println!("| Load | Locks taken, per million calls | Found taken | Slept on |");
    for load in LOADS {
        let policy = Policy {
            may_split: load.may_split,
            limit: Some(usize::MAX),
            wake_helper: || true,
            ..Policy::DEFAULT
        };
        let mblocks = MBlockLayer::new(Box::leak(Box::new(Linux::detect()))).unwrap();
        let heap = lasting(Heap::new(mblocks, Backing::Thp, policy).unwrap());
        let threads = [(); THREADS].map(|()| Thread::new(heap).unwrap());
        let (estates, is_done): (Estates, _) =
            ((0..THREADS).map(|_| Mutex::default()).collect(), AtomicBool::new(false));
        let work = |number: usize| {
            let (counts, mut random) =
                (Rc::new(<[Cell<usize>; 4]>::default()), fastrand::Rng::with_seed(number as u64));
            let seen = Rc::clone(&counts);
            let observer = move |event| match event {
                Event::Locked { .. } => seen[1].update(|count| count + 1),
                Event::FoundTaken => seen[2].update(|count| count + 1),
                Event::Sleeps { .. } => seen[3].update(|count| count + 1),
                _ => {}
            };
            observing(observer, || {
                while counts[0].get() < 250_000 && !is_done.load(Relaxed) {
                    match load.turn(threads[number], number, &estates, &mut random) {
                        0 => std::thread::yield_now(),
                        calls => counts[0].update(|count| count + calls),
                    }
                }
            });
            is_done.store(true, Relaxed);
            counts.each_ref().map(Cell::get)
        };
        let counts = std::thread::scope(|scope| {
            let workers: [_; THREADS] = core::array::from_fn(|number| scope.spawn(move || work(number)));
            while !is_done.load(Relaxed) {
                heap.scavenger.helper_tick();
                std::thread::sleep(core::time::Duration::from_millis(5));
            }
            workers.map(|worker| worker.join().unwrap())
        });
        let [calls, locks, taken, sleeps] =
            [0, 1, 2, 3].map(|kind| counts.iter().map(|one| one[kind]).sum::<usize>());
        let [locks, taken, sleeps] = [locks, taken, sleeps].map(|count| count * 1_000_000 / calls);
        println!("| {} | {locks} | {taken} | {sleeps} |", load.name);
        assert!(locks > 0 && sleeps * 1000 <= locks, "{}: {sleeps} sleeps", load.name);
        let left = estates.into_iter().flat_map(|estate| estate.into_inner().unwrap());
        left.for_each(|(object, size)| free(threads[0], size, [object]));
        heap.scavenger.make_room();
        heap.audit();
        assert_eq!(heap.mblocks.mapped(), 0, "memory was lost");
    }
}
