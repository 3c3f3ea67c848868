//! The soft limit and the decay time that are in force. Any thread may change them, with no lock.

use core::time::Duration;

use super::controller::Limit;
use crate::heap::tuning::{CGROUP_PERCENT, EVIDENCE_LIFE_MS};
use crate::meta::{Ticks, U64, Word};
use crate::sys::Kernel;

pub(super) const NO_LIMIT: usize = usize::MAX;

#[derive(Default)]
pub(super) struct Choices {
    /// The program's own limit, which wins over the cgroup's, or zero.
    limit: Word,
    /// One more than the ticks of the program's own decay time, or zero.
    delay: U64,
    /// When the cgroup's limit was last read, or zero before the first check.
    read_ms: U64,
}

impl Choices {
    /// `None` follows the cgroup.
    pub fn choose_limit(&self, limit: Option<usize>) {
        self.limit.set(limit.unwrap_or(0));
    }

    /// `None` adapts to the program.
    pub fn choose_delay(&self, delay: Option<Duration>) {
        self.delay.set(delay.map_or(0, |delay| u64::from(Ticks::from_duration(delay).0) + 1));
    }

    pub fn delay(&self) -> Option<Ticks> {
        Some(Ticks(self.delay.get().checked_sub(1)? as u32))
    }

    pub fn limit(&self, kernel: &dyn Kernel) -> Limit {
        match (self.limit.get(), kernel.memory_limit()) {
            (NO_LIMIT, _) | (0, NO_LIMIT) => Limit::None,
            (0, bytes) => Limit::OfCgroup(bytes / 100 * CGROUP_PERCENT),
            (bytes, _) => Limit::Chosen(bytes),
        }
    }

    /// Reads the cgroup's limit again if that is due, since it may change, and the process may move.
    pub fn follow_cgroup(&self, kernel: &dyn Kernel, now_ms: u64) {
        if self.read_ms.get() == 0 {
            // The heap has just started, and the kernel's answer of then is still good.
            self.read_ms.set(now_ms.max(1));
        } else if self.limit.get() == 0 && now_ms + 1 >= self.read_ms.get() + EVIDENCE_LIFE_MS {
            self.read_ms.set(now_ms);
            kernel.read_memory_limit();
        }
    }
}
