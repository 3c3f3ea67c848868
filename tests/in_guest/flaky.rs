//! A disk that a test can make fail for a moment.

use crate::guest::{Mapped, map, shell};

pub const DISK: &str = "/dev/mapper/flaky";
pub const FILE: &str = "/run/m/flaky/file";
const HEALTHY: &str = "linear /dev/nvme0n1 0";

/// `DISK`, with 100 MiB.
pub struct Flaky(#[allow(dead_code, reason = "takes the disk down on drop")] Mapped);

impl Flaky {
    pub fn new() -> Self {
        Self(map("flaky", &format!("0 204800 {HEALTHY}")))
    }

    /// With `FILE`, which is 1 MiB of zeroes. Its ext4 has no journal, so that it outlives an error.
    pub fn with_file() -> Self {
        let disk = Self::new();
        shell(&format!(
            "mkfs.ext4 -qF -b 4096 -O ^has_journal {DISK} 8M; mkdir -p /run/m/flaky
             mount -o errors=continue {DISK} /run/m/flaky; head -c 1M /dev/zero > {FILE}; sync -f {FILE}"
        ));
        disk
    }

    pub fn failing<T>(&self, work: impl FnOnce() -> T) -> T {
        let switch = |to| {
            shell(&format!("dmsetup reload flaky --table '0 204800 {to}'; dmsetup resume --nolockfs flaky"))
        };
        switch("error");
        let result = work();
        switch(HEALTHY);
        result
    }

    /// All I/O waits until `work` is done.
    pub fn stalled<T>(&self, work: impl FnOnce() -> T) -> T {
        shell("dmsetup suspend --nolockfs flaky");
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        shell("dmsetup resume flaky");
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
