//! Where page heaps ask for their mappings. A window is only a hint.
//!
//! The kernel places mappings downwards from near the libraries, so far below them there is room to grow
//! upwards, and the distance keeps their randomisation.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

const MAX_LEN: usize = 256 << 30;
/// A window starts on a multiple of this, so that a small heap needs one leaf in each address map.
const ALIGN: usize = 4 << 30;

#[derive(Clone, Copy)]
pub(super) enum Windows {
    Heap,
    #[cfg(feature = "dma")]
    Pools,
    /// For explicit heaps, of which there may be any number.
    Scattered,
}

impl Windows {
    /// Where the `index`th of `count` windows starts, or zero.
    pub fn start(self, index: usize, count: usize) -> usize {
        static TICKETS: AtomicU32 = AtomicU32::new(0);
        // These distances keep the windows above a position-independent program.
        let within = |range: Range<usize>| range.start + index * MAX_LEN.min(range.len() / count);
        let libraries = libraries();
        let distance = match self {
            Self::Heap => within(1 << 40..37 << 40),
            #[cfg(feature = "dma")]
            Self::Pools => within(37 << 40..39 << 40),
            Self::Scattered => scattered(libraries, TICKETS.fetch_add(1, Relaxed)),
        };
        libraries.saturating_sub(distance) & !(ALIGN - 1)
    }
}

/// An address near those that the kernel chooses for mappings.
fn libraries() -> usize {
    match (libc::mmap as *const ()).addr() {
        // A static program that is not position-independent has the C library in itself, at a low address.
        low if low < ALIGN => super::process::auxiliary_value(libc::AT_SYSINFO_EHDR),
        address => address,
    }
}

/// The distance of a window in the second quarter of the address space, which is below the program. Each
/// ticket halves one of the widest gaps between the earlier ones, so a few heaps have terabytes each.
fn scattered(libraries: usize, ticket: u32) -> usize {
    let quarter = libraries.next_power_of_two() / 4;
    3 * quarter - (quarter >> 16) * (ticket.reverse_bits() >> 16) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_windows_share_a_quarter_of_any_address_space_evenly() {
        for bits in [39, 47, 48] {
            let (libraries, quarter) = ((1 << bits) - (1 << 30), 1usize << (bits - 2));
            for (first, count) in [(0, 2), (0, 16), (70_001, 32)] {
                let mut distances: Vec<_> =
                    (first..first + count).map(|one| scattered(libraries, one)).collect();
                distances.sort_unstable();
                // Consecutive tickets fall one in each of as many equal cells.
                let cell = |distance| (distance - 2 * quarter - 1) / (quarter / count as usize);
                assert!(distances.into_iter().map(cell).eq(0..count as usize));
            }
        }
    }
}
