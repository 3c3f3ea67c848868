//! What the test programs share: processes of their own, and the kernel as a witness.
#![allow(dead_code, reason = "each test program uses a part")]

pub mod child;
#[cfg(feature = "cli")]
pub mod command;
#[cfg(feature = "storage")]
pub mod files;
pub mod kernel;
pub mod libraries;
pub mod limits;
#[cfg(feature = "dma")]
pub mod runtimes;
#[cfg(feature = "gpu")]
pub mod stand_in;

use std::time::{Duration, Instant};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// About `bytes` of written objects of one size.
pub fn objects(size: usize, bytes: usize) -> Vec<Box<[u8]>> {
    std::hint::black_box((0..bytes / size).map(|_| vec![1; size].into()).collect())
}

/// Every `stride`th of about `bytes` of objects. The others are freed.
pub fn survivors(size: usize, bytes: usize, stride: usize) -> Vec<Box<[u8]>> {
    let mut all = objects(size, bytes);
    all.iter_mut().step_by(stride).map(std::mem::take).collect()
}

/// A buffer of which only the first 4 KiB are written.
pub fn barely_used(capacity: usize) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(capacity);
    buffer.resize(4 * KIB, 1);
    std::hint::black_box(buffer)
}

/// Takes 64 MiB of addresses and hardly any memory. A smaller heap starts a hugepage on small pages whenever its thread
/// has been preempted, so what it has on hugepages at once depends on the machine's load.
pub fn outgrow_a_slight_heap() -> Vec<u8> {
    barely_used(64 * MIB)
}

/// Light traffic, which is all that gives memory back where there is no helper.
pub fn call_the_heap() {
    for _ in 0..1000 {
        std::hint::black_box(Box::new(1));
    }
}

/// Starts a thread that sleeps for good, and never calls Rust's allocator.
pub fn spawn_quiet_thread() {
    extern "C" fn sleep(_: *mut libc::c_void) -> *mut libc::c_void {
        loop {
            // SAFETY: the call has no preconditions.
            unsafe { libc::pause() };
        }
    }
    let (mut thread, null) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: the output is live, and the body ignores its argument.
    assert_eq!(unsafe { libc::pthread_create(thread.as_mut_ptr(), std::ptr::null(), sleep, null) }, 0);
}

pub fn addr<T: ?Sized>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

/// Waits for a condition. The limit is generous, since speed is for benchmarks to judge.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Whether a descriptor becomes readable within this many milliseconds.
pub fn is_readable(fd: impl std::os::fd::AsFd, millis: i32) -> bool {
    let mut entry =
        libc::pollfd { fd: std::os::fd::AsRawFd::as_raw_fd(&fd.as_fd()), events: libc::POLLIN, revents: 0 };
    // SAFETY: the entry is live.
    unsafe { libc::poll(&raw mut entry, 1, millis) == 1 }
}
