//! How threads are scheduled, and how to start a bare one that is scheduled as the process was at first.
//!
//! A new thread inherits its creator's CPUs, policy and priority. Behind a pinned real-time poller, it
//! would never run.
#![allow(unsafe_code, reason = "calls into the C library")]

use core::ffi::{CStr, c_int, c_void};
use core::mem::zeroed;
use core::ptr;

use super::errno::preserving;
use super::process;
use super::side_stack::SideStack;
use super::syscall::syscall;

/// For when address space is too short for the default, which is sure to fit thread-local data.
const SMALL_STACK: usize = 256 << 10;

/// A thread whose nice value is this much higher gets about a tenth as much of a busy CPU.
const BACKGROUND_NICENESS: usize = 10;

/// A thread's claim on the CPU. What the kernel will not say is `None`.
#[derive(Clone, Copy)]
pub(super) struct Rank {
    policy: Option<c_int>,
    /// The nice value, taken from 20.
    priority: Option<usize>,
}

impl Rank {
    /// Zero is the calling thread.
    pub fn of_thread(id: libc::pid_t) -> Self {
        // SAFETY: neither call takes a pointer.
        unsafe {
            let policy = syscall!(SYS_sched_getscheduler, id);
            Self {
                policy: policy.ok().map(|policy| policy as c_int & !libc::SCHED_RESET_ON_FORK),
                priority: syscall!(SYS_getpriority, libc::PRIO_PROCESS, id).ok(),
            }
        }
    }

    pub fn is_far_below(self, other: Self) -> bool {
        let is_idle = |rank: Self| rank.policy == Some(libc::SCHED_IDLE);
        let is_nicer =
            self.priority.zip(other.priority).is_some_and(|(own, other)| own + BACKGROUND_NICENESS <= other);
        !is_idle(other) && (is_idle(self) || is_nicer)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Scheduling {
    /// Room for the most CPUs that Linux can be built for.
    cpus: Option<[u64; 128]>,
    rank: Rank,
}

impl Scheduling {
    /// The main thread's, but not real-time. A service that starts under a seccomp filter keeps even
    /// that, since such filters may kill on the calls that change scheduling.
    pub fn of_process() -> Self {
        let mut main = Self::of_thread(process::id());
        if !matches!(main.rank.policy, Some(libc::SCHED_OTHER | libc::SCHED_BATCH | libc::SCHED_IDLE)) {
            main.rank.policy = (!process::is_filtered()).then_some(libc::SCHED_OTHER);
        }
        main
    }

    fn of_thread(id: libc::pid_t) -> Self {
        let mut cpus = [0; 128];
        // SAFETY: the set is writable for the stated size.
        let has_cpus = unsafe { syscall!(SYS_sched_getaffinity, id, size_of_val(&cpus), cpus.as_mut_ptr()) };
        Self { cpus: has_cpus.ok().map(|_| cpus), rank: Rank::of_thread(id) }
    }

    /// Changes only what differs, so only with calls that the program has made itself.
    ///
    /// # Safety
    ///
    /// The calling thread has just made `thread`, and has not detached it.
    unsafe fn impose_on(&self, thread: libc::pthread_t) {
        let inherited = Self::of_thread(0);
        // SAFETY: the caller has just made the thread and has not detached it, and the inputs are live.
        // Zero is the only priority of these policies.
        unsafe {
            if let Some(policy) = self.rank.policy.filter(|_| self.rank.policy != inherited.rank.policy) {
                libc::pthread_setschedparam(thread, policy, &zeroed());
            }
            if let Some(cpus) = self.cpus.as_ref().filter(|_| self.cpus != inherited.cpus) {
                libc::pthread_setaffinity_np(thread, size_of_val(cpus), cpus.as_ptr().cast());
            }
        }
    }

    /// The new thread calls this itself, since no call takes both a `pthread_t` and a nice value.
    pub fn settle_in(&self, name: &CStr) {
        // SAFETY: the name is a live C string, and the other call takes no pointer.
        preserving(|| unsafe {
            libc::prctl(libc::PR_SET_NAME, name.as_ptr());
            if let Some(priority) =
                self.rank.priority.filter(|_| self.rank.priority != Rank::of_thread(0).priority)
            {
                libc::setpriority(libc::PRIO_PROCESS, 0, 20 - priority as c_int);
            }
        });
    }

    /// Starts a detached thread that receives no signals, so that it never takes one from the program.
    pub fn spawn(&self, run: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
        // SAFETY: the C structs may be zeroed, each is initialised before it is read, and `run`
        // ignores its argument.
        let spawn = |stack: Option<usize>| unsafe {
            let (mut attributes, mut thread, mut all, mut saved) = (zeroed(), zeroed(), zeroed(), zeroed());
            if libc::pthread_attr_init(&raw mut attributes) != 0 {
                return false;
            }
            if let Some(size) = stack {
                libc::pthread_attr_setstacksize(&raw mut attributes, size);
            }
            // This also unblocks glibc's own signals, which the side stack has blocked. Otherwise `pthread_create`
            // would deadlock with another thread's `setuid`.
            libc::sigfillset(&raw mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut saved);
            let error = libc::pthread_create(&raw mut thread, &raw const attributes, run, ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const saved, ptr::null_mut());
            libc::pthread_attr_destroy(&raw mut attributes);
            if error == 0 {
                self.impose_on(thread);
                libc::pthread_detach(thread);
            }
            error == 0
        };
        // Under `mlockall` a whole stack is faulted in and locked.
        let first = super::memory::locks_future_mappings().then_some(SMALL_STACK);
        let spawn = || preserving(|| spawn(first) || spawn(first.xor(Some(SMALL_STACK)))).0;
        SideStack::mapped().and_then(|stack| stack.run(spawn)) == Some(true)
    }
}
