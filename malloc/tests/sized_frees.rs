//! Rust's frees have no check on their fast path, but a wrong one aborts when its batch returns to its span.
//!
//! This lies here because these tests also run on a release build. A debug build aborts at the call itself.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

use std::alloc::{GlobalAlloc, Layout};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

static ALLOC: megablock::Megablock = megablock::Megablock::new();

/// The objects to free, by their index and an offset. They return as a run, as neighbours or scattered.
const MISUSES: [&[(usize, usize)]; 6] = [
    &[(5, 0), (5, 0)],
    &[(5, 0), (6, 0), (7, 0), (4, 0), (5, 0), (6, 0), (7, 0)],
    &[(5, 0), (3000, 0), (6, 0), (3001, 0), (5, 0)],
    &[(5, 8)],
    &[(5, 0), (7, 8)],
    &[(5, 0), (3000, 0), (6, 0), (3001, 8)],
];

#[test]
fn a_second_free_or_an_address_inside_an_object_aborts() {
    if let Ok(case) = std::env::var("WRONG_FREE") {
        let [size, misuse] =
            [0, 1].map(|index| case.split(' ').nth(index).unwrap().parse::<usize>().unwrap());
        let layout = Layout::from_size_align(size, 8).unwrap();
        // SAFETY: none, on purpose. The checks end this throwaway process before any harm is done.
        unsafe {
            libc::setrlimit(libc::RLIMIT_CORE, &std::mem::zeroed());
            let objects: Vec<_> = (0..4000).map(|_| ALLOC.alloc(layout)).collect();
            megablock::flush_thread_cache();
            for &(index, offset) in MISUSES[misuse] {
                ALLOC.dealloc(objects[index].add(offset), layout);
            }
        }
        return megablock::flush_thread_cache();
    }
    for size in [48, 3000, 40_000] {
        for misuse in 0..MISUSES.len() {
            let mut command = Command::new(std::env::current_exe().unwrap());
            let output = command.env("WRONG_FREE", format!("{size} {misuse}")).output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{size} {misuse}: {stderr}");
            assert!(stderr.contains("is not a live allocation"), "{size} {misuse}: {stderr}");
        }
    }
}
