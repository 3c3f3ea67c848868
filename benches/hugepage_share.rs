//! How much of a process lies on hugepages while its heap is dense, then sparse, then dense again.
//!
//! The figures are the kernel's, for all of the process's anonymous memory.

use std::hint::black_box;
use std::thread::sleep;
use std::time::{Duration, Instant};

// The program sleeps, so only a helper can split and collapse.
#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new().background(true);

const MIB: usize = 1 << 20;
const SIZES: [usize; 4] = [48, 1000, 300_000, 5 * MIB];
const BYTES_OF_EACH_SIZE: usize = 128 * MIB;
/// One object in this many survives.
const STRIDE: usize = 20;
const PATIENCE: Duration = Duration::from_secs(15);

struct Resident {
    mib: f64,
    percent_huge: f64,
}

fn resident() -> Resident {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").expect("/proc is mounted");
    let kib = |key| -> f64 {
        let line = rollup.lines().find_map(|line| line.strip_prefix(key)).expect("the kernel has THP");
        line.trim_end_matches("kB").trim().parse().expect("the figure is a number")
    };
    let all = kib("Anonymous:");
    Resident { mib: all / 1024.0, percent_huge: 100.0 * kib("AnonHugePages:") / all }
}

fn report(state: &str) {
    let Resident { mib, percent_huge } = resident();
    println!("| {state} | {mib:.0} | {percent_huge:.1}% |");
}

fn fill(objects: &mut [Vec<Box<[u8]>>; 4]) {
    for (objects, size) in objects.iter_mut().zip(SIZES) {
        objects.resize_with(BYTES_OF_EACH_SIZE / size, || black_box(vec![1; size].into()));
    }
}

fn main() {
    println!("| The heap | Resident MiB | On hugepages |\n|---|--:|--:|");
    let mut objects = Default::default();
    fill(&mut objects);
    report("just filled");
    sleep(PATIENCE);
    report(&format!("{PATIENCE:?} later"));

    for objects in &mut objects {
        *objects = std::mem::take(objects).into_iter().step_by(STRIDE).collect();
        objects.shrink_to_fit();
    }
    sleep(PATIENCE);
    report(&format!("{PATIENCE:?} after all but one object in {STRIDE} were freed"));

    fill(&mut objects);
    let refilled = Instant::now();
    report("just filled again");
    while resident().percent_huge < 90.0 && refilled.elapsed() < PATIENCE {
        sleep(Duration::from_millis(100));
    }
    report(&format!("{:.1?} later", refilled.elapsed()));
    sleep(PATIENCE.saturating_sub(refilled.elapsed()));
    report(&format!("{PATIENCE:?} later"));
    black_box(objects);
}
