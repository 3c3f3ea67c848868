//! Cases for a tiny program with one thread, which the test harness is not. Each runs in a new process.

mod support;

use std::process::Command;

use support::kernel::has_helper_thread;
use support::{KIB, MIB, eventually, survivors};

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

const CASE: &str = "ISOLATED_TEST_CASE";
const CASES: &[(&str, fn())] = &[
    #[cfg(not(feature = "profile"))]
    ("an_ordinary_user_can_lock_a_tiny_program", an_ordinary_user_can_lock_a_tiny_program),
    (
        "after_a_trim_there_is_one_thread_and_little_memory",
        after_a_trim_there_is_one_thread_and_little_memory,
    ),
    ("a_trim_ends_the_helper_of_explicit_heaps_too", a_trim_ends_the_helper_of_explicit_heaps_too),
    ("the_helpers_end_after_the_last_thread", the_helpers_end_after_the_last_thread),
];

/// With the profiler's symbol reader in it, a program is not tiny. `.ci/run` also runs this without.
#[cfg(not(feature = "profile"))]
fn an_ordinary_user_can_lock_a_tiny_program() {
    let before = support::objects(100, 20 * KIB);
    support::limits::limit_locked_memory(8 * MIB);
    // SAFETY: the call takes no pointer.
    let result = unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) };
    assert_eq!(result, 0, "{} KiB are mapped", support::kernel::status("VmSize:") / KIB);
    std::hint::black_box((before, support::objects(300, 100 * KIB), support::objects(64 * KIB, 256 * KIB)));
}

fn is_alone() -> bool {
    // SAFETY: the call takes no pointer. With this flag it only checks that there is one thread.
    unsafe { libc::unshare(libc::CLONE_THREAD) == 0 }
}

fn after_a_trim_there_is_one_thread_and_little_memory() {
    for round in 0..20 {
        let held = survivors(KIB, 32 * MIB, 200);
        // The trim meets a helper that has only just been made, and one that is asleep.
        if round % 2 == 1 {
            eventually("the helper runs", has_helper_thread);
        }
        megablock::trim();
        assert!(is_alone());
        assert!(support::kernel::resident() < 12 * MIB && held.iter().flatten().all(|&byte| byte == 1));
    }
}

fn a_trim_ends_the_helper_of_explicit_heaps_too() {
    let mblocks = megablock::mblock::MBlockAllocator::builder().build().unwrap();
    for _ in 0..20 {
        drop([(); 32].map(|()| mblocks.allocate(1).unwrap()));
        assert!(!is_alone());
        megablock::trim();
        assert!(is_alone() && mblocks.counters().resident == 0);
    }
}

/// The main thread exits by the system call, which unlike `pthread_exit` does not unwind it.
fn the_helpers_end_after_the_last_thread() {
    let delay = std::time::Duration::from_secs(3600);
    megablock::set_release_delay(delay);
    let mblocks = megablock::mblock::MBlockAllocator::builder().release_delay(delay).build().unwrap();
    drop([(); 32].map(|()| mblocks.allocate(1).unwrap()));
    drop(support::objects(KIB, 32 * MIB));
    assert_eq!(support::kernel::status("Threads:") / KIB, 3);
    // SAFETY: nothing else refers to this thread's stack. The helpers take no signal, so the timer's must be SIGKILL.
    unsafe {
        let (mut event, mut time): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo, time.it_value.tv_sec) =
            (libc::SIGEV_SIGNAL, libc::SIGKILL, 120);
        let mut timer = std::mem::zeroed();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer), 0);
        libc::timer_settime(timer, 0, &raw const time, std::ptr::null_mut());
        libc::syscall(libc::SYS_exit, 0);
    }
}

fn main() {
    if let Ok(wanted) = std::env::var(CASE) {
        return CASES.iter().find(|(name, _)| *name == wanted).unwrap().1();
    }
    // cargo-nextest asks for a list, and then runs each case by its exact name.
    let is_given = |wanted| std::env::args().any(|argument| argument == wanted);
    if is_given("--list") {
        if !is_given("--ignored") {
            CASES.iter().for_each(|(name, _)| println!("{name}: test"));
        }
        return;
    }
    for (name, _) in CASES.iter().filter(|(name, _)| !is_given("--exact") || is_given(name)) {
        let status =
            Command::new(std::env::current_exe().unwrap()).env_clear().env(CASE, name).status().unwrap();
        assert!(status.success(), "{name}: {status}");
        println!("test {name} ... ok");
    }
}
