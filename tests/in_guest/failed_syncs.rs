//! A write-back that has failed is never covered by a later sync.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;

use megablock::storage::{DirectFile, Error, Queue, Request};

use crate::flaky::{FILE, Flaky};
use crate::guest::shell;
use crate::support::MIB;
use crate::support::child::forked;
use crate::support::files::{pool, run};

fn open(path: &str, dsync: bool) -> DirectFile {
    DirectFile::options().write(true).dsync(dsync).open(path).unwrap()
}

/// `FILE` through an overlay, which a drop takes down.
struct Overlay;

impl Overlay {
    const FILE: &str = "/run/m/stacked/file";

    fn new() -> Self {
        shell(&format!(
            "cd /run/m/flaky; mkdir -p lower upper work ../stacked; mv {FILE} upper; sync -f .
             mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none ../stacked"
        ));
        Self
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        shell("umount /run/m/stacked");
    }
}

/// Runs `test` with a path on the disk itself, and then with one on an overlay.
fn plain_and_stacked(test: impl Fn(&Flaky, &str)) {
    test(&Flaky::with_file(), FILE);
    let disk = Flaky::with_file();
    let _overlay = Overlay::new();
    test(&disk, Overlay::FILE);
}

fn is_loss<T>(result: Result<T, Error>) -> bool {
    result.is_err_and(|error| {
        error.raw_os_error() == Some(libc::EIO) && error.to_string().contains("open the file again")
    })
}

guest_tests! {
    fn whoever_takes_the_error_every_clone_and_engine_reports_it() {
        let pool = pool(2 * MIB);
        plain_and_stacked(|disk, path| for taker in 0..5 {
            let mut queues = [true, false].map(|uring| Queue::builder().io_uring(uring).build(&pool).unwrap());
            let file = open(path, false);
            let clone = file.clone();
            clone.write_at(b"record", 100).unwrap();
            disk.failing(|| match taker {
                0 | 1 => assert!(is_loss(run(&mut queues[taker], Request::sync_data(&file)).result)),
                2 => assert!(is_loss(file.sync_all())),
                3 => assert!(forked(|| assert!(is_loss(file.sync_data()))).success()),
                // The library never sees this answer, as with a sync whose completion has not been taken yet.
                _ => assert!(File::from(file.as_fd().try_clone_to_owned().unwrap()).sync_data().is_err()),
            });
            assert!(is_loss(clone.sync_data()) && is_loss(clone.sync_all()), "{taker}");
            assert!(queues.iter_mut().all(|queue| is_loss(run(queue, Request::sync_all(&clone)).result)), "{taker}");
            if taker == 0 {
                // A second attempt is lost too.
                clone.write_at(b"record", 100).unwrap();
                assert!(is_loss(disk.failing(|| clone.sync_data())));
            }
            drop((file, clone));
            let (again, mut shown) = (open(path, false), [1; 6]);
            assert_eq!((again.read_at(&mut shown, 100).unwrap().buffered, shown), (6, [0; 6]), "{taker}");
            again.sync_data().unwrap();
        });
    }

    fn a_forked_child_hears_of_an_error_that_its_parent_has_taken() {
        plain_and_stacked(|disk, path| {
            let (file, (mut reader, mut writer)) = (open(path, false), std::io::pipe().unwrap());
            let (mut forked_reader, mut forked_writer) = std::io::pipe().unwrap();
            file.write_at(b"record", 100).unwrap();
            std::thread::scope(|scope| {
                let child = scope.spawn(|| forked(|| {
                    forked_writer.write_all(b"x").and_then(|()| reader.read_exact(&mut [0])).unwrap();
                    assert!(is_loss(file.sync_data()));
                }));
                forked_reader.read_exact(&mut [0]).unwrap();
                assert!(is_loss(disk.failing(|| file.sync_data())));
                writer.write_all(b"x").unwrap();
                assert!(child.join().unwrap().success());
            });
        });
    }

    fn syncs_that_run_together_all_fail() {
        let pool = pool(2 * MIB);
        plain_and_stacked(|disk, path| {
            let file = open(path, false);
            let mut queues = [(); 4].map(|()| Queue::new(&pool).unwrap());
            file.write_at(b"record", 100).unwrap();
            disk.failing(|| {
                for queue in &mut queues {
                    queue.push(Request::sync_data(&file));
                    queue.submit().unwrap();
                }
                assert!(queues.iter_mut().rev().all(|queue| is_loss(queue.wait().unwrap().unwrap().result)));
            });
        });
    }

    fn a_dsync_write_that_fails_sticks_too() {
        plain_and_stacked(|disk, path| for len in [6, 4096] {
            let file = open(path, true);
            file.write_at(&vec![1; len], 0).unwrap();
            assert!(is_loss(disk.failing(|| file.write_at(&vec![2; len], 0))));
            assert!(is_loss(file.write_at(&vec![3; len], 8192)) && is_loss(file.sync_data()));
            drop(file);
            // The kernel may still have an error of the inode's own to report.
            let _ = open(path, false).sync_all();
        });
    }
}
