//! What it costs to return memory too eagerly: a program that needs it again faults it back in.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::size;

fn minor_faults() -> u64 {
    // SAFETY: zero is a valid `rusage`, and the kernel writes only inside it.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage.ru_minflt as u64
    }
}

/// Writes and frees the same 200 MiB. About half is in objects below 4 KiB, and the rest in objects
/// of up to 4 MiB.
fn round() {
    let (mut objects, mut random, mut bytes) = (Vec::new(), Rng::with_seed(14), 0);
    while bytes < 200 << 20 {
        let shifts = if random.u16(..800) == 0 { 12..22 } else { 4..12 };
        let len = size(&mut random, shifts);
        objects.push(vec![1u8; len]);
        bytes += len;
    }
    drop(black_box(objects));
    thread::sleep(Duration::from_millis(300));
}

/// The minor faults in a round, once the allocator has had four rounds to see the pattern.
pub fn rounds() -> u64 {
    const COUNTED: u64 = 8;
    (0..4).for_each(|_| round());
    let before = minor_faults();
    (0..COUNTED).for_each(|_| round());
    (minor_faults() - before) / COUNTED
}
