//! A wrong free aborts with a message, in every build.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::programs::{CALLS, WRONG_FREES, passes};

const TINY: [usize; 4] = [32, 48, 240, 1000];
const LARGER: [usize; 6] = [1100, 7000, 32 << 10, 70_000, 1 << 20, 34 << 20];

fn assert_aborts(command: &mut Command, call: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{command:?}: {stderr}");
    let has_message = stderr.starts_with(&format!("megablock: {call}(0x")) && stderr.contains("no object");
    assert!(has_message, "{command:?}: {stderr}");
}

fn sized(case: &str, size: usize) -> Command {
    let mut command = WRONG_FREES.case(case);
    command.env("SIZE", size.to_string());
    command
}

#[test]
fn a_pointer_that_is_not_ours_aborts() {
    for kind in ["stack", "static", "mapped", "wild", "odd", "inside_large"] {
        assert_aborts(&mut CALLS.case(&format!("free_{kind}")), "free");
    }
    assert_aborts(&mut CALLS.case("realloc_foreign"), "realloc");
    assert_aborts(&mut CALLS.case("size_of_foreign"), "malloc_usable_size");
}

#[test]
fn a_second_free_and_an_address_inside_an_object_abort_at_once() {
    for size in TINY.into_iter().chain(LARGER) {
        for case in [
            "twice",
            "twice_with_one_between",
            "twice_with_a_count_lowered",
            "twice_with_a_trim",
            "twice_with_the_page_released",
            "twice_after_a_thread_has_exited",
            "twice_from_another_threads_cache",
            "twice_among_many_handed_over",
            "inside",
            "inside_at_the_end",
        ] {
            assert_aborts(&mut sized(case, size), "free");
        }
        for case in ["realloc_after_free", "realloc_inside"] {
            assert_aborts(&mut sized(case, size), "realloc");
        }
    }
}

#[test]
fn above_1_kib_it_does_not_matter_what_was_written_between_two_frees() {
    for size in LARGER {
        assert_aborts(&mut sized("twice_and_overwritten", size), "free");
    }
}

#[test]
fn a_live_object_that_looks_free_is_freed() {
    for size in [32, 1000, 7000] {
        passes(&mut sized("looks_free", size));
    }
}
