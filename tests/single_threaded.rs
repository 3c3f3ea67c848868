//! Cases for a tiny program with one thread, which the test harness is not. Each runs in a new process.

mod support;

use std::process::Command;

use support::child::forked;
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
    ("the_helper_ends_after_the_last_thread", the_helper_ends_after_the_last_thread),
    ("one_thread_gets_no_second", one_thread_gets_no_second),
    (
        "the_helper_comes_and_goes_with_the_programs_threads",
        the_helper_comes_and_goes_with_the_programs_threads,
    ),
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

/// This leaves a helper behind. The kernel counts the other thread for a moment after its join, so this waits for that.
fn spawn_and_join() {
    let task = std::thread::spawn(|| {
        assert!(support::kernel::thread_count() >= 3);
        std::fs::canonicalize("/proc/thread-self").unwrap()
    });
    let task = task.join().unwrap();
    while task.exists() {
        std::thread::yield_now();
    }
}

fn stays_alone() {
    let heap = megablock::mblock::MBlockAllocator::builder().build().unwrap();
    drop([(); 32].map(|()| heap.allocate(1).unwrap()));
    let _held = survivors(KIB, 64 * MIB, 200);
    assert!(is_alone());
}

fn one_thread_gets_no_second() {
    stays_alone();
    assert!(forked(stays_alone).success());
}

fn the_helper_comes_and_goes_with_the_programs_threads() {
    for _ in 0..2 {
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let thread = std::thread::spawn(move || stopped.recv());
        eventually("the helper runs", has_helper_thread);
        let heap = megablock::mblock::MBlockAllocator::builder().build().unwrap();
        drop([(); 32].map(|()| heap.allocate(1).unwrap()));
        let _held = survivors(KIB, 64 * MIB, 200);
        assert!(forked(stays_alone).success());
        eventually("one helper has served both heaps", || {
            support::kernel::resident() < 16 * MIB && support::kernel::threads_named("megablock") == 1
        });
        drop(stop);
        thread.join().unwrap().unwrap_err();
        eventually("the helper has ended", is_alone);
    }
}

fn after_a_trim_there_is_one_thread_and_little_memory() {
    for round in 0..20 {
        let held = survivors(KIB, 32 * MIB, 200);
        spawn_and_join();
        // The trim meets a helper that has only just been made, and one that is asleep.
        if round % 2 == 1 {
            std::thread::sleep(std::time::Duration::from_millis(5));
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
        spawn_and_join();
        megablock::trim();
        assert!(is_alone() && mblocks.counters().resident == 0);
    }
}

/// The main thread exits by the system call, which unlike `pthread_exit` does not unwind it.
fn the_helper_ends_after_the_last_thread() {
    let delay = std::time::Duration::from_secs(3600);
    megablock::set_release_delay(delay);
    let mblocks = megablock::mblock::MBlockAllocator::builder().release_delay(delay).build().unwrap();
    drop([(); 32].map(|()| mblocks.allocate(1).unwrap()));
    drop(support::objects(KIB, 32 * MIB));
    spawn_and_join();
    // SAFETY: nothing else refers to this thread's stack. The helper takes no signal, so the timer's must be SIGKILL.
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
