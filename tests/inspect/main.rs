//! `megablock inspect`, without privilege. The witnesses are files in `/proc` that it does not read.

#[path = "../support/mod.rs"]
mod support;
mod target;

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use serde_json::Value;
use support::command::{Running, column, command, megablock, megablock_json, run};
use support::kernel::thp_is_enabled;
use support::{KIB, MIB, eventually};
use target::{Target, bytes, map_written, pause, row};

fn proc_file(pid: &str, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap()).into()
}

fn sum(array: &Value, key: &str) -> usize {
    column(array, key).into_iter().map(bytes).sum()
}

/// Compares the report on a stopped process with the kernel's own sums, and returns it.
fn checked_report(pid: &str) -> Value {
    let rollup = || {
        let text = proc_file(pid, "smaps_rollup");
        ["Rss", "Anonymous", "AnonHugePages", "ShmemPmdMapped", "FilePmdMapped", "Swap"].map(|key| {
            let rest = text.split_once(&format!("\n{key}:")).unwrap().1;
            rest.split_whitespace().next().unwrap().parse::<usize>().unwrap() * KIB
        })
    };
    let (before, report) = (rollup(), megablock_json(&["inspect", pid]));
    // Reclaim and khugepaged work even on a stopped process.
    if rollup() != before {
        return checked_report(pid);
    }
    let [rss, anonymous, thp, shmem_thp, file_thp, swap] = before;
    let found = [("anonymous", "thp"), ("anonymous", "small"), ("file", "thp"), ("file", "small")]
        .map(|(kind, pages)| bytes(&row(&report, kind, pages)["bytes"]));
    let file_thp = shmem_thp + file_thp;
    assert_eq!(found, [thp, anonymous - thp, file_thp, rss - anonymous - file_thp], "{report}");
    assert_eq!([&report["resident_bytes"], &report["swap_bytes"]], [rss, swap]);
    if fs::exists("/proc/self/numa_maps").unwrap() {
        let unknown = bytes(&report["unknown_node_bytes"]);
        assert!(sum(&report["nodes"], "bytes") + unknown == rss && unknown < 256 * KIB, "{report}");
    } else {
        assert!(report["nodes"].is_null());
    }
    report
}

#[test]
fn the_rows_add_up_to_what_the_kernel_counts() {
    let target = Target::start(|| {
        map_written(16 * MIB, libc::MAP_PRIVATE, libc::MADV_HUGEPAGE);
        map_written(12 * MIB, libc::MAP_PRIVATE, libc::MADV_NOHUGEPAGE);
        map_written(20 * MIB, libc::MAP_SHARED, libc::MADV_NOHUGEPAGE);
        pause();
    });
    let report = checked_report(&target.pid());
    assert!(bytes(&row(&report, "anonymous", "small")["bytes"]) >= 12 * MIB);
    assert!(bytes(&row(&report, "file", "small")["bytes"]) >= 20 * MIB);
    assert!(!thp_is_enabled() || bytes(&row(&report, "anonymous", "thp")["bytes"]) > 0);
    for pid in [format!(" {}", target.pid()), format!("{}\r", target.pid())] {
        let (status, text, _) = megablock(&["inspect", &pid]);
        assert!(status == 0 && text.starts_with(&format!("Process {} (", target.pid())), "{text}");
        assert!(["file or shared", "small pages", "swap"].iter().all(|part| text.contains(part)), "{text}");
    }
}

#[test]
fn megablocks_memory_has_its_own_rows_if_the_kernel_keeps_names() {
    // SAFETY: the name is a C string, and the range is empty.
    let keeps_names = unsafe { libc::prctl(libc::PR_SET_VMA, 0usize, 0usize, 0usize, c"".as_ptr()) } == 0;
    // The command itself runs on megablock's heap.
    let mut user = Running::start(&format!("inspect {} --watch 1h", std::process::id()));
    user.first_line();
    let report = megablock_json(&["inspect", &user.id().to_string()]);
    let has_row = |kind| column(&report["memory"], "kind").iter().any(|&found| found == kind);
    assert_eq!(["heap", "metadata", "anonymous"].map(has_row), [keeps_names, keeps_names, true], "{report}");
}

#[test]
fn odd_names_of_files_and_of_the_process_change_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let target = Target::start(|| {
        for name in
            [&b"a b (deleted)"[..], b"a\nRss: 999 kB\n", b"\xff\xfe\r", b"a N0=99999 kernelpagesize_kB=4"]
        {
            let path = folder.path().join(OsStr::from_bytes(name));
            fs::write(&path, [1; 64 * KIB]).unwrap();
            let (file, flags) = (fs::File::open(&path).unwrap(), libc::MAP_PRIVATE | libc::MAP_POPULATE);
            // SAFETY: the mapping is new, and is never used.
            let start = unsafe {
                libc::mmap(std::ptr::null_mut(), 64 * KIB, libc::PROT_READ, flags, file.as_raw_fd(), 0)
            };
            assert_ne!(start, libc::MAP_FAILED);
            fs::remove_file(path).unwrap();
        }
        fs::write("/proc/self/comm", b"a) Z (\n\xff").unwrap();
        pause();
    });
    assert_eq!(checked_report(&target.pid())["command"], "a) Z (\n\u{fffd}");
}

