//! Places where a profiler could recurse, deadlock or crash.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use megablock::profile;

use crate::reader::{Profile, assert_near};
use crate::support::child::{forked, isolated};
use crate::support::kernel::status;
use crate::support::limits::set_limit;
use crate::support::{KIB, MIB, objects};

/// Runs `body` while nearly every allocation is a sample. The alarm ends it if it deadlocks.
fn sampling_densely(body: impl FnOnce()) {
    isolated().run(|| {
        // SAFETY: the call has no preconditions.
        unsafe { libc::alarm(120) };
        profile::start_with_interval(4 * KIB).unwrap();
        body();
    });
}

#[inline(never)]
fn nested(depth: usize) -> Vec<Box<[u8]>> {
    black_box(if depth == 0 { objects(1000, 100 * KIB) } else { nested(depth - 1) })
}

#[inline(never)]
fn before_the_fork() -> Vec<Box<[u8]>> {
    black_box(objects(1000, 12 * MIB))
}

#[inline(never)]
fn in_the_child() -> Vec<Box<[u8]>> {
    black_box(objects(2000, 16 * MIB))
}

#[test]
fn a_child_goes_on_whatever_other_threads_did_at_the_fork() {
    sampling_densely(|| {
        let (mut inherited, done) = (before_the_fork(), AtomicBool::new(false));
        let until_done = |work: fn(usize)| (0..).take_while(|_| !done.load(Relaxed)).for_each(work);
        thread::scope(|scope| {
            scope.spawn(|| until_done(|round| drop(nested(round % 100))));
            scope.spawn(|| until_done(|_| drop(thread::spawn(|| nested(3)).join())));
            scope.spawn(|| {
                until_done(|_| _ = (profile::dump(Vec::new()), profile::start_with_interval(4 * KIB)))
            });
            let mut child = || {
                assert_near(Profile::now().under("before_the_fork").live_bytes, 12 * MIB);
                let own = (inherited.clear(), in_the_child());
                let profile = Profile::now();
                assert!(profile.under("before_the_fork").live_bytes < 300 * KIB);
                assert_near(profile.under("in_the_child").live_bytes, 16 * MIB);
                drop(own);
            };
            let failure = (0..15).map(|_| forked(&mut child)).find(|status| !status.success());
            done.store(true, Relaxed);
            assert_eq!(failure, None);
        });
        assert_eq!(Profile::now().under("in_the_child").bytes, 0);
    });
}

#[test]
fn the_profiler_stays_out_of_its_own_profile_and_cuts_deep_stacks() {
    sampling_densely(|| {
        drop(nested(1000));
        (0..3).for_each(|_| profile::dump(std::io::sink()).unwrap());
        let profile = Profile::now();
        assert!(profile.under("").bytes < 400 * KIB && profile.under("megablock::").bytes == 0);
        let depth = |stack: Vec<&str>| stack.iter().filter(|name| name.ends_with("nested")).count();
        assert!((100..=128).contains(&profile.stacks().map(depth).max().unwrap()));
    });
}

#[test]
fn samples_may_be_taken_under_the_loaders_lock_in_destructors_and_while_unwinding() {
    struct Allocates;
    impl Drop for Allocates {
        #[inline(never)]
        fn drop(&mut self) {
            drop(nested(2));
        }
    }
    extern "C" fn callback(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // The other thread meets a library that no stack has passed through, while this one holds the lock.
        thread::spawn(|| drop(nested(1))).join().unwrap();
        drop(nested(1));
        1
    }
    thread_local!(static LOCAL: Allocates = const { Allocates });
    sampling_densely(|| {
        // SAFETY: the callback ignores its arguments.
        unsafe { libc::dl_iterate_phdr(Some(callback), std::ptr::null_mut()) };
        let unwinds = || {
            let _dropped = (LOCAL.with(|_| ()), Allocates);
            std::panic::resume_unwind(Box::new(()));
        };
        assert!(thread::spawn(unwinds).join().is_err());
        let profile = Profile::now();
        let [locked, dropped] = ["callback", "Allocates"].map(|name| profile.under(name).bytes);
        assert!(locked > 0 && dropped > 100 * KIB, "{:?}", profile.stacks().collect::<Vec<_>>());
    });
}

#[test]
fn a_program_that_handles_a_lack_of_memory_survives_it() {
    #[inline(never)]
    fn fill(depth: usize, size: usize, held: &mut Vec<Vec<u8>>) {
        let mut object = Vec::new();
        while held.len() < held.capacity() && object.try_reserve_exact(size).is_ok() {
            held.push(std::mem::take(&mut object));
        }
        // Each depth is a new stack, for which the profiler wants memory.
        if depth > 0 {
            held.pop();
            fill(depth - 1, size, black_box(held));
            black_box(depth);
        }
    }
    sampling_densely(|| {
        let mut held = Vec::with_capacity(2_000_000);
        set_limit(libc::RLIMIT_AS, status("VmSize:") + 100 * MIB);
        for size in [MIB, 40 * KIB, 4 * KIB, 512, 64, 16, 40 * KIB] {
            fill(100, size, &mut held);
        }
        let had_room = held.len() < held.capacity();
        drop(held);
        assert!(had_room, "memory never ran out");
    });
}

#[cfg(target_env = "gnu")]
#[test]
fn a_sample_on_a_fibers_stack_is_counted() {
    extern "C" fn fiber() {
        std::mem::forget(objects(1000, 16 * MIB));
    }
    sampling_densely(|| {
        let mut stack = black_box(vec![0xFFu8; 256 * KIB]);
        // SAFETY: the contexts and the stack outlive the fiber, which returns to `back`.
        unsafe {
            let (mut back, mut context): (libc::ucontext_t, libc::ucontext_t) = std::mem::zeroed();
            libc::getcontext(&raw mut context);
            (context.uc_stack.ss_sp, context.uc_stack.ss_size) = (stack.as_mut_ptr().cast(), stack.len());
            context.uc_link = &raw mut back;
            libc::makecontext(&raw mut context, fiber, 0);
            libc::swapcontext(&raw mut back, &raw const context);
        }
        assert_near(Profile::now().under("").live_bytes, 16 * MIB);
    });
}
