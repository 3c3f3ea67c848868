//! A process to inspect, which stands still between its steps.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;

/// A forked child. It is killed and waited for on drop.
pub struct Target(libc::pid_t);

impl Target {
    /// Runs `steps` up to their first `pause`.
    pub fn start(steps: impl FnOnce()) -> Self {
        // SAFETY: the child runs only `steps`, and exits without returning to the test harness.
        let target = unsafe {
            let pid = libc::fork();
            if pid == 0 {
                // Otherwise it would keep other tests' pipes open.
                libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
                libc::_exit(catch_unwind(AssertUnwindSafe(steps)).is_err().into());
            }
            assert!(pid > 0);
            Self(pid)
        };
        assert_eq!(target.wait(), libc::CLD_STOPPED);
        target
    }

    /// Waits until the child has stopped or exited, and says which. One that has exited stays a zombie.
    pub fn wait(&self) -> i32 {
        // SAFETY: the struct is plain integers, and is live during the call.
        unsafe {
            let (mut info, flags) = (std::mem::zeroed(), libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT);
            assert_eq!(libc::waitid(libc::P_PID, self.0 as libc::id_t, &raw mut info, flags), 0);
            info.si_code
        }
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the process is our child, and has not been reaped.
        assert_eq!(unsafe { libc::kill(self.0, signal) }, 0);
    }

    pub fn pid(&self) -> String {
        self.0.to_string()
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        // SAFETY: the status may be null.
        unsafe { libc::waitpid(self.0, std::ptr::null_mut(), 0) };
    }
}

/// Stops the calling process until it gets SIGCONT.
pub fn pause() {
    // SAFETY: the call has no preconditions.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Maps memory that is no file's, advises it, and faults all of it in.
pub fn map_written(len: usize, flags: i32, advice: i32) -> *mut u8 {
    let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, flags | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, and nothing else uses it.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        libc::madvise(start, len, advice);
        assert_eq!(libc::madvise(start, len, libc::MADV_POPULATE_WRITE), 0);
        start.cast()
    }
}

/// A row of a report, or null.
pub fn row<'a>(report: &'a Value, kind: &str, pages: &str) -> &'a Value {
    let mut rows = report["memory"].as_array().unwrap().iter();
    rows.find(|row| row["kind"] == kind && row["pages"] == pages).unwrap_or(&Value::Null)
}

/// A figure of a report. That of a missing row is zero.
pub fn bytes(figure: &Value) -> usize {
    figure.as_u64().unwrap_or(0) as usize
}
