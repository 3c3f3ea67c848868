//! When a C program has the helper thread, and what it can do while it has not.

use std::process::Command;

use crate::programs::{LINKED_THREADS, STATIC_THREADS, THREADS, passes};

/// Preloaded, linked from the static library, and in a static program.
fn each_way(case: &str) -> [Command; 3] {
    [THREADS.case(case), LINKED_THREADS.bare(case), STATIC_THREADS.bare(case)]
}

#[test]
fn a_program_with_one_thread_and_its_child_get_no_second() {
    each_way("one_thread_gets_no_second").iter_mut().for_each(passes);
}

#[test]
fn a_program_with_one_thread_can_drop_its_privileges() {
    passes(&mut THREADS.case("drops_privileges"));
}

#[test]
fn a_program_with_one_thread_can_confine_itself_to_memory_calls() {
    passes(&mut THREADS.case("small_heap_in_a_sandbox"));
    passes(&mut THREADS.case("large_heap_in_a_sandbox"));
}

#[test]
fn the_helper_comes_with_the_second_thread_and_goes_with_it() {
    for mut command in each_way("helper_comes_and_goes_with_threads") {
        passes(command.env("MEGABLOCK_RELEASE_DELAY", "0"));
    }
}

#[test]
fn spawning_and_joining_in_a_loop_keeps_one_helper() {
    passes(&mut THREADS.case("spawning_and_joining_keeps_one_helper"));
}

#[test]
fn a_trim_ends_the_helper_of_a_program_that_is_back_to_one_thread() {
    passes(&mut THREADS.case("trim_ends_the_helper"));
}

#[test]
fn the_setting_gives_a_helper_always_or_never() {
    for mut command in each_way("always_has_a_helper") {
        passes(command.env("MEGABLOCK_BACKGROUND", "1").env("MEGABLOCK_RELEASE_DELAY", "0"));
    }
    passes(THREADS.case("never_has_a_helper").env("MEGABLOCK_BACKGROUND", "0"));
}
