//! Says when faulting a THP in would stall one of the program's threads, so that new memory should get small pages.
//!
//! A fault stalls when it has to compact memory. A slow fault alone proves little, since a hypervisor or
//! preemption causes those too. So the kernel's count of stalls must have risen since the slow fault
//! before. Threads share this with no lock.

use crate::mblock::tuning::{SLOW_FAULT_US, STALL_PAUSE_MS};
use crate::meta::{Flag, U64};
use crate::sys::Kernel;

#[derive(Default)]
pub(crate) struct Stalls {
    /// Whether the heap may put memory on small pages, for the scavenger to collapse later.
    pub is_watching: Flag,
    /// One more than the kernel's count after the last slow fault, or zero.
    count: U64,
    avoid_until_ms: U64,
}

impl Stalls {
    /// Whether the program's threads should not fault THPs in.
    pub fn is_avoiding(&self, kernel: &dyn Kernel) -> bool {
        self.avoid_until_ms.get() != 0 && kernel.now_ms() < self.avoid_until_ms.get()
    }

    /// Notes how long the first touch of a hugepage took, and says whether that was slow.
    pub(super) fn note_fault(&self, us: u64, kernel: &dyn Kernel) -> bool {
        let is_slow = us >= SLOW_FAULT_US;
        if is_slow && let Some(count) = kernel.compaction_stalls() {
            if (1..=count).contains(&self.count.get()) {
                self.avoid_until_ms.set(kernel.now_ms() + STALL_PAUSE_MS);
            }
            self.count.set(count + 1);
        }
        is_slow
    }
}
