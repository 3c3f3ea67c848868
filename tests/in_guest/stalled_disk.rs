//! An async queue on a disk that has stopped. Any call that waited for the disk would hang.

use std::time::Duration;

use megablock::storage::{DirectFile, Queue, Request};
use tokio::time::timeout;

use crate::flaky::{DISK, Flaky};
use crate::support::files::pool;
use crate::support::runtimes::{is_pending, one_thread, soon};
use crate::support::{MIB, eventually};

guest_tests! {
    fn a_stalled_file_holds_up_only_its_own_sync_and_no_drop() {
        let (disk, pool) = (Flaky::new(), pool(2 * MIB));
        let [stalled, sound] = [DISK, "/dev/nvme1n1"].map(|path| DirectFile::options().write(true).open(path).unwrap());
        let queues = [true, false].map(|uring| Queue::builder().io_uring(uring).build_async(&pool).unwrap());
        let write = |file, offset| Request::write(file, pool.get_zeroed(4096).unwrap(), offset);
        let syncs = disk.stalled(|| {
            queues.map(|queue| {
                one_thread().block_on(async {
                    let held = pool.stats().in_use;
                    assert!(timeout(Duration::from_millis(10), queue.run(write(&stalled, 0))).await.is_err());
                    let mut sync = queue.run(Request::sync_data(&stalled));
                    drop(queue.run(write(&sound, 0)));
                    soon(queue.run(Request::sync_data(&sound))).await.result.unwrap();
                    assert!(is_pending(&mut sync).await && pool.stats().in_use == held + 4096);
                    // The queue and the runtime are dropped here.
                    (sync,)
                })
            })
        });
        syncs.into_iter().for_each(|(sync,)| _ = one_thread().block_on(soon(sync)).result.unwrap());
        assert_eq!(pool.stats().in_use, 0);
        eventually("the queues have gone", || pool.stats().registrars.is_empty());
    }
}
