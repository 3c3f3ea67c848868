//! Small objects in a `Heap`, against the global heap and the system allocator; and what a heap costs.
//!
//! The contenders take turns in one process, and each keeps its best time. All are called directly, so the
//! global heap's fast paths are inlined as under LTO.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use allocator_api2::alloc::{AllocError, Allocator, System};
use allocator_api2::boxed::Box;
use allocator_api2::vec::Vec as VecIn;
use fastrand::Rng;
use megablock::{Heap, Megablock};

static MEGABLOCK: Megablock = Megablock::new();
const RUNS: usize = 25;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy)]
struct GlobalHeap;

// SAFETY: it passes each call on, and no workload asks for zero bytes.
unsafe impl Allocator for GlobalHeap {
    #[inline(always)]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as above.
        let start = NonNull::new(unsafe { MEGABLOCK.alloc(layout) }).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    #[inline(always)]
    unsafe fn deallocate(&self, object: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { MEGABLOCK.dealloc(object.as_ptr(), layout) };
    }
}

#[derive(Clone, Copy, Debug)]
enum Workload {
    /// Replaces objects of 8 to 512 bytes at random, among 2,000.
    Churn,
    /// Builds and drops trees of 64,000 boxes.
    Trees,
    /// Each thread frees what the one before has made, 1,000 objects at a time.
    Ring,
}

fn object<A: Allocator>(random: &mut Rng, allocator: A) -> VecIn<u8, A> {
    let least = 1 << random.u32(3..9);
    let mut object = VecIn::with_capacity_in(random.usize(least..2 * least), allocator);
    object.push(1);
    object
}

struct Tree<A: Allocator>([Option<Box<Self, A>>; 2]);

fn tree<A: Allocator + Clone>(depth: u32, allocator: &A) -> Box<Tree<A>, A> {
    let child = || depth.checked_sub(1).map(|below| tree(below, allocator));
    Box::new_in(Tree([child(), child()]), allocator.clone())
}

/// The workload's objects, or its trees, come from the two allocators by turns.
fn time<A: Allocator + Clone + Send + Sync>(workload: Workload, threads: usize, both: [&A; 2]) -> Duration {
    let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..threads).map(|_| mpsc::sync_channel(16)).unzip();
    senders.rotate_left(1);
    let start = Instant::now();
    thread::scope(|scope| {
        for (seed, (next, received)) in (1..).zip(senders.into_iter().zip(receivers)) {
            scope.spawn(move || {
                let (mut random, mut places) = (Rng::with_seed(seed), Rng::with_seed(!seed));
                let mut turn = 0;
                let mut make = || {
                    turn ^= 1;
                    object(&mut random, both[turn].clone())
                };
                match workload {
                    Workload::Churn => {
                        let mut live: Vec<_> = (0..2000).map(|_| make()).collect();
                        (0..4_000_000).for_each(|_| live[places.usize(..2000)] = make());
                        black_box(live);
                    }
                    Workload::Trees => (0..60).for_each(|round| drop(black_box(tree(15, both[round % 2])))),
                    Workload::Ring => {
                        let (batches, ahead) = (2000, 8);
                        for step in 0..batches + ahead {
                            if step < batches {
                                next.send((0..1000).map(|_| make()).collect::<Vec<_>>()).expect("it listens");
                            }
                            if step >= ahead {
                                drop(black_box(received.recv()));
                            }
                        }
                    }
                }
            });
        }
    });
    start.elapsed()
}

fn small_objects() {
    println!(
        "| Time / the global heap's | `&Heap` | A clone in each object | Two heaps | System | Global heap, ms |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for workload in [Workload::Churn, Workload::Trees, Workload::Ring] {
        for threads in [1, 2] {
            let (heap, other, mut best) = (new_heap(), new_heap(), [Duration::MAX; 5]);
            for _ in 0..RUNS {
                let times = [
                    time(workload, threads, [&GlobalHeap; 2]),
                    time(workload, threads, [&&heap; 2]),
                    time(workload, threads, [&heap; 2]),
                    time(workload, threads, [&&heap, &&other]),
                    time(workload, threads, [&System; 2]),
                ];
                best = std::array::from_fn(|index| best[index].min(times[index]));
            }
            let [_, borrowed, cloned, two, system] = best.map(|time| time.div_duration_f64(best[0]));
            let (name, ms) = (format!("{workload:?}").to_lowercase(), best[0].as_millis());
            println!("| {name} on {threads} | {borrowed:.2} | {cloned:.2} | {two:.2} | {system:.2} | {ms} |");
        }
    }
}

fn new_heap() -> Heap {
    Heap::builder().build().expect("there is memory")
}

/// The kernel's figure for the process's anonymous memory, in KiB.
fn resident() -> usize {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").expect("/proc is mounted");
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).expect("it has the figure");
    line.trim_end_matches("kB").trim().parse().expect("the figure is a number")
}

fn small_heaps() {
    let with_one_object = |_| Box::new_in(1u64, new_heap());
    drop(with_one_object(0));
    let (before, start) = (resident(), Instant::now());
    (0..20_000).for_each(|index| drop(black_box(with_one_object(index))));
    let (each, growth) = (start.elapsed() / 20_000, resident().saturating_sub(before));
    println!("Making, using and dropping a heap takes {each:.0?}. 20,000 of them add {growth} KiB.");
    let _kept: Vec<_> = black_box((0..1000).map(with_one_object).collect());
    println!("A heap with one object takes {} KiB.", resident().saturating_sub(before) / 1000);
}

/// Makes a heap, writes 4,000 rows of about 250 bytes in it, and drops it.
fn query(seed: u64) {
    let heap = new_heap();
    let mut random = Rng::with_seed(seed);
    let mut rows = VecIn::new_in(&heap);
    for _ in 0..4000 {
        let len = random.usize(50..400);
        let mut row = VecIn::with_capacity_in(len, &heap);
        row.resize(len, 1u8);
        rows.push(row);
    }
    black_box(&rows);
}

fn queries() {
    let batch = |first: u64| {
        let start = Instant::now();
        (first..first + 200).for_each(query);
        start.elapsed() / 200
    };
    let best = (0..RUNS as u64).map(|run| batch(200 * run)).min().expect("there are runs");
    println!("A heap for a query of 1 MB takes {best:.0?} to make, use and drop.");
}

fn large_table() {
    let (heap, mut random, len) = (new_heap(), Rng::with_seed(1), 1229 * MIB / 8);
    let mut table = VecIn::new_in(&heap);
    // Growing is the harder case, since the table moves.
    (0..len).for_each(|_| table.push(random.u64(..)));
    let resident = heap.stats().kernel.expect("/proc is mounted");
    let share = 100.0 * resident.hugepage_share();
    println!("A table that grows to {} MiB lies {share:.1}% on hugepages.", resident.total() / MIB);
    black_box(table);
}

fn main() {
    small_heaps();
    queries();
    large_table();
    println!();
    small_objects();
}