#[test]
fn a_process_is_found_by_a_threads_id_and_after_its_main_thread_has_exited() {
    let target = Target::start(|| {
        map_written(24 * MIB, libc::MAP_PRIVATE, libc::MADV_NOHUGEPAGE);
        std::thread::spawn(|| std::thread::sleep(std::time::Duration::from_secs(600)));
        pause();
        // SAFETY: this ends only the calling thread, whose stack nothing borrows.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
    let pid = target.pid();
    target.signal(libc::SIGCONT);
    eventually("the main thread has exited", || proc_file(&pid, "status").contains("zombie"));
    let threads: Vec<_> = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().collect();
    assert_eq!(threads.len(), 2);
    for thread in threads {
        let report = megablock_json(&["inspect", thread.file_name().to_str().unwrap()]);
        assert_eq!(report["pid"].to_string(), pid);
        assert!(bytes(&report["resident_bytes"]) >= 24 * MIB, "{report}");
    }
}

#[test]
fn a_watch_shows_each_change_and_ends_when_the_process_becomes_a_zombie() {
    let target = Target::start(|| {
        pause();
        let memory = map_written(32 * MIB, libc::MAP_PRIVATE, libc::MADV_NOHUGEPAGE);
        pause();
        // SAFETY: the memory is not used again.
        unsafe { libc::munmap(memory.cast(), 32 * MIB) };
        pause();
    });
    let arguments = ["inspect", &target.pid(), "--json", "--watch", "10ms"];
    let mut watch = command().args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut reports = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let first = reports.next().unwrap();
    assert!(first["change_bytes"].is_null());
    let (start, mut change) = (first["resident_bytes"].as_i64().unwrap(), 0);
    for is_mapped in [true, false] {
        target.signal(libc::SIGCONT);
        assert_eq!(target.wait(), libc::CLD_STOPPED);
        let has_seen_step = reports.by_ref().take(6000).any(|report| {
            let by_row =
                column(&report["memory"], "change_bytes").into_iter().map(|row| row.as_i64().unwrap());
            assert_eq!(report["change_bytes"], by_row.sum::<i64>());
            change += report["change_bytes"].as_i64().unwrap();
            assert_eq!(report["resident_bytes"], start + change);
            (change > 16 << 20) == is_mapped
        });
        assert!(has_seen_step);
    }
    target.signal(libc::SIGCONT);
    assert_eq!(target.wait(), libc::CLD_EXITED);
    assert!(reports.take(6000).count() < 6000 && watch.wait().unwrap().success());
    let (status, _, stderr) = megablock(&["inspect", &target.pid()]);
    assert!(status == 1 && stderr.contains("zombie"), "{stderr}");
}

#[test]
fn a_watch_ends_in_the_middle_of_a_pause() {
    let target = Target::start(pause);
    let arguments = ["inspect", &target.pid(), "--watch", "1h"];
    let mut unread = command().args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(unread.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    eventually("a closed output ends the watch", || unread.try_wait().unwrap().is_some());
    assert!(unread.wait().unwrap().success());

    let watches = ["PID --watch 1h", "--watch PID"].map(|arguments| {
        let mut watch = Running::start(&format!("inspect {}", arguments.replace("PID", &target.pid())));
        watch.first_line();
        watch
    });
    drop(target);
    for (status, stdout, stderr) in watches.map(Running::finish) {
        assert!(status == 0 && stdout.ends_with("has exited.\n") && stderr.is_empty(), "{stdout}{stderr}");
    }
}

#[test]
fn errors_name_the_cause_and_the_fix() {
    let cases: [(&[&str], _, _); 9] = [
        (&[], 2, "pgrep"),
        (&["0"], 2, "above zero"),
        (&["-1"], 2, "above zero"),
        (&["abc"], 2, "pgrep"),
        (&["99999999999"], 2, "process id"),
        (&["--watch", "500ms"], 2, "process id is needed"),
        (&["1", "--watch", "0"], 2, "500ms"),
        (&["2147483647"], 1, "no such process"),
        (&["2147483647", "--watch"], 1, "pgrep"),
    ];
    for (arguments, expected, advice) in cases {
        let (status, _, stderr) = megablock(&[&["inspect"], arguments].concat());
        assert!(status == expected && stderr.contains(advice), "{arguments:?}: {stderr}");
    }
}

#[test]
fn a_process_that_may_not_be_read_is_an_error_and_not_an_empty_report() {
    let target = Target::start(|| {
        // SAFETY: the request takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0usize, 0usize, 0usize, 0usize) };
        pause();
    });
    let mut unprivileged = command();
    // SAFETY: the hook makes one call, which takes no pointer.
    unsafe {
        unprivileged.pre_exec(|| {
            // Root then gets no capabilities from `exec`. For other users this fails, and they have none.
            libc::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NOROOT as usize, 0usize, 0usize, 0usize);
            Ok(())
        });
    }
    let (status, stdout, stderr) = run(unprivileged.args(["inspect", &target.pid(), "--json"]));
    assert!(status == 1 && stderr.contains("permission denied; run this as root"), "{stdout}{stderr}");
    assert!(serde_json::from_str::<Value>(&stdout).unwrap()["error"].is_string());
}
