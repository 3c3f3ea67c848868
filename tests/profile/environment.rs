//! `MEGABLOCK_PROFILE`, in a program that calls nothing of the profiler's.

use std::hint::black_box;
use std::path::Path;

use crate::reader::{Profile, assert_near};
use crate::support::child::{forked, isolated};
use crate::support::{MIB, objects};

#[inline(never)]
fn leak() {
    std::mem::forget(black_box(objects(1000, 32 * MIB)));
}

fn leaked_in(file: &Path) -> usize {
    Profile::parse(&std::fs::read(file).unwrap()).under("environment::leak").live_bytes
}

/// The body's process starts in a new folder, which is then checked.
fn in_folder(value: &str, body: impl FnOnce(), check: impl FnOnce(&Path, &str)) {
    let folder = std::env::var_os("MEGABLOCK_PROFILE").is_none().then(|| tempfile::tempdir().unwrap());
    let path = folder.as_ref().map(|folder| folder.path().to_owned()).unwrap_or_default();
    let run = isolated().env("MEGABLOCK_PROFILE", value).env("MEGABLOCK_PROFILE_INTERVAL", "8 kB");
    run.in_folder(&path).run_and_check(body, |stderr| check(&path, stderr));
}

#[test]
fn the_file_is_written_at_exit_where_the_program_started() {
    for value in ["heap é.pb.gz", " \"./heap é.pb.gz\"\r"] {
        let body = || {
            std::env::set_current_dir("/").unwrap();
            leak();
        };
        in_folder(value, body, |folder, stderr| {
            assert_eq!(stderr, "");
            assert_near(leaked_in(&folder.join("heap é.pb.gz")), 32 * MIB);
        });
    }
}

#[test]
fn a_forked_child_writes_a_file_of_its_own() {
    for value in ["heap", "heap.%p"] {
        let child = || {
            leak();
            std::process::exit(0);
        };
        let body = || {
            leak();
            assert!(forked(child).success());
        };
        in_folder(value, body, |folder, _| {
            let mut leaked: Vec<_> =
                folder.read_dir().unwrap().map(|file| leaked_in(&file.unwrap().path())).collect();
            leaked.sort_unstable();
            assert!(leaked.len() == 2 && folder.join("heap").exists() == (value == "heap"));
            assert_near(leaked[0], 32 * MIB);
            assert_near(leaked[1], 64 * MIB);
        });
    }
}

#[test]
fn a_file_that_cannot_be_written_gets_one_line_and_off_gets_none() {
    let cases = [
        ("no/heap", "No such file"),
        ("~/heap", "No such file"),
        (".", "not a folder"),
        ("new/", "not a folder"),
    ];
    for (value, cause) in cases.into_iter().chain([("/dev/full", "is lost: No space"), ("off", ""), ("", "")])
    {
        let body = || assert_eq!(megablock::profile::is_running(), value == "/dev/full");
        in_folder(value, body, |folder, stderr| {
            assert!(
                stderr.lines().count() == usize::from(!cause.is_empty()) && stderr.contains(cause),
                "{stderr}"
            );
            assert_eq!(folder.read_dir().unwrap().count(), 0);
        });
    }
}
