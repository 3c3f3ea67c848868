//! Counts the instructions of an allocator call under callgrind, as the heap and the threads grow.
//! With the argument `nodes`, it compares all of the machine's nodes with one.

use std::alloc::{GlobalAlloc, Layout};
use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Barrier;

use megablock::Megablock;
use megablock_peers::callgrind::{self, count};

static ALLOC: Megablock = Megablock::new();
/// Each place is filled this many times.
const TURNS: usize = 4;
const ROUNDS: usize = 1_000_000;

#[inline(never)]
fn counted_alloc(layout: Layout) -> *mut u8 {
    // SAFETY: no size is zero.
    unsafe { ALLOC.alloc(layout) }
}

/// # Safety
///
/// As for `GlobalAlloc::dealloc`.
#[inline(never)]
unsafe fn counted_dealloc((object, layout): (*mut u8, Layout)) {
    // SAFETY: the caller's promise.
    unsafe { ALLOC.dealloc(object, layout) };
}

/// Fills a heap, replaces objects at random, and frees it. One object in 500 has up to 256 KiB.
fn work(objects: usize, seed: u64, everyone: &Barrier) {
    let mut random = fastrand::Rng::with_seed(seed);
    let make = |random: &mut fastrand::Rng| {
        let least = 1usize << if random.u16(..500) == 0 { random.u32(9..18) } else { random.u32(3..9) };
        let layout = Layout::from_size_align(random.usize(least..2 * least), 8).expect("the size is small");
        (counted_alloc(layout), layout)
    };
    let mut live: Vec<_> = (0..objects).map(|_| make(&mut random)).collect();
    everyone.wait();
    for _ in 0..objects * (TURNS - 1) {
        let new = make(&mut random);
        // SAFETY: each object is freed once, with its own layout.
        unsafe { counted_dealloc(std::mem::replace(&mut live[random.usize(..objects)], new)) };
    }
    everyone.wait();
    // SAFETY: as above.
    live.into_iter().for_each(|object| unsafe { counted_dealloc(object) });
}

/// Replaces objects that stay in the thread's cache, with the fast paths inline as in any program.
#[inline(never)]
fn counted_rounds(live: &mut [(*mut u8, Layout); 64]) {
    for round in 0..ROUNDS {
        let layout = Layout::from_size_align(8 + round * 24 % 504, 8).expect("the size is small");
        // SAFETY: no size is zero, and each object is freed once, with its own layout.
        unsafe {
            let (object, old) = std::mem::replace(&mut live[round % 64], (ALLOC.alloc(layout), layout));
            ALLOC.dealloc(object, old);
        }
    }
}

/// Has another thread use each CPU's node first, so that every node has memory.
fn rounds() {
    let on_cpu = |cpu: usize| {
        // SAFETY: the set is live, has the stated size, and may be zeroed.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut set);
            libc::sched_setaffinity(0, size_of_val(&set), &raw const set);
        }
    };
    let first = Layout::new::<u64>();
    for cpu in (0..std::thread::available_parallelism().map_or(1, usize::from)).rev() {
        on_cpu(cpu);
        // SAFETY: the size is not zero.
        let allocate = || std::hint::black_box(unsafe { ALLOC.alloc(first) }).addr();
        std::thread::scope(|scope| _ = scope.spawn(allocate));
    }
    // SAFETY: as above.
    counted_rounds(&mut std::array::from_fn(|_| (unsafe { ALLOC.alloc(first) }, first)));
    println!("{}", megablock::stats().parts.len());
}

fn compare_nodes() -> Result<(), Box<dyn Error>> {
    println!("| Nodes | Instructions for an allocation and a free |\n|--:|--:|");
    for is_bound in [true, false] {
        let mut command = callgrind()?;
        // With a memory policy, the heap works as on one node.
        // SAFETY: the mask is live, and the hook makes only a system call.
        let bind = || match unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, &1u64, 8usize) }
        {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        };
        if is_bound {
            // SAFETY: as above.
            unsafe { command.pre_exec(bind) };
        }
        let (count, nodes) = count(command.arg("rounds"))?;
        println!("| {} | {:.1} |", nodes.trim(), count as f64 / ROUNDS as f64);
    }
    Ok(())
}

fn callgrind() -> std::io::Result<Command> {
    let mut command = callgrind::command();
    command.arg("--toggle-collect=*counted_*").arg(std::env::current_exe()?);
    Ok(command)
}

fn instructions_per_call(objects: usize, threads: usize) -> Result<f64, Box<dyn Error>> {
    let (count, _) = count(callgrind()?.args([objects, threads].map(|count| count.to_string())))?;
    Ok(count as f64 / (2 * TURNS * objects) as f64)
}

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::args().nth(1).as_deref() {
        Some("nodes") => return compare_nodes(),
        Some("rounds") => {
            rounds();
            return Ok(());
        }
        _ => {}
    }
    if let [objects, threads] =
        std::env::args().skip(1).map(|count| count.parse()).collect::<Result<Vec<usize>, _>>()?[..]
    {
        let everyone = &Barrier::new(threads);
        std::thread::scope(|scope| {
            (0..threads)
                .for_each(|seed| _ = scope.spawn(move || work(objects / threads, seed as u64, everyone)))
        });
        return Ok(());
    }
    let (objects, cores) = (320_000, std::thread::available_parallelism()?.get());
    let base = instructions_per_call(objects, cores)?;
    println!(
        "| Objects | Threads | Instructions per call | Growth |\n|--:|--:|--:|--:|\n| {objects} | {cores} | {base:.1} | |"
    );
    for (objects, threads) in [(10 * objects, cores), (objects, 32 * cores)] {
        let count = instructions_per_call(objects, threads)?;
        println!("| {objects} | {threads} | {count:.1} | {:+.0}% |", 100.0 * (count / base - 1.0));
    }
    Ok(())
}
