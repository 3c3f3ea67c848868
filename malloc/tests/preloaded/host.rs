//! The heap leaves the process around it as the program expects.

use crate::programs::{FOLDER, HOST, library, passes};

#[test]
fn the_programs_descriptors_are_its_own() {
    passes(&mut HOST.case("no_file_opens_among_the_programs"));
    passes(&mut HOST.case("descriptors_stay_the_programs"));
}

#[test]
fn the_process_ends_with_the_programs_last_thread() {
    for case in ["ends_with_main", "ends_with_a_worker", "ends_with_an_idle_thread"] {
        for always in [None, Some(("MEGABLOCK_BACKGROUND", "1"))] {
            let output = HOST.case(case).envs(always).output().unwrap();
            assert!(output.status.success() && output.stdout == b"buffered", "{case}: {output:?}");
        }
    }
    passes(&mut HOST.case("ends_without_hooks"));
    passes(HOST.case("ends_without_hooks").env("MEGABLOCK_BACKGROUND", "1"));
}

#[test]
fn another_librarys_hooks_may_allocate() {
    let (ours, hooks) = (library("so"), FOLDER.join("libhooks.so"));
    for order in [[&ours, &hooks], [&hooks, &ours]] {
        let preloaded = std::env::join_paths(order).unwrap();
        passes(HOST.bare("ordinary_work").env("LD_PRELOAD", preloaded));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_library_that_patches_glibc_hears_of_released_memory() {
    passes(&mut HOST.case("patches_of_libc_hear_of_releases"));
}

#[test]
fn a_signal_handler_may_fork_and_the_child_may_go_on() {
    passes(&mut HOST.case("forks_from_a_handler"));
    passes(HOST.case("forks_from_a_handler_beside_the_helper").env("MEGABLOCK_BACKGROUND", "1"));
}

#[test]
fn a_fork_may_wait_for_a_lock_under_which_a_thread_allocates() {
    passes(&mut HOST.case("fork_waits_for_a_thread_that_allocates"));
    passes(&mut HOST.case("forks_beside_popen"));
}
