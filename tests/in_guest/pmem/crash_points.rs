//! Finds every acknowledged byte on a disk that has lost all that was not flushed.
//! `tests/scripts/weaken-syncs` checks that these fail without any one of the syncs.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use megablock::pmem::{Method, Server, Target};
use megablock::storage::{DirectFile, Queue, Request};

use super::write_log::{Crash, DISK, DISK_LEN, WriteLog};
use super::{connect, is_long_run, known};
use crate::guest::shell;
use crate::rdma::ADDRESS;
use crate::support::command::megablock;
use crate::support::files::{pool, run};
use crate::support::{KIB, MIB};

const POINTS: usize = 1000;
const EXT4: &str = "mkfs.ext4 -qF -b 1024 -E lazy_itable_init=0,lazy_journal_init=0 -N 16";
const FILE: &str = "/run/m/logged/file";

/// The log starts with the count of committed records. Records take turns at being aligned and ragged.
fn record(number: usize) -> Range<usize> {
    let start = (number + 1) * 4 * KIB;
    if number.is_multiple_of(2) { start..start + 4 * KIB } else { start + 100..start + 1600 }
}

/// Runs the workload on the bare disk, or on a file of a new ext4, and then checks each crash point.
/// The workload returns how many records it has marked as acknowledged.
fn check(is_ext4: bool, commits: bool, workload: impl FnOnce(&str, &WriteLog, &[u8]) -> usize) {
    let expected = known(1, DISK_LEN);
    let log = WriteLog::new(&if is_ext4 { format!("{EXT4} $disk 4M") } else { "true".into() });
    is_ext4.then(mount);
    let records = workload(if is_ext4 { FILE } else { DISK }, &log, &expected);
    is_ext4.then(unmount);
    // A mount is slow, so by default only one point in ten has it.
    let stride = if is_ext4 && !is_long_run() { 10 } else { 1 };
    let (mut points, mut last) = (0usize, 0);
    log.replay(|crash: Crash<'_>| {
        (points, last) = (points + 1, crash.marks);
        if !points.is_multiple_of(stride) {
            return;
        }
        let file = is_ext4.then(|| crash.read_file("file"));
        let bytes = file.as_deref().unwrap_or(crash.image);
        let committed = bytes.first_chunk().map_or(0, |&word| usize::from_le_bytes(word));
        assert!(!commits || committed >= crash.marks, "commit {} is lost at point {points}", crash.marks);
        let lost = (0..committed.max(crash.marks))
            .find(|&number| bytes.get(record(number)) != Some(&expected[record(number)]));
        assert_eq!(lost, None, "a record is lost at point {points}, after {} were acknowledged", crash.marks);
    });
    println!("checked {} of {points} crash points", points / stride);
    assert!(points >= POINTS && last == records, "the log has {points} points and {last} of {records} marks");
}

fn mount() {
    shell(&format!("mkdir -p /run/m/logged; mount {DISK} /run/m/logged"));
}

fn unmount() {
    shell("umount /run/m/logged");
}

/// The disk below the log is in memory.
fn open(path: &str) -> Target {
    Target::options().size(MIB as u64).allow_volatile(true).open(path).unwrap()
}

fn remote_writes(path: &str, log: &WriteLog, bytes: &[u8]) -> usize {
    let records = if path == DISK { 210 } else { 140 };
    let server = Server::builder().start(open(path), (ADDRESS, 0)).unwrap();
    let mut client = connect(&server, Method::Rpc);
    for number in 0..records {
        client.push_write(record(number).start as u64, &bytes[record(number)]).unwrap();
        client.commit(0, number as u64 + 1).unwrap();
        log.mark();
    }
    records
}

/// Each record is made durable in one of the seven ways, which take turns.
fn local_writes(path: &str, log: &WriteLog, bytes: &[u8]) -> usize {
    let (records, pool) = (if path == DISK { 350 } else { 126 }, pool(2 * MIB));
    let [plain, dsync] =
        [false, true].map(|dsync| DirectFile::options().create(true).dsync(dsync).open(path).unwrap());
    let mut queues = [true, false].map(|uring| Queue::builder().io_uring(uring).build(&pool).unwrap());
    for number in 0..records {
        let (mut buf, at) = (pool.get(record(number).len()).unwrap(), record(number).start as u64);
        buf.copy_from_slice(&bytes[record(number)]);
        match number % 7 {
            0 => drop(dsync.write_at(&buf, at).unwrap()),
            1 => plain.write_at(&buf, at).and_then(|_| plain.sync_data()).unwrap(),
            2 => plain.write_at(&buf, at).and_then(|_| plain.sync_all()).unwrap(),
            way => {
                let (queue, sync) =
                    (&mut queues[way % 2], if way < 5 { Request::sync_data } else { Request::sync_all });
                queue.push(Request::write(&plain, buf, at));
                assert!(
                    run(queue, sync(&plain)).result.is_ok() && queue.wait().unwrap().unwrap().result.is_ok()
                );
            }
        }
        log.mark();
    }
    records
}

/// Calls `check` on the disk as it was at the log's one mark.
fn at_the_mark(log: WriteLog, check: impl FnOnce(&Crash<'_>)) {
    let mut check = Some(check);
    log.replay(|crash| check.take_if(|_| crash.marks == 1).map_or((), |check| check(&crash)));
    assert!(check.is_none(), "the log has no mark");
}

guest_tests! {
    fn remote_writes_to_a_disk() {
        check(false, true, remote_writes);
    }

    fn remote_writes_to_ext4() {
        check(true, true, remote_writes);
    }

    fn local_writes_to_a_disk() {
        check(false, false, local_writes);
    }

    fn local_writes_to_ext4() {
        check(true, false, local_writes);
    }

    fn what_a_killed_server_had_stored_is_durable_before_the_next_shows_it() {
        let log = WriteLog::new("true");
        // While this stays open, nothing else writes the page back.
        let killed = File::options().write(true).open(DISK).unwrap();
        killed.write_all_at(b"record", 100).unwrap();
        drop(open(DISK));
        log.mark();
        drop(killed);
        at_the_mark(log, |crash| assert_eq!(&crash.image[100..106], b"record"));
    }

    fn a_target_keeps_the_name_that_it_was_opened_by() {
        // With no journal, syncing the file does not sync its new name.
        let log = WriteLog::new(&format!("{EXT4} -O ^has_journal $disk 4M"));
        mount();
        shell(&format!("echo old > {FILE}; echo new > {FILE}.new; sync {FILE}.new; sync -f {FILE}; mv {FILE}.new {FILE}"));
        drop(open(FILE));
        log.mark();
        unmount();
        at_the_mark(log, |crash| assert!(crash.read_file("file").starts_with(b"new")));
    }

    fn the_io_command_syncs_what_it_writes() {
        let log = WriteLog::new("true");
        assert_eq!(megablock(&["io", DISK, "--write", "--overwrite", "--verify", "--size", "1M"]).0, 0);
        log.mark();
        at_the_mark(log, |crash| assert!(crash.image[..MIB] == known(0, MIB)));
    }
}
