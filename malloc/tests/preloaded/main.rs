//! C and C++ programs on the shared and the static library. It needs `cc` and `c++`.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

mod helper;
mod host;
mod others;
mod programs;
mod wrong_frees;

use programs::{CALLS, FOLDER, LINKED, OPERATORS, PROCESS, REPLACES, STATIC, passes, stderr_of};

#[test]
fn the_edges_are_glibcs() {
    for case in ["edges", "alignments", "contents", "errno_is_kept", "out_of_memory"] {
        passes(&mut CALLS.bare(case));
        passes(&mut CALLS.case(case));
    }
}

#[test]
fn objects_have_no_header_and_growth_is_not_quadratic() {
    passes(&mut CALLS.case("only_ours"));
}

#[test]
fn glibcs_reports_and_the_header_see_the_heap() {
    passes(CALLS.case("reports").env("MEGABLOCK_RELEASE_DELAY", "never"));
}

#[test]
fn a_dense_heap_lies_on_hugepages() {
    let mode = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
    if mode.contains("[always]") || mode.contains("[madvise]") {
        passes(CALLS.case("dense_heap").env("MEGABLOCK_BACKGROUND", "1"));
    } else {
        assert!(stderr_of(CALLS.case("contents").env("MEGABLOCK_STATS", "1")).contains("0.0% on hugepages"));
    }
}

#[test]
fn the_settings_apply() {
    // A call does not wait for a helper that is preempted while it releases.
    passes(CALLS.case("limit").env("MEGABLOCK_LIMIT", "64M").env("MEGABLOCK_BACKGROUND", "0"));
    let stats =
        stderr_of(CALLS.case("closes_stderr").env("MEGABLOCK_STATS", "1").env("MEGABLOCK_PAGES", "small"));
    assert!(stats.contains("/calls, process ") && stats.contains("prefers small pages"), "{stats}");
    for case in ["edges", "alignments"] {
        let stats = stderr_of(CALLS.case(case).env("MEGABLOCK_SYSTEM", "1").env("MEGABLOCK_STATS", "1"));
        assert!(stats.contains("the system allocator has every call"), "{stats}");
    }
    passes(PROCESS.case("loader").env("MEGABLOCK_SYSTEM", "1"));
    passes(PROCESS.case("loader_error_survives").env("MEGABLOCK_SYSTEM", "1"));
}

#[cfg(feature = "profile")]
#[test]
fn a_profile_names_the_programs_functions() {
    let profiling = |mut command: std::process::Command, file| {
        passes(command.env("MEGABLOCK_PROFILE", file).env("MEGABLOCK_PROFILE_INTERVAL", "4K"));
    };
    profiling(CALLS.case("profiled"), "calls.pb.gz");
    for file in ["calls.pb.gz", "early.pb.gz"] {
        let profile =
            std::process::Command::new("gzip").arg("-dc").arg(FOLDER.join(file)).output().unwrap().stdout;
        let profile = String::from_utf8_lossy(&profile);
        assert!(profile.contains("keep_rows") && !profile.contains("alloc_slowly"), "{file}");
        assert!(profile.contains("on_another_thread"), "{file}");
    }
    // Samples are taken inside the loader and `pthread_getattr_np` too.
    profiling(PROCESS.case("loader"), "loader.pb.gz");
    profiling(LINKED.bare("forks"), "linked.pb.gz");
    assert!(FOLDER.join("linked.pb.gz").exists());
    // A program that the profiled one has started leaves that one's file alone.
    let mut child = CALLS.case("closes_stderr");
    let mut child =
        child.env("MEGABLOCK_PROFILE", "parent.pb.gz").env("MEGABLOCK_MAIN_PID", "1").spawn().unwrap();
    assert!(child.wait().unwrap().success() && !FOLDER.join("parent.pb.gz").exists());
    assert!(FOLDER.join(format!("parent.pb.gz.{}", child.id())).exists());
}

#[test]
fn it_works_before_constructors_and_after_destructors() {
    for mut command in [PROCESS.case("start_and_end"), LINKED.bare("start_and_end")] {
        let stats = stderr_of(command.env("MEGABLOCK_LIMIT", "64M").env("MEGABLOCK_STATS", "1"));
        assert!(stats.contains("the heap prefers"), "{stats}");
    }
}

#[test]
fn it_works_in_threads_in_the_loader_and_across_fork() {
    for case in [
        "threads_share",
        "threads_come_and_go",
        "loader",
        "loader_error_survives",
        "forks",
        "forks_beside_streams",
    ] {
        passes(&mut PROCESS.case(case));
    }
    passes(&mut LINKED.bare("forks"));
}

#[test]
fn an_earlier_librarys_fork_hooks_may_wait_for_the_heap() {
    passes(&mut PROCESS.case("hooks_trim"));
    passes(&mut LINKED.bare("hooks_trim"));
}

#[test]
fn new_and_delete_follow_the_standard() {
    for case in ["forms", "failures", "handler_makes_room"] {
        passes(&mut OPERATORS.case(case));
    }
    passes(&mut REPLACES.case("forms"));
    passes(&mut PROCESS.case("late_cxx_library"));
}

#[test]
fn a_static_program_can_link_it() {
    for case in ["edges", "alignments", "reports", "out_of_memory"] {
        passes(STATIC.bare(case).env("MEGABLOCK_RELEASE_DELAY", "never"));
    }
}
