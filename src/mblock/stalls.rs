//! Says when getting a THP would stall one of the program's threads, and is better left to the scavenger.
//!
//! A collapse waits for a worker on every CPU that has lately faulted pages in, however busy that is.
//! A fault stalls when it has to compact memory. A slow fault alone proves little, since a hypervisor or
//! preemption causes those too. So the kernel's count of stalls must have risen since the slow fault
//! before. Threads share this with no lock.

use crate::meta::{Flag, U64};
use crate::sys::Kernel;
use crate::tuning::{BUSY_THREADS_US, SLOW_FAULT_US, STALL_PAUSE_MS};

#[derive(Default)]
pub(crate) struct Stalls {
    /// Whether there is a thread to which collapses can be left.
    pub is_watching: Flag,
    /// How long threads other than the asking one had run at the last look, and when that was.
    others_us: U64,
    looked_ms: U64,
    busy_until_ms: U64,
    /// One more than the kernel's count after the last slow fault, or zero.
    count: U64,
    avoid_until_ms: U64,
}

impl Stalls {
    /// Whether one of the program's threads may collapse a hugepage itself.
    pub fn may_collapse(&self, kernel: &dyn Kernel) -> bool {
        if !self.is_watching.get() {
            return true;
        }
        if !self.has_busy_threads(kernel) {
            // Another thread's view of "others" differs as much, and two threads that grow the heap count too.
            let before = (self.others_us.get(), self.looked_ms.get());
            self.look_at_threads(kernel);
            let elapsed_us =
                if before.1 == 0 { 0 } else { (self.looked_ms.get().saturating_sub(before.1)) * 1000 };
            if self.others_us.get().abs_diff(before.0) > BUSY_THREADS_US + elapsed_us / 4 {
                self.busy_until_ms.set(self.looked_ms.get() + STALL_PAUSE_MS);
            }
        }
        !(self.has_busy_threads(kernel) || self.is_avoiding(kernel) || kernel.is_background_thread())
    }

    /// `may_collapse` judges other threads by how long they have run since this.
    pub(super) fn look_at_threads(&self, kernel: &dyn Kernel) {
        if self.is_watching.get() {
            self.others_us.set(kernel.others_cpu_us());
            self.looked_ms.set(kernel.now_ms());
        }
    }

    pub fn has_busy_threads(&self, kernel: &dyn Kernel) -> bool {
        kernel.now_ms() < self.busy_until_ms.get()
    }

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
