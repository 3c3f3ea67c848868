//! The builder and the environment.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use megablock::Backing;

use crate::support::child::isolated;
use crate::support::kernel::{mapping_at, resident};
use crate::support::limits::trap;
use crate::support::{MIB, addr, objects};

#[test]
fn pages_are_read_as_people_type_them() {
    let cases = [
        ("2M", Backing::Huge2M),
        ("2mb", Backing::Huge2M),
        (" 2MiB", Backing::Huge2M),
        ("THP", Backing::Thp),
        ("", Backing::Thp),
    ];
    for (text, backing) in cases {
        isolated()
            .env("MEGABLOCK_PAGES", text)
            .run(|| assert_eq!(megablock::stats().preferred, Some(backing)));
    }
}

#[test]
fn small_pages_are_really_small() {
    isolated().env("MEGABLOCK_PAGES", "small").run(|| {
        let held = objects(MIB, 64 * MIB);
        assert_eq!(mapping_at(addr(&*held[40])).unwrap().thp, 0);
        assert!(megablock::stats().fallbacks.is_empty());
    });
}

#[test]
fn a_bad_value_prints_one_line_with_the_valid_ones_and_is_ignored() {
    let long = [0xFF, b'\n'].repeat(3000);
    let cases: [(_, &[u8], _); 16] = [
        ("MEGABLOCK_PAGES", b"4m", "thp, 2m, 1g or small"),
        ("MEGABLOCK_PAGES", &long, "thp, 2m, 1g or small"),
        ("MEGABLOCK_RESERVE", b"-1G", "such as 512M"),
        ("MEGABLOCK_RESERVE", b"1000T", "the machine has"),
        ("MEGABLOCK_LIMIT", b"512", "at least 1M"),
        ("MEGABLOCK_SPLIT", b"half", "1 or 0"),
        ("MEGABLOCK_STATS", b"loud", "1 or 0"),
        ("MEGABLOCK_BACKGROUND", b"2", "1 or 0"),
        ("MEGABLOCK_SYSTEM", b"glibc", "1 or 0"),
        ("MEGABLOCK_RELEASE_DELAY", b"10", "such as 500ms"),
        (
            "MEGABLOCK_PROFILE",
            b"1",
            if cfg!(feature = "profile") { "name of a file" } else { "feature `profile`" },
        ),
        (
            "MEGABLOCK_PROFILE_INTERVAL",
            b"19",
            if cfg!(feature = "profile") { "from 4K" } else { "feature `profile`" },
        ),
        ("MEGABLOCK_LIMT", b"1G", "did you mean MEGABLOCK_LIMIT?"),
        ("megablock_limit", b"1G", "did you mean MEGABLOCK_LIMIT?"),
        ("MEGABLOCK_HUGEPAGES", b"", "did you mean MEGABLOCK_PAGES?"),
        ("MEGABLOCK_", b"1", "no such setting"),
    ];
    for (name, value, advice) in cases {
        isolated().env(name, OsStr::from_bytes(value)).run_and_check(
            || assert!(megablock::stats().preferred == Some(Backing::Thp) && resident() < 16 * MIB),
            |stderr| {
                assert!(
                    stderr.lines().count() == 1 && stderr.contains(name) && stderr.contains(advice),
                    "{stderr}"
                )
            },
        );
    }
}

#[test]
fn a_reserve_is_resident_from_the_start_and_survives_trims() {
    isolated().env("MEGABLOCK_RESERVE", "0.125 GiB").run(|| {
        assert!((128 * MIB..144 * MIB).contains(&resident()));
        drop(objects(1000, 256 * MIB));
        megablock::trim_splitting_hugepages();
        assert!((126 * MIB..144 * MIB).contains(&resident()), "{} MiB", resident() / MIB);
    });
}

#[test]
fn statistics_print_at_exit() {
    isolated().env("MEGABLOCK_STATS", "1").run_and_check(
        || std::mem::forget(objects(MIB, 50 * MIB)),
        |stderr| assert!(stderr.contains(" 50 MiB") && stderr.contains("on hugepages"), "{stderr}"),
    );
}

#[test]
fn an_exit_from_a_signal_handler_inside_the_heap_goes_without_statistics() {
    extern "C" fn exit(_: i32) {
        // SAFETY: the process has nothing that its exit handlers could find half changed, except the heap.
        unsafe { libc::exit(7) }
    }
    let case = isolated().env("MEGABLOCK_STATS", "1").env("MEGABLOCK_RELEASE_DELAY", "never");
    let outcome = case.outcome(|| {
        drop(objects(MIB, 50 * MIB));
        // SAFETY: the handler has the right type. The alarm ends a process that hangs.
        unsafe {
            libc::signal(libc::SIGSYS, exit as *const () as usize);
            libc::alarm(60);
        }
        trap(libc::SYS_madvise);
        megablock::trim();
    });
    if let Some(outcome) = outcome {
        assert!(outcome.status.code() == Some(7), "{}", outcome.status);
        assert!(outcome.stderr.contains("no statistics"), "{}", outcome.stderr);
    }
}
